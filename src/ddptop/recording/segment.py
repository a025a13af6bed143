"""The bytes of one file: a magic string, a version, then checksummed chunks that each decode alone."""

import contextlib
import errno
import os
import stat
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..wire.debug import ignoring
from ..wire.errors import UserError
from .codec import MAX_UNPACKED_BYTES, Damaged, pack, unpack
from .layout import TEMPORARY_SUFFIX

MAGIC = b"\x89ddptop\n"
MAJOR, MINOR = 2, 3
_VERSION = struct.Struct("<8sHH")  # magic, major, minor
_MARKER = b"\xd7\xd0ch"
_HEAD = struct.Struct("<4scIqqI")  # marker, kind, payload's length, first_us, last_us, payload's checksum
_CHECKSUM_BYTES = 4
_PREAMBLE_BYTES = _VERSION.size + _CHECKSUM_BYTES
_HEAD_BYTES = _HEAD.size + _CHECKSUM_BYTES
_SEARCH_BYTES = 1 << 16
MAX_PAYLOAD_BYTES = MAX_UNPACKED_BYTES

# Kinds of chunk.
HEADER = b"H"
TICKS = b"T"
STATE = b"S"
INCIDENTS = b"I"
DIGEST = b"D"


@dataclass
class Header:
    """Who wrote a segment."""

    node: str
    attempt: int
    job: str | None = None
    process: str | None = None  # see `liveness.this_process`
    skew_us: int = 0  # in a claim: the file system's clock less the node's


class Chunk(NamedTuple):
    kind: bytes
    first_us: int
    last_us: int
    payload: bytes

    def framed(self) -> bytes:
        fields = len(self.payload), self.first_us, self.last_us, zlib.crc32(self.payload)
        return _sealed(_HEAD.pack(_MARKER, self.kind, *fields)) + self.payload


class Piece(NamedTuple):
    """A stretch of a file: an intact chunk, or bytes that are none."""

    start: int
    end: int
    chunk: Chunk | None = None
    unfinished: bool = False  # runs into the end of the file, as a write in progress does


def opening(header: Header) -> bytes:
    return _sealed(_VERSION.pack(MAGIC, MAJOR, MINOR)) + Chunk(HEADER, 0, 0, pack(header)).framed()


def open_segment(path: Path) -> BinaryIO:
    """Opens a regular file only: a FIFO under a segment's name would hang the reader."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "Not a regular file")
    return os.fdopen(fd, "rb")


def pieces(path: Path, start: int = 0) -> Iterator[Piece]:
    """The file as long as it is now, from its beginning or from the start of an earlier piece."""
    with open_segment(path) as file:
        size = os.fstat(file.fileno()).st_size
        if start == 0:
            start = _PREAMBLE_BYTES
            if not _check_preamble(path, file.read(start)):
                yield Piece(0, min(start, size), unfinished=size < start)
        while start < size:
            chunk, end = _chunk_at(file, start, size)
            if chunk:
                yield Piece(start, end, chunk)
            else:
                # The length is not trusted here, as bytes may have been cut out of the middle.
                wanted, end = end, _next_head(file, start + 1, size)
                yield Piece(start, end, unfinished=wanted > size == end)
            start = end


def chunks(path: Path, kind: bytes) -> Iterator[Chunk]:
    return (piece.chunk for piece in pieces(path) if piece.chunk and piece.chunk.kind == kind)


def read_header(path: Path) -> Header | None:
    with ignoring(OSError, Damaged):
        first = next((piece.chunk for piece in pieces(path) if piece.chunk), None)
        if first and first.kind == HEADER:
            return unpack(first.payload, Header)
    return None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that appears under its name whole or not at all."""
    temporary = path.with_name(f"{path.name}.{os.urandom(4).hex()}{TEMPORARY_SUFFIX}")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # the caller is about to delete the only other copy
        os.replace(temporary, path)
    finally:
        with ignoring(OSError):
            os.unlink(temporary)


def write_whole(path: Path, header: Header, content: Iterable[Chunk] = ()) -> None:
    with replacing(path) as file:
        file.write(opening(header))
        file.writelines(chunk.framed() for chunk in content)


def _sealed(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")


def _is_sealed(data: bytes, prefix: bytes, size: int) -> bool:
    return len(data) == size and data.startswith(prefix) and _sealed(data[:-_CHECKSUM_BYTES]) == data


def _check_preamble(path: Path, data: bytes) -> bool:
    # Its checksum tells a newer version from a flipped bit.
    if not _is_sealed(data, MAGIC, _PREAMBLE_BYTES):
        return False
    _, major, minor = _VERSION.unpack_from(data)
    if major > MAJOR:
        raise UserError(
            f"{path} is in recording format {major}.{minor}, and this ddptop reads formats up to {MAJOR}. "
            "Upgrade with: pip install --upgrade ddptop"
        )
    return True


def _chunk_at(file: BinaryIO, start: int, size: int) -> tuple[Chunk | None, int]:
    """The chunk if it is intact, and where it claims to end."""
    file.seek(start)
    head = file.read(_HEAD_BYTES)
    end = start + _HEAD_BYTES
    if not _is_sealed(head, _MARKER, _HEAD_BYTES):
        return None, end
    _, kind, length, first_us, last_us, checksum = _HEAD.unpack_from(head)
    if length > MAX_PAYLOAD_BYTES:
        return None, end
    end += length
    if end > size or zlib.crc32(payload := file.read(length)) != checksum:
        return None, end
    return Chunk(kind, first_us, last_us, payload), end


def _next_head(file: BinaryIO, start: int, size: int) -> int:
    for block_at in range(start, size, _SEARCH_BYTES):
        file.seek(block_at)
        block = file.read(_SEARCH_BYTES + _HEAD_BYTES)
        at = -1
        while (at := block.find(_MARKER, at + 1)) >= 0:
            if _is_sealed(block[at : at + _HEAD_BYTES], _MARKER, _HEAD_BYTES):
                return min(block_at + at, size)
    return size
