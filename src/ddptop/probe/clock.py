"""The clock interface, and the host's clock."""

from __future__ import annotations

from typing import Protocol

from ..wire.codes import PHASES
from ..wire.ring import RingWriter

# What ends a span: steps, batches, flags, group, seq, op, nbytes, loader, worker, items.
Close = tuple[int, int, int, int, int, int, int, int, int, int]


class Ledger:
    """Time by phase since the rank's first batch or forward."""

    __slots__ = ("ring", "through_ns", "totals_ns")

    def __init__(self, ring: RingWriter) -> None:
        self.ring = ring
        self.totals_ns = [0] * PHASES
        self.through_ns = 0  # the host time that the totals reach; 0 before they begin

    def advance(self, phase: int, until_ns: int, close: Close | None) -> None:
        self.totals_ns[phase] += until_ns - self.through_ns
        self.through_ns = until_ns
        if close is not None:
            self.ring.append(*close, *self.totals_ns)


class Clock(Protocol):
    name: str

    def mark(self, phase: int, host_ns: int, close: Close | None) -> None:
        """The time since the last mark was spent in `phase`. Tell the ledger, now or later."""


class UnstartedClock:
    """Start-up, before the first batch or forward, is no part of the breakdown."""

    name = "host"

    def mark(self, phase: int, host_ns: int, close: Close | None) -> None:
        pass


class HostClock:
    name = "host"

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def mark(self, phase: int, host_ns: int, close: Close | None) -> None:
        self._ledger.advance(phase, host_ns, close)
