"""Which steps of a large job are replayed: every one that is long or disturbed, and a sample of the rest.

Whatever a rank can add up alone is counted in all steps. What takes the replay is weighted.
"""

from typing import NamedTuple

import numpy as np

from . import rows as r
from .arrays import Floats, Ints, Mask, following

ROWS = 40_000  # of ordinary steps, in one settlement
_LONG = 1.1  # times a quick step
_GOLDEN = 0.618_033_988_75


class Sample(NamedTuple):
    replayed: r.Columns
    skipped: r.Columns  # one row for all that each rank has in those steps
    later: r.Columns  # of steps that some rank has not finished
    weights: dict[int, float]  # by step, unless it is 1


def sampled(columns: r.Columns, finished: int, begun: int | None) -> Sample | None:
    """All ranks have `finished` the steps before that one, and those up to `begun` are partly replayed already."""
    order, is_sync = np.argsort(columns[r.RANK], kind="stable"), (columns[r.GROUP] != 0) | (columns[r.ABSENT] > 0)
    closer = order[following(is_sync[order] | (np.diff(columns[r.RANK][order], append=-1) != 0))]
    columns[r.STEP][order] = np.where(is_sync[closer], columns[r.STEP][closer], finished)  # work goes with its sync
    if not (done := columns[r.STEP] < finished).any():
        return None
    steps = np.unique(columns[r.STEP][np.diff(columns[r.STEP], prepend=-1 - r.BY_BATCHES) != 0])
    step = np.searchsorted(steps, columns[r.STEP])
    lengths_us = np.bincount(step, time_in(columns))
    is_odd = np.bincount(step, (columns[r.FLAGS] & r.UNSTEADY) + columns[r.STALLS] + columns[r.ABSENT]) > 0
    ordinary = np.flatnonzero((steps < finished) & (begun is None or steps > begun) & ~is_odd)
    is_skipped, weights = np.zeros(len(steps), bool), {}
    if len(ordinary):
        ordinary = ordinary[np.argsort(lengths_us[ordinary], kind="stable")]
        ordinary = ordinary[lengths_us[ordinary] <= _LONG * lengths_us[ordinary[(len(ordinary) - 1) // 4]]]
        count = max(1, ROWS * len(ordinary) // int(np.bincount(step)[ordinary].sum()))
        # Each stands for those of about its length, and is drawn so that no rhythm of the job's is favoured.
        for alike in np.array_split(ordinary, min(count, len(ordinary))):
            chosen = alike[int(steps[alike].min() * _GOLDEN % 1 * len(alike))]
            is_skipped[alike], is_skipped[chosen], weights[int(steps[chosen])] = True, False, float(len(alike))
    skipped = is_skipped[step]
    replayed, later = (r.taken(columns, among) for among in (done & ~skipped, ~done))
    return Sample(replayed, _summed(columns, skipped), later, weights)


def _summed(columns: r.Columns, among: Mask) -> r.Columns:
    rank = np.where(among, columns[r.RANK] + 1, 0)
    ranks = np.flatnonzero(np.bincount(rank)[1:])
    added = {column: values for column, values in columns.items() if column <= r.WAIT_US}
    added[r.CALLS] = r.calls_in(columns[r.GROUP], columns[r.FLAGS], columns[r.OP], columns[r.CALLS])
    found = r.taken({r.RANK: ranks, r.GROUP: np.ones_like(ranks)}, np.arange(len(ranks)))
    found.update({column: np.bincount(rank, values)[ranks + 1].astype(np.int64) for column, values in added.items()})
    return found


def time_in(columns: r.Columns) -> Ints:
    return sum((values for at, values in columns.items() if at < r.PHASES.stop), np.zeros_like(columns[r.RANK]))


def weights_of(rows: Ints, sample: Sample) -> Floats:
    weights = np.ones(len(rows))
    for step, weight in sample.weights.items():
        weights[rows[:, r.STEP] == step] = weight
    return weights
