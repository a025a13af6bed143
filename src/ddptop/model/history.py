"""Each rank's recent past, as the part of its time that marked each second."""

from __future__ import annotations

from operator import sub

from .periods import Parts
from .state import RankState

_BEATS_KEPT = 180
_NOTABLE = 1 / 3


def extend(rank: RankState, parts: Parts) -> None:
    """The largest loss marks a beat if it took a third of it. Otherwise compute does."""
    gains_us = list(map(sub, parts, rank.parts_us or Parts()))
    rank.parts_us, worst_us, total_us = parts, max(gains_us[1:]), sum(gains_us)
    if total_us > 0:
        mark = str(gains_us.index(worst_us, 1)) if worst_us >= _NOTABLE * total_us else "0"
    elif rank.facts.clock == "estimate" and rank.now:  # a burst of samples takes a little longer than a beat
        mark = rank.history[-1:]
    else:
        mark = " " if rank.history else ""
    rank.history = (rank.history + mark)[-_BEATS_KEPT:]
