"""A position in an archive, and the model as it stood there."""

from __future__ import annotations

import time
from collections.abc import Iterator

from ..model.model import Model
from ..model.snapshot import Snapshot
from ..wire.samples import Tick
from .archive import FOREVER_US, Archive

_ABANDONED_US = 5_000_000
_NEAR_US = 15_000_000  # playing this far is quicker than starting from a summary


class Cursor:
    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self.model = Model()
        self._ticks: Iterator[Tick] = iter(())
        self._next: Tick | None = None

    @property
    def at_us(self) -> int:
        return self.model.state.at_us

    def snapshot(self) -> Snapshot:
        """At the end of a recording that was never closed, the data is as old as it is."""
        now_us = time.time_ns() // 1000
        abandoned = now_us - self.at_us > _ABANDONED_US and self._peek() is None
        return self.model.snapshot(now_us if abandoned else None)

    def seek(self, at_us: int) -> None:
        """Stand on the last tick at or before this time, or on the first if there is none."""
        whole_from_us = self.archive.whole_from_us()
        if not (self.at_us and whole_from_us <= self.at_us <= at_us < self.at_us + _NEAR_US):
            self._stand(self.archive.model_before(at_us))
        if self.at_us < whole_from_us <= at_us:
            self._stand(self._first_summary_from(whole_from_us))
        while self.at_us >= whole_from_us and (tick := self._peek()) is not None and tick.at_us <= at_us:
            self.step()
        if not self.at_us:
            self.step()

    def seek_end(self) -> None:
        self.seek(FOREVER_US)

    def seek_step(self, step: int) -> None:
        """Stand on the first tick at which the job had made this many steps."""
        low_us, high_us = self.archive.bounds() or (0, 0)
        while high_us - low_us > _NEAR_US:
            middle_us = (low_us + high_us) // 2
            if _steps(self.archive.model_before(middle_us, with_incidents=False)) < step:
                low_us = middle_us
            else:
                high_us = middle_us
        self._stand(self.archive.model_before(low_us))
        while _steps(self.model) < step and self.step():
            pass

    def step(self) -> bool:
        """Go on by one tick, or in thinned time by one summary. False at the end."""
        if self.at_us < self.archive.whole_from_us():
            self._stand(self._first_summary_from(self.at_us + 1))
            return True
        tick = self._peek()
        if tick is not None:
            self.model.apply(tick)
            self._next = None
        return tick is not None

    def _stand(self, model: Model) -> None:
        self.model, self._ticks, self._next = model, iter(()), None

    def _first_summary_from(self, from_us: int) -> Model:
        low_us, high_us = from_us, (self.archive.bounds() or (0, from_us))[1]
        while high_us - low_us > 500_000:
            middle_us = (low_us + high_us) // 2
            found_us = self.archive.model_before(middle_us, with_incidents=False).state.at_us
            low_us, high_us = (low_us, found_us) if found_us >= from_us else (middle_us, high_us)
        model = self.archive.model_before(high_us)
        model.state.at_us = max(model.state.at_us, from_us)  # every later summary is damaged
        return model

    def _peek(self) -> Tick | None:
        if self._next is None:
            self._next = next(self._ticks, None)
        if self._next is None:  # the recording may have grown
            self._ticks = self.archive.ticks(self.at_us)
            self._next = next(self._ticks, None)
        return self._next


def _steps(model: Model) -> int:
    return max((rank.steps or rank.batches for rank in model.state.ranks.values()), default=0)
