"""The jobs in this user's runtime folder."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import msgspec

from ..wire import procfs, runtime
from ..wire.debug import dropped, ignoring
from ..wire.errors import Ambiguous, UserError
from ..wire.samples import End
from ..wire.text import output_line


@dataclass
class Job:
    id: str
    folder: str
    node: str
    pid: int  # of the command
    started: int  # that process's start time, as /proc gives it
    launcher: int | None = None  # the pid of `ddptop run`
    launcher_started: int | None = None
    command: list[str] = field(default_factory=list)  # with secrets masked
    aliases: list[str] = field(default_factory=list)
    source: str = "probe"
    recording: str | None = None
    attempt: int = 0
    max_bytes: int = 1 << 30
    profile_every_s: float | None = None
    peak_tflops: float | None = None
    ignored: list[str] = field(default_factory=list)
    is_requeued: bool = False
    rings: str | None = None  # in a sweep: the command's runtime folder, which has the rings of all its jobs
    family: str | None = None  # and what this job's ranks have in common
    output: str | None = None  # the file that its output ends up in, if that is not its standard output
    others: list[int] = field(default_factory=list)  # the pids of further tasks, where no launcher is above them all

    @property
    def roots(self) -> list[int]:
        return [self.pid, *self.others]

    def started_as(self, pid: int, launcher: int | None = None) -> Job:
        started, launcher_started = (
            now.started if each and (now := procfs.stat_of(each)) else -1 for each in (pid, launcher)
        )
        return replace(self, pid=pid, started=started, launcher=launcher, launcher_started=launcher_started)

    def save(self) -> None:
        _write(self.folder, runtime.JOB_FILE, self)

    def is_running(self) -> bool:
        return procfs.is_alive(self.pid, self.started) or any(map(procfs.is_alive, self.others))

    def has_process(self, pid: int) -> bool:
        return pid == self.launcher or any(procfs.descends_from(pid, root) for root in self.roots)

    def has_launcher(self) -> bool:
        return self.launcher is not None and procfs.is_alive(self.launcher, self.launcher_started)

    def launcher_is_responsive(self) -> bool:
        now = procfs.stat_of(self.launcher) if self.launcher else None
        return now is not None and now.started == self.launcher_started and now.state not in "Tt"

    def is_suspended(self, rank_pids: Iterable[int]) -> bool:
        """As by Ctrl-Z, which stops `ddptop run` and the job, and not the collector."""
        processes = (procfs.stat_of(pid) if pid else None for pid in (self.launcher, *rank_pids))
        return all(now is not None and now.state == "T" for now in processes)

    def mark_interrupted(self) -> None:
        with ignoring(OSError):
            os.close(os.open(os.path.join(self.folder, runtime.INTERRUPTED_FILE), os.O_CREAT, 0o600))

    def take_interruption(self) -> bool:
        """Whether the launcher has had a signal to end the job, since the last call."""
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.folder, runtime.INTERRUPTED_FILE))
            return True
        return False

    def mark_ended(self, exit_code: int | None) -> None:
        with ignoring(OSError):
            _write(self.folder, runtime.END_FILE, End(exit_code))

    def ending(self) -> End | None:
        try:
            return msgspec.json.decode(procfs.read(os.path.join(self.folder, runtime.END_FILE)), type=End)
        except msgspec.DecodeError:
            dropped()
            return None

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def lock(self) -> int | None:
        """Take the collector's lock, which the kernel frees when its holder dies. None if it is held."""
        fd = os.open(os.path.join(self.folder, runtime.LOCK_FILE), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return None
        return fd

    def await_collector(self, timeout_s: float) -> None:
        """Give it time to close the recording. One that is stuck is killed, so that nothing is left running."""
        deadline = time.monotonic() + timeout_s
        with ignoring(OSError):
            while self.has_collector():
                if time.monotonic() > deadline:
                    self.signal_collector(signal.SIGKILL)
                    return
                time.sleep(0.01)

    def await_removal(self, timeout_s: float) -> None:
        """For a job with no launcher, whose collector removes it at the end, and may not have started yet."""
        deadline = time.monotonic() + timeout_s
        while os.path.isdir(self.folder) and time.monotonic() < deadline:
            time.sleep(0.01)
        self.await_collector(timeout_s)

    def signal_collector(self, number: int) -> None:
        with ignoring(OSError):
            if pid := self._collector_pid():
                os.kill(pid, number)

    def collector_trouble(self) -> str:
        """A clause on why it may not answer, or nothing."""
        pid = self._collector_pid()
        stopped = pid and (now := procfs.stat_of(pid)) and now.state in "Tt"
        return f", which is stopped: resume it with `kill -CONT {pid}`" if stopped else ""

    def _collector_pid(self) -> int | None:
        with ignoring(OSError, ValueError):
            if self.has_collector():
                return int(procfs.read(os.path.join(self.folder, runtime.LOCK_FILE)))
        return None

    def collector_log(self) -> str:
        """The last line that a collector wrote, which it does only as it crashes."""
        return output_line(procfs.read(os.path.join(self.folder, runtime.LOG_FILE)).strip().rpartition(b"\n")[2])

    def has_collector(self) -> bool:
        fd = self.lock()
        if fd is not None:
            os.close(fd)
        return fd is None


def _write(folder: str, name: str, value: Job | End) -> None:
    # The standard library's JSON can carry a path that is not UTF-8.
    path = os.path.join(folder, name)
    with open(path + ".new", "w") as file:
        json.dump(vars(value), file)
    os.rename(path + ".new", path)


def load(folder: str) -> Job | None:
    try:
        with open(os.path.join(folder, runtime.JOB_FILE)) as file:
            return msgspec.convert(json.load(file), Job)
    except (OSError, ValueError, msgspec.ValidationError):
        dropped()
        return None


def running() -> list[Job]:
    """Also clears away what was left by jobs whose launcher and collector were killed."""
    jobs = []
    for folder in runtime.job_folders():
        job = load(folder)
        if job is not None and job.is_running():
            jobs.append(job)
        elif job is not None and not job.has_launcher():
            with ignoring(OSError):
                if not job.has_collector():
                    job.remove()
    return jobs


def grouped(parts: list[Job]) -> list[list[Job]]:
    """Each job's parts. Those of one job have the same id, and are different nodes of it."""
    by_id: dict[str, list[Job]] = {}
    for part in parts:
        by_id.setdefault(part.id, []).append(part)
    found: dict[tuple[str, str | None], list[Job]] = {}
    for part in parts:
        namesakes = by_id[part.id]
        several = len({job.node for job in namesakes}) < len(namesakes)
        found.setdefault((part.id, part.recording if several else None), []).append(part)
    return list(found.values())


def _innermost(nested: list[Job]) -> list[Job]:
    return [
        job for job in nested if not any(other is not job and job.has_process(other.pid) for other in nested)
    ] or nested


def choose(jobs: list[Job], wanted: str | None) -> list[Job]:
    """The job that `wanted` names: by id or alias, by the pid of any of its processes, or by a prefix.

    It has several parts where each task on this host has a `ddptop run` of its own.
    """
    if not jobs:
        prefix = "no job is running" if wanted is None else f"no job matches {wanted!r}, and none is running"
        raise UserError(f"{prefix} for this user on this host. Start one with `ddptop run -- COMMAND`.")
    matches = jobs
    if wanted is not None:
        pid = int(wanted) if wanted.isdecimal() else 0
        matches = (
            [job for job in jobs if job.id == wanted]
            or [job for job in jobs if wanted in job.aliases]
            or _innermost([job for job in jobs if pid and job.has_process(pid)])
            or [job for job in jobs if job.id.startswith(wanted)]
        )
    if len(grouped(matches)) == 1:
        return matches
    if not matches:
        cause = f"no job matches {wanted!r}"
    else:
        cause = "several jobs are running" if wanted is None else f"{wanted!r} matches several jobs"
    listing = "".join(f"\n  {job.id}  pid {job.pid}  {' '.join(job.command)[:80]}" for job in matches or jobs)
    raise (Ambiguous if matches else UserError)(f"{cause}. Name one of these by its id or pid:{listing}")
