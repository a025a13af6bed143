"""The memory-mapped file through which one process of the job talks to the collector.

    header | collector's bookmark | slot | boards | ring

The slot says what the process is doing now, and is rewritten in place. Boards hold JSON that changes
seldom. The ring holds fixed-size records. The writer never waits for the reader: it overwrites, and
as the counters in a rank's records are cumulative, an overflow loses detail but no time.
"""

import json
import mmap
import os
import struct
import zlib
from typing import Any, NamedTuple

from .codes import PHASES

MAGIC = b"ddptopR8"
_BOOKMARK_AT = 64
_SLOT_AT = 704
_BOARDS_AT = 1024
_BOARD_HEAD = struct.Struct("<II")  # length, checksum
MAX_INDICES = 64


class Layout(NamedTuple):
    """A record ends with its number. A slot ends with the next record's, and lies between two equal stamps."""

    suffix: str
    slot: struct.Struct
    record: struct.Struct
    capacity: int
    boards: tuple[int, ...]  # sizes

    def board_at(self, board: int) -> int:
        return _BOARDS_AT + sum(self.boards[:board])

    @property
    def ring_at(self) -> int:
        return self.board_at(len(self.boards))

    @property
    def size(self) -> int:
        return self.ring_at + self.capacity * self.record.size


# The boards. A worker has the first two.
REPLY, FACTS, QUEUES, DEVICE, MODULES, LOOKS, INSPECTION, MEMORY, ACTIVITY, PASSES, REGIONS = range(11)
_JSON_BOARDS = (65536, 262144, 65536, 8192, 262144, 65536, 262144, 32768, 32768)
MAX_LOADERS = 128
# PASSES holds no JSON, but for each loader the passes begun, and the length of the last one if it ran out, or -1.
_PASS = struct.Struct("=qq")
# Nor does REGIONS. It has triples: for each region its calls, timed calls and their time; then the latest timed calls,
# each as its region, its start and its length.
MAX_REGIONS, SLICES = 64, 256
_TRIPLE = struct.Struct("=qqq")

# A rank changes its slot ten times a step, so it sets the stamps once and then stores single fields, in an
# order that at worst leaves the phase just ended out of one reading.
STAMP, SINCE_NS, PHASE, BEGAN_NS, SAMPLES, TOKENS, SAVED_NS = range(7)
# A record is a copy of the slot from here to NUMBER. The first six are set as a span ends.
STEPS, BATCHES, FLAGS, SYNCED, ITEMS, INFERENCES = range(7, 13)
GROUP, SEQ, OP, NBYTES, MESSAGE, LOADER, WORKER_ID, TOTALS_NS = range(13, 21)
NUMBER = TOTALS_NS + PHASES
LAST_STAMP = NUMBER + 1

RANK = Layout(
    ".rank",
    struct.Struct(f"={LAST_STAMP + 1}q"),
    struct.Struct(f"={LAST_STAMP - STEPS}q"),
    capacity=8192,
    boards=(*_JSON_BOARDS, _PASS.size * (MAX_LOADERS + 1), _TRIPLE.size * (MAX_REGIONS + SLICES)),
)
WORKER = Layout(
    ".worker",
    # stamp, since_ns, state, number, stamp
    struct.Struct("<QqhQQ"),
    # wall_ns, cpu_ns, delay_ns, count of indices, indices, number
    struct.Struct(f"<qqqh{MAX_INDICES}qQ"),
    capacity=96,
    boards=(32768, 8192),
)


class DamagedRing(Exception):
    """The file is not a ring of this version."""


class RingWriter:
    def __init__(self, folder: str, layout: Layout) -> None:
        self.layout = layout
        self.written = 0
        self._stamp = 0
        self._ring_at = layout.ring_at
        path = os.path.join(folder, f"{os.getpid()}{layout.suffix}")
        fd = os.open(path + ".new", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Touching a page that a full tmpfs cannot supply is a SIGBUS, so all are claimed now.
            os.posix_fallocate(fd, 0, layout.size)
            self.map = mmap.mmap(fd, layout.size)
            self.map[: len(MAGIC)] = MAGIC
            os.rename(path + ".new", path)
        except OSError:
            os.unlink(path + ".new")
            raise
        finally:
            os.close(fd)

    def slot_array(self) -> memoryview:
        """For a writer that stores single fields, and so uses neither `show` nor `append`."""
        return memoryview(self.map)[_SLOT_AT : _SLOT_AT + self.layout.slot.size].cast("q")

    def show(self, *fields: int) -> None:
        """Rewrite the slot, which also publishes the records appended so far."""
        self._stamp = stamp = self._stamp + 1
        self.layout.slot.pack_into(self.map, _SLOT_AT, stamp, *fields, self.written + 1, stamp)

    def append(self, *fields: int) -> None:
        _, _, record, capacity, _ = self.layout
        at = self._ring_at + self.written % capacity * record.size
        record.pack_into(self.map, at, *fields, self.written + 1)
        self.written += 1

    def post(self, board: int, value: object) -> bool:
        """Replace a board's content, unless it does not fit."""
        text = json.dumps(value, separators=(",", ":")).encode()
        data = _BOARD_HEAD.pack(len(text), zlib.crc32(text)) + text
        if len(data) > self.layout.boards[board]:
            return False
        at = self.layout.board_at(board)
        self.map[at : at + len(data)] = data
        return True

    def count_pass(self, loader: int, epochs: int, length: int) -> None:
        _PASS.pack_into(self.map, self.layout.board_at(PASSES) + loader * _PASS.size, epochs, length)

    def region_array(self) -> memoryview:
        return memoryview(self.map)[self.layout.board_at(REGIONS) : self._ring_at].cast("q")


class RingReader:
    """Reads with pread, not mmap: a file that someone cuts short must not kill the collector."""

    def __init__(self, path: str, layout: Layout) -> None:
        self.layout = layout
        self._fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        self._heads: dict[int, bytes] = {}
        if os.fstat(self._fd).st_size != layout.size or os.pread(self._fd, len(MAGIC), 0) != MAGIC:
            self.close()
            raise DamagedRing(path)
        # The last record taken. It lives in the file, so that a new collector goes on from there.
        self.bookmark: tuple[int, ...] = layout.record.unpack(self._read(_BOOKMARK_AT, layout.record.size))

    def close(self) -> None:
        os.close(self._fd)

    def slot(self) -> tuple[int, ...] | None:
        """Its fields, without the stamps. None while there is no whole value."""
        size = self.layout.slot.size
        for _ in range(8):
            data = self._read(_SLOT_AT, size)
            fields = self.layout.slot.unpack(data)
            if fields[0] and fields[0] == fields[-1] and data == self._read(_SLOT_AT, size):
                return fields[1:-1]
        return None

    def take(self, slot: tuple[int, ...]) -> bytes:
        """The records between the bookmark and this reading of the slot that still survive."""
        _, _, record, capacity, _ = self.layout
        written = slot[-1] - 1
        first = max(self.bookmark[-1], written - capacity)
        if first >= written:
            return b""
        start, count = first % capacity, written - first
        before_wrap = min(count, capacity - start)
        data = self._read(self.layout.ring_at + start * record.size, before_wrap * record.size)
        data += self._read(self.layout.ring_at, (count - before_wrap) * record.size)
        # The writer may have come round while the copy was made, and be ahead of its slot.
        overwritten = (self.slot() or slot)[-1] - capacity + capacity // 16
        numbers = [number for (number,) in struct.iter_unpack(f"{record.format[0]}{record.size - 8}xq", data)]
        if first < overwritten or numbers != list(range(first + 1, written + 1)):
            intact = (at for at, number in enumerate(numbers) if first + 1 + at == number > overwritten)
            data = b"".join(data[at * record.size : (at + 1) * record.size] for at in intact)
        if data:
            self.bookmark = record.unpack(data[-record.size :])
            os.pwrite(self._fd, data[-record.size :], _BOOKMARK_AT)
        return data

    def news(self, board: int) -> Any:
        """A board's content if it has changed since the last call, or else None."""
        at = self.layout.board_at(board)
        head = self._read(at, _BOARD_HEAD.size)
        length, checksum = _BOARD_HEAD.unpack(head)
        if head == self._heads.get(board) or not 0 < length <= self.layout.boards[board] - len(head):
            return None
        text = self._read(at + len(head), length)
        if zlib.crc32(text) != checksum:
            return None  # being rewritten
        self._heads[board] = head
        try:
            return json.loads(text)
        except ValueError as error:
            raise DamagedRing(str(error)) from error

    def passes(self, loaders: int) -> list[tuple[int, int]]:
        size = min(loaders * _PASS.size, self.layout.boards[PASSES])
        return list(_PASS.iter_unpack(self._read(self.layout.board_at(PASSES), size)))

    def regions(self) -> list[tuple[int, int, int]]:
        return list(_TRIPLE.iter_unpack(self._read(self.layout.board_at(REGIONS), self.layout.boards[REGIONS])))

    def _read(self, at: int, size: int) -> bytes:
        data = os.pread(self._fd, size, at) if size else b""
        if len(data) != size:
            raise DamagedRing("cut short")
        return data
