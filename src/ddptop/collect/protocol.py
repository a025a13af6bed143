"""What a collector and a viewer say on their socket.

Each side opens with a greeting that holds its version. Then come frames: a length and a packed value.
The viewer sends a `Hello` and then `Request`s; the collector a `Welcome` and then `Update`s.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass, field

from ..recording.codec import Damaged, pack
from ..wire.samples import Tick

VERSION = 1
_GREETING = struct.Struct("<8sH")
_MAGIC = b"ddptop\r\n"
_LENGTH = struct.Struct("<I")
MAX_REQUEST_BYTES = 1 << 16
MAX_UPDATE_BYTES = 1 << 25


class WrongVersion(Damaged):
    pass


@dataclass
class Hello:
    detailed: bool = False  # a person is watching, so sample every worker on every tick
    merging: bool = False  # one node of several: its summary is of no use, but its recent ticks are


@dataclass
class Welcome:
    state: bytes = b""  # the model so far
    incidents: bytes = b""
    ticks: list[Tick] = field(default_factory=list)
    output: list[str] = field(default_factory=list)


@dataclass
class Request:
    op: str  # "stacks", "focus", "profile" or "end"
    ranks: list[int] = field(default_factory=list)
    steps: int = 0
    targets: list[tuple[int, int, int]] = field(default_factory=list)  # rank, loader and worker
    exit_code: int | None = None


@dataclass
class Update:
    tick: Tick | None = None
    output: list[str] = field(default_factory=list)  # whole lines, then the unfinished one
    answer: str | None = None  # to a request
    failed: bool = False
    final: bool = False  # the last answer to that request


def greeting() -> bytes:
    return _GREETING.pack(_MAGIC, VERSION)


def frame(message: object) -> bytes:
    data = pack(message)
    return _LENGTH.pack(len(data)) + data


class Inbox:
    """Cuts a stream into frames. Raises Damaged at anything else."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._greeted = False

    def feed(self, data: bytes) -> list[bytes]:
        buffer = self._buffer
        buffer += data
        if not self._greeted:
            if len(buffer) < _GREETING.size:
                return []
            magic, version = _GREETING.unpack_from(buffer)
            if magic != _MAGIC:
                raise Damaged("the other side is not ddptop")
            if version != VERSION:
                raise WrongVersion(f"the other side speaks protocol {version}, and this ddptop speaks {VERSION}")
            del buffer[: _GREETING.size]
            self._greeted = True
        frames = []
        while len(buffer) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(buffer)
            if length > self._max_bytes:
                raise Damaged(f"a frame of {length} bytes")
            if len(buffer) < _LENGTH.size + length:
                break
            frames.append(bytes(buffer[_LENGTH.size : _LENGTH.size + length]))
            del buffer[: _LENGTH.size + length]
        return frames
