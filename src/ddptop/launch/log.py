"""The file that takes the job's output while the TUI has the terminal. A pipe could block the job."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile


class Log:
    def __init__(self, job_id: str) -> None:
        self.fd, self.path = tempfile.mkstemp(prefix=f"ddptop-{job_id}-", suffix=".log")
        self._copied = 0
        self._whole = True

    def copy_to_terminal(self) -> None:
        """All that has not been shown yet."""
        try:
            while data := os.pread(self.fd, 1 << 16, self._copied):
                self._copied += os.write(sys.stdout.fileno(), data)
        except OSError:
            self._whole = False  # the terminal has closed, so the file is all there is

    def remove(self) -> None:
        self.copy_to_terminal()
        if self._whole:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
