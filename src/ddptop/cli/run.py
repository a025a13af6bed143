"""`ddptop run`. Once the job has started, nothing that goes wrong here may end it or change its exit code."""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import TimeoutError as FutureTimeout
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ..launch.signals import die_like
from ..launch.start import Started, become, start
from ..launch.terminal_use import TerminalUse
from ..wire.debug import dropped, ignoring
from ..wire.errors import UserError
from ..wire.runtime import NoRuntimeFolder
from ..wire.text import printable
from .failure import describe
from .publisher import Publisher, publishers, require_tensorboard
from .terminal import is_interactive, say

if TYPE_CHECKING:
    from ..feed.live.shared import Shared
    from ..findings.diagnose import Diagnosis
    from ..job.state import State
    from ..node.jobs import Job
    from .announcer import Announcer
    from .hang_limit import HangLimit
    from .last_report import LastReport
    from .notifier import Notifier
    from .sweep_report import Sweep

_LAST_TICK_S = 15
_EXIT_S = 6
_READ_BACK_S = 3


def run(options: argparse.Namespace) -> NoReturn:
    launch(options.words[1:] if options.words[:1] == ["--"] else options.words, options)


def launch(command: list[str], options: argparse.Namespace) -> NoReturn:
    with_tui = not options.no_tui and is_interactive()
    if options.tensorboard:
        require_tensorboard()
    try:
        started = start(
            command,
            options.job,
            options.out,
            with_tui,
            options.max_size,
            options.profile_every,
            options.peak_tflops,
            options.ignore,
        )
    except NoRuntimeFolder as error:  # the node's fault, not the user's, and the job may have queued for days
        say(f"{printable(str(error))} The job runs without ddptop.")
        become(command)
    watcher = _Watcher(started, options)
    thread = threading.Thread(target=_contained, args=(watcher.watch,), daemon=True)
    thread.start()
    if started.log is not None:
        started.log.note_screen(True)
        _contained(watcher.show)
        started.log.note_screen(False)
        started.relay.catch()
    watcher.quiet = False
    while started.log is not None and started.process.poll() is None:
        started.log.copy_to_terminal()
        watcher.mend_terminal()
        time.sleep(0.05)
    status = started.process.wait()
    started.relay.close()
    if started.log is not None:
        started.log.close()
        watcher.mend_terminal()
    status = watcher.status_for(status)
    started.job.mark_ended(status)
    watcher.finish(status)
    thread.join(_LAST_TICK_S)
    _contained(watcher.close)
    die_like(status)


def _contained(function: Callable[[], None]) -> None:
    try:
        function()
    except Exception as error:  # noqa: BLE001 - see the module's first line
        dropped("run failed")
        say(f"{describe(error)}\nddptop: the job is not affected.")


class _Watcher:
    """Follows the collector, and starts it again if it dies. The job is under way before these imports."""

    def __init__(self, started: Started, options: argparse.Namespace) -> None:
        self.quiet = started.log is not None
        self._started = started
        self._collector: subprocess.Popen[bytes] | None = None
        self._live: Shared | None = None
        self._terminal: TerminalUse | None = None
        self._status: int | None = None
        self._ready = threading.Event()
        self._notify, self._hang_limit_s, self._variables = options.notify, options.end_hung_after, dict(os.environ)
        self._options = options
        self._publishers: list[Publisher] = []
        self._announcer: Announcer | None = None
        self._notifier: Notifier | None = None
        self._limit: HangLimit | None = None
        self._report: LastReport | None = None
        self._sweep: Sweep | None = None

    def watch(self) -> None:
        from ..node import client

        job = self._started.job
        try:
            job.save()
            self._collector = client.start_collector(job)
        finally:
            self._ready.set()
        os.environ.update(client.ONE_THREAD)  # the job has its own copy by now
        from ..feed.live.shared import Shared
        from ..node.protocol import Request
        from .announcer import Announcer
        from .hang_limit import HangLimit
        from .last_report import LastReport
        from .notifier import Notifier
        from .sweep_report import Sweep

        if not self.quiet:
            say(
                f"job {job.id}, recording to {_shown(job.recording)}. "
                f"Watch it with: ddptop attach {shlex.quote(job.id)}"
            )
        self._live = live = Shared(job, launcher=True)
        self._notifier = notifier = Notifier(self._notify, job, self._variables) if self._notify else None
        self._limit = limit = HangLimit(live, self._hang_limit_s, self._variables) if self._hang_limit_s else None
        self._announcer = announcer = Announcer(self._say, notifier.tell if notifier else None)
        self._sweep = sweep = Sweep(job, self._say, notifier.tell if notifier else None)
        self._publishers = publishers(self._options, job, self._say)
        self._report = report = LastReport(live, job.recording) if job.recording else None
        with ignoring(UserError):
            live.connect(timeout_s=10, may_start=False)
        while not live.ended:
            if live.poll(0.5) and (not self.quiet or notifier or limit or self._publishers):
                announcer.hear(diagnosis := live.diagnosis(), live.another_leads)
                self._publish(diagnosis, live)
                if limit is not None and self._status is None:
                    limit.hear(diagnosis)
            sweep.follow()
            if report is not None and self._status is None:
                report.follow(terminated=signal.SIGTERM in self._started.relay.received)
            if self._status is not None and not live.ended:
                if not live.connected:
                    return
                live.send(Request("end", exit_code=self._status))

    def _publish(self, diagnosis: Diagnosis, live: Shared) -> None:
        for publisher in self._publishers:
            publisher.hear(diagnosis, live.model.state.at_us)  # by this node's clock, which a merged view may not keep

    def _say(self, text: str) -> None:
        if not self.quiet:
            say(text)

    def status_for(self, status: int) -> int:
        return self._limit.status_for(status) if self._limit is not None else status

    def show(self) -> None:
        from ..feed.live.shared import Shared
        from ..feed.timeline import Timeline
        from . import screen

        started = self._started
        self._ready.wait()
        live = Shared(started.job, detailed=True, beside=lambda: self._live.follower if self._live else None)
        live.connect(may_start=False)
        self._terminal = terminal = TerminalUse(started.process.pid)
        try:
            screen.show(
                Timeline(live),
                lambda: (
                    started.process.poll() is not None
                    or signal.SIGHUP in started.relay.received
                    or terminal.is_wanted()
                ),
            )
        finally:
            live.close()
        secret = terminal.hand_over()
        if started.process.poll() is None:
            how = "needs keyboard input, so ddptop closed its live view" if terminal.wanted else "goes on"
            say(f"job {started.job.id} {how}. Ctrl-C ends it, and `ddptop attach` in another terminal shows it.")
            if secret:
                say("the live view hid an input prompt, maybe for a password. Type the answer and press Enter.")

    def mend_terminal(self) -> None:
        if self._terminal is not None:
            self._terminal.mend()

    def finish(self, status: int) -> None:
        from ..node.protocol import Request

        self._status = status
        self._started.job.signal_collector(signal.SIGCONT)  # in case someone stopped it
        if self._live is not None:
            self._live.send(Request("end", exit_code=status))

    def close(self) -> None:
        from ..feed.runs import save_row
        from ..node.sweep import members
        from ..present.summary import closing
        from .sweep_report import table

        job, live = self._started.job, self._live
        try:
            if live is not None and not live.ended and not live.connected:
                if self._collector is not None:  # after a short job it may still be starting
                    with ignoring(subprocess.TimeoutExpired):
                        self._collector.wait(_EXIT_S)
                live.catch_up()
            if live is not None and live.model.state.at_us:
                lost = [] if live.ended else ["The collector did not answer at the end, so the last steps are missing."]
                live.conclude()
                self._publish(live.diagnosis(), live)
                if self._report is not None:
                    self._report.begin(lost + live.merge_notices)
                if self._announcer is not None:
                    self._announcer.conclude(live.diagnosis())
                if not members(job):
                    shared = shlex.quote(_shown(job.recording)) if live.another_leads else None
                    say(closing(live.diagnosis(), lost + live.merge_notices, shared))
            if complaint := job.collector_log():
                say(f"the collector failed, and part of the job may not be recorded: {complaint}")
        finally:
            for actor in (self._limit, self._notifier, *self._publishers):
                if actor is not None:
                    actor.finish()
            job.await_collector(_EXIT_S)
            if self._sweep is not None and members(job):
                try:
                    if self._report is not None:
                        self._report.finish()
                    say(table([Path(_shown(str(folder))) for folder in self._sweep.finish()]))
                finally:
                    job.remove()
            else:
                job.remove()
                if job.recording and live is not None and not live.snapshot().unseen:
                    save_row(Path(job.recording), live.diagnosis())
                self._offer_files(job)

    def _offer_files(self, job: Job) -> None:
        live = self._live
        if live is not None and live.model.state.at_us and (offer := _offer_of_replay(job, live.model.state)):
            say(offer)
        if self._report is not None and (path := self._report.finish()):
            say(f"to share it: {_shown(path)}")


def _offer_of_replay(job: Job, state: State) -> str | None:
    """Going by what is on the disk, once the collector has written all that it can."""
    from ..feed.recorded import open_node
    from ..findings import words
    from ..wire.background import in_thread

    def recorded_until_us() -> int:
        archive = open_node(Path(job.recording or ""), job.node, state.attempt)
        return bounds[1] if archive and (bounds := archive.bounds()) else 0

    until_us, folder = 0, _shown(job.recording)
    try:
        until_us = in_thread(recorded_until_us).result(_READ_BACK_S)
    except FutureTimeout:
        return f"the disk of {folder} does not answer, so the recording may be incomplete."
    except (UserError, OSError):
        dropped()
    if not until_us:
        return f"there is nothing to replay: no samples could be written to {folder}. Check its disk and quota."
    command = f"ddptop replay {shlex.quote(folder)}"
    if until_us < state.at_us:
        lost = words.duration(state.at_us - until_us)
        return f"the last {lost} could not be recorded: check the disk and quota. To see the part before: {command}"
    return f"to see it again: {command}"


def _shown(path: str | None) -> str:
    with ignoring(OSError):
        if path and path.startswith(os.getcwd() + os.sep):
            path = os.path.relpath(path)
    return printable(path or "")
