"""A thread that follows the device while the training thread is blocked, and tells the collector where it is.

It looks at random moments, for the share of the time in which the stream is idle. It looks closely only while the
stream works outside the model's phases: then the device is what the job waits for, so the time that a look takes
from the host costs nothing.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator
from time import monotonic_ns, thread_time_ns, time_ns
from typing import Any

import torch

from ..wire import ring
from ..wire.codes import BACKWARD, DATA_PHASES, HOST
from ..wire.debug import dropped, ignoring
from . import guard, private, responder
from .cuda_clock import CLOSE_LOOK_NS, REST_NS, Capture, CudaClock, Position, reading
from .looks import Looks
from .meter import meter
from .rank import rank

_FEATURE = "following the GPU while the host is blocked"
_FADE = 0.1
_RELAXED = 2  # cudaStreamCaptureModeRelaxed


class _Watch:
    on = False
    set_capture_mode: Any = None
    looks: Looks | None = None


_joined = _thread._local()  # the stream that each of the probe's threads is on


def start(clock: CudaClock) -> None:
    _Watch.set_capture_mode = getattr(ctypes.PyDLL(None), "cudaThreadExchangeStreamCaptureMode", None)
    if _Watch.set_capture_mode is None:
        guard.report(_FEATURE, "this runtime cannot keep a second thread out of graph captures")
        return
    _Watch.on = True
    atexit.register(_stop, os.getpid())
    _thread.start_new_thread(guard.guarded(_FEATURE, _watch), (clock,))


@contextlib.contextmanager
def position() -> Iterator[Position | None]:
    """Where the device is, for a thread of the probe's own, and None if that may not be asked now.

    Until the block ends, torch begins no capture.
    """
    with reading:
        yield _look(rank.clock) if isinstance(rank.clock, CudaClock) else None


def may_hold_up(at: Position, group: int, launched_unix_ns: int) -> bool:
    """Whether the stream may be waiting for a collective of that group, which the host launched then."""
    if at.phase == BACKWARD and group == rank.facts.get("replicas"):  # DDP waits for its buckets only after it
        return False
    return at.busy and (at.left_ns is None or time_ns() - launched_unix_ns >= monotonic_ns() - at.left_ns)


def _look(clock: CudaClock) -> Position | None:
    """The query comes as soon as it can, as the stream drains while this thread keeps the host from launching.

    The driver makes it wait for a launch that a full queue has blocked, and it holds the GIL. In a hang that would
    stop all of the job's threads. A mark's event never waits, so the stream is asked only once it has passed them all.
    """
    if not _Watch.on or Capture.depth:
        return None
    if getattr(_joined, "stream", None) is not (stream := clock.stream):
        _join(clock, stream)
    try:
        if private.is_capturing():
            return None
    except RuntimeError:  # the default stream is out of use while a stream that syncs with it is captured
        dropped()
        return None
    return clock.look(clock.is_before_a_mark() or not private.is_drained(stream))


def _join(clock: CudaClock, stream: Any) -> None:
    """Make this thread's calls harmless to a capture that native code has begun."""
    torch.cuda.set_device(clock.devices[0])  # on any other, a call would make a context
    torch.cuda.set_stream(stream)
    _Watch.set_capture_mode(ctypes.byref(ctypes.c_int(_RELAXED)))
    _joined.stream = stream


def _watch(clock: CudaClock) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the job's own threads
    # As it wakes, it must not take the core from the thread that launches, or it would find the stream drained.
    with ignoring(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    post_ns, hidden_data_wait = 0, 0.0
    away_ns, looks = REST_NS, Looks(now_ns := monotonic_ns())
    due_ns, _Watch.looks = now_ns + away_ns, looks
    while _Watch.on and rank.clock is clock:
        rung = clock.bell.acquire(timeout=max(0, min(due_ns, looks.due_ns) - monotonic_ns()) / 1e9)
        began_ns = meter.on and thread_time_ns()
        with reading:
            at, now_ns = _look(clock), monotonic_ns()
            if at is None or len(clock.devices) > 1:  # one of several GPUs idles while another works
                looks.skip(now_ns)
            elif now_ns >= looks.due_ns:
                looks.take(clock, at, now_ns)  # under the lock, as to let go of a frame can free a tensor
        if at is not None and now_ns >= post_ns:
            post_ns = now_ns + REST_NS * 2 // 3
            hidden_data_wait += _FADE * ((at.busy and rank.phase in DATA_PHASES) - hidden_data_wait)
            _post(at, now_ns, hidden_data_wait, (looks.model_ns - clock.estimated_ns, looks.idle_ns))
        meter.own_ns += began_ns and thread_time_ns() - began_ns  # for which it has held the GIL
        if at is None:
            away_ns = REST_NS
        elif rung or (at.busy and (clock.watching or (at.phase == HOST and at.left_ns is None and not at.in_model))):
            away_ns = clock.close_look_ns(now_ns) if at.busy else CLOSE_LOOK_NS
        else:
            away_ns = max(CLOSE_LOOK_NS, 5 * away_ns // 4) if clock.watching else 2 * REST_NS
        due_ns = now_ns + away_ns


def _post(at: Position, now_ns: int, hidden_data_wait: float, looked_ns: tuple[int, int]) -> None:
    if rank.ring is not None:
        where = {"phase": at.phase, "sync": at.sync, "site": at.site, "busy": at.busy}
        totals = {"hidden_data_wait": round(hidden_data_wait, 2), "looked_ns": looked_ns}
        rank.ring.post(ring.DEVICE, {"at_ns": now_ns, **where, **totals})


def post_looks(request: object) -> None:
    if _Watch.looks is not None and isinstance(rank.clock, CudaClock):
        _Watch.looks.post(rank.clock)


def sample(request: object) -> tuple[bool, list[tuple[str, int, str]]]:
    """Whether the stream has work, and the training thread's stack at the same moment."""
    with position() as at:
        return at is not None and at.busy, responder.stack_of(rank.thread)


def _stop(pid: int) -> None:
    """A thread that is inside torch when the interpreter ends aborts the process, so keep it out."""
    _Watch.on = False
    if os.getpid() == pid and reading.acquire(timeout=1):
        reading.release()
