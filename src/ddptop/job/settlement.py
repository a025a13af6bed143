"""Works the ranks' rows out as one graph: match, price, and add up.

The last rounds may change as more ticks come, so they are worked out afresh each time. Older ones go into the
settled counters, and two of them stay as the context of what follows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Set

import numpy as np
from msgspec.structs import replace

from ..wire import codes
from . import causes, incidents, intake, mesh, spans, step_sample, tally, waits
from . import rows as r
from .arrays import Array, Floats, Ints, Mask, largest, numbered, quantile, sums
from .matching import match
from .pricing import Pricing
from .process_groups import Groups
from .state import RankState, State, table_of, values_of
from .step_sample import Sample
from .totals import Incident, Table

_ROUNDS_KEPT = 2
_LATE_US = 2_000_000
_GIVEN_UP_US = 30_000_000


class Settlement:
    """Making one changes nothing in the state."""

    @staticmethod
    def of_all(state: State, groups: Groups, heard: Set[int]) -> Settlement | None:
        blamed = waits.chain_ends_by_rank(state)
        in_progress = [spans.open_rows(rank, [*blamed[number], -1][0]) for number, rank in state.ranks.items()]
        columns = r.columns_of([state.rows, *state.arrived, r.Block(b"".join(in_progress))])
        return Settlement(state, groups, heard, columns) if len(columns[r.RANK]) else None

    @staticmethod
    def of_finished_steps(state: State, groups: Groups, heard: Set[int]) -> Settlement | None:
        """Of a sample of them. Nothing in it can change any more."""
        finished = _finished([state.ranks[number] for number in heard] or state.ranks.values())
        earlier, waiting = r.columns_of([state.rows]), state.arrived
        if not (is_counted := earlier[r.FLAGS] & r.COUNTED != 0).all():
            earlier, waiting = r.taken(earlier, is_counted), [r.packed(r.taken(earlier, ~is_counted)), *waiting]
        begun = int(earlier[r.STEP].max()) if is_counted.any() else None
        sample = step_sample.sampled(r.columns_of(waiting), finished, begun)
        return sample and Settlement(state, groups, set(), earlier, sample)

    def __init__(
        self, state: State, groups: Groups, heard: Set[int], columns: r.Columns, sample: Sample | None = None
    ) -> None:
        self._state, self._sample, self._numbers = state, sample, sorted(state.ranks)
        ranks = list(map(state.ranks.__getitem__, self._numbers))
        rows = r.table_of(columns := r.merged(r.by_rank(columns, sample.replayed) if sample else r.by_rank(columns)))
        self._columns = {column: rows[:, column] for column in (*columns, r.GROUP, r.FLAGS, r.OP, r.CALLS)}
        del columns
        rank = np.searchsorted(self._numbers, rows[:, r.RANK])
        self._horizon_us = min((state.ranks[number].at_us for number in heard), default=state.at_us)
        stages = mesh.stages(state.ranks)
        self._stage = np.array([stages.get(number, -1) for number in self._numbers])[rank]
        graph = match(rows, rank, self._numbers, groups, heard, self._horizon_us)
        self._priced = priced = Pricing(state, self._numbers, graph, self._stage)
        self._graph, self._compared, self.wait_us = priced.graph, priced.compared, priced.wait_us
        self._new = ~r.flagged(rows, r.COUNTED)
        exiting = np.array([bool(rank.death and rank.death.fatal) for rank in ranks])[rank] & ~r.has_sync(rows)
        self._counting = self._new & ~(
            r.after_work(rank, rows[:, r.WORK]) & (exiting | state.ended_well) & (sample is None)
        )
        self._weights = np.ones(len(rows)) if sample is None else step_sample.weights_of(rows, sample)
        self._added = self._add_up()
        sharded = np.array([rank.facts.fsdp or 0 for rank in ranks])[rank]
        late = graph.missed & (rows[:, r.END_US] < state.settled_us - _LATE_US) & (rows[:, r.STEP] < _finished(ranks))
        late |= ~graph.missed & graph.in_any_member(r.flagged(rows, r.MISSED))
        self._traffic = mesh.traffic(self._graph, self.wait_us, self._stage + 1, sharded, late)

    def counters(self, chosen: Mask | None = None) -> Table:
        """The settled counters with the chosen rows, or else with all up to now."""
        chosen, count = self._counting if chosen is None else chosen, len(self._numbers)
        counters, rank = np.zeros((count, len(tally.NAMES)), order="F"), np.where(chosen, self._graph.rank, count)
        for at, added in self._added.items():
            counters[:, at] = sums(rank, added, count + 1)[:-1]
        charged = chosen & (self._priced.culprit >= 0)
        counters[:, tally.AT["caused_us"]] += sums(
            self._priced.culprit[charged], (self._priced.charged_us * self._weights)[charged], count
        )
        if self._sample is not None:
            self._add_skipped(counters, self._sample.skipped)
        counters += values_of(self._state.settled, self._numbers, tally.NAMES)
        return table_of(self._numbers, tally.NAMES, counters)

    def _add_skipped(self, counters: Floats, skipped: r.Columns) -> None:
        """Transfers vary least from step to step, so the rest of the time blocked is the wait for peers."""
        rank, count = np.searchsorted(self._numbers, skipped[r.RANK]), len(self._numbers)
        for at, added in _own_counters(skipped, np.ones(len(rank), bool)).items():
            counters[:, at] += sums(rank, added, count)
        transfers_us = (self._graph.rows[:, r.WAIT_US] - self.wait_us) * (self._weights - 1) * self._new
        peer_us = sums(rank, skipped[r.WAIT_US], count) - sums(self._graph.rank, transfers_us, count)
        counters[:, [tally.AT["peer_us"], tally.AT["steady_peer_us"]]] += np.maximum(peer_us, 0)[:, None]
        counters[:, tally.AT["replayed_us"]] += sums(rank, step_sample.time_in(skipped), count)

    def traffic(self, chosen: Mask | None = None) -> Table:
        """Traffic totals for each process group, over the chosen rows or else all up to now."""
        group, settled = self._graph.rows[:, r.GROUP], self._state.settled_traffic
        chosen = (self._counting if chosen is None else chosen) & (group != 0)
        keys = np.union1d(np.array(settled.keys, np.int64), group[chosen])
        added = sums(np.searchsorted(keys, group[chosen]), (self._traffic * self._weights[:, None])[chosen], len(keys))
        return table_of(keys.tolist(), mesh.TRAFFIC, added + values_of(settled, keys.tolist(), mesh.TRAFFIC))

    def _add_up(self) -> dict[int, Array]:
        """What each row adds to its rank's counters, by the index of each counter that gains anything."""
        graph, compared, rows = self._graph, self._compared, self._graph.rows
        added, weights = _own_counters(self._columns, self._priced.steady), self._weights
        steady_us = sum(added.get(at, 0) for at in range(len(tally.NAMES))[tally.SPAN["steady_phases_us"]])
        kind = numbered(rows[:, r.GROUP], rows[:, r.OP], np.frexp(rows[:, r.NBYTES])[1], self._priced.synced)
        joined = {
            "bubble_us": self._priced.bubble_us * self._priced.steady,
            "syncs": rows[:, r.CALLS] * self._priced.synced,
            "sync_bytes": rows[:, r.NBYTES] * self._priced.synced,
            "quickest_us": quantile(kind, graph.comm_us - self._priced.jitter_us, 0) * self._priced.synced,
            "extra_syncs": r.flagged(rows, r.EXTRA) & self._priced.synced,
            "lone_batches": compared.lone_batches,
            "lone_times": compared.lone_batches > 0,
            "lone_us": np.maximum(compared.lost_us[:, causes.PAUSE], 0) * compared.lone,
            "stalled_us": -rows[:, r.STALLED_US] * compared.lone,
            "replayed_us": (self._priced.replayed_us - steady_us) * self._priced.steady,
            "passes": mesh.passes(graph),
            "sends": (graph.launches & (rows[:, r.OP] == r.OPS["send"])) + rows[:, r.CALLS] * graph.exchange,
            "joint_lead_us": self._priced.joint_lead_us,
            "slack_us": self._priced.slack_us,
        }
        columns = {tally.AT[name]: values for name, values in joined.items()}
        for name, table in (("lost_us", compared.lost_us), ("events", compared.events)):
            for at, values in enumerate(table.T, tally.SPAN[name].start):
                if at in added or values.any():
                    columns[at] = np.maximum(values, 0) - added.get(at, 0)
        columns.update(enumerate(self._priced.lead_us, tally.SPAN["lead_us"].start))
        added.update({at: added.get(at, 0) + values * weights for at, values in columns.items() if values.any()})
        added[tally.AT["replayed_us"]] = added.get(tally.AT["replayed_us"], np.zeros(len(rows))) + steady_us
        return {
            **added,
            tally.AT["peer_us"]: self.wait_us,
            tally.AT["steady_peer_us"]: self.wait_us * self._priced.steady,
        }

    def commit(self, report: Callable[[Incident], None]) -> None:
        """Bring the state's counters up to now, and settle the rounds that can no longer change."""
        state, graph, rows = self._state, self._graph, self._graph.rows
        state.current, state.current_traffic = self.counters(), self.traffic()
        unsure = self._with_peers(graph.pending | ~self._priced.closed)
        matched = graph.tied & ~unsure & ~r.flagged(rows, r.REVIEWED)
        self._report_stalls(matched, report)
        self._note_who_holds_whom(matched & (self._priced.charged_us > 0))
        rows[matched, r.FLAGS] |= r.REVIEWED
        if self._sample is None:
            due, kept = self._settle_what_is_sure(unsure)
            later = r.columns_of([])
        else:
            state.settled = state.counters = state.current
            state.settled_traffic = state.traffic = state.current_traffic
            due, kept, later = self._new, rows[:, r.STEP] == rows[:, r.STEP].max(), self._sample.later
        state.unmatched += len(np.unique(graph.op[due & graph.missed & ~graph.absent & self._priced.steady]))
        rows[due, r.FLAGS] |= r.COUNTED | r.MISSED * graph.missed[due]
        state.rows, state.arrived = r.packed(own := r.taken(self._columns, kept)), [r.packed(later)]
        intake.keep_stays(state, own, later)

    def _settle_what_is_sure(self, unsure: Mask) -> tuple[Mask, Mask]:
        """Gives the rows that it has settled, and those to keep."""
        state, graph, end_us = self._state, self._graph, self._graph.rows[:, r.END_US]
        ended = self._counting & self._priced.closed
        state.counters, state.traffic = self.counters(ended), self.traffic(ended)
        # All ranks stop at about one time, as what is unsure of one can change what follows on any other.
        unsure = (
            unsure
            | (np.diff(graph.rank, append=-1) != 0)
            | (end_us >= end_us[graph.pending].min(initial=self._horizon_us + 1))
        )
        # The round before an unsure one may lack its peers' last rows.
        if (due := self._new & (self._rounds_before(unsure) > 1)).any():
            state.settled, state.settled_traffic = self.counters(due), self.traffic(due)
        return due, (self._rounds_before(self._with_peers(self._new & ~due)) <= _ROUNDS_KEPT) & self._priced.closed

    def _with_peers(self, among: Mask) -> Mask:
        """But not for long, or the last rows of a lost rank would hold back all that its peers do from then on."""
        is_recent = self._graph.rows[:, r.END_US] > self._horizon_us - _GIVEN_UP_US
        return among | self._graph.in_any_member(among & is_recent)

    def _rounds_before(self, marked: Mask) -> Ints:
        """How many rounds each row lies before the first marked row of its rank."""
        rank, round_ = self._graph.rank, self._compared.round
        first = np.full(len(self._numbers), len(rank))
        np.minimum.at(first, rank[marked], round_[marked])
        return np.asarray(first[rank] - round_)

    def verdicts(self) -> Iterator[tuple[int, int, int | None, bool]]:
        """For each span with a sync that was not yet settled: its rank, wait and culprit, and whether it is now."""
        graph = self._graph
        wait_us = sums(graph.closer, self.wait_us, len(graph.rows))
        culprit = self._priced.culprit[largest(graph.closer, self.wait_us, len(graph.rows))]
        for row in np.flatnonzero(self._new & r.has_sync(graph.rows) & self._priced.closed).tolist():
            blamed = self._numbers[culprit[row]] if culprit[row] >= 0 and wait_us[row] else None
            yield (
                self._numbers[graph.rank[row]],
                round(wait_us[row]),
                blamed,
                bool(graph.rows[row, r.FLAGS] & r.COUNTED),
            )

    def _report_stalls(self, among: Mask, report: Callable[[Incident], None]) -> None:
        """Stalls that no single span shows: a long run of short ones, or the transfer itself."""
        graph, compared = self._graph, self._compared
        among = among & self._priced.synced & ~r.is_one_of(graph.rows[:, r.OP], codes.ROOTED_OPS)
        long = np.flatnonzero(among & (graph.rows[:, r.WAIT_US] > incidents.MIN_US))
        longest = largest(graph.op[long], graph.rows[long, r.WAIT_US], graph.ops)
        for row in long[longest[longest >= 0]].tolist():
            last, wait_us, comm_us = int(self._priced.last[row]), round(self.wait_us[row]), int(graph.comm_us[row])
            rank, (stalls, stay_us, end_us, step) = (
                self._state.ranks[self._numbers[graph.rank[last]]],
                graph.rows[last, [r.STALLS, r.WAIT_US, r.END_US, r.STEP]].tolist(),
            )
            threshold_us, arrived_us, step = incidents.threshold_us(rank), end_us - stay_us, step % r.BY_BATCHES
            if min(wait_us, compared.excess_us[last]) > threshold_us and not stalls:
                lost_us = compared.lost_us[last, [causes.PAUSE, causes.INPUT, causes.STRAGGLE]]
                kind = ("host", "data", "compute")[lost_us.argmax()]
                report(replace(incidents.make(rank, kind, arrived_us - wait_us, arrived_us, wait_us), step=step))
            if comm_us > threshold_us and rank.usual_step_us is not None:
                report(Incident(arrived_us, comm_us, step, "comm", None))

    def _note_who_holds_whom(self, among: Mask) -> None:
        """Each rank keeps the peer and group that it waits for most, until another outweighs them."""
        graph = self._graph
        rank, peer, group = graph.rank[among], graph.rank[self._priced.last[among]], graph.rows[among, r.GROUP]
        edge = numbered(rank, peer, group)
        weights = sums(edge, self._priced.charged_us[among], len(edge))[edge] * (peer != rank)
        best = (best := largest(rank, weights, len(self._numbers)))[best >= 0]
        for own, other, key, us in np.column_stack([rank, peer, group, weights])[best].astype(np.int64).tolist():
            each, new = self._state.ranks[self._numbers[own]], (self._numbers[other], key)
            old = each.held_by or (-1, 0, 0)
            weight = old[2] + (us if new == old[:2] else -us)
            each.held_by = (*old[:2], weight) if weight >= 0 else (*new, -weight)


def _finished(ranks: Iterable[RankState]) -> int:
    """The first step, as rows have it, that some of them have not finished."""
    return min(rank.steps or rank.batches - r.BY_BATCHES for rank in ranks)


def _own_counters(rows: Mapping[int, Ints], all_steady: Mask) -> dict[int, Array]:
    """What each row adds that takes no other rank to tell. Waiting for one that is disturbed is not steady."""
    steady, at, span = rows[r.FLAGS] & r.UNSTEADY == 0, tally.AT, tally.SPAN
    added: dict[int, Array] = {}
    singles = {r.STEPS: "steps", r.BATCHES: "batches", r.STALLED_US: "stalled_us", r.IDLE_US: "idle_us"}
    places = {column: at[name] for column, name in {**singles, r.COPY_US: "copy_us"}.items()}
    for name, columns in (("phases_us", r.PHASES), ("lost_us", r.LOST), ("events", r.EVENTS)):
        places.update(zip(range(r.WIDTH)[columns], range(len(tally.NAMES))[span[name]], strict=False))
    for column in places.keys() & rows.keys():
        added[places[column]] = values = rows[column]
        if column < r.PHASES.stop:
            added[span["steady_phases_us"].start + column] = values * (
                all_steady if column == codes.BLOCKED else steady
            )
        elif column in (r.STEPS, r.BATCHES):
            added[at[f"unsteady_{singles[column]}"]] = values * ~steady
    added[at["calls"]] = r.calls_in(*(rows[column] for column in (r.GROUP, r.FLAGS, r.OP, r.CALLS)))
    return added
