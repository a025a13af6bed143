"""Matches each collective across ranks: who waited for whom, and what each cause cost the job.

Costs come from replaying the run without the cause. Each rank carries, for each cause, its *lead*: how
much earlier it would be here without it. Time lost to the cause adds to the lead. A collective ends
when its last rank arrives, so all leave it with the smallest sum of lead and time spent waiting. The
lead thus follows the critical path, and a second that two ranks lose side by side counts once.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import add

from ..wire import codes
from . import causes, incidents
from .groups import Groups
from .spans import add_blocked
from .state import Incident, Leg, State

_MAX_PENDING = 4096  # collectives in one group
_LONE_BATCHES = 2
_SHAPE_MARGIN = 1.05

Legs = dict[int, Leg]  # by rank


class Syncs:
    def __init__(self, state: State, groups: Groups, report: Callable[[Incident], None]) -> None:
        self._state = state
        self._groups = groups
        self._report = report

    def arrive(self, rank: int, leg: Leg) -> None:
        by_seq = self._state.pending.setdefault(leg.sync.group, {})
        legs = by_seq.setdefault(leg.sync.seq, {})
        if rank in legs:  # it waited twice for the same collective
            self._settle({rank: leg}, whole=False)
            return
        legs[rank] = leg
        if len(legs) >= len(self._groups.members(leg.sync.group)):
            self._settle(by_seq.pop(leg.sync.seq), whole=True)

    def expire(self, is_silent: Callable[[int], bool]) -> None:
        """Settle the collectives whose missing ranks will never report them."""
        ranks = self._state.ranks
        for group, by_seq in self._state.pending.items():
            heard = [rank for rank in self._groups.members(group) if not is_silent(rank)] if by_seq else []
            # Ranks may wait for asynchronous collectives in any order, so being just past one proves nothing.
            passed = min((ranks[rank].entered.get(group, 0) for rank in heard), default=0) - 64
            for seq in sorted(by_seq):
                legs = by_seq[seq]
                if seq < passed or len(by_seq) > _MAX_PENDING or all(rank in legs for rank in heard):
                    self._settle(by_seq.pop(seq), whole=False)

    def _settle(self, legs: Legs, whole: bool) -> None:
        ranks = self._state.ranks
        sync = next(iter(legs.values())).sync
        rooted = sync.op in codes.ROOTED_OPS
        last, waits_us = _waits(legs, rooted)
        longest_us = max(waits_us.values())
        culprit = self._end_of_chain(last, sync.group, longest_us)
        steady = not any(leg.stretch.unsteady for leg in legs.values())
        for number, leg in legs.items():
            rank, wait_us = ranks[number], waits_us[number]
            add_blocked(rank, leg.blocked_us - wait_us, wait_us, leg.work)
            leg.wait_us, leg.culprit = wait_us, culprit
            rank.held_up = (sync.group, culprit, wait_us)
            # With ranks unseen, the shortest block may itself have been a wait for one of them.
            if steady and whole and len(legs) > 1:
                self._count_transfer(number, leg, leg.blocked_us - wait_us)
        if culprit in ranks:
            ranks[culprit].tally.caused_us += sum(waits_us.values())
        if steady and not rooted and len(legs) > 1:
            self._compare(legs)
            if whole:
                self._report_stall(legs, last, longest_us, culprit)
        self._carry_leads(legs, waits_us, rooted)

    def _carry_leads(self, legs: Legs, waits_us: dict[int, int], rooted: bool) -> None:
        tallies = [self._state.ranks[number].tally for number in legs]
        waits = [waits_us[number] for number in legs]
        earlier = zip(*[tally.lead_us for tally in tallies], strict=True)
        lost = zip(*[leg.stretch.lost_us for leg in legs.values()], strict=True)
        by_cause = [map(add, map(add, *pair), waits) for pair in zip(earlier, lost, strict=True)]
        # A rooted one holds no rank back for all, so its wait stays as slack.
        leads = zip(*by_cause, strict=True) if rooted else [tuple(map(min, by_cause))] * len(legs)
        for tally, lead in zip(tallies, leads, strict=True):
            tally.lead_us = list(lead)

    def _end_of_chain(self, last: int, group: int, wait_us: int) -> int:
        """A rank that came late because another group held it up passes the blame on."""
        held_up = self._state.ranks[last].held_up
        return held_up[1] if held_up and held_up[0] != group and 2 * held_up[2] > wait_us else last

    def _count_transfer(self, number: int, leg: Leg, comm_us: int) -> None:
        tally = self._state.ranks[number].tally
        tally.syncs += 1
        tally.sync_bytes += leg.sync.nbytes
        self._lose(number, leg, causes.TRANSFER, comm_us)
        if leg.extra:
            tally.extra_syncs += 1
            self._lose(number, leg, causes.EXTRA_SYNC, comm_us)

    def _compare(self, legs: Legs) -> None:
        """Find the time that ranks lost by having more to do than their peers."""
        stretches = [leg.stretch for leg in legs.values()]
        fewest = min(stretches, key=lambda stretch: stretch.batches)
        computes_us = sorted(stretch.compute_us for stretch in stretches)
        usual_us = computes_us[(len(computes_us) - 1) // 2]
        mean_us = sum(computes_us) // len(computes_us)
        mean_items = sum(stretch.items for stretch in stretches) / len(stretches)
        slowest = max(stretches, key=lambda stretch: stretch.compute_us)
        by_shape = slowest.items > mean_items * _SHAPE_MARGIN
        for number, leg in legs.items():
            stretch, tally = leg.stretch, self._state.ranks[number].tally
            if stretch.batches >= fewest.batches + _LONE_BATCHES:
                # It went through a loader alone, as in evaluation on rank 0. All of that is one pause.
                tally.lost_us = [total - lost for total, lost in zip(tally.lost_us, stretch.lost_us, strict=True)]
                stretch.lost_us = [0] * causes.COUNT
                tally.lone_batches += stretch.batches - fewest.batches
                tally.events[causes.PAUSE] += 1
                self._lose(number, leg, causes.PAUSE, max(0, stretch.busy_us - fewest.busy_us))
                continue
            if stretch.compute_us > usual_us:
                self._lose(number, leg, causes.STRAGGLE, stretch.compute_us - usual_us)
                tally.events[causes.STRAGGLE] += stretch is slowest
            if by_shape and stretch.compute_us > mean_us:
                self._lose(number, leg, causes.IMBALANCE, stretch.compute_us - mean_us)
                tally.events[causes.IMBALANCE] += stretch is slowest

    def _lose(self, number: int, leg: Leg, cause: int, us: int) -> None:
        leg.stretch.lost_us[cause] += us
        self._state.ranks[number].tally.lost_us[cause] += us

    def _report_stall(self, legs: Legs, last: int, wait_us: int, culprit: int) -> None:
        """Stalls that no single span shows: a long run of short ones, or the transfer itself."""
        rank, leg = self._state.ranks[last], legs[last]
        threshold_us, arrived_us = incidents.threshold_us(rank), leg.end_us - leg.blocked_us
        if min(wait_us, leg.stretch.busy_us) > threshold_us and culprit == last and not leg.stretch.has_incident:
            lost_us = leg.stretch.lost_us
            kind = max(
                (lost_us[causes.PAUSE], "host"),
                (lost_us[causes.INPUT], "data"),
                (lost_us[causes.STRAGGLE], "compute"),
            )[1]
            self._report(incidents.make(rank, kind, arrived_us - wait_us, arrived_us, wait_us))
        if leg.blocked_us > threshold_us:
            self._report(Incident(arrived_us, leg.blocked_us, rank.steps or rank.batches, "comm", None))


def _waits(legs: Legs, rooted: bool) -> tuple[int, dict[int, int]]:
    """The last rank to arrive, and how long each rank waited for it."""
    arrivals = {number: leg.anchor for number, leg in legs.items() if leg.anchor} if rooted else {}
    if len(arrivals) == len(legs) and len({anchor[:2] for anchor in arrivals.values()}) == 1:
        # A rank may leave a broadcast early, so a short stay does not show a late arrival. The time since
        # the collective that all left together does.
        last = max(arrivals, key=lambda number: arrivals[number][2])
        return last, {
            number: min(leg.blocked_us, arrivals[last][2] - arrivals[number][2]) for number, leg in legs.items()
        }
    last = min(legs, key=lambda number: legs[number].blocked_us)
    return last, {number: leg.blocked_us - legs[last].blocked_us for number, leg in legs.items()}
