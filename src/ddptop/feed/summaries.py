"""Reads summaries: a model's state where its cache is of this version, and otherwise its totals."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from ..job.earlier_totals import AnyTotals, converted
from ..job.incidents import KEPT
from ..job.state import CACHE_VERSION, State, from_totals
from ..job.totals import Incident
from ..recording import format_1
from ..recording.codec import MAX_SUMMARY_BYTES, Damaged, decode, encode, unpack
from ..recording.reader import Recording
from ..recording.remasking import remasked
from ..wire.debug import dropped, ignoring
from .archive import IncidentTime

T = TypeVar("T")

_REBUILT_US = 300_000_000  # of ticks are folded afresh, where a summary has no cache of this version


class _Versioned(msgspec.Struct):
    cache: int | None = None  # format 1 has none


def unpack_state(packed: bytes) -> State:
    return decode_state(unpack(packed, msgspec.Raw, MAX_SUMMARY_BYTES))


def decode_state(data: msgspec.Raw) -> State:
    """Its `cache` is 0 if only the totals could be used. Raises Damaged."""
    version = decode(data, _Versioned).cache
    if version == CACHE_VERSION:
        return decode(data, State)
    totals = decode(data if version else encode(format_1.totals(decode(data, dict[str, Any]))), AnyTotals)
    return from_totals(converted(remasked(totals, AnyTotals)))


class Summaries:
    """Those that one writer left in a recording."""

    def __init__(self, recording: Recording, attempt: int, node: str) -> None:
        self._recording = recording
        self._key = (attempt, node)
        self._decoded: dict[int, list[Incident]] = {}  # by their summary's time
        self._incident_times: dict[int, list[IncidentTime]] = {}

    def before(self, at_us: int, read: Callable[[bytes], T]) -> Iterator[tuple[int, T]]:
        """Those at or before this time that can be read, the latest first."""
        while (summary := self._recording.summary(*self._key, at_us)) is not None:
            at_us = summary[0] - 1
            try:
                yield summary[0], read(summary[1])
            except Damaged:
                dropped()
                continue

    def latest(self, at_us: int, kind: type[T]) -> T | None:
        """Only the fields that this type has."""
        with ignoring(Damaged):
            if (summary := self._recording.summary(*self._key, at_us)) is not None:
                return unpack(summary[1], kind, MAX_SUMMARY_BYTES)
        return None

    def start_for(
        self, at_us: int, thinned_us: int, read: Callable[[bytes], T], state_of: Callable[[T], State]
    ) -> tuple[int, T] | None:
        """The one to fold ticks from, to reach this time. None if that is best done from the first tick."""
        chosen, latest_us = None, 0
        for found_us, summary in self.before(at_us, read):
            if chosen is not None and found_us < thinned_us:
                break
            chosen, latest_us = (found_us, summary), latest_us or found_us
            if state_of(summary).cache or found_us <= latest_us - _REBUILT_US:
                return chosen
        return chosen if thinned_us else None

    def incident_times(self) -> list[IncidentTime]:
        for at_us, blob in self._recording.incidents(*self._key):
            if at_us not in self._incident_times:
                self._incident_times[at_us] = _unpack_list(blob, list[IncidentTime])
        return [stall for incident_times in self._incident_times.values() for stall in incident_times]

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
        return [incident for batch in reversed(decoded.values()) for incident in batch]


def _unpack_list(blob: bytes, kind: type[list[T]]) -> list[T]:
    try:
        return remasked(unpack(blob, kind), kind)
    except Damaged:
        dropped()
        return []
