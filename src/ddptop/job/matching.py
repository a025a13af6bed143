"""Joins the ranks' rows into one graph, and splits each time blocked into the transfer and the wait for a peer.

An operation is a collective, or a send with its receive. A rank launches its part in one row, and waits for the
result in the same row or a later one. No clock is shared: the shortest stay is the transfer.
"""

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..wire import codes
from . import exchanges
from . import rows as r
from .arrays import Ints, Mask, following, numbered, quantile
from .process_groups import Groups

_LATE_US = 3_000_000  # a part that is missing when all ranks have reported this much more will never come
_USUAL_TRANSFER = 0.25  # a quantile among messages of one size


@dataclass(frozen=True)
class Graph:
    """Each array has an element for each row."""

    rows: Ints
    rank: Ints  # an index, not the rank's number
    op: Ints  # below `ops`; a row that matches nothing has one to itself
    ops: int
    launches: Mask
    waits: Mask
    members: Ints  # the ranks that were seen to launch its operation
    whole: Mask  # those are all of the group
    missed: Mask  # a rank in view is not among them
    pending: Mask  # and may yet be
    absent: Mask  # it waited for a rank that has not come
    message: Mask
    exchange: Mask
    closer: Ints  # the row that has the time of the batch that this one is in, or else itself
    comm_us: Ints
    wait_us: Ints

    @cached_property
    def tied(self) -> Mask:
        """The rows that cannot end until every member has launched."""
        return self.waits & (self.members > 1) & ~self.pending & ~self.absent

    def in_any_member(self, mask: Mask) -> Mask:
        found: Mask = np.bincount(self.op[mask], minlength=self.ops)[self.op] > 0
        return found


def match(rows: Ints, rank: Ints, numbers: list[int], groups: Groups, heard: Set[int], horizon_us: int) -> Graph:
    """`heard` are the ranks that have more to report, and all of them have reported up to `horizon_us`."""
    group, seq, kind, stay_us = rows[:, r.GROUP], rows[:, r.SEQ], rows[:, r.OP], rows[:, r.WAIT_US]
    message, exchange, own = r.is_one_of(kind, codes.MESSAGE_OPS), r.is_exchange(rows), rows[:, r.RANK]
    keyed = (group != 0) & np.where(message, rows[:, r.MESSAGE] > 0, ~r.is_one_of(kind, codes.UNMATCHED_OPS))
    sends = kind == r.OPS["send"]
    sender, receiver = np.where(sends, own, seq), np.where(message, np.where(sends, seq, own), -1)
    calls, lacking = rows[:, r.CALLS].copy(), np.full((len(rows), 2), -1)
    if exchange.any():
        calls[exchange], lacking[exchange] = exchanges.pipelines(rows, exchange)
    op = numbered(group, sender, receiver, rows[:, r.MESSAGE], calls, np.where(keyed, -1, np.arange(len(rows))))
    ops, visit = int(op.max()) + 1, op * len(numbers) + rank
    launches, waits = _first_of(visit, keyed), _first_of(visit, keyed & ~r.flagged(rows, r.LAUNCH))
    members = np.bincount(op[launches], minlength=ops)[op]

    keys, key_at = np.unique(group, return_inverse=True)

    sizes = np.array([len(groups.members(key)) for key in keys.tolist()])[key_at]

    def lacks(ranks: Set[int]) -> Mask:
        """Whether one of these ranks is missing from each row's operation."""
        in_group = np.array([len(ranks & groups.member_set(key)) for key in keys.tolist()])[key_at]
        listed = np.fromiter(ranks, np.int64, len(ranks))
        found: Mask = keyed & (members < np.where(message, 1 + np.isin(seq, listed), in_group))
        return np.where(exchange, in_any(np.isin(lacking, listed)), found) if exchange.any() else found

    def in_any(mask: Mask) -> Mask:
        found: Mask = np.bincount(op[np.nonzero(mask)[0]], minlength=ops)[op] > 0
        return found

    missed = lacks(set(numbers))
    awaited = missed if len(heard) == len(numbers) else lacks(heard)
    pending = awaited & (rows[:, r.END_US] > horizon_us - _LATE_US) & ~r.flagged(rows, r.COUNTED)
    whole = (members > 1) & np.where(exchange, ~in_any(lacking >= 0), message | (members >= sizes))
    closer = following(~r.flagged(rows, r.JOINED) | (np.diff(rank, append=-1) != 0))
    absent = (rows[:, r.ABSENT] > 0) & (missed | ~keyed | r.flagged(rows, r.OPEN))

    transfer_us = np.full(ops, np.iinfo(np.int64).max)
    np.minimum.at(transfer_us, op[waits], stay_us[closer[waits]])
    # A member that launches and never waits stays for no time at all.
    transfer_us[np.bincount(op[waits], minlength=ops) < np.bincount(op[launches], minlength=ops)] = 0
    each_us = quantile(op[exchange], rows[exchange, r.TRANSFER_US], 0) if exchange.any() else 0
    # Both halves of a message may have been in batches that waited for other peers.
    halves = np.flatnonzero(waits & message & whole)
    usual_us = quantile(numbered(group[halves], rows[halves, r.NBYTES]), transfer_us[op[halves]], _USUAL_TRANSFER)
    batched = (np.bincount(closer, minlength=len(rows))[closer] > 1)[halves]
    np.minimum.at(transfer_us, op[halves[batched]], usual_us[batched])
    comm_us = np.where(waits, 0, stay_us)
    np.maximum.at(comm_us, closer[waits & ~pending], transfer_us[op[waits & ~pending]])
    comm_us[exchange] = np.minimum(each_us * rows[exchange, r.WAITS], stay_us[exchange]) * ~pending[exchange]
    comm_us[absent] = 0
    return Graph(
        rows, rank, op, ops, launches, waits, members, whole, missed, pending, absent, message, exchange, closer,
        comm_us, stay_us - comm_us,
    )  # fmt: skip


def _first_of(visit: Ints, among: Mask) -> Mask:
    """A rank can wait for one operation twice. Only the first time ties it to its peers."""
    index, first = np.flatnonzero(among), np.zeros(len(among), bool)
    first[index[np.unique(visit[index], return_index=True)[1]]] = True
    return first
