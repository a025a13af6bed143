"""Naming the hosts of ranks, and what to say of ranks that ddptop cannot see."""

from collections.abc import Collection, Iterable

from ..job.snapshot import Snapshot
from . import words

_SHOWN = 4
SEE_ALL_NODES = "To see all nodes, run `ddptop report` on a shared --out folder, or use --hosts."


def listed(hosts: Iterable[str | None]) -> str:
    names = sorted({host or "?" for host in hosts})
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else "")


def with_hosts(snapshot: Snapshot, numbers: Collection[int]) -> str:
    """`rank 1 on gpu07`, if all their hosts are known."""
    hosts = [snapshot.ranks[number].host if number in snapshot.ranks else None for number in numbers]
    return words.ranks(numbers) + (f" on {listed(hosts)}" if all(hosts) else "")


def may_be(snapshot: Snapshot, hidden: Collection[int]) -> str:
    return f"may be {'among ' * (len(hidden) > 1)}{with_hosts(snapshot, hidden)}, which ddptop cannot see"


def where_to_look(snapshot: Snapshot) -> str:
    return SEE_ALL_NODES if snapshot.unseen else "Check that this host is up, and read its log and the scheduler's."
