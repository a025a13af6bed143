"""Runs py-spy: never blocking, as that mode has left jobs stopped, and always with a time limit."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from typing import IO, NamedTuple, TypeVar

import msgspec

from ...stacks.signs import bare
from ...stacks.source_files import RawFrame
from ...wire import procfs

T = TypeVar("T")
RATE_HZ = 25
_LIMIT_S = 4
_MAIN = ("<module>", "_run_module_as_main")


class SpyFailed(Exception):
    """This attempt failed, and the next may work."""


class SpyUnavailable(SpyFailed):
    """No attempt will work. The message gives the remedy."""


class Recorded(NamedTuple):
    name: str
    id: int | None  # the kernel's, from Python 3.11 on
    stacks: list[list[RawFrame]]


class _Local(msgspec.Struct):
    name: str
    repr: str | None = None


class _Frame(msgspec.Struct):
    name: str
    filename: str = ""
    file: str | None = None
    line: int | None = None
    locals: list[_Local] | None = None

    def raw(self) -> RawFrame:
        return self.file or self.filename, self.line or 0, self.name


class _Thread(msgspec.Struct):
    frames: list[_Frame]
    active: bool = False
    owns_gil: bool = False


class _Samples(msgspec.Struct):
    samples: list[list[int]]
    name: str = ""  # as in `Thread 4711 "MainThread"`


class _Speedscope(msgspec.Struct):
    profiles: list[_Samples]
    shared: _Thread


running: set[subprocess.Popen[bytes]] = set()


def executable() -> str | None:
    # pipx and unactivated environments leave ddptop's own scripts off PATH.
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.environ.get("PATH", "")]
    return os.environ.get("DDPTOP_PY_SPY") or shutil.which("py-spy", path=os.pathsep.join(folders))


def dump(pid: int) -> list[RawFrame]:
    """The stack of the thread that trains or fetches, innermost frame first."""
    main, *stacks = dump_threads(pid)
    if main[0][2] == "_engine_run_backward":  # on CUDA, backward's Python code runs on autograd's thread
        return next((stack for stack in stacks if _is_called_from_native_code(stack)), []) + main
    return main


def dump_threads(pid: int) -> list[list[RawFrame]]:
    """The stack of each thread, that one first."""
    stacks = [[frame.raw() for frame in thread.frames] for thread in _dumped(pid) if thread.frames]
    if not stacks:
        raise SpyFailed("no Python thread")
    return sorted(stacks, key=_importance, reverse=True)


def sleeps_with_the_gil(pid: int) -> bool:
    return any(thread.owns_gil and not thread.active for thread in _dumped(pid))


def _dumped(pid: int, *options: str) -> list[_Thread]:
    return _decode(_run(["dump", "--json", *options], pid, _LIMIT_S), list[_Thread])


def _is_called_from_native_code(stack: Sequence[RawFrame]) -> bool:
    """The thread is neither the main one, nor one of `threading`'s, nor the probe's."""
    file, _, function = stack[-1]
    return bare(function) not in (*_MAIN, "_bootstrap") and "/ddptop/probe/" not in file


def whole_numbers(pid: int, function: str, names: Sequence[str]) -> list[int] | None:
    """These variables of the innermost call of a function, and no other. py-spy spells out none above 60 bits."""
    for thread in _dumped(pid, "--locals"):
        for frame in thread.frames:
            if frame.name == function:
                values = {local.name: local.repr or "" for local in frame.locals or ()}
                found = [int(values[name]) for name in names if values.get(name, "").isdecimal()]
                return found if len(found) == len(names) else None
    return None


def record(pid: int, seconds: int) -> list[list[RawFrame]]:
    """A burst of that thread's stacks."""
    return next((thread.stacks for thread in record_threads(pid, seconds)), [])


def record_threads(pid: int, seconds: int, rate_hz: int = RATE_HZ, with_gil: bool = False) -> list[Recorded]:
    """A burst of each thread's stacks, that one first. `with_gil` keeps only those that held the GIL."""
    with _scratch_file() as file:
        options = [
            "record",
            "--idle",
            *["--gil"] * with_gil,
            "--format=speedscope",
            f"--rate={rate_hz}",
            f"--duration={seconds}",
        ]
        _run([*options, "--output", f"/proc/self/fd/{file.fileno()}"], pid, 2 * seconds + _LIMIT_S, file.fileno())
        result = _decode(file.read(), _Speedscope)
    frames = [frame.raw() for frame in result.shared.frames]
    threads = [
        Recorded(
            profile.name.partition('"')[2][:-1],
            next((int(word) for word in profile.name.split()[1:2] if word.isdecimal()), None),
            [[frames[at] for at in one[::-1]] for one in profile.samples if one],
        )
        for profile in result.profiles
    ]
    return sorted(threads, key=lambda thread: max(map(_importance, thread.stacks), default=-1), reverse=True)


def _scratch_file() -> IO[bytes]:
    """In memory, as any folder may be full or gone. Conda's Pythons are built without that call."""
    try:
        return open(os.memfd_create("samples"), "rb") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
    except OSError as error:
        raise SpyFailed(f"no temporary file: {error.strerror}") from error


def _importance(stack: Sequence[RawFrame]) -> int:
    """py-spy lists threads in no fixed order, and cannot always name them."""
    names = {bare(name) for _, _, name in stack}
    if "_worker_loop" in names and "_feed" not in names and any("/data" in file for file, _, _ in stack):
        return 4
    if stack[-1][2] in _MAIN:
        return 3 if names & {"ddptop_hook", "_call_impl", "_engine_run_backward"} else 1
    return 2 if "_call_impl" in names else 0


def _run(arguments: list[str], pid: int, limit_s: float, *fds: int) -> bytes:
    program = executable()
    if program is None:
        raise SpyUnavailable("py-spy is not installed; `pip install py-spy` in ddptop's Python environment adds it.")
    command = [program, *arguments, "--nonblocking", "--full-filenames", "--pid", str(pid)]
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, pass_fds=fds
        )
    except OSError as error:
        raise SpyUnavailable(f"py-spy does not start ({error.strerror}); install it again.") from error
    running.add(process)
    try:
        out, err = process.communicate(timeout=limit_s)
    except subprocess.TimeoutExpired as error:
        process.kill()
        process.wait()
        raise SpyFailed(f"no answer in {limit_s} s") from error
    finally:
        running.discard(process)
    if process.returncode == 0:
        return out
    message = err.decode(errors="replace").strip()
    if any(sign in message.lower() for sign in ("permission denied", "not permitted")) and procfs.is_alive(pid):
        raise SpyUnavailable(f"py-spy may not read the job. {ptrace_remedy()}")
    raise SpyFailed(message.partition("\n")[0] or f"exit code {process.returncode}")


def _decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SpyFailed(f"unreadable output: {error}") from error


def ptrace_remedy() -> str:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "Add SYS_PTRACE to securityContext.capabilities.add in the pod's container."
    if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        return "Start the container with `--cap-add SYS_PTRACE`, or enter it with `docker exec --privileged`."
    if procfs.read("/proc/sys/kernel/yama/ptrace_scope").strip() not in (b"", b"0"):
        return "Allow it with `sudo sysctl kernel.yama.ptrace_scope=0`."
    return 'Allow it with `sudo setcap cap_sys_ptrace+ep "$(which py-spy)"`.'
