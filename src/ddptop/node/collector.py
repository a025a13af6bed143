"""The collector's loop: poll the rings, tick once a second, and serve viewers in between."""

import os
import time
from collections import deque
from functools import partial
from typing import Protocol

from ..wire.background import in_thread
from ..wire.debug import ignoring
from ..wire.samples import End, Tick
from .jobs import Job
from .node import Node
from .output import OutputReader, append_output
from .outside.injection import Injection
from .outside.sampled_roster import OutsideRoster
from .profiler_windows import Answer, Windows
from .protocol import Hello, Request, Update, Welcome
from .roster import Roster
from .sampling.sampler import Target
from .server import Server, Viewer

TICK_S = 1.0
_POLL_S = 0.24
_QUEUES_LEAD_S = 0.04
_OUTPUT_KEPT = 2000
_LINGER_S = 10  # without the probe a job is sampled only while someone watches, and for this long after
_DUMPS = "dumps"
DEFAULT_STEPS = 3


class Memory(Protocol):
    """Whatever records the ticks and understands them. The collector itself does neither."""

    attempt: int
    hung: bool
    stacks_wanted: bool
    suspects: dict[tuple[int, int, int], bool]

    @property
    def problem(self) -> str: ...

    def take(self, tick: Tick) -> bytes:
        """Gives the packed digest, if one is due."""

    def show(self) -> None:
        """Someone looks at this node's ranks, so its digests are to hold nothing back for a while."""

    def welcome(self, hello: Hello) -> Welcome: ...


class Collector:
    def __init__(self, job: Job, memory: Memory) -> None:
        self.stopping = False
        self._job = job
        self._memory = memory
        self._node = Node(job, memory.attempt)
        self._windows = Windows(job)
        self._injection = Injection(job.folder)
        self._watched = time.monotonic()
        self._tail = OutputReader(job.output or f"/proc/{job.pid}/fd/1")
        self._output: deque[str] = deque(maxlen=_OUTPUT_KEPT)
        self._server = Server(job.folder, self._welcome, self._handle)
        self._told_to_end: End | None = None
        self._next_window = time.monotonic() + (job.profile_every_s or float("inf"))

    def run(self) -> bool:
        """Until the job ends or is no longer wanted, which gives True, or `stopping` is set."""
        next_tick = time.monotonic()
        while (end := self._told_to_end) is None and not self.stopping and not self._is_unwanted():
            self._node.poll()
            if time.monotonic() >= next_tick - _QUEUES_LEAD_S:
                if (end := self._ending()) is not None:
                    break
                self._node.ask_for_queues()
                self._serve_until(time.monotonic() + _QUEUES_LEAD_S)
                self._tick()
                next_tick = max(next_tick + TICK_S, time.monotonic() + TICK_S / 2)
            self._serve_until(min(time.monotonic() + _POLL_S, next_tick - _QUEUES_LEAD_S))
        end = end or self._ending()
        self._node.stacks.finish(0.6)
        if end is not None and isinstance(self._node.roster, Roster) and self._node.roster.has_newcomers():
            self._tick()  # so that the ranks that they replace have their last tick first
        self._tick(end)
        self._server.drain(1.0)
        return end is not None or (self._is_unwanted() and not self._injection.attempted)

    def _is_unwanted(self) -> bool:
        if self._server.viewers:
            self._watched = time.monotonic()
        return self._job.source == "outside" and time.monotonic() - self._watched > _LINGER_S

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
        roster = self._node.roster
        injected = isinstance(roster, OutsideRoster) and self._injection.advance(roster.ranks, self._memory.hung)
        if injected:
            self._adopt_probe()
        notices = {"disk": self._memory.problem, "cupti": self._windows.notice}
        tick = self._node.tick(detailed, notices, end)
        tick.profiles = self._windows.take() if end is None else self._windows.finish(10)
        digest = self._memory.take(tick)
        for suspect, urgent in self._memory.suspects.items():
            self._node.stacks.focus(Target(*suspect), urgent)
        if self._memory.stacks_wanted:
            self._node.stacks.want_all(self._node.roster.ranks)
        lines = self._tail.read()
        append_output(self._output, lines)
        self._server.broadcast(Update(tick, output=lines), of_digests=False)
        if digest or len(lines) > 1:
            self._server.broadcast(Update(None, digest, tick.node, lines), of_digests=True)
        self._windows.answer_finished()
        if injected:
            self._injection.confirm()
        if time.monotonic() >= self._next_window and end is None:
            self._next_window = time.monotonic() + (self._job.profile_every_s or 0)
            self._profile(Request("profile", steps=DEFAULT_STEPS), lambda answer: None)

    def _adopt_probe(self) -> None:
        """Measured figures begin an attempt of their own, so that they are never added to estimates."""
        self._job.source, self._job.attempt = "probe", self._node.roster.attempt + 1
        with ignoring(OSError):
            self._job.save()
        self._node = Node(self._job, self._job.attempt)

    def _profile(self, request: Request, answer: Answer) -> None:
        if isinstance(roster := self._node.roster, Roster):
            self._windows.request(roster.ranks, request.ranks, request.steps, self._memory.hung, answer)
        else:
            text = "Cannot profile without the probe. Load it with `ddptop attach --inject`."
            answer(Update(answer=text, failed=True, final=True))

    def _write_dumps(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        for number, rank in list(self._node.roster.ranks.items()):
            rank.tell("dump", path=os.path.join(folder, f"rank_{number}"))

    def _welcome(self, hello: Hello) -> Welcome:
        welcome = self._memory.welcome(hello)
        welcome.output = list(self._output)
        return welcome

    def _handle(self, viewer: Viewer, request: Request) -> None:
        answer = partial(self._server.send, viewer)
        if request.op == "stacks":
            self._node.stacks.want_all(self._node.roster.ranks)
        elif request.op == "dumps" and self._job.recording:
            in_thread(partial(self._write_dumps, os.path.join(self._job.recording, _DUMPS)))
        elif request.op in ("focus", "show"):
            self._memory.show()
            for target in request.targets[:16]:
                self._node.stacks.focus(Target(*target), urgent=True)
        elif request.op == "profile":
            self._profile(request, answer)
        elif request.op == "inject" and self._job.source == "outside":
            self._injection.request(answer)
        elif request.op == "inject":
            answer(Update(answer="This job has the probe already.", final=True))
        elif request.op == "end":
            self._told_to_end = End(request.exit_code)
        else:
            answer(Update(answer="This collector does not know that request.", failed=True, final=True))
