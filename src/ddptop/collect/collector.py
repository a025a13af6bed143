"""The collector's loop: poll the rings, tick once a second, and serve viewers in between."""

from __future__ import annotations

import time
from collections import deque
from typing import Protocol

from ..wire.samples import End, Tick
from .jobs import Job
from .node import Node
from .output import Tail, append_output
from .protocol import Hello, Request, Update, Welcome
from .server import Server, Viewer
from .stacks import Target
from .windows import Windows

TICK_S = 1.0
_POLL_S = 0.2
_QUEUES_LEAD_S = 0.04
_OUTPUT_KEPT = 2000
DEFAULT_STEPS = 3


class Keeper(Protocol):
    """Whatever records the ticks and understands them. The collector itself does neither."""

    attempt: int
    hung: bool
    suspects: dict[tuple[int, int, int], bool]

    @property
    def problem(self) -> str: ...

    def take(self, tick: Tick) -> None: ...

    def welcome(self, hello: Hello) -> Welcome: ...


class Collector:
    def __init__(self, job: Job, keeper: Keeper) -> None:
        self.stopping = False
        self._job = job
        self._keeper = keeper
        self._node = Node(job, keeper.attempt)
        self._windows = Windows(job)
        self._tail = Tail(job.pid)
        self._output: deque[str] = deque(maxlen=_OUTPUT_KEPT)
        self._server = Server(job.folder, self._welcome, self._handle)
        self._told_to_end: End | None = None
        self._next_window = time.monotonic() + (job.profile_every_s or float("inf"))

    def run(self) -> bool:
        """Until the job ends, which gives True, or `stopping` is set."""
        next_tick = time.monotonic()
        while (end := self._ending()) is None and not self.stopping:
            self._node.poll()
            if time.monotonic() >= next_tick - _QUEUES_LEAD_S:
                self._node.ask_for_queues()
                self._serve_until(time.monotonic() + _QUEUES_LEAD_S)
                self._tick()
                next_tick = max(next_tick + TICK_S, time.monotonic() + TICK_S / 2)
            self._serve_until(min(time.monotonic() + _POLL_S, next_tick - _QUEUES_LEAD_S))
        self._node.stacks.finish(0.6)
        if end is not None and self._node.roster.has_newcomers():
            self._tick()  # so that the ranks that they replace have their last tick first
        self._tick(end)
        self._server.drain(1.0)
        return end is not None

    def _serve_until(self, deadline: float) -> None:
        while self._told_to_end is None and (left_s := deadline - time.monotonic()) > 0:
            self._server.serve(left_s)

    def _ending(self) -> End | None:
        if self._told_to_end or self._job.is_running():
            return self._told_to_end
        # The launcher is about to tell the exit code, unless it is dead or stopped.
        return self._job.ending() or (None if self._job.launcher_is_responsive() else End())

    def _tick(self, end: End | None = None) -> None:
        detailed = any(viewer.hello and viewer.hello.detailed for viewer in self._server.viewers)
        tick = self._node.tick(detailed, {"disk": self._keeper.problem, "cupti": self._windows.notice}, end)
        tick.profiles = self._windows.take() if end is None else self._windows.finish(10)
        self._keeper.take(tick)
        for suspect, urgent in self._keeper.suspects.items():
            self._node.stacks.focus(Target(*suspect), urgent)
        lines = self._tail.read()
        append_output(self._output, lines)
        self._server.broadcast(Update(tick, lines))
        self._windows.answer_finished()
        if time.monotonic() >= self._next_window and end is None:
            self._next_window = time.monotonic() + (self._job.profile_every_s or 0)
            self._windows.request(self._node.roster.ranks, [], DEFAULT_STEPS, self._keeper.hung, lambda answer: None)

    def _welcome(self, hello: Hello) -> Welcome:
        welcome = self._keeper.welcome(hello)
        welcome.output = list(self._output)
        return welcome

    def _handle(self, viewer: Viewer, request: Request) -> None:
        ranks = self._node.roster.ranks
        if request.op == "stacks":
            self._node.stacks.want_all(ranks)
        elif request.op == "focus":
            for target in request.targets[:16]:
                self._node.stacks.focus(Target(*target), urgent=True)
        elif request.op == "profile":
            self._windows.request(
                ranks,
                request.ranks,
                request.steps,
                self._keeper.hung,
                lambda answer: self._server.send(viewer, answer),
            )
        elif request.op == "end":
            self._told_to_end = End(request.exit_code)
        else:
            self._server.send(
                viewer, Update(answer="This collector does not know that request.", failed=True, final=True)
            )
