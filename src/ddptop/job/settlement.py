"""Works the ranks' rows out as one graph: match, compare, replay, blame, and add up.

The last rounds may change as more ticks come, so they are worked out afresh each time. Older ones go into the
settled counters, and two of them stay as the context of what follows.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Set

import numpy as np
from msgspec.structs import replace

from ..wire import codes
from . import blame, causes, incidents, intake, mesh, spans, step_sample, tally, waits
from . import rows as r
from .arrays import Array, Floats, Ints, Mask, largest, numbered, quantile, ratio, sums
from .comparison import compare
from .matching import match
from .process_groups import Groups
from .schedule import Schedule, schedule_of
from .state import State, table_of, values_of
from .step_sample import Sample
from .totals import Incident, Table
from .what_if import arrivals, replay, slow_transfers, unseen_waits

_ROUNDS_KEPT = 2
_PAUSES = [causes.INPUT, causes.PAUSE, causes.GC, causes.COMPILE]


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
        ranks = [state.ranks[number] for number in heard] or state.ranks.values()
        finished = min(rank.steps or rank.batches - r.BY_BATCHES for rank in ranks)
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
        self._ranks = ranks = list(map(state.ranks.__getitem__, self._numbers))
        rows = r.table_of(columns := r.merged(r.by_rank(columns, sample.replayed) if sample else r.by_rank(columns)))
        self._columns = {column: rows[:, column] for column in (*columns, r.GROUP, r.FLAGS, r.OP, r.CALLS)}
        del columns
        rank = np.searchsorted(self._numbers, rows[:, r.RANK])
        self._horizon_us = min((state.ranks[number].at_us for number in heard), default=state.at_us)
        self._graph = graph = match(rows, rank, self._numbers, groups, heard, self._horizon_us)
        stages = mesh.stages(state.ranks)
        self._stage = np.array([stages.get(number, -1) for number in self._numbers])[rank]
        self._compared = compare(graph, self._stage)
        self._slow_us = slow_transfers(graph)
        self._unseen_us = unseen_waits(graph, self._compared.own_us, self._slow_us)
        self._graph = dataclasses.replace(graph, comm_us=graph.comm_us - self._unseen_us.astype(np.int64))
        self._jitter_us = self._find_jitter()
        self._schedule = self._find_schedule()
        self._steady = ~graph.in_any_member(r.flagged(rows, r.UNSTEADY))
        self._new, self._closed = ~r.flagged(rows, r.COUNTED), ~r.flagged(rows, r.OPEN)
        self._find_waits(self._price())
        exiting = np.array([bool(rank.death and rank.death.fatal) for rank in ranks])[rank] & ~r.has_sync(rows)
        self._counting = self._new & ~(
            r.after_work(rank, rows[:, r.WORK]) & (exiting | state.ended_well) & (sample is None)
        )
        self._weights = np.ones(len(rows)) if sample is None else step_sample.weights_of(rows, sample)
        self._added = self._add_up()
        sharded = np.array([rank.facts.fsdp or 0 for rank in ranks])[rank]
        self._traffic = mesh.traffic(self._graph, self.wait_us, self._stage + 1, sharded)

    def _find_jitter(self) -> Floats:
        """In folded collectives even the rank that stayed the least has waited now and then. That is no transfer."""
        graph = self._graph
        folded = np.flatnonzero((graph.rows[:, r.CALLS] > 1) & (graph.members > 1) & ~graph.exchange)
        _, first, op = np.unique(graph.op[folded], return_index=True, return_inverse=True)
        transfers_us = intake.transfers_us(
            self._state, *(graph.rows[folded[first], at] for at in (r.GROUP, r.SEQ, r.CALLS))
        )
        np.minimum.at(transfers_us, op, graph.rows[folded, r.TRANSFER_US].astype(float))
        jitter_us = np.zeros(len(graph.rows))
        jitter_us[folded] = np.maximum(graph.comm_us[folded] - transfers_us[op], 0)
        return jitter_us

    def _find_schedule(self) -> Schedule | None:
        """What an exchange waits beyond its ranks' work stays the same in every replay, as a transfer does."""
        graph, compared, rows = self._graph, self._compared, self._graph.rows
        if not (tied := graph.exchange & graph.tied).any():
            return None
        own_us = compared.own_us - rows[:, r.HIDDEN_US]
        for_work_us = replay(graph, own_us[:, None], (graph.comm_us * ~tied)[:, None].astype(float))[:, 0]
        schedule = schedule_of(graph, self._stage, rows[:, r.WAIT_US] - for_work_us, compared)
        comm_us = np.where(
            tied, np.clip(schedule.rest_us.astype(np.int64), graph.comm_us, rows[:, r.WAIT_US]), graph.comm_us
        )
        self._jitter_us += comm_us - graph.comm_us
        self._graph = dataclasses.replace(graph, comm_us=comm_us, wait_us=graph.wait_us - comm_us + graph.comm_us)
        return schedule

    def _price(self) -> Floats:
        """Replays the run as it was, with even work, without all causes, and without each. Gives its arrivals."""
        graph, compared, schedule = self._graph, self._compared, self._schedule
        self._synced = graph.waits & graph.whole & self._steady & ~graph.in_any_member(graph.absent | ~self._closed)
        lost_us, as_run_us, blocked_us = compared.lost_us, compared.own_us, graph.comm_us.astype(float)
        lost_us[:, causes.TRANSFER] = (graph.comm_us - self._jitter_us) * self._synced
        lost_us[:, causes.EXTRA_SYNC] = graph.comm_us * self._synced * r.flagged(graph.rows, r.EXTRA)
        if schedule is not None:
            lost_us[:, causes.IMBALANCE] += schedule.uneven_us * self._synced
            compared.events[:, causes.IMBALANCE] += schedule.uneven_us * self._synced > 0
            hidden_us, lost_us = graph.rows[:, r.HIDDEN_US], lost_us.copy("F")
            lost_us[:, [*_PAUSES, causes.RESTART]] *= 1 - ratio(hidden_us, lost_us[:, _PAUSES].sum(axis=1))[:, None]
            as_run_us = as_run_us - hidden_us + schedule.uneven_us
            blocked_us = np.where(schedule.rest_us > 0, schedule.rest_us - schedule.uneven_us, blocked_us)
        met = np.flatnonzero(lost_us.any(axis=0))
        mended_us = as_run_us - lost_us[:, causes.APART].sum(axis=1)
        lost_us, in_comm = lost_us[:, met], np.isin(met, (causes.TRANSFER, causes.EXTRA_SYNC))
        own_us = np.column_stack([as_run_us, compared.even_us, mended_us, as_run_us[:, None] - lost_us * ~in_comm])
        comm_us = blocked_us[:, None] - np.column_stack([np.zeros((len(lost_us), 3)), lost_us * in_comm])
        # A wait for a rank that has not come is slack for every cause.
        self._slack_us = slack_us = graph.wait_us * ~graph.tied
        comm_us[:, 0] += slack_us
        comm_us[:, 1] = graph.comm_us - self._jitter_us
        returning_us = np.max(list(schedule.returning_us.values()), axis=0) if schedule else 0
        comm_us[:, 2] += returning_us
        for at, cause in enumerate(met.tolist(), 3):
            comm_us[:, at] += schedule.returning_us.get(cause, 0) if schedule else 0
        waits_us = replay(graph, own_us, comm_us)
        lengths_us = own_us + waits_us + comm_us
        self._lead_us = [slack_us] * causes.COUNT
        for at, cause in enumerate(met.tolist(), 3):
            self._lead_us[cause] = lengths_us[:, 0] - lengths_us[:, at]
        self._joint_lead_us = lengths_us[:, 0] - lengths_us[:, 2]
        self._replayed_us, self._replayed_wait_us = lengths_us[:, 0].copy(), waits_us[:, 0].copy()
        self._bubble_us = self._blameless_us = waits_us[:, 1] * (self._stage >= 0)
        if compared.uneven_us.any():  # a long microbatch is no rank's doing
            as_drawn_us = np.column_stack([compared.own_us, compared.even_us + compared.uneven_us])
            self._blameless_us = replay(graph, as_drawn_us, comm_us[:, :2])[:, 1] * (self._stage >= 0)
        if schedule is not None:
            self._bubble_us = self._bubble_us + (schedule.bubble_us + returning_us) * (self._stage >= 0)
        return arrivals(graph, own_us[:, 0], waits_us[:, 0] + comm_us[:, 0])

    def _find_waits(self, arrivals_us: Floats) -> None:
        graph, rows, replayed_us = self._graph, self._graph.rows, self._replayed_wait_us
        # A batch's wait goes to those of its messages that were late, and a root's only as far as a peer was.
        batch_us = sums(graph.closer, replayed_us, len(rows))[graph.closer]
        closes = graph.closer == np.arange(len(rows))
        wait_us = graph.wait_us[graph.closer] * np.where(batch_us > 0, ratio(replayed_us, batch_us), closes)
        rooted = r.is_one_of(rows[:, r.OP], codes.ROOTED_OPS) & graph.tied
        rooted &= ~graph.in_any_member(np.diff(graph.rank, prepend=-1) != 0)  # where the replay has no past
        self.wait_us = np.where(rooted, np.minimum(rows[:, r.WAIT_US], replayed_us), wait_us)
        scheduled = graph.message | (self._stage >= 0)
        explained_us = np.where(scheduled & graph.tied, np.minimum(wait_us, replayed_us), self.wait_us)
        avoidable_us = np.maximum(explained_us - self._blameless_us, 0)
        self.wait_us += self._unseen_us + self._jitter_us
        last = blame.last_arrivals(graph, arrivals_us)
        excess_us, slow_us = self._compared.excess_us, self._slow_us - self._unseen_us
        cause = blame.causes_of(graph, last, replayed_us, excess_us, slow_us, avoidable_us, scheduled)
        self._last, self._culprit = last[1], np.where(cause >= 0, graph.rank[cause], -1)
        absent = rows[graph.absent, r.ABSENT] - 1
        self._culprit[graph.absent] = np.where(
            np.isin(absent, self._numbers), np.searchsorted(self._numbers, absent), -1
        )
        # In a pipeline some waiting is the schedule's, which only a longer wait in progress outlasts.
        usual_us = np.array([rank.usual_step_us or 0 for rank in self._ranks])[graph.rank]
        scheduled &= graph.absent & (graph.wait_us < usual_us)
        self._culprit[(self._culprit == graph.rank) | scheduled] = -1
        self._charged_us = avoidable_us * (self._culprit >= 0)

    def counters(self, chosen: Mask | None = None) -> Table:
        """The settled counters with the chosen rows, or else with all up to now."""
        chosen, count = self._counting if chosen is None else chosen, len(self._numbers)
        counters, rank = np.zeros((count, len(tally.NAMES)), order="F"), np.where(chosen, self._graph.rank, count)
        for at, added in self._added.items():
            counters[:, at] = sums(rank, added, count + 1)[:-1]
        charged = chosen & (self._culprit >= 0)
        counters[:, tally.AT["caused_us"]] += sums(
            self._culprit[charged], (self._charged_us * self._weights)[charged], count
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
        added, weights = _own_counters(self._columns, self._steady), self._weights
        steady_us = sum(added.get(at, 0) for at in range(len(tally.NAMES))[tally.SPAN["steady_phases_us"]])
        kind = numbered(rows[:, r.GROUP], rows[:, r.OP], np.frexp(rows[:, r.NBYTES])[1], self._synced)
        joined = {
            "bubble_us": self._bubble_us * self._steady,
            "syncs": rows[:, r.CALLS] * self._synced,
            "sync_bytes": rows[:, r.NBYTES] * self._synced,
            "quickest_us": quantile(kind, graph.comm_us - self._jitter_us, 0) * self._synced,
            "extra_syncs": r.flagged(rows, r.EXTRA) & self._synced,
            "lone_batches": compared.lone_batches,
            "lone_times": compared.lone_batches > 0,
            "lone_us": np.maximum(compared.lost_us[:, causes.PAUSE], 0) * compared.lone,
            "stalled_us": -rows[:, r.STALLED_US] * compared.lone,
            "replayed_us": (self._replayed_us - steady_us) * self._steady,
            "passes": mesh.passes(graph),
            "sends": (graph.launches & (rows[:, r.OP] == r.OPS["send"])) + rows[:, r.CALLS] * graph.exchange,
            "joint_lead_us": self._joint_lead_us,
            "slack_us": self._slack_us,
        }
        columns = {tally.AT[name]: values for name, values in joined.items()}
        for name, table in (("lost_us", compared.lost_us), ("events", compared.events)):
            for at, values in enumerate(table.T, tally.SPAN[name].start):
                if at in added or values.any():
                    columns[at] = np.maximum(values, 0) - added.get(at, 0)
        columns.update(enumerate(self._lead_us, tally.SPAN["lead_us"].start))
        added.update({at: added.get(at, 0) + values * weights for at, values in columns.items() if values.any()})
        added[tally.AT["replayed_us"]] = added.get(tally.AT["replayed_us"], np.zeros(len(rows))) + steady_us
        return {**added, tally.AT["peer_us"]: self.wait_us, tally.AT["steady_peer_us"]: self.wait_us * self._steady}

    def commit(self, report: Callable[[Incident], None]) -> None:
        """Bring the state's counters up to now, and settle the rounds that can no longer change."""
        state, graph, rows = self._state, self._graph, self._graph.rows
        state.current, state.current_traffic = self.counters(), self.traffic()
        unsure = graph.in_any_member(graph.pending | ~self._closed)
        matched = graph.tied & ~unsure & ~r.flagged(rows, r.REVIEWED)
        self._report_stalls(matched, report)
        self._note_who_holds_whom(matched & (self._charged_us > 0))
        rows[matched, r.FLAGS] |= r.REVIEWED
        if self._sample is None:
            due, kept = self._settle_what_is_sure(unsure)
            later = r.columns_of([])
        else:
            state.settled = state.counters = state.current
            state.settled_traffic = state.traffic = state.current_traffic
            due, kept, later = self._new, rows[:, r.STEP] == rows[:, r.STEP].max(), self._sample.later
        state.unmatched += len(np.unique(graph.op[due & graph.missed & ~graph.absent & self._steady]))
        rows[due, r.FLAGS] |= r.COUNTED
        state.rows, state.arrived = r.packed(own := r.taken(self._columns, kept)), [r.packed(later)]
        intake.keep_stays(state, own, later)

    def _settle_what_is_sure(self, unsure: Mask) -> tuple[Mask, Mask]:
        """Gives the rows that it has settled, and those to keep."""
        state, graph, end_us = self._state, self._graph, self._graph.rows[:, r.END_US]
        ended, state.in_progress_us = self._counting & self._closed, state.at_us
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
        return due, (self._rounds_before(graph.in_any_member(self._new & ~due)) <= _ROUNDS_KEPT) & self._closed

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
        culprit = self._culprit[largest(graph.closer, self.wait_us, len(graph.rows))]
        for row in np.flatnonzero(self._new & r.has_sync(graph.rows) & self._closed).tolist():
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
        among = among & self._synced & ~r.is_one_of(graph.rows[:, r.OP], codes.ROOTED_OPS)
        long = np.flatnonzero(among & (graph.rows[:, r.WAIT_US] > incidents.MIN_US))
        longest = largest(graph.op[long], graph.rows[long, r.WAIT_US], graph.ops)
        for row in long[longest[longest >= 0]].tolist():
            last, wait_us, comm_us = int(self._last[row]), round(self.wait_us[row]), int(graph.comm_us[row])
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
        rank, peer, group = graph.rank[among], graph.rank[self._last[among]], graph.rows[among, r.GROUP]
        edge = numbered(rank, peer, group)
        weights = sums(edge, self._charged_us[among], len(edge))[edge] * (peer != rank)
        best = (best := largest(rank, weights, len(self._numbers)))[best >= 0]
        for own, other, key, us in np.column_stack([rank, peer, group, weights])[best].astype(np.int64).tolist():
            each, new = self._state.ranks[self._numbers[own]], (self._numbers[other], key)
            old = each.held_by or (-1, 0, 0)
            weight = old[2] + (us if new == old[:2] else -us)
            each.held_by = (*old[:2], weight) if weight >= 0 else (*new, -weight)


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
