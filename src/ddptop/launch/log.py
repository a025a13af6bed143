"""Where the job's output goes while the screen has the terminal.

The job writes to a pseudo-terminal, so that it behaves as on the real one. A `cat` that only SIGKILL can end copies
from there to a file in memory. So no write depends on ddptop's being alive, or on room on a disk.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import resource
import signal
import sys
import tempfile
import termios
import threading
import time

from ..collect.output import KEPT_BYTES, LOG_NAME, trim
from ..wire.debug import dropped, ignoring

_TRIM_EVERY_S = 0.05
_LAST_OUTPUT_S = 1
_CHUNK_BYTES = 1 << 16


def can_capture() -> bool:
    """A limit on the size of files holds for one in memory too, and the terminal has none."""
    return resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY


class Log:
    def __init__(self, job_id: str) -> None:
        libc = ctypes.CDLL(None, use_errno=True)  # conda's Pythons lack os.memfd_create
        self._fd: int = libc.memfd_create(LOG_NAME.encode(), 1)  # closed on exec
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._job_id = job_id
        self._copied = 0
        self._master, self.fd = os.openpty()
        settings = termios.tcgetattr(self.fd)
        settings[1] &= ~termios.OPOST  # the real terminal does that, later
        termios.tcsetattr(self.fd, termios.TCSANOW, settings)
        self._follow_size()
        streams = [(os.POSIX_SPAWN_DUP2, self._master, 0), (os.POSIX_SPAWN_DUP2, self._fd, 1)]
        self._copier = os.posix_spawnp(
            "cat",
            ["cat"],
            {},
            file_actions=[*streams, (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)],
            setpgroup=0,
            setsigmask=signal.valid_signals(),
        )
        self.path = f"/proc/{self._copier}/fd/1"

    def begin(self) -> None:
        """Once the job has its end. From a thread, as a terminal that is stopped or slow holds up the copying."""
        os.close(self.fd)

        def keep() -> None:
            while True:
                trim(self._fd)
                self._follow_size()
                time.sleep(_TRIM_EVERY_S)

        threading.Thread(target=keep, daemon=True).start()

    def _follow_size(self) -> None:
        with ignoring(OSError):
            fcntl.ioctl(self._master, termios.TIOCSWINSZ, fcntl.ioctl(sys.stdout, termios.TIOCGWINSZ, bytes(8)))

    def copy_to_terminal(self) -> bool:
        """All that has not been shown yet. False if the terminal has closed."""
        try:
            self._copy(sys.stdout.fileno())
        except OSError:
            dropped()
            return False
        return True

    def close(self) -> None:
        """What a closed terminal could not show goes into a temporary file."""
        deadline = time.monotonic() + _LAST_OUTPUT_S  # a process that the job left behind may keep it open
        while not os.waitpid(self._copier, os.WNOHANG)[0] and time.monotonic() < deadline:
            time.sleep(0.01)
        if not self.copy_to_terminal():
            with (
                ignoring(OSError),
                tempfile.NamedTemporaryFile(prefix=f"ddptop-{self._job_id}-", suffix=".log", delete=False) as file,
            ):
                self._copy(file.fileno())

    def _copy(self, out: int) -> None:
        end = os.fstat(self._fd).st_size
        while self._copied < end:
            data = os.pread(self._fd, _CHUNK_BYTES, self._copied)
            if (size := os.fstat(self._fd).st_size) - KEPT_BYTES > self._copied:
                first = size - KEPT_BYTES // 2  # well clear of what is to be given back next
                os.write(out, f"\nddptop: {first - self._copied:,} bytes of the job's output were dropped.\n".encode())
                self._copied = first
            elif data:
                self._copied += os.write(out, data)
            else:
                return
