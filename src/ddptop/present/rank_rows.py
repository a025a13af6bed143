"""Which rows the rank table has, and in what order."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ..findings import words
from ..findings.diagnose import Diagnosis
from ..job.once import once
from ..job.periods import Period
from ..job.snapshot import STALE_US, Rank, Snapshot
from ..wire import codes
from ..wire.pace import SEEN_US
from . import units
from .periods import shown_period

Row = list[int]  # ranks that are alike; the first stands for them
_FEW = 8


def _share(index: int) -> Callable[[Period, int], float]:
    return lambda period, rank: -period.parts[rank][index] / (period.parts[rank].total or 1)


SORTS: dict[str, Callable[[Period, int], float]] = {
    "rank": lambda period, rank: rank,
    "ms/step": lambda period, rank: -(units.step_us(period, rank) or 0),
    **{name: _share(index) for index, name in enumerate(("compute", "comm", "data", "peers", "host"))},
}


@once
def culprits(diagnosis: Diagnosis) -> list[int]:
    """The ranks that findings single out, the worst finding's first."""
    world = len(diagnosis.snapshot.ranks)
    blamed = (
        finding for finding in diagnosis.findings if finding.reaches("warning") and len(finding.ranks) < max(2, world)
    )
    return list(dict.fromkeys(number for finding in blamed for number in finding.ranks))


def doing(snapshot: Snapshot, rank: Rank) -> tuple[str, int | None]:
    """What the rank is doing, and for how long."""
    now = rank.now
    if rank.age_us - snapshot.age_us > STALE_US and not snapshot.ended:
        return "no data", rank.age_us
    if now is None:
        return "exited" if rank.usage and rank.usage.state == "X" else units.UNKNOWN, None
    if rank.usage and rank.usage.state in ("T", "t"):
        return "stopped", now.for_us
    if rank.facts.in_profiler:
        return "profiling", now.for_us
    if rank.idles:
        return "idle", now.for_us
    if rank.blames:
        return _waits_for(*rank.blames), now.for_us
    if rank.waiting:
        return f"in {rank.waiting.op}", now.for_us
    if now.phase in codes.DATA_PHASES:
        return f"waits for worker {rank.owing.id}" if rank.owing else "loads data", now.for_us
    return codes.PHASE_NAMES[now.phase] if now.open_us else "starting", now.for_us


@lru_cache(maxsize=64)
def _waits_for(*ranks: int) -> str:
    return f"waits for {words.ranks(ranks)}"


def matches(snapshot: Snapshot, rank: Rank, wanted: str) -> bool:
    """Numbers and ranges choose ranks. Other words are looked for in the host and in what it is doing."""
    pieces = [piece.partition("-") for piece in wanted.replace(",", " ").split()]
    if all(first.isdecimal() and (last or first).isdecimal() for first, _, last in pieces):
        return not pieces or any(int(first) <= rank.number <= int(last or first) for first, _, last in pieces)
    return wanted.lower() in f"{rank.host or ''} {doing(snapshot, rank)[0]}".lower()


def rows(diagnosis: Diagnosis, room: int, sort: str = "rank", inverted: bool = False, wanted: str = "") -> list[Row]:
    snapshot = diagnosis.snapshot
    period = shown_period(diagnosis)
    numbers = [number for number, rank in snapshot.ranks.items() if not wanted or matches(snapshot, rank, wanted)]
    if len(numbers) > room and sort == "rank" and not inverted and not wanted:
        return _grouped(diagnosis, period)
    return [[number] for number in sorted(numbers, key=lambda each: SORTS[sort](period, each), reverse=inverted)]


def _unlike(period: Period) -> dict[int, int]:
    """A number for how many fifths of its time each of a rank's parts differs by from the median rank's."""
    fifths = 5 * period.parts_us / np.maximum(period.parts_us.sum(axis=1, keepdims=True), 1)
    steps = np.rint(fifths - np.sort(fifths, axis=0)[len(fifths) // 2]).astype(np.int64)
    return dict(zip(period.numbers, (steps @ 11 ** np.arange(steps.shape[1])).tolist(), strict=True))


def _stalled_in(snapshot: Snapshot, rank: Rank) -> str:
    text, for_us = doing(snapshot, rank)
    return text if for_us is None or for_us > max(SEEN_US, rank.pace.slow_us) else ""


def _grouped(diagnosis: Diagnosis, period: Period) -> list[Row]:
    """Culprits, then the rest in sets of like ranks, the smallest set first."""
    snapshot = diagnosis.snapshot
    first, unlike = culprits(diagnosis)[:_FEW], _unlike(period)
    alike: defaultdict[object, Row] = defaultdict(list)
    for number, rank in snapshot.ranks.items():
        if number not in first:
            moving = rank.now is not None and max(rank.now.for_us, rank.age_us) <= SEEN_US
            alike["" if moving else _stalled_in(snapshot, rank), unlike[number]].append(number)
    return [[number] for number in first] + sorted(alike.values(), key=len)
