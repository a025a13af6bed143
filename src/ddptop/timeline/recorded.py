"""One node's part of one attempt."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from ..model.model import Model
from ..model.state import State
from ..recording.reader import Recording
from ..wire.samples import Tick
from .archive import Archive, Feed, Mark, PlainFeed
from .summaries import Summaries


class Recorded(Archive):
    def __init__(
        self, recording: Recording, attempt: int, node: str, successor: Callable[[], Archive | None] = lambda: None
    ) -> None:
        self._recording = recording
        self._key = (attempt, node)
        self._summaries = Summaries(recording, attempt, node)
        self._successor = successor

    @property
    def notices(self) -> list[str]:
        return self._recording.notices

    def bounds(self) -> tuple[int, int] | None:
        self._recording.refresh()
        return self._recording.bounds(*self._key)

    def ticks(self, after_us: int) -> Iterator[Tick]:
        return self._recording.ticks(*self._key, after_us)

    def feed_before(self, at_us: int, with_incidents: bool = True) -> Feed:
        for found_us, state in self._summaries.before(at_us, State):
            return PlainFeed(Model(state, self._summaries.incidents(found_us) if with_incidents else ()), self.ticks)
        return PlainFeed(Model(), self.ticks)

    def whole_from_us(self) -> int:
        return self._recording.thinned_until_us(*self._key) or 0

    def marks(self) -> list[Mark]:
        return self._summaries.marks()

    def successor(self) -> Archive | None:
        return self._successor()


def open_node(folder: Path, node: str, least_attempt: int) -> Recorded | None:
    """The node's latest attempt, as its own collector saw it. Raises UserError."""
    recording = Recording(folder)
    attempts = [each for each in recording.attempts() if each >= least_attempt and node in recording.nodes(each)]
    return Recorded(recording, attempts[-1], node) if attempts else None
