"""Launch a job under `ddptop run`, follow what it announces, and read its report."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

DDPTOP = [sys.executable, "-m", "ddptop"]
ANNOUNCEMENT = re.compile(r"ddptop: (warning|critical)\b")

Finding = dict[str, Any]


class JobError(Exception):
    """A job or its report failed, so that there is nothing to judge."""


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


@dataclass(frozen=True)
class Announcement:
    unix_s: float
    text: str


class RunningJob:
    """A context manager that leaves none of the job's processes behind."""

    def __init__(self, name: str, command: Sequence[str], recording: Path) -> None:
        self.announcements: list[Announcement] = []
        self.output: list[str] = []
        self._process = subprocess.Popen(
            [*DDPTOP, "run", "--no-tui", "--job", name, "--out", str(recording), "--", *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        self.pid = self._process.pid
        self._readers = [
            threading.Thread(target=self._follow, args=[stream], daemon=True)
            for stream in (self._process.stdout, self._process.stderr)
        ]
        for reader in self._readers:
            reader.start()

    def __enter__(self) -> "RunningJob":
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.running:
            return
        descendants = psutil.Process(self._process.pid).children(recursive=True)
        self.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        for process in [*descendants, self._process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def terminate(self) -> None:
        self._process.terminate()

    def wait(self, timeout_s: float, *, may_fail: bool = False) -> None:
        try:
            exit_code = self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            raise self.error(f"the job still ran after {timeout_s:.0f} s") from None
        for reader in self._readers:
            reader.join(2)  # an orphan may hold the pipe open
        if exit_code and not may_fail:
            raise self.error(f"the job exited with {exit_code}")

    def error(self, what: str) -> JobError:
        return JobError("\n    ".join([f"{what}; its output ended:", *self.output[-15:]]))

    def _follow(self, stream: IO[str]) -> None:
        with stream:
            for line in stream:
                self.output.append(line.rstrip())
                if stream is self._process.stderr and ANNOUNCEMENT.match(line):
                    self.announcements.append(Announcement(time.time(), line.rstrip()))


def read_report(recording: Path) -> dict[str, Any]:
    done = subprocess.run([*DDPTOP, "report", str(recording), "--json"], capture_output=True, text=True)
    if done.returncode:
        raise JobError(f"ddptop report exited with {done.returncode}: {done.stderr.strip()}")
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def label(finding: Finding) -> str:
    return f"{finding['code']}/{finding['cause']}"
