"""One node's part of one attempt."""

from collections.abc import Callable, Iterator
from pathlib import Path

from ..job.model import Model
from ..job.time_series import Outline
from ..recording.reader import Recording
from ..wire.samples import Tick
from .archive import Archive, Feed, IncidentTime, PlainFeed
from .summaries import Summaries, unpack_state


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
        start = self._summaries.start_for(at_us, self.whole_from_us(), unpack_state, lambda state: state)
        past = self._summaries.incidents(start[0]) if start and with_incidents else ()
        return PlainFeed(Model(start and start[1], past), self.ticks)

    def outline_before(self, at_us: int) -> Outline | None:
        return self._summaries.latest(at_us, Outline)

    def whole_from_us(self) -> int:
        return self._recording.thinned_until_us(*self._key) or 0

    def incident_times(self) -> list[IncidentTime]:
        return self._summaries.incident_times()

    def is_abandoned(self, age_us: int) -> bool:
        return self._recording.is_abandoned(*self._key, age_us / 1e6)

    def successor(self) -> Archive | None:
        return self._successor()


def open_node(folder: Path, node: str, least_attempt: int) -> Recorded | None:
    """The node's latest attempt, as its own collector saw it. Raises UserError."""
    recording = Recording(folder)
    attempts = [
        attempt for attempt in recording.attempts() if attempt >= least_attempt and node in recording.nodes(attempt)
    ]
    return Recorded(recording, attempts[-1], node) if attempts else None
