"""Short torch.profiler windows, begun and ended on the training thread between steps.

Two profilers at once crash the process, so ours stops as soon as the job's own begins to prepare.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import time
import warnings
from collections.abc import Iterator
from threading import get_ident
from typing import Any

import torch

from ..wire.codes import PROFILED
from . import devices, private
from .cuda_clock import Capture
from .guard import guarded, wrap
from .rank import rank

_SETTLE_STEPS = 2  # other ranks wait for the export in the step after it
_THEIRS = "the job's own profiler is running"


class _Window:
    current: _Window | None = None
    theirs = False  # the job's own profiler is preparing or running
    ours = False  # the call in progress is this module's

    def __init__(self, request: dict[str, Any]) -> None:
        self.id: int = request["id"]
        self.path: str = request["path"]
        self.first: int = request["first"]
        self.steps: int = request["steps"]
        self.limit_s: float = request["limit_s"]  # a long evaluation makes no steps, yet fills the profiler
        self.deadline = 0.0
        self.last_seen = -1
        self.profiler: Any = None
        self.ended_at: int | None = None
        self.must_end = False
        self.cancelled = False

    def between_steps(self) -> None:
        step = _step()
        if Capture.depth:
            return
        fresh, self.last_seen = 0 <= self.last_seen != step, step  # the first call may come in mid-step
        if self.ended_at is not None:
            if step >= self.ended_at + _SETTLE_STEPS or time.monotonic() > self.deadline:
                self._forget()
        elif self.profiler is not None:
            if step >= self.first + self.steps or self.must_end or time.monotonic() > self.deadline:
                self.end()
            elif fresh:
                self.profiler.step()
        elif self.must_end:
            self._forget()
        elif fresh and step >= self.first:
            self._begin(step)

    def _begin(self, step: int) -> None:
        if _Window.theirs:
            self.tell(error=_THEIRS)
            self._forget()
            return
        rank.end_span(rank.phase)
        rank.flags |= PROFILED
        self.first = step
        on_cuda, kinds = rank.clock is not None, torch.profiler.ProfilerActivity
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # its lines would land in the job's output
        with self._working():
            profiler = torch.profiler.profile(
                activities=[kinds.CPU, kinds.CUDA] if on_cuda else [kinds.CPU],
                schedule=lambda step: torch.profiler.ProfilerAction.RECORD,
                record_shapes=not on_cuda,  # gloo's sizes show in no other way
            )
            profiler.step_num = step
            profiler.start()
            self.profiler = profiler
        self.deadline = time.monotonic() + self.limit_s

    def end(self) -> None:
        self.ended_at = _step()
        with self._working():
            try:
                self.profiler.stop()
                if not self.cancelled:
                    self.profiler.export_chrome_trace(self.path)
                    self.tell(first=self.first, steps=self.ended_at - self.first)
            finally:
                self.profiler = None
        self.deadline = time.monotonic() + self.limit_s

    def tell(self, **outcome: object) -> None:
        rank.facts["window"] = {"id": self.id, **outcome}
        rank.publish()

    def _forget(self) -> None:
        rank.flags &= ~PROFILED
        if _Window.current is self:
            _Window.current = rank.between_steps = None

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """This can take many seconds, which must not look like the job's own pause."""
        _Window.ours = rank.facts["in_profiler"] = True
        rank.publish()
        try:
            with warnings.catch_warnings(), devices.on_own_device():  # stopping synchronises the current one
                warnings.simplefilter("ignore")
                yield
        except (RuntimeError, OSError) as error:
            self.tell(error=f"torch.profiler failed: {error}"[:300])
            self._forget()
        finally:
            _Window.ours = rank.facts["in_profiler"] = False
            rank.switch(rank.phase)
            rank.publish()


def install() -> None:
    feature = "profiler windows"
    rank.resets.append(_reset)
    rank.requests["profile"] = _request
    for target in private.PROFILER_STARTS:
        wrap(feature, target, _yield_to_theirs)
    wrap(feature, private.PROFILER_STOP, lambda args, kwargs: True, _theirs_ended)
    # A probe that is injected has missed the start of a profiler that is running already.
    _Window.theirs = private.is_profiling()
    atexit.register(_end_now)


def end_before_fork() -> None:
    """A worker forked during a window would go on profiling for as long as it lives."""
    _end_now()


def _step() -> int:
    return rank.steps or rank.batches


def _reset() -> None:
    _Window.current = None


def _request(request: dict[str, Any]) -> None:
    earlier = _Window.current
    if request.get("cancel"):
        if earlier is not None:
            earlier.must_end = earlier.cancelled = True
        return
    window = _Window(request)
    if earlier is not None and earlier.profiler is not None:
        window.tell(error="a window is open already")
    elif _Window.theirs:
        window.tell(error=_THEIRS)
    else:
        _Window.current = window
        rank.between_steps = guarded("profiler windows", window.between_steps)


def _end_open_window() -> None:
    window = _Window.current
    if window is None or window.profiler is None or _Window.ours:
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
