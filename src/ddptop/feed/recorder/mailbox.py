"""Asks other nodes for stacks through the shared folder, when there is no other way to reach them.

Only a viewer that merges the nodes can know some culprits. It leaves one small file, which each
collector with ranks out of view reads once a second. The file can ask for stack samples and for whole
digests, and nothing else.
"""

import os
from pathlib import Path

from msgspec import Struct

from ...recording import segment
from ...recording.codec import Damaged, pack, unpack
from ...wire.background import Repeated
from ...wire.debug import ignoring

_NAME = "ask"
_MAX_BYTES = 1 << 16
MAX_TARGETS = 16


class Ask(Struct):
    token: str  # new in each file, so that one left behind asks only once
    focus: list[tuple[int, int, int]]  # rank, loader and worker
    stacks: str = ""  # a token of its own, which outlasts a few files in case a reader misses one
    shown: list[int] = []  # the ranks on a screen


def post(folder: Path, focus: list[tuple[int, int, int]], stacks: str, shown: list[int]) -> None:
    with ignoring(OSError), segment.replacing(folder / _NAME) as file:
        file.write(pack(Ask(os.urandom(4).hex(), focus[:MAX_TARGETS], stacks, shown)))


def clear(folder: Path) -> None:
    with ignoring(OSError):
        os.unlink(folder / _NAME)


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self._path = folder / _NAME
        self._reading: Repeated[Ask | None] | None = None
        self._last = Ask("", [])

    def take(self) -> Ask | None:
        """What is newly asked. It never waits for the disk."""
        self._reading = self._reading or Repeated(self._read)
        ask = self._reading.take()
        if ask is None or ask.token == self._last.token:
            return None
        last, self._last = self._last, ask
        return Ask(ask.token, ask.focus[:MAX_TARGETS], "" if ask.stacks == last.stacks else ask.stacks, ask.shown)

    def _read(self) -> Ask | None:
        with ignoring(OSError, Damaged), segment.open_segment(self._path) as file:
            return unpack(file.read(_MAX_BYTES), Ask)
        return None
