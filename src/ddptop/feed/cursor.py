"""A position in an archive, and the model as it stood there."""

import time
from collections.abc import Iterator
from dataclasses import replace

from ..job.model import Model
from ..job.snapshot import STALE_US, Snapshot
from ..wire.samples import Tick
from .archive import FOREVER_US, Archive, Feed, PlainFeed

_NEAR_US = 15_000_000  # playing this far is quicker than starting from a summary
_GUESSES = 6
_GROWTH_S = 2.5  # a writer adds a tick each second
_FOLLOW_S = 5  # a reader that cannot keep up must still show how far it has come
_SKEW_US = 3_600_000_000  # a recording that seems older than this is old, whatever the clocks


class Cursor:
    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self._feed: Feed = PlainFeed(Model(), lambda after_us: iter(()))
        self._placed = False
        self._whole_from_us = 0
        self._grew: tuple[int, float] | None = None  # the latest tick that was seen to arrive, and when

    @property
    def model(self) -> Model:
        return self._feed.model

    @property
    def at_us(self) -> int:
        return self.model.state.at_us

    def snapshot(self) -> Snapshot:
        """At the end of a recording that was never closed, the data is as old as it is."""
        age_us = self._age_us()
        is_open_end = self._feed.next_us() is None and not self.model.state.ended
        snapshot = self.model.snapshot(self.at_us + age_us if is_open_end and age_us > STALE_US else None)
        cut_short = is_open_end and snapshot.job.can.see_inside and self.archive.is_abandoned(age_us)
        return replace(snapshot, cut_short=True) if cut_short else snapshot

    def seek(self, at_us: int) -> None:
        """Stand on the last tick at or before this time, or on the first if there is none."""
        self._whole_from_us = whole_from_us = self.archive.whole_from_us()
        if not (self.at_us and whole_from_us <= self.at_us <= at_us < self.at_us + _NEAR_US):
            self._stand(self.archive.feed_before(at_us))
        if self.at_us < whole_from_us <= at_us:
            self._stand(self._first_summary_from(whole_from_us))
        while self.at_us >= whole_from_us and (next_us := self._feed.next_us()) is not None and next_us <= at_us:
            self.step()
        if not self.at_us:
            self.step()

    def seek_end(self) -> None:
        self.seek(FOREVER_US)

    def seek_step(self, step: int) -> None:
        """Stand on the first tick at which the job had made this many steps."""
        low_us, high_us = self.archive.bounds() or (0, 0)
        known = (self.at_us, _steps(self.model))
        first_us, guesses = low_us, _GUESSES
        while high_us - low_us > _NEAR_US:
            middle_us = (low_us + high_us) // 2
            if guesses and known[1]:  # most jobs keep a steady pace, which finds the place in a few looks
                guesses -= 1
                likely_us = first_us + (known[0] - first_us) * step // known[1]
                middle_us = min(max(likely_us, low_us + _NEAR_US), high_us - _NEAR_US)
            model = self.archive.feed_before(middle_us, with_incidents=False).model
            known = (model.state.at_us, _steps(model))
            low_us, high_us = (middle_us, high_us) if known[1] < step else (low_us, middle_us)
        self._stand(self.archive.feed_before(low_us))
        while (not self.at_us or _steps(self.model) < step) and self.step():
            pass

    def step(self) -> bool:
        """Go on by one tick, or in thinned time by one summary. False at the end."""
        if not self._placed:
            self._stand(self.archive.feed_before(0))
        if self.at_us < self._whole_from_us:
            self._stand(self._first_summary_from(self.at_us + 1))
            return True
        if self._feed.next_us() is None:
            return False
        self._feed.step()
        return True

    def follow(self) -> bool:
        """From the end, go on to the new end. Whether the archive had grown."""
        if (successor := self.archive.successor()) is not None:
            self.archive = successor
            self._stand(successor.feed_before(FOREVER_US))
            self.seek_end()
        elif not self.step():
            return False
        deadline = time.monotonic() + _FOLLOW_S
        while time.monotonic() < deadline and self.step():
            pass
        self._grew = (self.at_us, time.monotonic())
        return True

    def await_growth(self) -> None:
        """A recording that seems abandoned may only come from a clock that is minutes behind this one."""
        deadline = time.monotonic() + _GROWTH_S
        while STALE_US < self._age_us() < _SKEW_US and time.monotonic() < deadline:
            if all(node.end for node in self.model.state.nodes.values()) or self.follow():
                return
            time.sleep(0.2)

    def use_ticks(self) -> None:
        """Until the next seek, the model sees every span."""
        self._feed.use_ticks()

    def rest(self) -> Iterator[Tick]:
        """The ticks from here on, each of which the caller must apply to the model."""
        self.use_ticks()
        while self._feed.next_us() is not None:
            yield self._feed.pop()

    def rewind(self) -> None:
        """Stand before the first tick that has not been thinned away."""
        self._stand(self.archive.feed_before(0))
        if self._whole_from_us:
            self.seek(self._whole_from_us)

    def overview(self, count: int) -> Iterator[Snapshot]:
        """Up to so many moments before this one. Where they are far apart, summaries spare the ticks between."""
        first_us, last_us, cursor = self.model.state.first_us, self.at_us, Cursor(self.archive)
        gap_us = max(_NEAR_US if self.archive.whole_from_us() else 1_000_000, (last_us - first_us) // count)
        seen_us = 0
        for at_us in range(first_us, last_us, gap_us):
            if gap_us < _NEAR_US:
                cursor.seek(at_us)
            model = cursor.model if gap_us < _NEAR_US else self.archive.feed_before(at_us).model
            if model.state.at_us > seen_us:
                seen_us = model.state.at_us
                yield model.snapshot()

    def _age_us(self) -> int:
        if self._grew is not None and self._grew[0] == self.at_us:
            return int((time.monotonic() - self._grew[1]) * 1e6)
        return time.time_ns() // 1000 - self.at_us

    def _stand(self, feed: Feed) -> None:
        self._feed, self._placed, self._whole_from_us = feed, True, self.archive.whole_from_us()

    def _first_summary_from(self, from_us: int) -> Feed:
        low_us, high_us = from_us, (self.archive.bounds() or (0, from_us))[1]
        while high_us - low_us > 500_000:
            middle_us = (low_us + high_us) // 2
            found_us = self.archive.feed_before(middle_us, with_incidents=False).model.state.at_us
            low_us, high_us = (low_us, found_us) if found_us >= from_us else (middle_us, high_us)
        feed = self.archive.feed_before(high_us)
        if feed.model.state.at_us < from_us:  # every later summary is damaged
            feed.model.state.at_us = max(from_us, self._whole_from_us)
        return feed


def _steps(model: Model) -> int:
    return max((rank.steps or rank.batches for rank in model.state.ranks.values()), default=0)
