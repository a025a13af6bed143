"""The rows and stays that nodes have passed on, until a settlement takes them."""

import numpy as np

from ..wire import codes
from ..wire.pace import SEEN_US
from . import rows as r
from .arrays import Floats, Ints
from .digest import Digest
from .state import RankState, State


def count(state: State) -> int:
    return sum(map(len, state.arrived))


def adjusted(digest: Digest, ranks: list[RankState], offset_us: int) -> list[r.Block]:
    """Its rows on the job's clock, and with what no node can know: for whom a long wait was that has now ended."""
    waiting = [rank for rank in ranks if rank.waits_for and rank.now and rank.now.for_us > SEEN_US]
    for block in digest.rows:
        block.offset_us = offset_us
    if not digest.rows or not waiting:
        return digest.rows
    rows = r.columns_of(digest.rows)
    waits = (rows[r.FLAGS] & r.LAUNCH == 0) & (rows[r.OP] != r.OPS[r.EXCHANGE])
    for rank in waiting:
        own = waits & (rows[r.RANK] == rank.facts.rank) & (rows[codes.BLOCKED] >= (rank.now.for_us if rank.now else 0))
        rows[r.WAIT_US] = np.where(own & (rows[r.GROUP] == 0), rows[codes.BLOCKED], rows[r.WAIT_US])
        rows[r.ABSENT][own] = rank.waits_for[0] + 1
    return [r.packed(rows)]


def note_stays(state: State, stays_us: list[tuple[int, int, int, bytes]]) -> None:
    every = state.stays_us
    for group, seq, calls, own_us in stays_us:
        known = every.setdefault((group, seq, calls), [])
        known += [own_us] * (not known or len(known[0]) == len(own_us))


def transfers_us(state: State, *keys_of_rows: Ints) -> Floats:
    """By group, seq and calls: the shortest stay of any rank in each of those calls, summed. Or else infinity."""
    keys = zip(*(column.tolist() for column in keys_of_rows), strict=True)
    return np.array([sum(_least(each).tolist()) if each else np.inf for each in map(state.stays_us.get, keys)], float)


def keep_stays(state: State, *tables: r.Columns) -> None:
    """Only those that these rows, or later ones, may need."""
    if not state.stays_us:
        return
    folded = np.concatenate([np.column_stack([rows[r.GROUP], rows[r.SEQ]])[rows[r.CALLS] > 1] for rows in tables])
    folded = folded[np.argsort(folded[:, 1], kind="stable")]
    oldest = dict(folded[np.unique(folded[:, 0], return_index=True)[1]].tolist())
    state.stays_us = {
        key: stays_us if len(stays_us) == 1 else [_least(stays_us).tobytes()]
        for key, stays_us in state.stays_us.items()
        if key[1] >= oldest.get(key[0], np.inf)
    }


def least_stays(stays_us: list[tuple[int, int, int, bytes]]) -> list[tuple[int, int, int, bytes]]:
    """One for all of a node's ranks that made the same calls."""
    note_stays(own := State(), stays_us)
    return [(*key, _least(each).tobytes()) for key, each in own.stays_us.items()]


def _least(stays_us: list[bytes]) -> Ints:
    every_us = np.frombuffer(b"".join(stays_us), "<i8")
    least_us: Ints = every_us if len(stays_us) == 1 else every_us.reshape(len(stays_us), -1).min(axis=0)
    return least_us
