"""Checks all that can be checked, and then starts the job."""

from __future__ import annotations

import errno
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from ..collect import jobs
from ..recording.folder import claim
from ..wire import runtime
from ..wire.errors import UserError
from ..wire.text import mask_command
from . import environment
from .identity import identify
from .log import Log
from .signals import Relay


@dataclass
class Started:
    job: jobs.Job
    process: subprocess.Popen[bytes]
    relay: Relay
    log: Log | None


def start(
    command: list[str],
    name: str | None,
    out: str | None,
    capture: bool,
    max_bytes: int,
    profile_every_s: float | None,
) -> Started:
    if sys.platform != "linux":
        raise UserError("live jobs need Linux. `ddptop replay` and `ddptop report` work anywhere.")
    if not command:
        raise UserError(
            "there is no command to run. Give one, as in `ddptop run -- torchrun --nproc-per-node 2 train.py`."
        )
    if shutil.which(command[0]) is None:
        hint = f" For a script, try `ddptop run -- python {command[0]}`." if command[0].endswith(".py") else ""
        cause = "is not executable" if os.path.isfile(command[0]) else "was not found"
        raise UserError(f"the command {command[0]!r} {cause}. Check its spelling and PATH.{hint}")
    variables = environment.as_received()
    job = prepare(command, name, out, variables)
    try:
        log = Log(job.id) if capture else None
        if log is not None:
            variables.setdefault("PYTHONUNBUFFERED", "1")  # as on the terminal that it would have had
        relay = Relay()
        process = _spawn(command, environment.with_probe(variables, job.folder), log)
    except BaseException:
        job.remove()
        raise
    relay.aim(process.pid)
    job = replace(job.started_as(process.pid, os.getpid()), max_bytes=max_bytes, profile_every_s=profile_every_s)
    return Started(job, process, relay, log)


def prepare(command: list[str], name: str | None, out: str | None, variables: dict[str, str]) -> jobs.Job:
    """A job that has its runtime folder and its recording, and no process yet."""
    identity = identify(command, name, variables)
    recording = Path(out if out is not None else os.path.join(runtime.DEFAULT_RUNS, identity.id)).absolute()
    jobs.running()  # clears away what killed jobs left
    folder = runtime.make_job_folder(f"{identity.id}.{os.getpid()}")
    job = jobs.Job(identity.id, folder, identity.node, 0, 0, command=mask_command(command), aliases=identity.aliases)
    try:
        attempt = claim(recording, identity.id, identity.node, identity.repeatable)
    except BaseException:
        job.remove()
        raise
    return replace(job, recording=str(recording), attempt=attempt)


def become(command: list[str]) -> NoReturn:
    """Replace this process with the bare command."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would be inherited
        signal.signal(number, signal.SIG_DFL)
    os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], environment.as_received())


def _spawn(command: list[str], variables: dict[str, str], log: Log | None) -> subprocess.Popen[bytes]:
    fd = log.fd if log else None
    try:
        # Launchers such as srun hand the job descriptors of their own, so none is closed.
        return subprocess.Popen(command, env=variables, stdout=fd, stderr=fd, close_fds=False)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line, which a shell runs itself
            return _spawn(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]], variables, log)
        raise UserError(
            f"cannot start {command[0]!r}: {error.strerror}. If it is a script, check its #! line."
        ) from error
