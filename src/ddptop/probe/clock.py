"""The clock interface, and the host's clock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from ..wire.ring import BEGAN_NS, LAST_STAMP, RANK, RANK_RECORD_OF_BYTES, TOTALS_NS, WRITTEN, RingWriter

_RING_AT, _CAPACITY, _RECORD_SIZE = RANK.ring_at, RANK.capacity, RANK.record.size
_pack_record = RANK_RECORD_OF_BYTES.pack_into

# What ends a span: steps, batches, flags, group, seq, op, nbytes, loader, worker, items.
Close = tuple[int, int, int, int, int, int, int, int, int, int]


class Ledger:
    """Time by phase since the rank's first batch or forward. It is kept in the ring's slot, in the collector's view."""

    __slots__ = ("_map", "_slot", "_totals_ns", "_written", "through_ns")

    def __init__(self, writer: RingWriter) -> None:
        self._map = writer.map
        self._slot = writer.slot_array()
        self._totals_ns = self._slot[TOTALS_NS:LAST_STAMP]
        self._written = 0
        self.through_ns = 0  # the host time that the totals reach; 0 before they begin

    def begin(self, host_ns: int) -> None:
        self._slot[BEGAN_NS] = self.through_ns = host_ns

    def advance(self, phase: int, until_ns: int, close: Close | None) -> None:
        self._totals_ns[phase] += until_ns - self.through_ns
        self.through_ns = until_ns
        if close is not None:
            at = _RING_AT + self._written % _CAPACITY * _RECORD_SIZE
            self._written = number = self._written + 1
            _pack_record(self._map, at, number, *close, self._totals_ns.tobytes(), number)
            self._slot[WRITTEN] = number


class Clock(Protocol):
    name: str

    def mark(self, phase: int, host_ns: int, close: Close | None, /) -> None:
        """The time since the last mark was spent in `phase`. Tell the ledger, now or later."""


class UnstartedClock:
    """Start-up, before the first batch or forward, is no part of the breakdown."""

    name = "host"

    def mark(self, phase: int, host_ns: int, close: Close | None) -> None:
        pass


class HostClock:
    name = "host"

    def __init__(self, ledger: Ledger) -> None:
        self.mark: Callable[[int, int, Close | None], None] = ledger.advance
