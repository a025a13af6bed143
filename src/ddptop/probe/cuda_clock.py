"""The clock of a CUDA stream.

The host runs ahead of the device, so each mark records an event on the training stream, and the timer hears of
it once the event has finished. The oldest unfinished mark says where the device is. Nothing here waits for it.
"""

from __future__ import annotations

import _thread
from collections import deque
from threading import get_ident
from time import monotonic_ns
from typing import Any, NamedTuple

import torch

from ..wire.codes import BACKWARD, BLOCKED, COMPUTE_PHASES, FORWARD, GPU_WORK, HOST
from ..wire.debug import dropped
from . import guard, private
from .timer import Close, Site, SyncFields, Tell, Timer

MAX_PENDING = 4096
_MAX_NOTES = 16384  # between two marks
CLOSE_LOOK_NS = 1_000_000  # between looks at a stream that works outside the model's phases
REST_NS = 70_000_000  # between other looks
_READ_AT_PENDING = 32
_ALLOCATOR_EVERY_NS = 1_000_000_000
_CAUGHT_UP_NS = 200_000
_DOUBTFUL_NS = 2_000_000
_MARKS_TO_A_LOSS = 4096
_FIRST_WATCHES, _WATCHES = 16, 64
# Calls of a model that follow each other within the first share one mark for up to the second, once there were so many.
_QUICK_CALL_NS, _SHARED_MARK_NS, _QUICK_MARKS = 400_000, 2_000_000, 16
_LATE_LOOK_NS = 20_000_000  # a look says nothing of what was longer ago than this, unless the work is long

_BEHIND_NS = 300_000  # a device that is later than this at a mark does not keep up with its host
_COUNTED_FOR_NS = 3_000_000  # between two marks, while collectives are only counted
_FADE = 1 / 64

_AROUND_CALLS = (FORWARD, HOST)

_Note = tuple[Any, int, Tell, object]  # its event, when the host passed it, whom to tell and about what
# Its event, the phase that it ends, the phase that counts until the host passed it, when that was, and what it carries.
# Then when the host passed the latest mark that was left out before it, or 0, and the collectives that have no marks.
_Mark = tuple[Any, int, int, int, Close | None, SyncFields, Site | None, list[_Note], int, "_Counted | None"]

# Destroying an event in a forked child aborts it, so no clock is ever let go: not even by a DataLoader worker.
_immortal: list[CudaClock] = []
reading = _thread.allocate_lock()  # held by whichever thread queries events


class Capture:
    """Whether any thread is capturing a CUDA graph, which an event query from anywhere would break."""

    depth = 0


class _Counted:
    """The collectives that the stream has waited for since a mark, with no marks of their own."""

    def __init__(self, counts: bytes) -> None:
        self.counts = counts
        self.syncs: list[SyncFields] = []
        self.latest_ns = 0
        self.held_ns = 0  # for which the stream was still seen at work, long after the host had passed the latest


class Position(NamedTuple):
    """The interval between two marks that the device is in."""

    phase: int
    sync: SyncFields  # the latest collective by then
    site: Site | None  # the line that called it
    busy: bool  # the stream has work
    left_ns: int | None  # when the host left the interval, if it has
    in_model: bool  # its time will count as forward, backward or the optimizer


class CudaClock:
    name = "cuda"

    def __init__(self, timer: Timer, device: Any, thread: int) -> None:
        """`device` holds a tensor of the job's, so its context exists already."""
        self.devices = [device]
        self.allocator_mb: list[tuple[int, int]] = []
        self.stream = torch.cuda.current_stream(device)
        self.thread = thread
        self.frees = self.retries = 0  # of the allocator: blocks that went back to the driver, and second tries
        self.watching = False  # the interval that the host is in deserves close looks
        self.only_enqueued = False
        self.bell = _thread.allocate_lock()  # released as such an interval begins
        self._timer = timer
        self._pending: deque[_Mark] = deque()
        self._notes: list[_Note] = []  # since the last mark; they are read with the next
        self._interval = (timer.phase, timer.sync, timer.site)  # the host's
        self._free: list[Any] = []
        self._last: Any = None
        self._last_ns = 0  # when the device passed it, by the host's clock
        self._last_phase = HOST  # that it ended
        self._last_host_ns = 0  # when the host passed it
        self._working_ns = 0  # when the stream was last seen at work in the host's own time, if it still was
        self._idle_ns = 0  # and when without work
        self._watches: dict[int, int] = {}  # how many more such intervals to watch, by the phase before them
        self._allocator_due_ns = 0
        self._marks = 0  # since backward
        self._losses: set[int] = set()  # after so many, the host's own code has turned out to be the loss
        self._enqueues_in_model = False  # the latest call of a collective did no more
        # An event for each call would slow the host badly, as when it decodes with a small model.
        self.shares_marks = False
        self._quick_marks = 0  # in a row
        self._passed_ns = self._recorded_ns = self._left_out_ns = 0  # the host's latest mark: any, and of each kind
        self.working_ns = 0  # so far: in the model's kernels, well after the host had moved on
        self.estimated_ns = 0  # and in collectives that were only counted
        self._counted: _Counted | None = None
        self._usual_stays_ns: dict[int, float] = {}  # by group, in waits that did not hold the device back
        self._is_behind = False
        self._looked_ns = 0
        self._latest: _Mark | None = None
        self._checked: _Mark | None = None  # the latest mark that it is known to have passed
        _immortal.append(self)

    def current_stream_id(self) -> int:
        return private.current_stream(self.stream.device_index)[0]

    def follow_stream(self) -> None:
        """Take the current stream as the training stream. Side streams hide their work behind it."""
        if (
            not (self.shares_marks or capturing())
            and (stream := torch.cuda.current_stream(self.devices[0])) != self.stream
        ):
            self.stream = stream

    def counted_bytes(self) -> dict[tuple[int, int], int]:
        """By group and seq, of the counted collectives that the device may not have finished."""
        every = filter(None, [*(mark[-1] for mark in self._pending.copy()), self._counted])
        return {(sync[0], sync[1]): sync[3] for counted in every for sync in counted.syncs}

    def count(self, sync: SyncFields) -> bool:
        """In place of two marks around a wait. False if the device is behind, and the wait must be timed."""
        now_ns, timer = monotonic_ns(), self._timer
        if Capture.depth:
            return False
        latest = self._latest
        if latest is not self._checked and latest and (self._is_behind or now_ns - latest[3] > _BEHIND_NS):
            self._is_behind = capturing() or not private.has_passed(latest[0])
            if self._is_behind:
                return False
            self._checked = latest
        if now_ns - self._recorded_ns > _COUNTED_FOR_NS:  # the wait is yet to be enqueued, so it comes after this mark
            self._marks -= 1  # it is no change of phase
            timer.switch(timer.phase)
        if (counted := self._counted) is None:
            counted = self._counted = _Counted(timer.counts_now())
        counted.syncs.append(sync)
        counted.latest_ns = now_ns
        timer.set_sync(sync)
        return True

    def mark(self, phase: int, host_ns: int, close: Close | None) -> None:
        timer, pending = self._timer, self._pending
        # A device that idles while the host enqueues a collective is in a gap between launches, and waits for no peer.
        gap, self.only_enqueued = timer.phase if self.only_enqueued else phase, False
        is_quick = (
            phase in _AROUND_CALLS and timer.phase in _AROUND_CALLS and host_ns - self._passed_ns < _QUICK_CALL_NS
        )
        self._quick_marks, self._passed_ns = self._quick_marks + 1 if is_quick else 0, host_ns
        is_the_limit = self._quick_marks > _QUICK_MARKS and len(pending) < _READ_AT_PENDING  # the host, and not the GPU
        self.shares_marks = is_the_limit and host_ns - self._recorded_ns < _SHARED_MARK_NS
        if self.shares_marks and close is None and not (self._notes or self._counted):
            self._marks += 1
            self._interval, self._left_out_ns = (timer.phase, timer.sync, timer.site), host_ns
            return
        if capturing():
            return
        self._foresee(phase, gap)
        if len(pending) < MAX_PENDING:
            notes, counted, self._notes, self._counted = self._notes, self._counted, [], None
            self._latest = (
                self._recorded(),
                phase,
                gap,
                host_ns,
                close,
                *self._interval[1:],
                notes,
                self._left_out_ns,
                counted,
            )
            pending.append(self._latest)
            self._recorded_ns, self._left_out_ns = host_ns, 0
        else:
            guard.note(f"some time is in the wrong part, as the host got over {MAX_PENDING:,} marks ahead of the GPU")
        self._interval = (timer.phase, timer.sync, timer.site)
        # Reading as the host's own code ends puts the last step on record before the next can stall.
        due = (close is not None and timer.phase == HOST) or phase == HOST or len(pending) > _READ_AT_PENDING
        if due and get_ident() == self.thread:  # autograd's thread, which marks inside backward, only records
            self.read()
            if host_ns > self._allocator_due_ns:
                self._allocator_due_ns = host_ns + _ALLOCATOR_EVERY_NS
                self._read_allocator()
        self.watching = timer.phase == HOST and self._watches.get(phase, 0) > 0
        if self.watching:
            self._watches[phase] -= 1
            if self.bell.locked():
                self.bell.release()

    def _foresee(self, phase: int, gap: int) -> None:
        """What some intervals count as is known only as they end, so looks go by the last one of the kind."""
        if phase != self._interval[0] and phase in COMPUTE_PHASES and self._marks < _MARKS_TO_A_LOSS:
            self._losses.add(self._marks)
        elif phase == BLOCKED:
            self._enqueues_in_model = gap in COMPUTE_PHASES
        elif self._losses:
            self._losses.discard(self._marks)
        self._marks = 0 if phase == BACKWARD else self._marks + 1

    def _read_allocator(self) -> None:
        try:
            every = [torch.cuda.memory_stats_as_nested_dict(device) for device in self.devices]
            self.allocator_mb = [
                (stats["allocated_bytes"]["all"]["current"] >> 20, stats["reserved_bytes"]["all"]["current"] >> 20)
                for stats in every
            ]
            self.frees, self.retries = every[0]["segment"]["all"]["freed"], every[0]["num_alloc_retries"]
        except (RuntimeError, KeyError):  # a pluggable allocator keeps no statistics
            dropped()

    def note(self, tell: Tell, about: object) -> bool:
        if capturing() or len(self._notes) >= _MAX_NOTES:
            return False
        self._notes.append((self._recorded(), monotonic_ns(), tell, about))
        return True

    def _recorded(self) -> Any:
        event = self._free.pop() if self._free else torch.cuda.Event(enable_timing=True)
        private.record(event, self.stream)
        return event

    def read(self) -> bool:
        """Give the timer every mark that the device has passed. True if it has passed them all."""
        if reading.acquire(False):
            try:
                self._read()
            finally:
                reading.release()
        return not self._pending

    def is_before_a_mark(self) -> bool:
        """Whether the device has yet to pass the latest. For a thread that holds `reading`."""
        return bool(self._pending) and not private.has_passed(self._pending[-1][0])

    def look(self, busy: bool) -> Position:
        """Where the device is. For another thread, which holds `reading` and has just queried the stream.

        Events cannot tell a pause of the host's from its wait for GPU work that it launched between steps, as in
        `loss.item()` after an EMA. Only whether the stream has work meanwhile can.
        """
        self._read()
        if self._pending:
            _, phase, _, left_ns, _, sync, site, _, _, counted = self._pending[0]
            if counted and monotonic_ns() - left_ns > _BEHIND_NS:
                return Position(BLOCKED, counted.syncs[-1], None, True, left_ns, False)
            return Position(phase, sync, site, True, left_ns, phase in COMPUTE_PHASES)
        now_ns, self._looked_ns, looked_ns = monotonic_ns(), monotonic_ns(), self._looked_ns
        if busy and (counted := self._counted) and now_ns - counted.latest_ns > _DOUBTFUL_NS:
            counted.held_ns += now_ns - max(looked_ns, counted.latest_ns)  # the host waits for it, as in item()
            return Position(BLOCKED, counted.syncs[-1], None, True, None, False)
        interval = self._interval
        phase, in_model = interval[0], interval[0] in COMPUTE_PHASES
        if phase == BLOCKED:
            in_model = self._enqueues_in_model and not busy and monotonic_ns() - self._last_ns < _LATE_LOOK_NS
        elif (
            phase == HOST
            and not (in_model := self._marks in self._losses or self._is_between_quick_calls())
            and self._last
        ):
            self._advance(FORWARD, self._left_out_ns)
            self._split_host_time(busy)
        return Position(*interval, busy, None, in_model)

    def _is_between_quick_calls(self) -> bool:
        return monotonic_ns() - self._left_out_ns < _QUICK_CALL_NS

    def backlog_at(self, moment_ns: int) -> tuple[int, bool]:
        """For how long from then on the stream is known to have had work, and whether that was the model's."""
        return max(0, self._last_ns - moment_ns) * (self._last_host_ns <= moment_ns), self._last_phase in COMPUTE_PHASES

    def close_look_ns(self, now_ns: int) -> int:
        """The time between two close looks, which grows with the device's stay in one place."""
        return min(max(CLOSE_LOOK_NS, (now_ns - self._timer.through_ns) // 32), REST_NS)

    def _split_host_time(self, busy: bool) -> None:
        now_ns = monotonic_ns()
        late = now_ns - self._working_ns > _LATE_LOOK_NS + (self._working_ns - self._timer.through_ns) // 2
        if self._working_ns and (late or not busy):
            self._advance(GPU_WORK, min(now_ns, self._working_ns + self.close_look_ns(self._working_ns) // 2))
            self._working_ns = 0
        if not busy:
            self._idle_ns = now_ns
            return
        if self._working_ns:  # twice in a row, so it is more than a small kernel
            self._watches[self._last_phase] = _WATCHES
        else:
            seen_idle = self._idle_ns >= self._timer.through_ns
            self._advance(HOST, max(now_ns - _LATE_LOOK_NS, (self._idle_ns + now_ns) // 2 if seen_idle else 0))
        self._working_ns = now_ns

    def _read(self) -> None:
        pending = self._pending
        while pending and not Capture.depth and private.has_passed(pending[0][0]):
            event, phase, gap, host_ns, close, sync, _, notes, left_out_ns, counted = pending.popleft()
            if left_out_ns:
                self._advance(FORWARD, left_out_ns)
            for note in notes:
                self._read_note(phase, *note)
            reached_ns = host_ns
            if self._last is not None:
                reached_ns = self._last_ns + int(private.ms_between(self._last, event) * 1e6)
                self._free.append(self._last)
            # The device passed the event after it was recorded and before now, which bounds any drift.
            self._last, self._last_ns = event, max(min(reached_ns, monotonic_ns()), host_ns)
            if (lag_ns := self._last_ns - max(host_ns, self._timer.through_ns)) < _BEHIND_NS:
                lag_ns = 0
            if counted:
                self._read_counted(phase, counted, lag_ns)
            elif phase == HOST:
                self._end_host_time(host_ns)
            elif phase != BLOCKED:
                self.working_ns += lag_ns
            elif gap != phase:
                self._advance(gap, host_ns)
            if phase == BLOCKED and close and self._last_ns - host_ns < _BEHIND_NS:
                stay_ns = min(max(0, self._last_ns - self._timer.through_ns), _BEHIND_NS)
                usual_ns = self._usual_stays_ns.get(sync[0], stay_ns)
                self._usual_stays_ns[sync[0]] = usual_ns + _FADE * (stay_ns - usual_ns)
            self._advance(GPU_WORK if phase == HOST else phase, self._last_ns, close)
            self._last_phase, self._last_host_ns, self._working_ns = (
                BLOCKED if counted and lag_ns else phase,
                host_ns,
                0,
            )

    def _read_counted(self, phase: int, counted: _Counted, lag_ns: int) -> None:
        """Each has the stay that is usual when it is timed. If the device has fallen behind, the last has that too."""
        stays_ns = [int(self._usual_stays_ns.get(sync[0], 0)) for sync in counted.syncs]
        self.estimated_ns += sum(stays_ns)
        stays_ns[-1] += lag_ns + counted.held_ns
        self._advance(phase, until_ns := self._last_ns - sum(stays_ns))
        for sync, stay_ns in zip(counted.syncs, stays_ns, strict=True):
            self._advance(BLOCKED, until_ns := until_ns + stay_ns, Timer.close_of(counted.counts, sync))

    def _read_note(self, phase: int, event: Any, host_ns: int, tell: Tell, about: object) -> None:
        reached_ns = host_ns
        if self._last is not None and event.query():  # the training stream may have changed since
            reached_ns = self._last_ns + int(self._last.elapsed_time(event) * 1e6)
        self._free.append(event)
        tell(about, phase, reached_ns)

    def _end_host_time(self, host_ns: int) -> None:
        """Account for the time until the host left the interval. From then on the stream had work."""
        if self._working_ns:
            held = host_ns - self._working_ns < 5 * self.close_look_ns(self._working_ns)
            self._advance(GPU_WORK, host_ns if held else self._working_ns + CLOSE_LOOK_NS // 2)
        if host_ns - self._timer.through_ns > _DOUBTFUL_NS:
            self._watches.setdefault(self._last_phase, _FIRST_WATCHES)
        if self._last_ns - host_ns < _CAUGHT_UP_NS:
            host_ns = self._last_ns
        self._advance(HOST, host_ns)

    def _advance(self, phase: int, until_ns: int, close: Close | None = None) -> None:
        # An event on another stream can be passed before its predecessor.
        self._timer.advance(phase, max(until_ns, self._timer.through_ns), close)


def capturing() -> bool:
    return bool(Capture.depth or private.is_capturing())
