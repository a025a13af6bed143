"""Puts the nodes of a job on one clock. All ranks leave a collective together, which gives the offsets."""

from collections.abc import Iterable
from statistics import median_low

from ..job.digest import Digest
from ..wire import codes
from ..wire.samples import Tick

ENOUGH = 8  # collectives in common, for a median that one late wake-up does not move
MANY_NODES = 64
_AGREED_US = 20_000  # among so many, it is not worth the work to move a node's times by less
DRIFT_US = 250_000  # once a clock is set it is moved only by more than this, as each move jolts its ranks' times

Ends = dict[tuple[int, int], int]  # when a node left each collective by its own clock, by group and seq


def note_ends(ends: Ends, tick: Tick | Digest) -> None:
    """One rank stands for its node."""
    if isinstance(tick, Digest):
        ends.update({(group, seq): end_us for group, seq, end_us in tick.ends})
        return
    rank = next((rank for rank in tick.ranks if rank.spans and rank.now), None)
    if rank is None or rank.now is None:
        return
    end_us = tick.at_us - rank.now.for_us - sum(rank.now.open_us)
    for span in reversed(rank.spans):
        sync = span.sync
        waited = sync and sync.group and not span.flags & codes.LAUNCH
        if sync and waited and sync.message:
            ends[sync.group, hash((*sorted((rank.rank, sync.seq)), sync.message))] = end_us
        elif sync and waited and sync.op not in codes.ROOTED_OPS | codes.UNMATCHED_OPS:
            ends[sync.group, sync.seq] = end_us
        end_us -= sum(span.us)


def align(ends: dict[str, Ends], offsets_us: dict[str, int], tolerance_us: int = 0) -> dict[str, int]:
    """Correct `offsets_us` in place, and say on how many collectives each node's rests.

    The first node by name that has left a collective keeps its offset. So does one with none in common.
    """
    tolerance_us = max(tolerance_us, _AGREED_US * (len(offsets_us) > MANY_NODES))
    todo = sorted(node for node in ends if ends[node])
    known: Ends = {}
    support: dict[str, int] = {}
    while todo:
        for node in todo:
            common = _spread_out([known[key] - end_us for key, end_us in ends[node].items() if key in known])
            if common or not known:
                if common and abs(median_low(common) - offsets_us[node]) > tolerance_us:
                    offsets_us[node] = median_low(common)
                support[node] = len(common) if known else ENOUGH
                known.update((key, us + offsets_us[node]) for key, us in ends[node].items() if key not in known)
        if not any(node in support for node in todo):
            break
        todo = [node for node in todo if node not in support]  # they may meet a node that came later
    return support


def ends_of(digests: Iterable[Digest]) -> Ends:
    ends: Ends = {}
    for digest in digests:
        note_ends(ends, digest)
    return ends


def _spread_out(values: list[int]) -> list[int]:
    return values[:: 1 + len(values) // 256]
