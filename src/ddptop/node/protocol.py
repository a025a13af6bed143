"""What a collector and a viewer say on their socket.

The collector opens with a greeting that holds its version, and the viewer answers with the same.
Then come frames: a length and a packed value. The viewer sends a `Hello` and then `Request`s. The collector sends
`Update`s, of which the first holds a `Welcome`. A relay speaks for all the collectors of a job on its host, in the
same way.
"""

import struct
from dataclasses import dataclass, field

from ..recording.codec import Damaged, pack
from ..wire.samples import Tick

VERSION = 3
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
    past_s: int = 0  # a node's totals cannot be merged with others', so ask for digests, from so long ago


@dataclass
class Welcome:
    state: bytes  # the model before `digests`
    incidents: bytes
    digests: list[bytes] = field(default_factory=list)  # each packed
    output: list[str] = field(default_factory=list)
    node: str = ""
    now_us: int = 0  # by the node's clock
    recording: bytes = b""  # its folder
    version: int = 0  # of the state and the digests


@dataclass
class Request:
    op: str  # "stacks", "focus", "show", "profile", "inject", "end", or "recap" for another `Welcome`
    ranks: list[int] = field(default_factory=list)
    steps: int = 0
    targets: list[tuple[int, int, int]] = field(default_factory=list)  # rank, loader and worker
    exit_code: int | None = None
    node: str | None = None  # for a relay: the one collector that is meant


@dataclass
class Update:
    tick: Tick | None = None
    digest: bytes = b""  # packed, in place of ticks
    node: str = ""  # whose output it is
    output: list[str] = field(default_factory=list)  # whole lines, then the unfinished one
    answer: str | None = None  # to a request
    failed: bool = False
    final: bool = False  # the last answer to that request
    welcome: Welcome | None = None
    nodes: list[str] | None = None  # from a relay: the collectors whose welcomes will follow


def greeting() -> bytes:
    return _GREETING.pack(_MAGIC, VERSION)


def frame(message: object) -> bytes:
    return framed(pack(message))


def framed(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


class Inbox:
    """Cuts a stream into frames. Raises Damaged at anything else."""

    def __init__(self, max_bytes: int, noise_bytes: int = 0) -> None:
        """`noise_bytes` may come before the greeting, as a remote shell's start-up files may print."""
        self.greeted = False
        self._max_bytes = max_bytes
        self._noise_bytes = noise_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        buffer = self._buffer
        buffer += data
        if not self.greeted:
            start = buffer.find(_MAGIC, 0, self._noise_bytes + len(_MAGIC))
            if start < 0 and len(buffer) >= self._noise_bytes + len(_MAGIC):
                raise Damaged("the other side is not ddptop")
            if start < 0 or len(buffer) < start + _GREETING.size:
                return []
            _, version = _GREETING.unpack_from(buffer, start)
            if version != VERSION:
                age = "an older" if version < VERSION else "a newer"
                raise WrongVersion(f"it belongs to {age} ddptop (protocol {version}, and this one speaks {VERSION})")
            del buffer[: start + _GREETING.size]
            self.greeted = True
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
