"""The clock of a CUDA stream.

The host runs ahead of the device, so each mark records an event on the training stream, and the
ledger hears of it when a later mark finds the event finished. Nothing here waits for the device.
"""

from __future__ import annotations

from collections import deque
from threading import get_ident
from time import monotonic_ns
from typing import Any

import torch

from ..wire.codes import HOST
from .ledger import Close, Ledger

MAX_PENDING = 4096
_READ_AT_PENDING = 32
_ALLOCATOR_EVERY_NS = 1_000_000_000

# Destroying an event in a forked child aborts it, so no clock is ever let go: not even by a DataLoader worker.
_immortal: list[CudaClock] = []


class Capture:
    """Whether any thread is capturing a CUDA graph, which an event query from anywhere would break."""

    depth = 0


class CudaClock:
    name = "cuda"

    def __init__(self, ledger: Ledger, device: Any, thread: int) -> None:
        """`device` holds a tensor of the job's, so its context exists already."""
        self.devices = [device]
        self.allocator_mb: list[tuple[int, int]] = []
        self.stream = torch.cuda.current_stream(device)
        self.thread = thread
        self._ledger = ledger
        self._pending: deque[tuple[Any, int, int, Close | None]] = deque()
        self._free: list[Any] = []
        self._last: Any = None
        self._last_ns = 0  # when the device passed it, by the host's clock
        self._allocator_due_ns = 0
        _immortal.append(self)

    def follow_stream(self) -> None:
        """Take the current stream as the training stream. Side streams hide their work behind it."""
        if not capturing():
            self.stream = torch.cuda.current_stream(self.devices[0])

    def mark(self, phase: int, host_ns: int, close: Close | None) -> None:
        if capturing():
            return
        pending = self._pending
        if len(pending) < MAX_PENDING:
            event = self._free.pop() if self._free else torch.cuda.Event(enable_timing=True)
            event.record(self.stream)
            pending.append((event, phase, host_ns, close))
        # Reading as the host's own code ends puts the last step on record before the next can stall.
        due = close is not None or phase == HOST or len(pending) > _READ_AT_PENDING
        if due and get_ident() == self.thread:  # autograd's thread, which marks inside backward, only records
            self.read()
            if host_ns > self._allocator_due_ns:
                self._allocator_due_ns = host_ns + _ALLOCATOR_EVERY_NS
                self.allocator_mb = _allocator_mb(self.devices)

    def read(self) -> bool:
        """Give the ledger every mark that the device has passed. True if it has passed them all."""
        ledger, pending = self._ledger, self._pending
        while pending and not Capture.depth and pending[0][0].query():
            event, phase, host_ns, close = pending.popleft()
            reached_ns = host_ns
            if self._last is not None:
                reached_ns = self._last_ns + int(self._last.elapsed_time(event) * 1e6)
                self._free.append(self._last)
            # The device passed the event after it was recorded and before now, which bounds any drift.
            self._last, self._last_ns = event, max(min(reached_ns, monotonic_ns()), host_ns)
            # An event on another stream can be passed before its predecessor.
            ledger.advance(phase, max(self._last_ns, ledger.through_ns), close)
        return not pending


def capturing() -> bool:
    return bool(Capture.depth or torch.cuda.is_current_stream_capturing())


def _allocator_mb(devices: list[Any]) -> list[tuple[int, int]]:
    try:
        every = [torch.cuda.memory_stats_as_nested_dict(device) for device in devices]
        return [
            (stats["allocated_bytes"]["all"]["current"] >> 20, stats["reserved_bytes"]["all"]["current"] >> 20)
            for stats in every
        ]
    except (RuntimeError, KeyError):  # a pluggable allocator keeps no statistics
        return []
