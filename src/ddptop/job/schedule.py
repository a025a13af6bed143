"""Splits what the ranks of an exchange wait, beyond each other's work, into the bubble and the rest."""

from typing import NamedTuple

import numpy as np

from ..wire import codes
from . import causes
from . import rows as r
from .arrays import Array, Floats, Ints, largest, numbered, quantile, ratio, sums
from .comparison import Comparison
from .matching import Graph

_BUBBLE_MARGIN = 1.15
_IN_EACH_PASS = (causes.STAGE, causes.STRAGGLE, causes.INPUT)


class Schedule(NamedTuple):
    """What is left of an exchange once its ranks have all done their work. For each row, and 0 for any other."""

    rest_us: Floats
    bubble_us: Floats  # of that
    uneven_us: Floats  # and from microbatches that were longer than others
    returning_us: dict[int, Floats]  # by cause: a slow stage hides some of the bubble, which is back once it is mended


def schedule_of(graph: Graph, stage: Ints, left_us: Floats, compared: Comparison) -> Schedule:
    """`left_us` is each row's own wait beyond that moment.

    The first stage ends last, so its wait stands for all. Each of `p` stages idles for `p - 1` passes of a step, and
    what they wait beyond that has another cause.
    """
    rows, op, tied = graph.rows, graph.op, graph.exchange & graph.tied

    def of_op(values: Floats) -> Floats:
        return sums(op[tied], values[tied], graph.ops)[op] * tied

    def of_step(values: Array) -> Floats:
        return sums(compared.round, values, compared.round[-1] + 1)[compared.round]

    left_us, compute_us = (
        left_us + of_step(rows[:, r.HIDDEN_US]),
        of_step(rows[:, codes.FORWARD] + rows[:, codes.BACKWARD]),
    )
    members, passes = of_op(np.ones(len(op))), ratio(of_op(rows[:, r.PASSES].astype(float)), of_op(np.ones(len(op))))
    first = largest(op, np.where(tied, -(stage << 38) - left_us, -np.inf), graph.ops)[op]
    rest_us, transfer_us = np.maximum(left_us, graph.comm_us)[first] * tied, graph.comm_us[first] * tied
    share = ratio(members - 1, passes)
    usual_us = np.where(passes > 0, share * ratio(of_op(compute_us), members), np.inf)
    waiting_us = rest_us - transfer_us
    bubble_us = np.where(waiting_us > _BUBBLE_MARGIN * usual_us + transfer_us, usual_us, waiting_us)
    lost_us = {cause: of_op(np.maximum(of_step(compared.lost_us[:, cause]), 0)) for cause in _IN_EACH_PASS}
    usual_us = usual_us - share * ratio(lost_us[causes.STRAGGLE], members)
    returning_us = {cause: np.clip(usual_us - bubble_us, 0, share * us) for cause, us in lost_us.items()}
    # A busy host makes passes differ too, but only a long microbatch is long in most stages.
    pattern = numbered(op, rows[:, r.LONG_PASSES])
    agreeing = np.bincount(pattern, tied & (rows[:, r.LONG_PASSES] > 0))[pattern]
    is_uneven = quantile(op, agreeing, 1) >= np.maximum(2, members / 2)
    return Schedule(rest_us, bubble_us, (waiting_us - bubble_us) * is_uneven, returning_us)
