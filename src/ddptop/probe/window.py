"""Short torch.profiler windows, begun and ended on the training thread between steps.

Two profilers at once crash the process, so ours stops as soon as the job's own begins to prepare.
"""

from __future__ import annotations

import atexit
import os
import time
import warnings
from threading import get_ident
from typing import Any

import torch

from ..wire.codes import PROFILED
from . import private
from .cuda_clock import Capture
from .guard import guarded, wrap
from .rank import NO_SYNC, rank

_SETTLE_STEPS = 2  # other ranks wait for the export in the step after it


class _Window:
    current: _Window | None = None
    theirs = False  # the job's own profiler is preparing or running
    ours = False  # the call in progress is this module's

    def __init__(self, request: dict[str, Any]) -> None:
        self.id: int = request["id"]
        self.path: str = request["path"]
        self.first: int = request["first"]
        self.steps: int = request["steps"]
        self.last_seen = -1
        self.profiler: Any = None
        self.ended_at: int | None = None
        self.must_end = False

    def between_steps(self) -> None:
        step = _step()
        if Capture.depth or (step == self.last_seen and not self.must_end):
            return
        fresh, self.last_seen = self.last_seen >= 0, step
        if self.ended_at is not None:
            if step >= self.ended_at + _SETTLE_STEPS:
                _clear()
        elif self.profiler is not None:
            if step >= self.first + self.steps or self.must_end:
                self.end()
            else:
                self.profiler.step()
        elif self.must_end:
            _clear()
        elif fresh and step >= self.first:  # the first call may come in the middle of a step
            self._begin(step)

    def _begin(self, step: int) -> None:
        if _Window.theirs:
            self.tell(error="the job's own profiler is running")
            _clear()
            return
        rank.switch(rank.phase, NO_SYNC)
        rank.flags |= PROFILED
        self.first = step
        activities = [torch.profiler.ProfilerActivity.CPU]
        if rank.clock.name == "cuda":
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # its lines would land in the job's output
        profiler = torch.profiler.profile(
            activities=activities, schedule=lambda step: torch.profiler.ProfilerAction.RECORD
        )
        profiler.step_num = step
        self._call(profiler.start)
        self.profiler = profiler

    def end(self) -> None:
        profiler, self.profiler = self.profiler, None
        self.ended_at = _step()
        self._call(profiler.stop)
        self._call(profiler.export_chrome_trace, self.path)
        self.tell(first=self.first, steps=self.ended_at - self.first)

    def tell(self, **outcome: object) -> None:
        rank.facts["window"] = {"id": self.id, **outcome}
        rank.publish()

    def _call(self, function: Any, *args: object) -> None:
        _Window.ours = True
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                function(*args)
        except (RuntimeError, OSError) as error:
            self.tell(error=f"torch.profiler failed: {error}"[:300])
            _clear()
            raise
        finally:
            _Window.ours = False


def install() -> None:
    feature = "profiler windows"
    rank.resets.append(_clear)
    rank.requests["profile"] = _request
    for target in private.PROFILER_STARTS:
        wrap(feature, target, _yield_to_theirs)
    wrap(feature, private.PROFILER_STOP, lambda args, kwargs: True, _theirs_ended)
    atexit.register(_end_now)


def end_before_fork() -> None:
    """A worker forked during a window would go on profiling for as long as it lives."""
    _end_now()


def _step() -> int:
    return rank.steps or rank.batches


def _clear() -> None:
    _Window.current = rank.between_steps = None
    rank.flags &= ~PROFILED


def _request(request: dict[str, Any]) -> None:
    earlier = _Window.current
    if request.get("cancel"):
        if earlier is not None:
            earlier.must_end = True
        return
    window = _Window(request)
    if earlier is not None and earlier.profiler is not None:
        window.tell(error="a window is open already")
        return
    _Window.current = window
    rank.between_steps = guarded("profiler windows", window.between_steps)


def _end_open_window() -> None:
    window = _Window.current
    if window is None or window.profiler is None:
        return
    if get_ident() == rank.thread:
        window.end()
        return
    window.must_end = True  # only the thread that started a profiler can stop it
    deadline = time.monotonic() + 10
    while window.profiler is not None and time.monotonic() < deadline:
        time.sleep(0.01)


_end_now = guarded("profiler windows", _end_open_window)


def _yield_to_theirs(args: object, kwargs: object) -> None:
    if not _Window.ours:
        _Window.theirs = True
        _end_now()


def _theirs_ended(token: bool, result: object) -> None:
    if not _Window.ours:
        _Window.theirs = False
