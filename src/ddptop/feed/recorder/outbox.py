"""Makes the digests that a node passes on: its rows since the last one, and what has changed in its ranks' states."""

import zlib
from operator import sub

from msgspec import Raw

from ...job import digest as digests
from ...job import intake, scale
from ...job import rows as r
from ...job.digest import Digest
from ...job.state import RankState, State
from ...recording.codec import encode
from ...wire import codes
from ...wire.pace import SEEN_US
from ...wire.samples import Tick
from .. import clocks

_SECOND_US = 1_000_000
_UNTOLD_WAIT_US = 100_000  # for a loader; more would look like input that is no loader's
_USUAL_STATES = ("R", "S", "D")


class Outbox:
    def __init__(self) -> None:
        self.pending: Digest | None = None
        self._ends: clocks.Ends = {}
        self._sent: dict[str, bytes] = {}
        self._sent_for: object = None
        self._sent_us = self._routine_turn = 0
        self._situation: object = None
        self._waits_us: list[int] = []

    def take(self, tick: Tick, new: Digest, state: State, is_wanted: bool = False) -> Digest | None:
        """`new` is what the node's own model has just made of the tick. `is_wanted` asks for all changes at once."""
        ranks = [rank for _, rank in sorted(state.ranks.items())]
        if (sent_for := (new.attempt, [rank.facts.rank for rank in ranks], scale.is_bulk(state))) != self._sent_for:
            self._sent, self._sent_for, is_wanted = {}, sent_for, True
        self.pending = digest = _added(self.pending, new)
        clocks.note_ends(self._ends, tick)
        size, digest.is_bulk = scale.size_of(state), scale.is_bulk(state)
        stalled = [rank for rank in ranks if rank.now and rank.now.for_us > SEEN_US]
        is_whole = self._is_time_for_all(tick, state, ranks, stalled, size) or is_wanted
        is_due = tick.at_us - self._sent_us > (scale.digest_s(size) - 0.5) * _SECOND_US or tick.at_us < self._sent_us
        if not (is_whole or is_due or stalled or digest.moves):
            return None
        if digest.rows:  # only the joining process can tell what a wait without a sync was for
            rows = r.by_rank(r.columns_of(digest.rows))
            digest.rows = [r.packed(r.merged(rows, staying=rows[codes.BLOCKED] > 0))]
        digest.ranks, digest.stays_us = sent_for[1], intake.least_stays(digest.stays_us)
        values = digests.values_of_node(state, tick.node, ranks)
        waits_us = [sum(loader.tally.wait_us for loader in rank.loaders.values()) for rank in ranks]
        if is_whole or max(map(sub, waits_us, self._waits_us), default=0) > _UNTOLD_WAIT_US:
            self._waits_us = waits_us
        else:
            del values["tallies"]
        digest.changes = self._changes(values, is_whole, digest.is_bulk)
        if digest.is_bulk:
            digests.set_details_apart(digest)
        digest.ends = clocks.a_few(self._ends)
        self.pending, self._ends, self._sent_us = None, {}, tick.at_us
        return digest

    def _is_time_for_all(
        self, tick: Tick, state: State, ranks: list[RankState], stalled: list[RankState], size: int
    ) -> bool:
        """Nodes take turns, unless something happens."""
        turn = (tick.at_us // _SECOND_US + zlib.crc32(tick.node.encode(errors="replace"))) // scale.routine_s(size)
        odd = [rank.usage.state for rank in ranks if rank.usage and rank.usage.state not in _USUAL_STATES]
        situation = (bool(stalled), odd, [rank.death for rank in ranks], state.nodes[tick.node].notices)
        is_new = scale.routine_s(size) == 1 or (turn, situation) != (self._routine_turn, self._situation)
        self._routine_turn, self._situation = turn, situation
        is_on_its_own = any(rank.now and rank.now.phase != codes.BLOCKED and not rank.flight for rank in stalled)
        return is_new or is_on_its_own or bool(tick.end or tick.interrupted or tick.gpu_faults)

    def _changes(self, values: dict[str, object], is_whole: bool, is_bulk: bool) -> dict[str, Raw]:
        changes = {}
        for name, value in values.items():
            is_due = not (is_bulk and name in digests.SCRATCH) and (is_whole or name not in digests.ROUTINE)
            if is_due and (data := encode(value)) != self._sent.get(name):
                self._sent[name], changes[name] = data, Raw(data)
        return changes


def _added(old: Digest | None, new: Digest) -> Digest:
    digest = Digest(new.node, new.at_us, new.attempt, is_stalled=new.is_stalled, end=new.end)
    for each in (old, new) if old and old.attempt == new.attempt else (new,):
        digest.rows += each.rows
        digest.stays_us += each.stays_us
        digest.steps += each.steps
        digest.incidents += each.incidents
        digest.moves += each.moves
        digest.overflows += each.overflows
        digest.stepped |= each.stepped
        digest.interrupted |= each.interrupted
    return digest
