"""In a large job, all of a step's sends and receives in one group become one row: an exchange.

A stage of a pipeline has hundreds of rows in a step, and no one process could replay those of thousands of ranks. An
exchange is replayed as if its ranks met once, after all their work. What each waits beyond that is the schedule's.
"""

import numpy as np

from ..wire import codes
from . import causes
from . import rows as r
from .arrays import Ints, Mask, numbered

FROM_RANKS = 257
_USUAL_TRANSFER = 0.25  # a quantile among a rank's waits
_WAITED_US = 1000
_A_PASS = 0.25  # of the median backward
_LONG_PASS = 1.15  # times the mean
_PASSES_TOLD = 62
_PAUSES = [r.LOST.start + cause for cause in (causes.INPUT, causes.PAUSE, causes.GC, causes.COMPILE)]

Stays = dict[tuple[int, int, int], list[int]]  # in each of the calls that a row stands for, by its group, seq and calls


def reduced(rows: Ints, step: int) -> tuple[Ints, Stays]:
    """One step of one rank. From its first message to its last, each group keeps one row."""
    is_message = r.is_one_of(rows[:, r.OP], codes.MESSAGE_OPS) & (rows[:, r.GROUP] != 0) & (rows[:, r.SEQ] >= 0)
    if not len(messages := np.flatnonzero(is_message)):
        return rows, {}
    rows, inside = rows.copy(), slice(messages[0], messages[-1] + 1)
    _hide_early_losses(rows, is_message)
    run, is_message = rows[inside], is_message[inside]
    waits = (run[:, r.GROUP] != 0) & ~r.flagged(run, r.LAUNCH) & ~is_message
    collectives = [run[waits & (run[:, r.GROUP] == group)] for group in np.unique(run[waits, r.GROUP])]
    collectives.sort(key=lambda calls: -calls[:, r.CALLS].sum())  # a late rank holds the busiest group up first
    groups = np.unique(run[is_message, r.GROUP])
    found = np.array(
        [
            *map(_collective, collectives),
            *(_exchange(run, is_message & (run[:, r.GROUP] == group), step) for group in groups),
        ]
    )
    found[:, codes.BLOCKED] = found[:, r.WAIT_US]
    found[0, : r.WAIT_US] = run[:, : r.WAIT_US].sum(axis=0)
    found[0, codes.BLOCKED] -= found[1:, r.WAIT_US].sum()
    found[:, r.FLAGS] |= np.bitwise_or.reduce(run[:, r.FLAGS]) & r.UNSTEADY
    found[:, [r.END_US, r.STEP, r.RANK]] = run[-1, [r.END_US, r.STEP, r.RANK]]
    stays = {
        tuple(row[[r.GROUP, r.SEQ, r.CALLS]].tolist()): calls[:, r.TRANSFER_US].tolist()
        for row, calls in zip(found, collectives, strict=False)
        if len(calls) > 1
    }
    return np.concatenate([rows[: inside.start], found, rows[inside.stop :]]), stays


def _hide_early_losses(rows: Ints, is_message: Mask) -> None:
    """A later stage that still has to wait for its first microbatch has lost nothing until then."""
    first = int(is_message.argmax())
    waited = first + int((is_message & ~r.flagged(rows, r.LAUNCH | r.JOINED))[first:].argmax())
    has_computed = rows[: waited + 1, codes.FORWARD].sum() > rows[:, codes.FORWARD].sum() / is_message.sum() / 2
    if rows[waited, r.WAIT_US] > _WAITED_US and not has_computed:
        rows[: waited + 1, r.HIDDEN_US] = rows[: waited + 1, _PAUSES].sum(axis=1)


def _collective(calls: Ints) -> Ints:
    row, added = np.zeros(r.WIDTH, np.int64), [r.WAIT_US, r.TRANSFER_US, r.NBYTES, r.CALLS]
    row[added], row[[r.GROUP, r.SEQ, r.OP]] = calls[:, added].sum(axis=0), calls[-1, [r.GROUP, r.SEQ, r.OP]]
    row[r.FLAGS] = r.IN_FORWARD * ((calls[:, codes.FORWARD] > 0) & (calls[:, codes.BACKWARD] == 0)).any()
    return row


def _exchange(run: Ints, own: Mask, step: int) -> Ints:
    row, messages = np.zeros(r.WIDTH, np.int64), run[own]
    waits_us = np.sort(messages[~r.flagged(messages, r.LAUNCH | r.JOINED), r.WAIT_US])
    sends = messages[messages[:, r.OP] == r.OPS["send"]]
    sends = sends[np.unique(numbered(sends[:, r.SEQ], sends[:, r.MESSAGE]), return_index=True)[1]]
    row[[r.GROUP, r.SEQ, r.OP]] = messages[0, r.GROUP], step, r.OPS[r.EXCHANGE]
    row[[r.CALLS, r.NBYTES]] = len(sends), sends[:, r.NBYTES].sum()
    row[[r.LOW_PEER, r.HIGH_PEER]] = messages[:, r.SEQ].min(), messages[:, r.SEQ].max()
    row[[r.WAITS, r.WAIT_US]] = len(waits_us), messages[:, r.WAIT_US].sum()
    row[r.TRANSFER_US] = waits_us[int((len(waits_us) - 1) * _USUAL_TRANSFER)] if len(waits_us) else 0  # of each
    stretch: Ints = np.cumsum(own) - own
    forward_us, backward_us = (np.bincount(stretch, run[:, phase]) for phase in (codes.FORWARD, codes.BACKWARD))
    if backward_us.any():  # the first stage's last one comes after its last message
        ends_in_one = messages[-1, r.OP] == r.OPS["recv"]
        row[r.PASSES] = (backward_us > _A_PASS * np.median(backward_us[backward_us > 0])).sum() + ends_in_one
    if forward_us.any():
        forward_us = forward_us[forward_us > 0]
        row[r.LONG_PASSES] = (1 << np.flatnonzero(forward_us[:_PASSES_TOLD] > _LONG_PASS * forward_us.mean())).sum()
    return row


def pipelines(rows: Ints, among: Mask) -> tuple[Ints, Ints]:
    """For each exchange, a number that all which are linked through peers share. Then its peers that have no row."""
    group, step, rank, *peers = (rows[among, at] for at in (r.GROUP, r.SEQ, r.RANK, r.LOW_PEER, r.HIGH_PEER))
    own, *others = numbered(np.tile(group, 3), np.tile(step, 3), np.concatenate([rank, *peers])).reshape(3, -1)
    label, present = np.arange(3 * len(own)), np.zeros(3 * len(own), bool)
    present[own] = True
    while any((label[own] != label[other]).any() for other in others):
        least = np.minimum.reduce([label[each] for each in (own, *others)])
        for each in (own, *others):
            np.minimum.at(label, each, least)
        label = label[label]
    return label[own], np.where(present[np.array(others)], -1, np.array(peers)).T
