"""A rank's time by phase since its first batch or forward. It is kept in the ring's slot, in the collector's view."""

from __future__ import annotations

import struct
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, Protocol

from ..wire import ring
from ..wire.codes import BACKWARD, BLOCKED, COMPUTE_PHASES, FORWARD, GPU_WORK, HOST, OPTIMIZER, PAUSE_FLOOR_US, PHASES
from ..wire.ring import (
    GROUP,
    LAST_STAMP,
    LOADER,
    MESSAGE,
    NBYTES,
    NUMBER,
    OP,
    PHASE,
    SEQ,
    SINCE_NS,
    TOTALS_NS,
    WORKER_ID,
)
from . import guard

SyncFields = tuple[int, int, int, int, int]  # group, seq, op, nbytes, message
NO_SYNC: SyncFields = (0, 0, 0, 0, 0)
Site = tuple[str, int, str]  # file, line, function
Close = bytes  # the part of a record before its totals, as it was when the host ended the span
Tell = Callable[[Any, int, int], None]  # hears what a note is about, the phase and the time at which it was reached

_PAUSE_NS = 1000 * PAUSE_FLOOR_US
# A call that takes longer has waited for peers, as NCCL's do to connect. A garbage collection within one is shorter.
_ENQUEUE_NS = 2_000_000_000
_CAPACITY = ring.RANK.capacity
_pack_head, _pack_tail = (struct.Struct(f"={count}q").pack for count in (GROUP - ring.STEPS, TOTALS_NS - GROUP))
_pack_counts = struct.Struct(f"={GROUP - ring.STEPS}q").pack_into


class Clock(Protocol):
    """A device that runs behind the host. Without one, the host's own time counts."""

    name: str
    only_enqueued: bool  # the call that the next mark ends did not wait on the host
    shares_marks: bool  # the model is called so quickly that several calls are timed as one

    def mark(self, phase: int, host_ns: int, close: Close | None, /) -> None:
        """The time since the last mark was spent in `phase`. Tell the timer once the device is past it."""

    def note(self, tell: Tell, about: object, /) -> bool:
        """As `Timer.when_reached`."""


class Timer:
    """A step passes through `switch` a dozen times, with cold caches, so each line there has a measurable cost."""

    def reset_timer(self) -> None:
        self.clock: Clock | None = None
        self.started = False
        self.phase = HOST
        self.steps = 0
        self.batches = 0
        self.flags = 0
        self.items = self.inferences = 0  # in the span that is open
        self.sync = NO_SYNC  # the latest that it entered
        self.site: Site | None = None  # on CUDA, the line that called it
        self.launches_block = False  # a debugging switch makes the host wait in each collective's call
        self.through_ns = 0  # the host time that the totals reach

    def open_timer(self, writer: ring.RingWriter) -> None:
        self._map, self._slot = writer.map, writer.slot_array()
        self._record = self._slot[ring.STEPS : LAST_STAMP]
        self._totals_ns = memoryview(bytearray(8 * PHASES)).cast("q")  # start-up is no part of the breakdown
        self.set_source(-1, -1)
        self._slot[NUMBER] = self._number = 1
        self.switch(HOST)
        self._slot[ring.STAMP] = self._slot[LAST_STAMP] = 1

    def start_timer(self) -> int:
        """Returns the time in collectives until now."""
        waited_ns: int = self._totals_ns[BLOCKED]
        self._slot[ring.BEGAN_NS] = self.through_ns = monotonic_ns()
        self._totals_ns = self._slot[TOTALS_NS:NUMBER]
        self.started = True
        return waited_ns

    def count(self, samples: int, tokens: int) -> None:
        self._slot[ring.SAMPLES] += samples
        self._slot[ring.TOKENS] += tokens

    def count_afresh(self) -> None:
        self._slot[ring.SAMPLES] = self._slot[ring.TOKENS] = 0

    def count_saving(self, for_ns: int) -> None:
        self._slot[ring.SAVED_NS] += for_ns

    def switch(self, phase: int) -> None:
        if self.clock is not None:
            self._mark(self.clock, phase, None)
            return
        self._slot[SINCE_NS] = now_ns = monotonic_ns()
        self._totals_ns[self.phase] += now_ns - self.through_ns
        self.through_ns = now_ns
        self._slot[PHASE] = self.phase = phase

    def resume(self, phase: int) -> None:
        """Like `switch`, but a pause that ends here gets a span of its own, so that pauses can be counted."""
        if self.phase == HOST and monotonic_ns() - self._slot[SINCE_NS] > _PAUSE_NS:
            self.end_span(phase)
        else:
            self.switch(phase)

    def end_span(self, phase: int, synced: int = 0) -> None:
        """Enter `phase`, and put what came before on record.

        If it ended in the latest sync, `synced` is 1 for a wait, or else LAUNCH or JOINED.
        """
        _pack_counts(self._record, 0, self.steps, self.batches, self.flags, synced, self.items, self.inferences)
        self.items = self.inferences = 0
        if self.clock is not None:
            self._mark(self.clock, phase, self._slot[ring.STEPS : TOTALS_NS].tobytes())
            return
        self.switch(phase)
        if self.started:
            self._append(self._record)

    def note_enqueued(self) -> None:
        """The collective's call that is about to end left all waiting to the device."""
        if self.clock is not None and not self.launches_block:
            self.clock.only_enqueued = monotonic_ns() - self._slot[SINCE_NS] < _ENQUEUE_NS

    def leave_out(self) -> None:
        """The time since the last change of phase was the probe's own, and goes into no part of the job's."""
        if self.clock is None and self.started:
            now_ns = monotonic_ns()
            self._slot[ring.BEGAN_NS] += now_ns - self.through_ns
            self._slot[SINCE_NS] = self.through_ns = now_ns

    def when_reached(self, tell: Tell, about: object) -> bool:
        """Call `tell` once the device has come as far as the host is now. False if that cannot be known."""
        if self.clock is not None:
            return self.clock.note(tell, about)
        tell(about, self.phase, monotonic_ns())
        return True

    def computed_ns(self, phase: int, at_ns: int) -> int:
        """For a `Tell`: all the compute until then."""
        totals_ns = self._totals_ns
        open_ns = at_ns - self.through_ns if phase in COMPUTE_PHASES else 0
        return totals_ns[FORWARD] + totals_ns[BACKWARD] + totals_ns[OPTIMIZER] + totals_ns[GPU_WORK] + open_ns

    @property
    def began_ns(self) -> int:
        return self._slot[ring.BEGAN_NS]

    def set_source(self, loader: int, worker: int) -> None:
        """Where the next batch is to come from."""
        self._slot[LOADER], self._slot[WORKER_ID] = loader, worker

    def set_sync(self, sync: SyncFields) -> None:
        slot = self._slot
        slot[GROUP], slot[SEQ], slot[OP], slot[NBYTES], slot[MESSAGE] = self.sync = sync

    def counts_now(self) -> bytes:
        """For `close_of`: how a record would begin that ends in a wait now."""
        return _pack_head(self.steps, self.batches, self.flags, 1, 0, 0)

    @staticmethod
    def close_of(counts: bytes, sync: SyncFields) -> Close:
        return counts + _pack_tail(*sync, -1, -1)

    def advance(self, phase: int, until_ns: int, close: Close | None) -> None:
        """A device has passed a mark."""
        self._totals_ns[phase] += until_ns - self.through_ns
        self.through_ns = until_ns
        if close is not None:
            self._append(close + self._slot[TOTALS_NS:LAST_STAMP])

    def _append(self, record: bytes | memoryview) -> None:
        # Counted first, so that a KeyboardInterrupt here costs one record and leaves the rest in their places.
        self._number = number = self._number + 1
        if number % _CAPACITY == 2:
            self._map.seek(ring.RANK.ring_at)
        self._map.write(record)
        self._slot[NUMBER] = number

    def _mark(self, clock: Clock, phase: int, close: Close | None) -> None:
        ended = self.phase
        self._slot[SINCE_NS] = now_ns = monotonic_ns()
        self._slot[PHASE] = self.phase = phase
        try:
            clock.mark(ended, now_ns, close)
        except RuntimeError as error:
            guard.raise_if_theirs(error)
            self.clock = None
            guard.report("the CUDA clock", repr(error))


SWITCHING = (Timer.switch.__code__, Timer._mark.__code__)  # no other change of phase may begin inside these
