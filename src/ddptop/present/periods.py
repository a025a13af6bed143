"""Which stretch of the run a view's figures cover, and its name."""

from dataclasses import replace

import numpy as np

from ..findings import words
from ..findings.diagnose import Diagnosis
from ..job.once import once
from ..job.periods import Period
from ..job.snapshot import Snapshot


def latest_period(snapshot: Snapshot) -> Period:
    """While a job runs, what matters is how it does now."""
    return snapshot.whole if snapshot.ended else snapshot.recent


def shown_period(diagnosis: Diagnosis) -> Period:
    return whole_period(diagnosis) if diagnosis.hang else latest_period(diagnosis.snapshot)


@once
def whole_period(diagnosis: Diagnosis) -> Period:
    """Without a hang, which is no communication and no slow step. Each rank has it in the part of its last second."""
    snapshot = diagnosis.snapshot
    if diagnosis.hang is None:
        return snapshot.whole
    whole, hang = snapshot.whole, diagnosis.hang
    stays = [
        (rank.number, part, position.before_us)
        for position in hang.positions
        if (rank := snapshot.ranks.get(position.rank)) and (part := rank.latest_part) is not None
    ]
    numbers, first, before_us = np.array(stays, np.int64).reshape(-1, 3).T
    parts_us, rows = whole.parts_us.copy(), np.searchsorted(whole.numbers, numbers)
    left_us = parts_us[rows].sum(axis=1) - before_us
    for at in (first, *np.argsort(-parts_us[rows], axis=1, kind="stable").T):
        taken_us = np.clip(left_us, 0, parts_us[rows, at])
        parts_us[rows, at], left_us = parts_us[rows, at] - taken_us, left_us - taken_us
    return replace(whole, parts_us=parts_us)


def window(diagnosis: Diagnosis) -> str:
    """For a title: `last 45 s`."""
    snapshot = diagnosis.snapshot
    if diagnosis.hang:
        return "before the hang"
    period = latest_period(snapshot)
    return "whole run" if period is snapshot.whole else f"last {words.duration(period.wall_us)}"


def hang_began_us(diagnosis: Diagnosis) -> int | None:
    return diagnosis.hang.at_us - diagnosis.hang.for_us if diagnosis.hang else None
