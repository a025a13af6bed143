"""For each of the matched rows: what it waited, for whom, and how much sooner it would end without each cause."""

import dataclasses

import numpy as np

from ..wire import codes
from . import blame, causes, intake
from . import rows as r
from .arrays import Floats, Ints, ratio, sums
from .comparison import compare
from .matching import Graph
from .schedule import Schedule, schedule_of
from .state import State, values_of
from .totals import Table
from .what_if import arrivals, replay, slow_transfers, unseen_waits

_PAUSES = [causes.INPUT, causes.PAUSE, causes.GC, causes.COMPILE]


class Pricing:
    def __init__(self, state: State, numbers: list[int], graph: Graph, stage: Ints) -> None:
        """`numbers` are the ranks, in order. `stage` has that of each row's rank, or -1."""
        self._state, self._numbers, self._stage = state, numbers, stage
        self.compared = compare(graph, stage)
        self._slow_us = slow_transfers(graph)
        self._unseen_us = unseen_waits(graph, self.compared.own_us, self._slow_us)
        comm_us = graph.comm_us - self._unseen_us.astype(np.int64)
        self._blind_us = _waits_for_the_missing(graph, comm_us, state.settled_traffic)
        self.graph = dataclasses.replace(graph, comm_us=comm_us - self._blind_us)
        self.jitter_us = self._find_jitter()
        self._schedule = self._find_schedule()
        self.steady = ~graph.in_any_member(r.flagged(graph.rows, r.UNSTEADY))
        self.closed = ~r.flagged(graph.rows, r.OPEN)
        self._find_waits(self._price())

    def _find_jitter(self) -> Floats:
        """In folded collectives even the rank that stayed the least has waited now and then. That is no transfer."""
        graph = self.graph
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
        graph, compared, rows = self.graph, self.compared, self.graph.rows
        if not (tied := graph.exchange & graph.tied).any():
            return None
        own_us = compared.own_us - rows[:, r.HIDDEN_US]
        for_work_us = replay(graph, own_us[:, None], (graph.comm_us * ~tied)[:, None].astype(float))[:, 0]
        schedule = schedule_of(graph, self._stage, rows[:, r.WAIT_US] - for_work_us, compared)
        comm_us = np.where(
            tied, np.clip(schedule.rest_us.astype(np.int64), graph.comm_us, rows[:, r.WAIT_US]), graph.comm_us
        )
        self.jitter_us += comm_us - graph.comm_us
        self.graph = dataclasses.replace(graph, comm_us=comm_us, wait_us=graph.wait_us - comm_us + graph.comm_us)
        return schedule

    def _price(self) -> Floats:
        """Replays the run as it was, with even work, without all causes, and without each. Gives its arrivals."""
        graph, compared, schedule = self.graph, self.compared, self._schedule
        self.synced = graph.waits & graph.whole & self.steady & ~graph.in_any_member(graph.absent | ~self.closed)
        lost_us, as_run_us, blocked_us = compared.lost_us, compared.own_us, graph.comm_us.astype(float)
        lost_us[:, causes.TRANSFER] = (graph.comm_us - self.jitter_us) * self.synced
        lost_us[:, causes.EXTRA_SYNC] = graph.comm_us * self.synced * r.flagged(graph.rows, r.EXTRA)
        if schedule is not None:
            lost_us[:, causes.IMBALANCE] += schedule.uneven_us * self.synced
            compared.events[:, causes.IMBALANCE] += schedule.uneven_us * self.synced > 0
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
        self.slack_us = slack_us = graph.wait_us * ~graph.tied + self._blind_us
        comm_us[:, 0] += slack_us
        comm_us[:, 1] = graph.comm_us - self.jitter_us
        returning_us = np.max(list(schedule.returning_us.values()), axis=0) if schedule else 0
        comm_us[:, 2] += returning_us
        for at, cause in enumerate(met.tolist(), 3):
            comm_us[:, at] += schedule.returning_us.get(cause, 0) if schedule else 0
        waits_us = replay(graph, own_us, comm_us)
        lengths_us = own_us + waits_us + comm_us
        self.lead_us = [slack_us] * causes.COUNT
        for at, cause in enumerate(met.tolist(), 3):
            self.lead_us[cause] = lengths_us[:, 0] - lengths_us[:, at]
        self.joint_lead_us = lengths_us[:, 0] - lengths_us[:, 2]
        self.replayed_us, self._replayed_wait_us = lengths_us[:, 0].copy(), waits_us[:, 0].copy()
        self.bubble_us = self._blameless_us = waits_us[:, 1] * (self._stage >= 0)
        if compared.uneven_us.any():  # a long microbatch is no rank's doing
            as_drawn_us = np.column_stack([compared.own_us, compared.even_us + compared.uneven_us])
            self._blameless_us = replay(graph, as_drawn_us, comm_us[:, :2])[:, 1] * (self._stage >= 0)
        if schedule is not None:
            self.bubble_us = self.bubble_us + (schedule.bubble_us + returning_us) * (self._stage >= 0)
        return arrivals(graph, own_us[:, 0], waits_us[:, 0] + comm_us[:, 0])

    def _find_waits(self, arrivals_us: Floats) -> None:
        graph, rows, replayed_us = self.graph, self.graph.rows, self._replayed_wait_us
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
        self.wait_us += self._unseen_us + self.jitter_us + self._blind_us
        last = blame.last_arrivals(graph, arrivals_us)
        excess_us, slow_us = self.compared.excess_us, self._slow_us - self._unseen_us
        cause = blame.causes_of(graph, last, replayed_us, excess_us, slow_us, avoidable_us, scheduled)
        self.last, self.culprit = last[1], np.where(cause >= 0, graph.rank[cause], -1)
        absent = rows[graph.absent, r.ABSENT] - 1
        self.culprit[graph.absent] = np.where(
            np.isin(absent, self._numbers), np.searchsorted(self._numbers, absent), -1
        )
        # In a pipeline some waiting is the schedule's, which only a longer wait in progress outlasts.
        usual_us = np.array([self._state.ranks[number].usual_step_us or 0 for number in self._numbers])[graph.rank]
        scheduled &= graph.absent & (graph.wait_us < usual_us)
        self.culprit[(self.culprit == graph.rank) | scheduled] = -1
        self.charged_us = avoidable_us * (self.culprit >= 0)


def _waits_for_the_missing(graph: Graph, comm_us: Ints, traffic: Table) -> Ints:
    """Where a rank's part was lost or came late, the shortest stay may be a wait for it. The group's past tells."""
    blind = np.flatnonzero(graph.missed & graph.waits & ~(graph.pending | graph.exchange))
    keys, at = np.unique(graph.rows[blind, r.GROUP], return_inverse=True)
    stays, transfers_us = values_of(traffic, keys.tolist(), ("stays", "comm_us")).T
    usual_us = ratio(transfers_us, stays)[at] * graph.rows[blind, r.CALLS]
    found = np.zeros_like(comm_us)
    found[blind] = np.maximum(comm_us[blind] - usual_us, 0) * (stays[at] > 0)
    return found
