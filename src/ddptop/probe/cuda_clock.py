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

from .clock import Close, Ledger

MAX_PENDING = 4096
_ALLOCATOR_EVERY_NS = 1_000_000_000


class Capture:
    """Whether any thread is capturing a CUDA graph, which an event query from anywhere would break."""

    depth = 0


class CudaClock:
    name = "cuda"

    def __init__(self, ledger: Ledger, device: Any, thread: int) -> None:
        """`device` holds a tensor of the job's, so its context exists already."""
        self.devices = [device]
        self.allocator_mb: list[tuple[int, int]] = []
        self._ledger = ledger
        self._thread = thread
        self._stream = torch.cuda.current_stream(device)
        self._pending: deque[tuple[Any, int, int, Close | None]] = deque()
        self._free: list[Any] = []
        self._last: Any = None
        self._allocator_due_ns = 0

    def follow_stream(self) -> None:
        """Take the current stream as the training stream. Side streams hide their work behind it."""
        if not _capturing():
            self._stream = torch.cuda.current_stream(self.devices[0])

    def mark(self, phase: int, host_ns: int, close: Close | None) -> None:
        if _capturing():
            return
        if len(self._pending) < MAX_PENDING:
            event = self._free.pop() if self._free else torch.cuda.Event(enable_timing=True)
            event.record(self._stream)
            self._pending.append((event, phase, host_ns, close))
        # The end of backward is marked from autograd's thread, which only records.
        if (close is not None or len(self._pending) > 32) and get_ident() == self._thread:
            self.read()
            if host_ns > self._allocator_due_ns:
                self._allocator_due_ns = host_ns + _ALLOCATOR_EVERY_NS
                self.allocator_mb = [_allocator_mb(device) for device in self.devices]

    def read(self) -> None:
        """Give the ledger every mark that the device has passed."""
        ledger, pending = self._ledger, self._pending
        while pending and not _capturing() and pending[0][0].query():
            event, phase, host_ns, close = pending.popleft()
            reached_ns = host_ns
            if self._last is not None:
                reached_ns = ledger.through_ns + int(self._last.elapsed_time(event) * 1e6)
                self._free.append(self._last)
            # The device passed the event after it was recorded and before now, which bounds any drift.
            ledger.advance(phase, max(min(reached_ns, monotonic_ns()), host_ns, ledger.through_ns), close)
            self._last = event


def _capturing() -> bool:
    return bool(Capture.depth or torch.cuda.is_current_stream_capturing())


def _allocator_mb(device: Any) -> tuple[int, int]:
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    return stats["allocated_bytes"]["all"]["current"] >> 20, stats["reserved_bytes"]["all"]["current"] >> 20
