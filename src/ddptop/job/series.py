"""A named reading over time. All such readings are stored, moved to another clock and trended here."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from ..wire import reading_names as names

Point = tuple[int, int]  # a moment, and the value then

_POINTS = 7
_STEPS_US = {names.MEMORY_MB: (3_000_000, 300_000_000), names.FREE_MB: (8_000_000, 300_000_000)}
_DEFAULT_STEPS_US = (500_000, 60_000_000)
_JITTER_US = 100_000  # of a tick
_POINTS_FOR_A_TREND = 5
_Merge = Callable[[int, int], int]
# The readings that are kept for the whole run, and what stands for two of them.
_WHOLE_RUN: dict[str, _Merge] = {
    names.GPU_HELD_MB: min,
    names.GPU_TOP_MB: max,
    names.BATCH_ITEMS: lambda old, _: old,
    names.THREADS: min,
    names.PROCESS_GROUPS: min,
}
_WHOLE_POINTS = 48
_STRETCHES = 4
_LEAST_RISE = 0.2  # of the mean rise, in each interval of a steady climb


class Climb(NamedTuple):
    first: int
    last: int
    per_s: float


class Series(Struct, frozen=True, omit_defaults=True, gc=False):
    fine: list[Point] = []
    coarse: list[Point] = []
    latest: Point | None = None
    whole: list[Point] = []  # for some names: the whole run, ever more thinly
    fell_from: int = 0  # for the same: the highest reading that a lower one has followed

    @property
    def history(self) -> list[Point]:
        return sorted({*self.whole, *filter(None, [self.latest])})

    @property
    def points(self) -> list[Point]:
        return sorted({*self.coarse, *self.recent})

    @property
    def recent(self) -> list[Point]:
        return sorted({*self.fine, *filter(None, [self.latest])})

    def shifted(self, offset_us: int) -> "Series":
        def moved(points: list[Point]) -> list[Point]:
            return [(at_us + offset_us, value) for at_us, value in points]

        return Series(
            moved(self.fine),
            moved(self.coarse),
            self.latest and moved([self.latest])[0],
            moved(self.whole),
            self.fell_from,
        )

    def steady_rates(self, least_growth: int) -> tuple[float, float]:
        """By the second, on the fine and the coarse scale. Zero unless it climbs by so much, without levelling off."""
        return _steady_rate(self.fine, least_growth), _steady_rate(self.coarse, least_growth)

    def climb(self, least_growth: int) -> Climb | None:
        """The longest rise that is still going on, unless it only leads back to an earlier height.

        It goes by the lowest reading of each stretch, so it sees through noise and through a cycle.
        """
        values = [value for _, value in (*self.whole, *self.coarse, *self.fine, *filter(None, [self.latest]))]
        if not values or max(values) - min(values) < least_growth:
            return None
        history = self.history
        for points in (history, history[len(history) // 2 :], self.coarse, self.recent):
            found = _climb(points, least_growth)
            if found and (points is history or found.last >= self.fell_from + least_growth):
                return found
        return None


def with_readings(every: dict[str, Series], at_us: int, readings: dict[str, int]) -> dict[str, Series]:
    """A copy, as snapshots share the old one."""
    every = every.copy()
    for name, value in readings.items():
        old, (fine_us, coarse_us) = every.get(name) or Series(), _STEPS_US.get(name, _DEFAULT_STEPS_US)
        fine = _extended(old.fine, fine_us, (at_us, value))
        coarse = old.coarse if fine is old.fine else _extended(old.coarse, coarse_us, (at_us, value))
        whole, fell_from = old.whole, old.fell_from
        if merge := _WHOLE_RUN.get(name):
            whole = _thinned(whole, (at_us, value), merge)
            fell_from = max(fell_from, old.latest[1] if old.latest and value < old.latest[1] else 0)
        every[name] = Series(fine, coarse, (at_us, value), whole, fell_from)
    return every


def rate(points: list[Point]) -> float:
    """By the second, from the first point to the last."""
    (start_us, first), (end_us, last) = (points[0], points[-1]) if points else ((0, 0), (0, 0))
    return (last - first) / (end_us - start_us) * 1e6 if end_us > start_us else 0


def _extended(points: list[Point], step_us: int, new: Point) -> list[Point]:
    return points if points and new[0] - points[-1][0] <= step_us - _JITTER_US else [*points[1 - _POINTS :], new]


def _thinned(points: list[Point], new: Point, merge: _Merge) -> list[Point]:
    """Between half of the most points and all of them, evenly spread."""
    gap_us = (points[-1][0] - points[0][0]) // (len(points) - 1) if len(points) > _WHOLE_POINTS // 2 else 0
    if points and new[0] - points[-1][0] < gap_us - _JITTER_US:
        return [*points[:-1], (points[-1][0], merge(points[-1][1], new[1]))]
    if len(points) >= _WHOLE_POINTS:
        points = [
            (at_us, merge(value, later)) for (at_us, value), (_, later) in zip(points[::2], points[1::2], strict=False)
        ]
    return [*points, new]


def _climb(points: list[Point], least_growth: int) -> Climb | None:
    if len(points) < _POINTS_FOR_A_TREND:
        return None
    count = _STRETCHES if len(points) >= 2 * _STRETCHES else len(points)
    edges = [len(points) * at // count for at in range(count + 1)]
    lows = [min(points[start:end], key=lambda point: point[1]) for start, end in pairwise(edges)]
    rises = [later[1] - earlier[1] for earlier, later in pairwise(lows)]
    if sum(rises) < least_growth or min(rises) < _LEAST_RISE * sum(rises) / len(rises):
        return None
    if count < len(points) and len({value for _, value in points[-max(3, len(points) // 6) :]}) == 1:
        return None  # it has levelled off
    return Climb(lows[0][1], max(lows[-1][1], points[-1][1]), rate(lows))


def _steady_rate(points: list[Point], least_growth: int) -> float:
    if len(points) < _POINTS_FOR_A_TREND or (growth := points[-1][1] - points[0][1]) < least_growth:
        return 0
    rises = [later[1] - earlier[1] for earlier, later in pairwise(points)]
    return rate(points) if min(rises) >= _LEAST_RISE * growth / len(rises) else 0
