"""A thread that sleeps until the collector asks for what can only be seen from inside the process."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import gc
import json
import os
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..wire import ring
from ..wire.runtime import ASK_SUFFIX, JOB_VARIABLE
from . import guard

_PR_SET_PTRACER = 0x59616D61
_MAX_DEPTH = 100

Handler = Callable[[dict[str, Any]], object]


def start(writer: ring.RingWriter, handlers: dict[str, Handler], thread: Callable[[], int | None]) -> None:
    """Serve requests: JSON lines on a FIFO. A handler's result, if any, goes on the reply board."""
    folder = os.environ[JOB_VARIABLE]
    path = os.path.join(folder, f"{os.getpid()}{ASK_SUFFIX}")
    with contextlib.suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    fd = os.open(path, os.O_RDWR)  # holding the write end too, it never reads end of file
    handlers = {**handlers, "stack": lambda request: frames_of(_current_frame(thread()))}
    busy = _thread.allocate_lock()
    # A raw thread stays out of threading.enumerate(), which some jobs join or count.
    _thread.start_new_thread(_serve, (fd, writer, handlers, busy))
    atexit.register(_quiesce, busy, os.getpid())
    _admit_tracer(folder)


def _serve(fd: int, writer: ring.RingWriter, handlers: dict[str, Handler], busy: _thread.LockType) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the job's own threads

    def answer(handler: Handler, request: dict[str, Any]) -> None:
        result = handler(request)
        if result is not None:
            writer.post(ring.REPLY, {"id": request.get("id"), "result": result})

    guards = {name: guard.guarded(f"the {name} request", answer) for name in handlers}
    with contextlib.suppress(OSError, ValueError):  # the job may close descriptors that it does not know
        while data := os.read(fd, 65536):
            for line in dict.fromkeys(data.splitlines()):  # requests pile up while the GIL is held
                request = json.loads(line)
                if request.get("op") in handlers:
                    with busy:
                        guards[request["op"]](handlers[request["op"]], request)


def _quiesce(busy: _thread.LockType, pid: int) -> None:
    """A thread that is inside torch when the interpreter ends aborts the process, so keep it out."""
    if os.getpid() == pid:
        busy.acquire(timeout=1)


def _current_frame(thread: int | None) -> FrameType | None:
    # On some 3.11 releases a collection inside _current_frames() deadlocks the interpreter.
    enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread or 0)
    finally:
        if enabled:
            gc.enable()


def frames_of(frame: FrameType | None, depth: int = _MAX_DEPTH) -> list[tuple[str, int, str]]:
    frames: list[tuple[str, int, str]] = []
    while frame is not None and len(frames) < depth:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames


def _admit_tracer(folder: str) -> None:
    """Under Yama's default, let `ddptop run` and its descendants, py-spy among them, read this process."""
    launcher = folder.rpartition(".")[2]
    with (
        contextlib.suppress(OSError, ValueError, ImportError),
        open("/proc/sys/kernel/yama/ptrace_scope") as scope,
    ):
        if scope.read().strip() == "1":
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(int(launcher)), 0, 0, 0)
