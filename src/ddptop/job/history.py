"""What each beat adds to the past: a point of the chart, and the part in which each rank has spent it."""

import numpy as np

from . import chart, pause_kinds
from .arrays import Ints
from .periods import sampled_parts
from .snapshot import STALE_US
from .state import State, values_of
from .tally import NAMES, SPAN, parts_in
from .totals import Table


def extend(state: State, before: Table, began_us: int) -> None:
    ranks = list(map(state.ranks.__getitem__, numbers := sorted(state.ranks)))
    new, old = (values_of(table, numbers, NAMES) for table in (state.current, before))
    shares = pause_kinds.shares(ranks)
    new, old = (pause_kinds.sort_pauses(counters, shares) for counters in (new, old))
    if state.can.time_phases:
        parts_us = parts_in(new) - parts_in(old)  # time that moves to another part later is negative here
    else:
        parts_us = sampled_parts(np.maximum(new - old, 0)[:, SPAN["phases_us"]])
    for rank, part, total_us in zip(
        ranks, parts_us.argmax(axis=1).tolist(), parts_us.sum(axis=1).tolist(), strict=True
    ):
        rank.latest_part = part if total_us > 0 else rank.latest_part
    if parts_us.any() or state.chart:
        began_us = began_us or state.first_us
        sums_us = _of_this_beat(parts_us, state.at_us - began_us).sum(axis=0)
        chart.extend(state, tuple((sums_us // max(1, len(parts_us))).tolist()), began_us)


def _of_this_beat(parts_us: Ints, beat_us: int) -> Ints:
    """A node that was lost brings all of that time at once. Here it has no more weight than the others."""
    totals_us = parts_us.sum(axis=1, keepdims=True)
    is_late = totals_us > beat_us + STALE_US
    return parts_us if is_late.all() else np.where(is_late, parts_us * beat_us // np.maximum(totals_us, 1), parts_us)
