"""Host memory that is running out, or has."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from ..model.snapshot import Rank, Snapshot
from ..model.totals import NodeState
from . import slowdown, words
from .finding import Finding

_SHM_FULL = 0.9
_MIN_POINTS = 5
_MIN_GROWTH_MB = 200
_HORIZONS_S = (3600, 86400)  # how far ahead the fine and the coarse series are trusted


def check(snapshot: Snapshot) -> Iterator[Finding]:
    growing: defaultdict[str, list[Rank]] = defaultdict(list)  # by node
    for rank in snapshot.ranks.values():
        if any(map(_steady_rate_mb_s, rank.memory_mb)):
            growing[rank.node].append(rank)
    for name, node in snapshot.nodes.items():
        if name in growing:
            yield from _growth(growing[name], node)
    full = {name: node for name, node in snapshot.nodes.items() if _shm_is_full(node)}
    killed = list(_killed_workers(snapshot, bool(full)))
    yield from killed
    if full and not any(each.cause == "shm" for each in killed):
        yield _shm(snapshot, full)


def _shm_is_full(node: NodeState) -> bool:
    return node.fullest_shm is not None and node.fullest_shm[0] >= _SHM_FULL * node.fullest_shm[1]


_SHM_FIX = (
    "Enlarge /dev/shm (`docker run --shm-size`, or an emptyDir with medium: Memory), "
    "or lower num_workers or prefetch_factor."
)


def _shm(snapshot: Snapshot, full: dict[str, NodeState]) -> Finding:
    used_mb, total_mb = next(iter(full.values())).fullest_shm or (0, 0)
    here = [rank for rank in snapshot.ranks.values() if rank.node in full]
    users = [rank.number for rank in here if any(each.num_workers for each in rank.facts.loaders)]
    return Finding(
        "memory",
        "shm",
        "warning" if users else "info",
        f"/dev/shm reached {used_mb:,} of {total_mb:,} MiB. Workers pass batches through it, and fail when it is full.",
        _SHM_FIX,
        users,
        evidence={"used_mb": used_mb, "total_mb": total_mb},
    )


def _killed_workers(snapshot: Snapshot, shm_is_full: bool) -> Iterator[Finding]:
    for rank in [each for each in snapshot.ranks.values() if each.facts.killed_workers]:
        # A launcher ends workers with SIGTERM when the job goes down for other reasons.
        deaths = [each for each in rank.facts.killed_workers if each[2] not in ("Terminated", "Interrupt", "Hangup")]
        if not deaths:
            continue
        pid, worker, name = deaths[0]
        node = snapshot.nodes.get(rank.node)
        fixes = {
            "Killed": "That is how the out-of-memory killer ends a process; `dmesg` will say if it did. "
            "If so, lower num_workers or prefetch_factor, or ask for more memory.",
            "Bus error": _SHM_FIX,
        }
        yield Finding(
            "memory",
            "shm" if name == "Bus error" and shm_is_full else "worker-killed",
            "critical",
            f"Rank {rank.number}'s worker {f'{worker} ' if worker is not None else ''}(pid {pid}) "
            f"died of a signal: {name}.",
            fixes.get(
                name,
                "It crashed in native code. Run with num_workers=0 and `python -X faulthandler` to see where.",
            ),
            [rank.number],
            [] if worker is None else [worker],
            evidence={"pid": pid, "signal": name, "least_free_mb": node.least_free_mb if node else None},
        )


def _growth(ranks: list[Rank], node: NodeState) -> Iterator[Finding]:
    free_mb = node.reading.memory_free_mb if node.reading else None
    if free_mb is None:
        return
    for scale, horizon_s in enumerate(_HORIZONS_S):
        rates = {rank.number: _steady_rate_mb_s(rank.memory_mb[scale]) for rank in ranks}
        rate = sum(rates.values())
        if rate and (left_s := free_mb / rate) < horizon_s:
            culprits = slowdown.leaders(rates, 0.3)
            yield Finding(
                "memory",
                "growth",
                "critical" if left_s < 120 else "warning",
                f"The private memory of {words.ranks(culprits)}, workers included, climbs by "
                f"{words.size(rate * 60 * 2**20)} a minute, "
                f"and would reach the limit in {words.duration(left_s * 1e6)}.",
                "Look for a list that keeps tensors, and store loss.item() instead. If it is the workers that grow, "
                "keep the dataset's index in arrays, not in Python lists or dicts, which they copy as they read.",
                culprits,
                evidence={
                    "growth_mb_per_min": round(rate * 60),
                    "free_mb": free_mb,
                    "limit_in_s": round(left_s),
                },
            )
            return


def _steady_rate_mb_s(series: list[tuple[int, int]]) -> float:
    """Zero unless it rose in every interval, and has not begun to level off."""
    if len(series) < _MIN_POINTS or series[-1][1] - series[0][1] < _MIN_GROWTH_MB:
        return 0
    rises = [later[1] - earlier[1] for earlier, later in pairwise(series)]
    growth_mb = sum(rises)
    if min(rises) < 0.2 * growth_mb / len(rises):
        return 0
    return growth_mb / (series[-1][0] - series[0][0]) * 1e6
