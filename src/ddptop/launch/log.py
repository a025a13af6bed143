"""The file in memory that takes the job's output while the screen has the terminal.

A pipe could block the job, and a file on disk could fill up and fail its next write.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import resource
import sys
import tempfile
import threading
import time

from ..collect.output import KEPT_BYTES, LOG_NAME, trim
from ..wire.debug import dropped, ignoring

_TRIM_EVERY_S = 0.05
_CHUNK_BYTES = 1 << 16


def can_capture() -> bool:
    """A limit on the size of files holds for one in memory too, and the terminal has none."""
    return resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY


class Log:
    def __init__(self, job_id: str) -> None:
        libc = ctypes.CDLL(None, use_errno=True)  # conda's Pythons lack os.memfd_create
        self.fd: int = libc.memfd_create(LOG_NAME.encode(), 1)  # closed on exec
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_APPEND)
        self._job_id = job_id
        self._copied = 0

    def keep_bounded(self) -> None:
        """From a thread, as a terminal that is stopped or slow holds up the copying."""

        def keep() -> None:
            while True:
                trim(self.fd)
                time.sleep(_TRIM_EVERY_S)

        threading.Thread(target=keep, daemon=True).start()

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
        if not self.copy_to_terminal():
            with (
                ignoring(OSError),
                tempfile.NamedTemporaryFile(prefix=f"ddptop-{self._job_id}-", suffix=".log", delete=False) as file,
            ):
                self._copy(file.fileno())

    def _copy(self, out: int) -> None:
        end = os.fstat(self.fd).st_size
        if end < self._copied:  # the job opened /dev/stdout anew, which empties a file
            self._copied = 0
        while self._copied < end:
            data = os.pread(self.fd, _CHUNK_BYTES, self._copied)
            if (size := os.fstat(self.fd).st_size) - KEPT_BYTES > self._copied:
                first = size - KEPT_BYTES // 2  # well clear of what is to be given back next
                os.write(out, f"\nddptop: {first - self._copied:,} bytes of the job's output were dropped.\n".encode())
                self._copied = first
            elif data:
                self._copied += os.write(out, data)
            else:
                return
