"""Reads a rank's records as one array, and takes each long run of collectives that will be folded in one go."""

from collections.abc import Iterator, Set
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ..wire import codes, ring
from ..wire.samples import Sync
from .folding import AT_ONCE_US, CUT_EVERY, Calls, Stretch

Record = tuple[int, ...]

_WIDTH = ring.LAST_STAMP - ring.STEPS
_FLAGS, _SYNCED, _ITEMS, _INFERENCES, _GROUP, _SEQ, _OP, _NBYTES, _TOTALS = (
    place - ring.STEPS
    for place in (
        ring.FLAGS,
        ring.SYNCED,
        ring.ITEMS,
        ring.INFERENCES,
        ring.GROUP,
        ring.SEQ,
        ring.OP,
        ring.NBYTES,
        ring.TOTALS_NS,
    )
)
_FOLDED = np.array([op in codes.FOLDED_OPS for op in codes.OPS])
_APART = [codes.DATA, codes.EPOCH_START, codes.GC, codes.COMPILE]
_WORTH_AN_ARRAY = 12  # records in a row


def pieces(data: bytes, last: Record, dense: Set[int]) -> Iterator[tuple[Record, Stretch | None]]:
    """Each record, or the last of a stretch with that stretch. `last` is the record before them."""
    if not dense or len(data) < _WORTH_AN_ARRAY * ring.RANK.record.size:
        yield from ((record, None) for record in ring.RANK.record.iter_unpack(data))
        return
    records = np.frombuffer(ring.RANK.record.pack(*last) + data, np.int64).reshape(-1, _WIDTH)
    us, steps, records = (
        np.diff(records[:, _TOTALS:-1] // 1000, axis=0),
        np.diff(records[:, [0, 1, -1]], axis=0),
        records[1:],
    )
    launches = records[:, _SYNCED] == codes.LAUNCH
    plain = (launches | (records[:, _SYNCED] == 1)) & (steps == (0, 0, 1)).all(axis=1) & (us >= 0).all(axis=1)
    plain &= _FOLDED[records[:, _OP].clip(0, len(_FOLDED) - 1)] & np.isin(records[:, _GROUP], list(dense))
    plain &= ~(records[:, [_FLAGS, _ITEMS]].any(axis=1) | us[:, _APART].any(axis=1))
    plain &= (2 * us[:, codes.HOST] < codes.PAUSE_FLOOR_US) & (records[:, _SEQ] % CUT_EVERY != 0)
    # A launch stays with the record after it, which may be its wait.
    plain &= launches | np.append(last[_SYNCED] != codes.LAUNCH, plain[:-1] | ~launches[:-1])
    plain &= np.append(plain[1:], False) | ~launches
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(plain)) + 1).tolist(), len(plain)]):
        if plain[start] and end - start >= _WORTH_AN_ARRAY:
            yield tuple(records[end - 1].tolist()), _stretch(records[start:end], us[start:end], launches[start:end])
        else:
            yield from ((tuple(record), None) for record in records[start:end].tolist())


def _stretch(records: NDArray[np.int64], us: NDArray[np.int64], launches: NDArray[np.bool_]) -> Stretch:
    stays_us, lengths_us = us[:, codes.BLOCKED].copy(), us.sum(axis=1)
    if launches.any():  # a blocking call, which torch makes of a launch and a wait, has one stay
        is_same = (records[1:, _GROUP : _NBYTES + 1] == records[:-1, _GROUP : _NBYTES + 1]).all(axis=1)
        at_once = launches[:-1] & is_same & (lengths_us[1:] - stays_us[1:] < AT_ONCE_US + lengths_us[:-1] // 20)
        stays_us[1:] += stays_us[:-1] * at_once
    own_us, groups, calls, entered = us.sum(axis=0), records[:, _GROUP], [], []
    own_us[codes.BLOCKED] -= stays_us[~launches].sum()
    for group in dict.fromkeys(groups[~launches].tolist() + groups.tolist()):
        own = np.flatnonzero(groups == group)
        entered.append(_sync(records[own[records[own, _SEQ].argmax()]]))
        if len(waits := own[~launches[own]]):
            calls.append(Calls(_sync(records[waits[-1]]), stays_us[waits].tolist(), int(records[waits, _NBYTES].sum())))
    return Stretch(tuple(own_us.tolist()), calls, entered, int(records[:, _INFERENCES].sum()), int(lengths_us.sum()))


def _sync(record: NDArray[np.int64]) -> Sync:
    group, seq, op, nbytes = record[_GROUP : _NBYTES + 1].tolist()
    return Sync(group, seq, codes.OPS[op], nbytes)
