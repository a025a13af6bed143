"""A command on a pseudo-terminal, timed from outside by what it draws."""

import fcntl
import os
import pty
import select
import signal
import struct
import termios
import time
from collections.abc import Sequence

import psutil
import pyte
from jobs import JobError

_PATIENCE_S = 120


class Terminal:
    def __init__(self, command: Sequence[str], columns: int = 160, rows: int = 50) -> None:
        self._size = (columns, rows)
        self._drawn = bytearray()
        self._since = 0  # where the answer to the latest key begins
        self._asked = time.perf_counter()
        pid, self._fd = pty.fork()
        if not pid:
            fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
            environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
            os.execve(command[0], list(command), {**environment, "TERM": "xterm-256color", "LC_ALL": "C.UTF-8"})
        self.process = psutil.Process(pid)

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        os.close(self._fd)

    def press(self, keys: str) -> None:
        self.idle(0)
        self._since, self._asked = len(self._drawn), time.perf_counter()
        os.write(self._fd, keys.encode())

    def seconds_until(self, text: str) -> float:
        """From the latest key, or from the start."""
        while text.encode() not in self._drawn[self._since :]:
            if not self._read(_PATIENCE_S) or time.perf_counter() - self._asked > _PATIENCE_S:
                raise JobError(f"{text!r} never came. The screen was:\n{self.screen()}")
        return time.perf_counter() - self._asked

    def idle(self, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        while self._read(max(0, deadline - time.perf_counter())):
            pass

    def screen(self) -> str:
        screen = pyte.Screen(*self._size)
        pyte.ByteStream(screen).feed(bytes(self._drawn[-200_000:]))
        return "\n".join(line.rstrip() for line in screen.display)

    def _read(self, timeout_s: float) -> bool:
        try:
            data = os.read(self._fd, 1 << 16) if select.select([self._fd], [], [], timeout_s)[0] else b""
        except OSError:  # the command has ended
            return False
        self._drawn += data
        return bool(data)
