"""Whether a reading climbs steadily."""

from __future__ import annotations

from itertools import pairwise

_MIN_POINTS = 5


def steady_rate(series: list[tuple[int, int]], least_growth: int) -> float:
    """By the second. Zero unless it rose in every interval, and has not begun to level off."""
    if len(series) < _MIN_POINTS or (growth := series[-1][1] - series[0][1]) < least_growth:
        return 0
    rises = [later[1] - earlier[1] for earlier, later in pairwise(series)]
    return 0 if min(rises) < 0.2 * growth / len(rises) else growth / (series[-1][0] - series[0][0]) * 1e6
