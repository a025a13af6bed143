"""Recording from a caller that must never wait for the disk."""

import dataclasses
import threading
import time
from collections import deque
from pathlib import Path

from ..wire.samples import Tick
from ..wire.text import printable
from . import segment
from .codec import MAX_SUMMARY_BYTES, MAX_UNPACKED_BYTES, compress, encode, is_too_large
from .store import Entry, Store

MAX_QUEUED_BYTES = 8 << 20  # about 90 minutes of 8 ranks
STALLED_S = 10.0
RETRY_S = 1.0
_ENTRY_OVERHEAD_BYTES = 256
_MAX_CHORES = 8  # more pile up only if ticks come faster than they can be repacked
# When the queue is full the oldest of the first kind go first, as summaries keep the totals.
_DROP_ORDER = (segment.DIGEST, segment.TICKS, segment.STATE, segment.INCIDENTS)
_AFTER_THEIR_TICK = (segment.DIGEST, segment.STATE)


class Writer:
    """One node's part of a recording. No method waits for the disk, or raises because of it."""

    def __init__(self, folder: Path, node: str, max_bytes: int) -> None:
        self._folder = folder.absolute()
        self._store = Store(self._folder, node, max_bytes)
        self._changed = threading.Condition()
        self._queues: dict[bytes, deque[Entry]] = {kind: deque() for kind in _DROP_ORDER}
        self._queued_bytes = 0
        self._lost = dict.fromkeys(_DROP_ORDER, 0)
        self._loss_cause = ""
        self._error: OSError | None = None
        self._busy_since_s: float | None = None
        self._closing = False
        self._idle = True
        self._attempt = -1
        self._given_us = self._stored_us = -1  # the latest tick's time, before and after `write` mends it
        self._thread = threading.Thread(target=self._run, name="ddptop-recording", daemon=True)
        self._thread.start()

    def write(self, tick: Tick) -> None:
        if tick.attempt != self._attempt:
            self._attempt, self._stored_us = tick.attempt, -1
        # Readers rely on the order of times, so after a clock is set back ticks go 1 µs apart.
        self._given_us, self._stored_us = tick.at_us, max(tick.at_us, self._stored_us + 1)
        data = encode([dataclasses.replace(tick, at_us=self._stored_us)])
        if len(data) > MAX_UNPACKED_BYTES // 2:
            self._lose(segment.TICKS, "a sample was too large to store")
            return
        chunk = segment.Chunk(segment.TICKS, self._stored_us, self._stored_us, compress(data))
        self._enqueue(Entry(tick.attempt, chunk, tick.job.id if tick.job else None))

    def write_digest(self, after_us: int, packed: bytes) -> None:
        """Of the ticks since that one. While their times are being mended, readers do without."""
        if self._stored_us == self._given_us and len(packed) < MAX_UNPACKED_BYTES:
            self._enqueue(Entry(self._attempt, segment.Chunk(segment.DIGEST, after_us, self._stored_us, packed)))

    def write_summary(self, attempt: int, at_us: int, state: bytes, incidents: bytes) -> None:
        at_us = self._stored_us if at_us == self._given_us else max(at_us, 0)
        for kind, payload in ((segment.INCIDENTS, incidents), (segment.STATE, state)):
            if not payload:
                continue
            if not is_too_large(payload, MAX_SUMMARY_BYTES if kind == segment.STATE else MAX_UNPACKED_BYTES):
                self._enqueue(Entry(attempt, segment.Chunk(kind, at_us, at_us, payload)))
            else:
                self._lose(kind, "a summary was too large to store")

    @property
    def problem(self) -> str | None:
        """What is wrong now or, once that has passed, what it cost."""
        with self._changed:
            _, ticks, states, incidents = self._lost.values()
            trouble, cause = self._trouble(), self._loss_cause
        where = printable(str(self._folder))
        counts = {"samples": ticks, "summaries": states, "sets of incidents": incidents}
        lost = ", ".join(f"{count:,} of its {what}" for what, count in counts.items() if count)
        if trouble:
            cost = f"The recording has lost {lost}" if lost else "New samples are waiting in memory"
            return (
                f"Cannot record to {where}: {trouble}. {cost}; the job is not affected. "
                "Recording resumes once that folder can be written: check its disk, quota and permissions."
            )
        if self._store.files_vanished:
            return (
                f"Files of the recording in {where} were deleted, and what they held is lost. "
                "Recording goes on in new ones: leave that folder in place until the job ends."
            )
        if lost:
            return (
                f"The recording in {where} has lost {lost}: {cause}. "
                "It is being written again; if this happens again, choose another disk with --out."
            )
        return None

    def flush(self, timeout_s: float) -> bool:
        """Waits until all is on disk. For callers that make ticks faster than a job does."""
        with self._changed:
            return self._changed.wait_for(lambda: self._idle, timeout_s)

    def close(self, timeout_s: float) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(timeout_s)
        with self._changed:
            self._drop_all()

    def _trouble(self) -> str | None:
        if self._error:
            return self._error.strerror or str(self._error)
        if self._busy_since_s is not None and time.monotonic() - self._busy_since_s > STALLED_S:
            return "the disk does not answer"
        return None

    def _lose(self, kind: bytes, cause: str) -> None:
        with self._changed:
            self._lost[kind] += 1
            self._loss_cause = cause

    def _enqueue(self, entry: Entry) -> None:
        with self._changed:
            if self._closing:
                return
            self._queues[entry.chunk.kind].append(entry)
            self._queued_bytes += _weight(entry)
            for kind, queue in self._queues.items():
                while self._queued_bytes > MAX_QUEUED_BYTES and len(queue) > 1:
                    self._drop_oldest(kind)
            self._idle = False
            self._changed.notify_all()

    def _drop_oldest(self, kind: bytes) -> None:
        self._queued_bytes -= _weight(self._queues[kind].popleft())
        self._lose(kind, self._trouble() or "the disk did not keep up")

    def _drop_all(self) -> None:
        for kind, queue in self._queues.items():
            while queue:
                self._drop_oldest(kind)

    def _take(self) -> Entry | None:
        """The oldest entry. Of equals the state comes last, as it vouches for the others."""
        with self._changed:
            waiting = [queue for queue in self._queues.values() if queue]
            if not waiting:
                return None
            entry = min(waiting, key=lambda q: (q[0].chunk.last_us, q[0].chunk.kind in _AFTER_THEIR_TICK)).popleft()
            self._queued_bytes -= _weight(entry)
            return entry

    def _run(self) -> None:
        while self._await_work():
            entry = self._take() if self._store.chores < _MAX_CHORES else None
            if entry:
                self._append(entry)
            elif self._store.chores:
                self._store.do_a_little()

    def _await_work(self) -> bool:
        with self._changed:
            self._busy_since_s = None
            while not any(self._queues.values()) and not self._store.chores:
                if self._closing:
                    self._store.finish()
                    if self._store.chores:
                        break
                self._idle = True
                self._changed.notify_all()
                if self._closing:
                    return False
                self._changed.wait()
            self._busy_since_s = time.monotonic()
            return True

    def _append(self, entry: Entry) -> None:
        while True:
            last_try = self._closing
            try:
                self._store.append(entry)
            except OSError as error:
                self._error = error
            else:
                self._error = None
                return
            with self._changed:
                if last_try:  # give up on the rest too, rather than hold up the job's exit
                    self._lose(entry.chunk.kind, self._trouble() or "")
                    self._drop_all()
                    return
                self._changed.wait_for(lambda: self._closing, RETRY_S)


def _weight(entry: Entry) -> int:
    return len(entry.chunk.payload) + _ENTRY_OVERHEAD_BYTES
