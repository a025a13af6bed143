"""Ticks that can be read again from any moment: a recording's, or those made from traces."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol, TypeVar

from msgspec import Struct

from ..model.model import INCIDENTS_KEPT, Model
from ..model.state import Incident, State
from ..recording.codec import Damaged, unpack
from ..recording.reader import Recording
from ..wire.errors import UserError
from ..wire.samples import Tick

T = TypeVar("T")
FOREVER_US = 1 << 62


class Mark(Struct, frozen=True, order=True):
    """When an incident was: all that a timeline needs of it."""

    at_us: int
    for_us: int


class Archive(Protocol):
    @property
    def notices(self) -> list[str]: ...

    def bounds(self) -> tuple[int, int] | None: ...

    def ticks(self, after_us: int) -> Iterator[Tick]:
        """In order, up to the latest that exists as it is called."""

    def model_before(self, at_us: int, with_incidents: bool = True) -> Model:
        """A model that stands at `at_us` or earlier."""

    def whole_from_us(self) -> int:
        """Ticks up to this time have been thinned away, and only summaries tell of them."""

    def marks(self) -> list[Mark]: ...


class Imported:
    """Ticks held in memory."""

    def __init__(self, ticks: list[Tick]) -> None:
        self.notices: list[str] = []
        self._ticks = ticks

    def bounds(self) -> tuple[int, int] | None:
        return (self._ticks[0].at_us, self._ticks[-1].at_us) if self._ticks else None

    def ticks(self, after_us: int) -> Iterator[Tick]:
        return (tick for tick in self._ticks if tick.at_us > after_us)

    def model_before(self, at_us: int, with_incidents: bool = True) -> Model:
        return Model()

    def whole_from_us(self) -> int:
        return 0

    def marks(self) -> list[Mark]:
        return []


class Recorded:
    """One node's part of one attempt."""

    def __init__(self, recording: Recording, attempt: int, node: str) -> None:
        self._recording = recording
        self._key = (attempt, node)
        self._decoded: dict[int, list[Incident]] = {}  # by their summary's time
        self._marks: dict[int, list[Mark]] = {}

    @property
    def notices(self) -> list[str]:
        return self._recording.notices

    def bounds(self) -> tuple[int, int] | None:
        self._recording.refresh()
        return self._recording.bounds(*self._key)

    def ticks(self, after_us: int) -> Iterator[Tick]:
        self._recording.refresh()
        return self._recording.ticks(*self._key, after_us)

    def model_before(self, at_us: int, with_incidents: bool = True) -> Model:
        while (summary := self._recording.summary(*self._key, at_us)) is not None:
            try:
                state = unpack(summary[1], State)
            except Damaged:
                at_us = summary[0] - 1
            else:
                return Model(state, self._incidents(summary[0]) if with_incidents else ())
        return Model()

    def whole_from_us(self) -> int:
        return self._recording.thinned_until_us(*self._key) or 0

    def marks(self) -> list[Mark]:
        for at_us, blob in self._recording.incidents(*self._key):
            if at_us not in self._marks:
                self._marks[at_us] = _unpack_list(blob, list[Mark])
        return [mark for marks in self._marks.values() for mark in marks]

    def all_incidents(self) -> Iterator[Incident]:
        for _, blob in self._recording.incidents(*self._key):
            yield from _unpack_list(blob, list[Incident])

    def _incidents(self, until_us: int) -> list[Incident]:
        blobs = self._recording.incidents(*self._key)
        decoded: dict[int, list[Incident]] = {}
        count = 0
        for at_us, blob in reversed(blobs[: bisect_right(blobs, until_us, key=lambda each: each[0])]):
            if count >= INCIDENTS_KEPT:
                break
            decoded[at_us] = self._decoded.get(at_us) or _unpack_list(blob, list[Incident])
            count += len(decoded[at_us])
        self._decoded = {**self._decoded, **decoded} if len(self._decoded) < 2 * INCIDENTS_KEPT else decoded
        return [each for batch in reversed(decoded.values()) for each in batch]


def _unpack_list(blob: bytes, kind: type[list[T]]) -> list[T]:
    try:
        return unpack(blob, kind)
    except Damaged:
        return []


def open_recording(folder: Path, attempt: int | None = None) -> Archive:
    """The latest attempt, unless another is named."""
    recording = Recording(folder)
    attempts = recording.attempts()
    if not attempts:
        raise UserError(f"{folder} holds no samples yet. If the job is starting, try again in a moment.")
    if attempt is not None and attempt not in attempts:
        raise UserError(f"{folder} has no attempt {attempt}. It has: {', '.join(map(str, attempts))}.")
    attempt = attempts[-1] if attempt is None else attempt
    return Recorded(recording, attempt, recording.nodes(attempt)[0])
