"""The states and incidents that one writer left in a recording, decoded."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import TypeVar

from ..model.incidents import KEPT
from ..model.state import Incident
from ..recording.codec import Damaged, unpack
from ..recording.reader import Recording
from ..wire.debug import dropped
from .archive import Mark

T = TypeVar("T")


class Summaries:
    def __init__(self, recording: Recording, attempt: int, node: str) -> None:
        self._recording = recording
        self._key = (attempt, node)
        self._decoded: dict[int, list[Incident]] = {}  # by their summary's time
        self._marks: dict[int, list[Mark]] = {}

    def before(self, at_us: int, kind: type[T]) -> Iterator[tuple[int, T]]:
        """Those at or before this time that can be decoded, the latest first."""
        while (summary := self._recording.summary(*self._key, at_us)) is not None:
            at_us = summary[0] - 1
            try:
                yield summary[0], unpack(summary[1], kind)
            except Damaged:
                dropped()
                continue

    def marks(self) -> list[Mark]:
        for at_us, blob in self._recording.incidents(*self._key):
            if at_us not in self._marks:
                self._marks[at_us] = _unpack_list(blob, list[Mark])
        return [mark for marks in self._marks.values() for mark in marks]

    def incidents(self, until_us: int) -> list[Incident]:
        """As many of the latest as a model keeps."""
        blobs = self._recording.incidents(*self._key)
        decoded: dict[int, list[Incident]] = {}
        count = 0
        for at_us, blob in reversed(blobs[: bisect_right(blobs, until_us, key=lambda each: each[0])]):
            if count >= KEPT:
                break
            decoded[at_us] = self._decoded.get(at_us) or _unpack_list(blob, list[Incident])
            count += len(decoded[at_us])
        self._decoded = {**self._decoded, **decoded} if len(self._decoded) < 2 * KEPT else decoded
        return [each for batch in reversed(decoded.values()) for each in batch]


def _unpack_list(blob: bytes, kind: type[list[T]]) -> list[T]:
    try:
        return unpack(blob, kind)
    except Damaged:
        dropped()
        return []
