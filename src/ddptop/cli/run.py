"""`ddptop run`. Once the job has started, nothing that goes wrong here may end it or change its exit code."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from ..launch.signals import die_like
from ..launch.start import Started, become, start
from ..wire.errors import UserError
from ..wire.runtime import NoRuntimeFolder
from ..wire.text import printable
from .terminal import is_interactive

if TYPE_CHECKING:
    from ..timeline.shared import Shared

_LAST_TICK_S = 15
_EXIT_S = 6


def run(options: argparse.Namespace) -> NoReturn:
    launch(options.words[1:] if options.words[:1] == ["--"] else options.words, options)


def launch(command: list[str], options: argparse.Namespace) -> NoReturn:
    with_tui = not options.no_tui and is_interactive()
    try:
        started = start(command, options.job, options.out, with_tui, options.max_size, options.profile_every)
    except NoRuntimeFolder as error:  # the node's fault, not the user's, and the job may have queued for days
        print(f"ddptop: {printable(str(error))} The job runs without ddptop.", file=sys.stderr, flush=True)
        become(command)
    watcher = _Watcher(started)
    thread = threading.Thread(target=_contained, args=(watcher.watch,), daemon=True)
    thread.start()
    if with_tui:
        _contained(watcher.show)
    watcher.quiet = False
    while started.log is not None and started.process.poll() is None:
        started.log.copy_to_terminal()
        time.sleep(0.05)
    status = started.process.wait()
    started.relay.close()
    if started.log is not None:
        started.log.remove()
    started.job.mark_ended(status)
    watcher.finish(status)
    thread.join(_LAST_TICK_S)
    _contained(watcher.close)
    die_like(status)


def _contained(function: Callable[[], None]) -> None:
    try:
        function()
    except Exception as error:  # noqa: BLE001 - see the module's first line
        with contextlib.suppress(OSError):
            if not isinstance(error, (UserError, OSError)):
                traceback.print_exc()
            print(f"ddptop: {error}\nddptop: the job is not affected.", file=sys.stderr)


class _Watcher:
    """Follows the collector, and starts it again if it dies. The job is under way before these imports."""

    def __init__(self, started: Started) -> None:
        self.quiet = started.log is not None
        self._started = started
        self._collector: subprocess.Popen[bytes] | None = None
        self._live: Shared | None = None
        self._status: int | None = None
        self._ready = threading.Event()

    def watch(self) -> None:
        from ..collect import client

        job = self._started.job
        try:
            job.save()
            self._collector = client.start_collector(job)
        finally:
            self._ready.set()
        from ..collect.protocol import Request
        from ..timeline.shared import Shared
        from .announcer import Announcer, say

        if not self.quiet:
            say(
                f"job {job.id}, recording to {_shown(job.recording)}. "
                f"Watch it with: ddptop attach {shlex.quote(job.id)}"
            )
        self._live = live = Shared(job, launcher=True)
        announcer = Announcer()
        with contextlib.suppress(UserError):
            live.connect(timeout_s=10, may_start=False)
        while not live.ended:
            if live.poll(0.5) and not self.quiet:
                announcer.hear(live.diagnosis())
            if self._status is not None and not live.ended:
                if not live.connected:
                    return
                live.send(Request("end", exit_code=self._status))

    def show(self) -> None:
        from ..timeline.shared import Shared
        from ..timeline.timeline import Timeline
        from . import screen

        started = self._started
        self._ready.wait()
        live = Shared(started.job, detailed=True)
        live.connect(may_start=False)
        try:
            screen.show(
                Timeline(live),
                lambda: started.process.poll() is not None or signal.SIGHUP in started.relay.received,
            )
        finally:
            live.close()
        if started.process.poll() is None:
            from .announcer import say

            say(f"job {started.job.id} goes on. Ctrl-C ends it, and `ddptop attach` in another terminal shows it.")

    def finish(self, status: int) -> None:
        from ..collect.protocol import Request

        self._status = status
        self._started.job.signal_collector(signal.SIGCONT)  # in case someone stopped it
        if self._live is not None:
            self._live.send(Request("end", exit_code=status))

    def close(self) -> None:
        from ..present.summary import closing
        from .announcer import say

        job, live = self._started.job, self._live
        try:
            if live is not None and not live.ended and not live.connected:
                if self._collector is not None:  # after a short job it may still be starting
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self._collector.wait(_EXIT_S)
                live.catch_up()
            if live is not None and live.model.state.at_us:
                lost = [] if live.ended else ["The collector did not answer at the end, so the last steps are missing."]
                live.conclude()
                say(closing(live.diagnosis(), lost + live.merge_notices))
                say(f"to see it again: ddptop replay {shlex.quote(_shown(job.recording))}")
            if complaint := job.collector_log():
                say(f"the collector failed, and part of the job may not be recorded: {complaint}")
        finally:
            job.await_collector(_EXIT_S)
            job.remove()


def _shown(path: str | None) -> str:
    with contextlib.suppress(OSError):
        if path and path.startswith(os.getcwd() + os.sep):
            path = os.path.relpath(path)
    return printable(path or "")
