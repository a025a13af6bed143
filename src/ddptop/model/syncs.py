"""Matches each collective across ranks: who waited for whom, and what each cause cost the job.

Costs come from replaying the run without the cause. Each rank carries, for each cause, its *lead*: how
much earlier it would be here without it. Time lost to the cause adds to the lead. A collective ends
when its last rank arrives, so all leave it with the smallest sum of lead and time spent waiting. The
lead thus follows the critical path, and a second that two ranks lose side by side counts once.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import add, attrgetter, sub

from msgspec.structs import replace

from ..wire import codes
from . import causes, incidents
from .groups import Groups
from .spans import add_blocked, tail_of
from .state import Incident, Leg, State, Stretch
from .tally import Tally, by_cause

_MAX_PENDING = 4096  # collectives in one group
_LONE_BATCHES = 2
_SHAPE_MARGIN = 1.05
_UNSTEADY, _BATCHES, _COMPUTE, _ITEMS = map(attrgetter, ("unsteady", "batches", "compute_us", "items"))

Legs = dict[int, Leg]  # by rank


class Syncs:
    def __init__(self, state: State, groups: Groups, report: Callable[[Incident], None]) -> None:
        self._state = state
        self._groups = groups
        self._report = report

    def arrive(self, rank: int, leg: Leg) -> None:
        group, seq = leg.sync[:2]
        try:
            legs = self._state.pending[group][seq]
        except KeyError:
            legs = self._state.pending.setdefault(group, {})[seq] = {}
        if rank in legs:  # it waited twice for the same collective
            self._settle({rank: leg}, whole=False)
            return
        legs[rank] = leg
        if len(legs) >= len(self._groups.members(group)):
            self._settle(self._state.pending[group].pop(seq), whole=True)

    def expire(self, heard: set[int]) -> None:
        """Settle the collectives whose missing ranks will never report them."""
        ranks = self._state.ranks
        for group, by_seq in self._state.pending.items():
            awaited = heard.intersection(self._groups.members(group) if by_seq else ())
            # Ranks may wait for asynchronous collectives in any order, so being just past one proves nothing.
            passed = min([ranks[rank].entered.get(group, 0) for rank in awaited], default=0) - 64
            for seq in sorted(by_seq):
                if seq < passed or len(by_seq) > _MAX_PENDING or by_seq[seq].keys() >= awaited:
                    self._state.unmatched += len(by_seq) > _MAX_PENDING
                    self._settle(by_seq.pop(seq), whole=False)

    def _settle(self, legs: Legs, whole: bool) -> None:
        ranks = self._state.ranks
        group, _, op, _ = next(iter(legs.values())).sync
        rooted = op in codes.ROOTED_OPS
        last, waits_us = _waits(legs, rooted)
        timed_out = self._groups.timed_out(group, min(leg.blocked_us for leg in legs.values()))
        if timed_out and (
            absent := [each for each in self._groups.members(group) if each in ranks and each not in legs]
        ):
            last, waits_us = absent[0], [leg.blocked_us for leg in legs.values()]
        longest_us = max(waits_us)
        culprit = self._end_of_chain(last, group, longest_us)
        members, stretches = [ranks[number] for number in legs], [leg.stretch for leg in legs.values()]
        compared = len(legs) > 1 and not timed_out and not any(map(_UNSTEADY, stretches))
        counted = compared and whole  # with ranks unseen, the shortest block may itself have been a wait for one
        for rank, leg, wait_us in zip(members, legs.values(), waits_us, strict=True):
            comm_us, tally = leg.blocked_us - wait_us, rank.tally
            add_blocked(rank, comm_us, wait_us, leg.work)
            leg.wait_us, leg.culprit = wait_us, culprit
            rank.held_up = (group, culprit, wait_us)
            if counted:
                tally.syncs += 1
                tally.sync_bytes += leg.sync.nbytes
                tally.lost_us[causes.TRANSFER] += comm_us
                leg.stretch.lost_us[causes.TRANSFER] += comm_us
                if leg.work < 0 and (tail := tail_of(rank, leg.work)):
                    tail.lost_us[causes.TRANSFER] += comm_us
                if leg.extra:
                    tally.extra_syncs += 1
                    _lose(tally, leg.stretch, causes.EXTRA_SYNC, comm_us)
        if culprit in ranks:
            ranks[culprit].tally.caused_us += sum(waits_us)
            if culprit in legs and (tail := tail_of(ranks[culprit], legs[culprit].work)):
                tail.caused_us += sum(waits_us)
        tallies = [rank.tally for rank in members]
        if compared and not rooted:
            _compare(tallies, stretches)
            if whole:
                self._report_stall(legs, last, longest_us, culprit)
        _carry_leads(tallies, stretches, waits_us, rooted)

    def _end_of_chain(self, last: int, group: int, wait_us: int) -> int:
        """A rank that came late because another group held it up passes the blame on."""
        held_up = self._state.ranks[last].held_up
        return held_up[1] if held_up and held_up[0] != group and 2 * held_up[2] > wait_us else last

    def _report_stall(self, legs: Legs, last: int, wait_us: int, culprit: int) -> None:
        """Stalls that no single span shows: a long run of short ones, or the transfer itself."""
        rank, leg = self._state.ranks[last], legs[last]
        threshold_us, arrived_us = incidents.threshold_us(rank), leg.end_us - leg.blocked_us
        step = rank.steps or rank.batches if leg.step is None else leg.step
        if min(wait_us, leg.stretch.busy_us) > threshold_us and culprit == last and not leg.stretch.has_incident:
            lost_us = leg.stretch.lost_us
            kind = max(
                (lost_us[causes.PAUSE], "host"),
                (lost_us[causes.INPUT], "data"),
                (lost_us[causes.STRAGGLE], "compute"),
            )[1]
            self._report(replace(incidents.make(rank, kind, arrived_us - wait_us, arrived_us, wait_us), step=step))
            if tail := tail_of(rank, leg.work):
                tail.stalls += 1
        if leg.blocked_us > threshold_us and rank.usual_step_us is not None:
            self._report(Incident(arrived_us, leg.blocked_us, step, "comm", None))
            if tail := tail_of(rank, leg.work):
                tail.slow_transfers += 1


def _waits(legs: Legs, rooted: bool) -> tuple[int, list[int]]:
    """The last rank to arrive, and how long each rank waited for it."""
    arrivals = {number: leg.anchor for number, leg in legs.items() if leg.anchor} if rooted else {}
    if len(arrivals) == len(legs) and len({anchor[:2] for anchor in arrivals.values()}) == 1:
        # A rank may leave a broadcast early, so a short stay does not show a late arrival. The time since
        # the collective that all left together does.
        last = max(arrivals, key=lambda number: arrivals[number][2])
        return last, [min(leg.blocked_us, arrivals[last][2] - arrivals[number][2]) for number, leg in legs.items()]
    stays_us = [leg.blocked_us for leg in legs.values()]
    shortest_us = min(stays_us)
    return list(legs)[stays_us.index(shortest_us)], [us - shortest_us for us in stays_us]


def _compare(tallies: list[Tally], stretches: list[Stretch]) -> None:
    """Find the time that ranks lost by having more to do than their peers."""
    fewest, slowest = min(stretches, key=_BATCHES), max(stretches, key=_COMPUTE)
    computes_us = sorted(map(_COMPUTE, stretches))
    usual_us, mean_us = computes_us[(len(computes_us) - 1) // 2], sum(computes_us) // len(computes_us)
    by_shape = slowest.items > sum(map(_ITEMS, stretches)) / len(stretches) * _SHAPE_MARGIN
    lone_batches = fewest.batches + _LONE_BATCHES
    for tally, stretch in zip(tallies, stretches, strict=True):
        if stretch.batches >= lone_batches:
            # It went through a loader alone, as in evaluation on rank 0. All of that is one pause.
            tally.lost_us = list(map(sub, tally.lost_us, stretch.lost_us))
            stretch.lost_us = by_cause()
            tally.lone_batches += stretch.batches - fewest.batches
            tally.events[causes.PAUSE] += 1
            _lose(tally, stretch, causes.PAUSE, max(0, stretch.busy_us - fewest.busy_us))
            continue
        if stretch.compute_us > usual_us:
            _lose(tally, stretch, causes.STRAGGLE, stretch.compute_us - usual_us)
            tally.events[causes.STRAGGLE] += stretch is slowest
        if by_shape and stretch.compute_us > mean_us:
            _lose(tally, stretch, causes.IMBALANCE, stretch.compute_us - mean_us)
            tally.events[causes.IMBALANCE] += stretch is slowest


def _lose(tally: Tally, stretch: Stretch, cause: int, us: int) -> None:
    stretch.lost_us[cause] += us
    tally.lost_us[cause] += us


def _carry_leads(tallies: list[Tally], stretches: list[Stretch], waits_us: list[int], rooted: bool) -> None:
    leads = [tally.lead_us for tally in tallies]
    if rooted:  # it holds no rank back for all, so its wait stays as slack
        for tally, stretch, wait_us in zip(tallies, stretches, waits_us, strict=True):
            tally.lead_us = [us + wait_us for us in map(add, tally.lead_us, stretch.lost_us)]
        return
    lost = zip(*[stretch.lost_us for stretch in stretches], strict=True)
    if leads.count(leads[0]) == len(leads):  # as after any collective of these same ranks
        # The last to arrive did not wait, so a cause that nobody met adds nothing.
        lead = [us + (min(map(add, own, waits_us)) if any(own) else 0) for us, own in zip(leads[0], lost, strict=True)]
    else:
        lead = [min(map(add, map(add, *pair), waits_us)) for pair in zip(zip(*leads, strict=True), lost, strict=True)]
    for tally in tallies:
        tally.lead_us = lead
