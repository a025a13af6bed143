"""The lengths of a run's plain training steps: those in which no rank evaluated, saved or otherwise paused."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ..wire import codes
from ..wire.samples import Span
from .model import Model
from .state import RankState

WARM_STEPS = 3
_BETWEEN = (*codes.HOST_PHASES, codes.EPOCH_START, codes.GPU_WORK)
_USUAL = 0.7  # what comes in a third of the steps, as a GAN's or a teacher's calls do, is a part of training
_NOTABLE = 0.1  # of a step

_Sums = tuple[int, ...]  # a step's length, its time between the phases of training, its inferences and its batches


class TrainingSteps:
    """Hears the steps of whatever stretches of the run are played."""

    def __init__(self, by_batches: bool) -> None:
        self._by_batches = by_batches
        self._model: Model | None = None
        self._open: dict[int, _Sums] = {}  # by rank, if its step has been heard from the start
        self._steps: defaultdict[int, list[int]] = defaultdict(lambda: [0] * 4)  # the most that any rank had of each

    def __len__(self) -> int:
        return len(self._steps)

    def listen_to(self, model: Model) -> None:
        if model is not self._model:
            self._model, self._open, model.on_span = model, {}, self._hear

    def _hear(self, rank: RankState, span: Span, end_us: int) -> None:
        number, count = (rank.batches, span.batches) if self._by_batches else (rank.steps, span.steps)
        sums = self._open.pop(rank.facts.rank, None)
        if sums and not span.flags & codes.DISTURBED:
            between_us = sum(span.us[phase] for phase in _BETWEEN if phase < len(span.us))
            sums = (sums[0] + sum(span.us), sums[1] + between_us, sums[2] + span.inferences, sums[3] + span.batches)
            self._open[rank.facts.rank] = sums
            if count == 1 and number > WARM_STEPS:
                self._steps[number] = list(map(max, self._steps[number], sums))
        if count:
            self._open[rank.facts.rank] = (0, 0, 0, 0)

    def lengths_us(self) -> list[int]:
        """In order. The step after a pause is left out too, as other ranks may only then wait for it."""
        if not self._steps:
            return []
        table = np.array([self._steps[number] for number in sorted(self._steps)])
        usual = np.quantile(table, _USUAL, axis=0, method="higher")
        usual[1] += max(codes.PAUSE_FLOOR_US, _NOTABLE * usual[0])
        paused = np.flatnonzero((table > usual)[:, 1:].any(axis=1))
        return [int(us) for us in np.delete(table[:, 0], [*paused, *(paused + 1).clip(max=len(table) - 1)])]
