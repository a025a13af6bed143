"""The ranks' latest time as one table. A row is a rank's own work, and then the sync that ends it, if any.

Most columns are all 0 in any one job. Tables are stored by column, and such columns are never sent, copied or touched.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

from ..wire import codes
from . import causes
from .arrays import Array, Ints, Mask

# These columns add up when rows are merged. Before them come the phases, whose BLOCKED includes WAIT_US.
PHASES = slice(codes.GPU_WORK)
STEPS, BATCHES, PROGRESS, ITEMS, WORK, STALLS, INFERENCES, STALLED_US = range(PHASES.stop, PHASES.stop + 8)
IDLE_US, COPY_US = STALLED_US + 1, STALLED_US + 2  # of the compute
LOST = slice(COPY_US + 1, COPY_US + 1 + causes.OWN)
EVENTS = slice(LOST.stop, LOST.stop + causes.OWN)
HIDDEN_US = EVENTS.stop  # of what it lost: while a pipeline filled, and it would have waited anyway
# These tell of a row's end. At most TRANSFER_US of the wait was a transfer. ABSENT is a rank that it was seen to wait
# for, plus 1.
WAIT_US, TRANSFER_US, GROUP, SEQ, OP, NBYTES, MESSAGE, CALLS, FLAGS, END_US, STEP, ABSENT, RANK = range(
    HIDDEN_US + 1, HIDDEN_US + 14
)
# Of an exchange: its outermost peers, its waits, its backward passes, and a bit for each forward pass that was long.
LOW_PEER, HIGH_PEER, WAITS, PASSES, LONG_PASSES = range(RANK + 1, RANK + 6)
WIDTH = LONG_PASSES + 1
BY_BATCHES = 1 << 40  # is taken off STEP while batches stand in for steps
pack = struct.Struct(f"<{HIDDEN_US}q8x{RANK + 1 - WAIT_US}q{8 * (WIDTH - LOW_PEER)}x").pack

UNSTEADY = 1  # in warm-up, profiled, or merged by an overflow
EXTRA = 2  # a gradient sync that no_sync would have saved
OPEN = 4  # in progress
LAUNCH, JOINED, FOLDED = codes.LAUNCH, codes.JOINED, codes.FOLDED
COUNTED = 64  # in the settled counters, and kept only as the context of later rows
REVIEWED = 128  # for incidents, and for who holds whom up
IN_FORWARD = 256  # some of the collectives that it stands for were

EXCHANGE = "exchange"  # all of a step's sends and receives in one group, as `exchanges.py` makes it
OPS = {name: number for number, name in enumerate((*codes.OPS, EXCHANGE))}
_SMALL = (OP, CALLS, FLAGS)
_BLOCKS_AT_ONCE = 256  # so many stay in the processor's cache
_ALL_COLUMNS = (1 << WIDTH) - 1

Columns = defaultdict[int, Ints]  # only those that are used


class Block(Struct, array_like=True, gc=False):
    """Rows as they are sent and stored: little-endian, row by row, with a bit for each column that is there."""

    wide: bytes = b""  # int64
    wide_columns: int = _ALL_COLUMNS
    narrow: bytes = b""  # int32
    narrow_columns: int = 0
    offset_us: int = 0  # is yet to be added to its times

    def __len__(self) -> int:
        return len(self.wide) // (8 * self.wide_columns.bit_count())


def used(rows: Ints) -> list[int]:
    found: list[int] = np.flatnonzero(rows.any(axis=0)).tolist()
    return found


def packed(rows: Ints) -> Block:
    columns = [column for column in used(rows) if column != END_US]
    narrow = [column for column in columns if column <= TRANSFER_US or column >= ABSENT or column in _SMALL]
    narrow = narrow if not len(rows) or np.abs(rows[:, narrow]).max(initial=0) < 1 << 31 else []
    wide = sorted({*columns, END_US} - {*narrow})
    bits = [sum(1 << column for column in each) for each in (wide, narrow)]
    return Block(rows[:, wide].astype("<i8").tobytes(), bits[0], rows[:, narrow].astype("<i4").tobytes(), bits[1])


def unpacked(blocks: Sequence[Block]) -> Ints:
    return table_of(columns_of(blocks))


def columns_of(blocks: Sequence[Block]) -> Columns:
    """In the order of the blocks."""
    kinds: dict[tuple[int, int], list[int]] = {}
    for at, block in enumerate(blocks):
        kinds.setdefault((block.wide_columns, block.narrow_columns), []).append(at)
    counts = np.fromiter(map(len, blocks), np.int64, len(blocks))
    total, firsts = int(counts.sum()), np.cumsum(counts) - counts
    found: Columns = defaultdict(lambda: np.zeros(total, np.int64), {RANK: np.zeros(total, np.int64)})
    for (wide, narrow), every in kinds.items():
        for start in range(0, len(every), _BLOCKS_AT_ONCE):
            own = counts[alike := every[start : start + _BLOCKS_AT_ONCE]]
            index = np.repeat(firsts[alike] - np.cumsum(own) + own, own) + np.arange(own.sum())
            _scatter(found, index, wide, np.frombuffer(b"".join([blocks[at].wide for at in alike]), "<i8"))
            _scatter(found, index, narrow, np.frombuffer(b"".join([blocks[at].narrow for at in alike]), "<i4"))
    if any(offsets_us := [block.offset_us for block in blocks]):
        found[END_US] += np.repeat(offsets_us, counts)
    return found


def _scatter(found: Columns, index: Ints, bits: int, values: Array) -> None:
    if len(values):
        columns, by_column = [column for column in range(WIDTH) if bits >> column & 1], values.reshape(len(index), -1).T
        for at in np.flatnonzero(by_column.any(axis=1)).tolist():
            found[columns[at]][index] = by_column[at]


def table_of(columns: Columns, index: Ints | None = None) -> Ints:
    rows = empty(len(columns[RANK] if index is None else index))
    for column, values in columns.items():
        rows[:, column] = values if index is None else values[index]
    return rows


def empty(count: int) -> Ints:
    return np.zeros((count, WIDTH), np.int64, order="F")


def taken(rows: Ints, index: Ints | Mask) -> Ints:
    index = np.flatnonzero(index) if index.dtype == bool else index
    found = empty(len(index))
    for column in used(rows):
        found[:, column] = rows[:, column][index]
    return found


def by_rank(tables: Iterable[Ints]) -> Ints:
    """One table, in which each rank's rows follow each other as they came."""
    tables = list(tables)
    order = np.argsort(np.concatenate([rows[:, RANK] for rows in tables]), kind="stable")
    found = empty(len(order))
    for column in {column for rows in tables for column in used(rows)}:
        found[:, column] = np.concatenate([rows[:, column] for rows in tables])[order]
    return found


def is_one_of(op: Ints, names: frozenset[str]) -> Mask:
    found: Mask = np.array([name in names for name in OPS])[op]
    return found


def flagged(rows: Ints, flags: int) -> Mask:
    found: Mask = rows[:, FLAGS] & flags != 0
    return found


def has_sync(rows: Ints) -> Mask:
    found: Mask = (rows[:, GROUP] != 0) | (rows[:, ABSENT] > 0)
    return found


def is_exchange(rows: Ints) -> Mask:
    found: Mask = rows[:, OP] == OPS[EXCHANGE]
    return found


def calls_in(group: Ints, flags: Ints, op: Ints, calls: Ints) -> Ints:
    """By those columns. An exchange has counted only its sends."""
    found: Ints = calls * ((group != 0) & (flags & LAUNCH == 0)) * (1 + (op == OPS[EXCHANGE]))
    return found


def merged(rows: Ints, staying: Mask) -> Ints:
    """Each other row is added to the next one of its rank, which keeps the table small. They must be `by_rank`."""
    border = np.diff(rows[:, RANK], append=-1) | np.diff(rows[:, FLAGS] & (UNSTEADY | OPEN | COUNTED), append=0)
    ends = np.flatnonzero(staying | (border != 0) | np.diff(after_work(rows), append=False))
    found = empty(len(ends))
    for column in used(rows):
        values = rows[:, column]
        found[:, column] = values[ends] if column >= WAIT_US else np.add.reduceat(values, np.append(0, ends[:-1] + 1))
    return found


def after_work(rows: Ints) -> Mask:
    """The rows that follow a rank's last batch or computation. If the job ends well there, they are its tear-down."""
    rank = np.cumsum(np.diff(rows[:, RANK], prepend=-1) != 0)
    last, worked = np.full(rank.max(initial=0) + 1, len(rows)), np.flatnonzero(rows[:, WORK])
    last[rank[worked]] = worked
    found: Mask = np.arange(len(rows)) > last[rank]
    return found
