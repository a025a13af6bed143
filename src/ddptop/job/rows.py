"""The ranks' latest time as one table. A row is a rank's own work, and then the sync that ends it, if any.

Most columns are all 0 in any one job. Tables are stored by column, and such columns are never sent, copied or touched.
"""

import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence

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
MISSED = 512  # it was counted while a peer's part was missing

EXCHANGE = "exchange"  # all of a step's sends and receives in one group, as `exchanges.py` makes it
OPS = {name: number for number, name in enumerate((*codes.OPS, EXCHANGE))}
_MOSTLY_WIDE = (GROUP, NBYTES, MESSAGE, LONG_PASSES)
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


def packed(columns: Columns) -> Block:
    kept = sorted(column for column, values in columns.items() if column != END_US and values.any())
    narrow = [column for column in kept if columns[column].min() >= -(1 << 31) and columns[column].max() < 1 << 31]
    narrow = [column for column in narrow if column not in _MOSTLY_WIDE]  # so that most blocks are alike
    wide = sorted({*kept, END_US} - {*narrow})
    data = [np.array([columns[at] for at in each], kind).T.tobytes() for each, kind in ((wide, "<i8"), (narrow, "<i4"))]
    return Block(data[0], sum(1 << at for at in wide), data[1], sum(1 << at for at in narrow))


def columns_of(blocks: Sequence[Block]) -> Columns:
    """In the order of the blocks."""
    kinds: dict[tuple[int, int], list[int]] = {}
    for at, block in enumerate(blocks):
        kinds.setdefault((block.wide_columns, block.narrow_columns), []).append(at)
    counts = np.fromiter(map(len, blocks), np.int64, len(blocks))
    total, firsts = int(counts.sum()), np.cumsum(counts) - counts
    found = _columns({RANK: np.zeros(total, np.int64)})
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


def _columns(known: dict[int, Ints]) -> Columns:
    count = len(known[RANK])
    return defaultdict(lambda: np.zeros(count, np.int64), known)


def table_of(columns: Columns) -> Ints:
    rows = np.zeros((len(columns[RANK]), WIDTH), np.int64, order="F")
    for column, values in columns.items():
        rows[:, column] = values
    return rows


def taken(columns: Mapping[int, Ints], among: Ints | Mask) -> Columns:
    index = np.flatnonzero(among) if among.dtype == bool else among
    return _columns({column: values[index] for column, values in columns.items()})


def by_rank(*every: Columns) -> Columns:
    """One table, in which each rank's rows follow each other as they came."""
    order = np.argsort(np.concatenate([columns[RANK] for columns in every]), kind="stable")
    return _columns({at: np.concatenate([columns[at] for columns in every])[order] for at in set().union(*every)})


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


def merged(columns: Columns, staying: Mask | bool = False) -> Columns:
    """Each row without a sync is added to the next one of its rank, which keeps the table small. They are `by_rank`."""
    rank, has_one = columns[RANK], (columns[GROUP] != 0) | (columns[ABSENT] > 0)
    border = np.diff(rank, append=-1) | np.diff(columns[FLAGS] & (UNSTEADY | OPEN | COUNTED), append=0)
    ends = np.flatnonzero(has_one | staying | (border != 0) | np.diff(after_work(rank, columns[WORK]), append=False))
    if len(ends) == len(rank):
        return columns
    firsts = np.append(0, ends[:-1] + 1)
    return _columns({at: own[ends] if at >= WAIT_US else np.add.reduceat(own, firsts) for at, own in columns.items()})


def after_work(rank: Ints, work: Ints) -> Mask:
    """The rows that follow a rank's last batch or computation. If the job ends well there, they are its tear-down."""
    last, worked = np.full(rank.max(initial=0) + 1, len(rank)), np.flatnonzero(work)
    last[rank[worked]] = worked
    found: Mask = np.arange(len(rank)) > last[rank]
    return found
