"""Reads one node of a recording for a merge: its digests wherever it has left them, and otherwise its ticks."""

import time
from collections.abc import Iterator

from ..recording.codec import Damaged
from ..recording.track import Track
from ..wire.debug import dropped
from .merge import Sample, unpack_digest

_OVERDUE_US = 3_000_000  # a digest is written right after its last tick
_SILENT_S = 4


class NodeSamples:
    def __init__(self, track: Track) -> None:
        self._track = track
        self._is_other_version = False
        self._digested_us = -1  # the latest digest that it gave
        self._heard = -float("inf")

    def after(self, after_us: int) -> Iterator[Sample]:
        """As far as the recording goes now."""
        while not self._is_other_version:
            until_us = None
            for chunk in self._track.digests(after_us):
                if chunk.first_us != after_us:  # it is not the next
                    until_us = chunk.first_us if chunk.first_us > after_us else chunk.last_us
                    break
                try:
                    digest = unpack_digest(chunk.payload)
                except Damaged:
                    dropped()
                    self._is_other_version = True
                    break
                self._digested_us = after_us = chunk.last_us
                self._heard = float("inf") if digest.end else time.monotonic()
                yield digest
            if until_us is None:
                break
            for tick in self._track.ticks(after_us):
                if tick.at_us > until_us:
                    break
                yield tick
            after_us = until_us
        if self._is_other_version or after_us != self._digested_us or self._have_digests_stopped():
            yield from self._track.ticks(after_us)

    def _have_digests_stopped(self) -> bool:
        if time.monotonic() - self._heard < _SILENT_S:
            return False
        self._heard = time.monotonic()
        self._track.refresh()
        return (bounds := self._track.bounds()) is not None and bounds[1] > self._digested_us + _OVERDUE_US
