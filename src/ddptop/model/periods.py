"""A stretch of the run, the phase in progress included: each rank's five parts, and each cause's cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import add, attrgetter, sub
from typing import NamedTuple

from ..wire import codes
from . import causes, tear_down
from .spans import PAUSE_FLOOR_US
from .state import Leg, RankState, State, is_sampled
from .tally import Differences, Tally, copy_of, minus, tallied

_ZERO = Tally()
_LOST = attrgetter("lost_us")
_MAY_WAIT = (codes.BACKWARD, codes.BLOCKED)
_CAUSES = {
    codes.HOST: (causes.PAUSE,),
    codes.DATA: (causes.INPUT,),
    codes.EPOCH_START: (causes.INPUT, causes.RESTART),
    codes.GC: (causes.GC,),
    codes.COMPILE: (causes.COMPILE,),
}


class Parts(NamedTuple):
    """Microseconds."""

    compute: int = 0
    comm: int = 0
    data_wait: int = 0
    peer_wait: int = 0
    host: int = 0

    @property
    def total(self) -> int:
        return sum(self)


@dataclass(frozen=True)
class Period:
    tallies: Mapping[int, Tally]
    parts: dict[int, Parts]
    wall_us: int
    steady_us: int
    costs: list[float]  # by cause: the share of the wall time that removing it would give back

    @cached_property
    def peer_shares(self) -> dict[int, float]:
        return {number: parts.peer_wait / (sum(parts) or 1) for number, parts in self.parts.items()}


def periods(state: State, ended_well: bool) -> tuple[Period, Period]:
    """The whole run, and about its last minute."""
    unsettled: defaultdict[int, list[Leg]] = defaultdict(list)
    for by_seq in state.pending.values():
        for legs in by_seq.values():
            for number, leg in legs.items():
                unsettled[number].append(leg)
    whole = {number: _up_to_now(state, rank, unsettled.get(number, ())) for number, rank in state.ranks.items()}
    if ended_well:
        tear_down.take_out(whole, state.ranks)
    sampled = is_sampled(state)
    period = _period(whole, {}, sampled)
    marks = {number: rank.marks[0] for number, rank in state.ranks.items() if rank.marks}
    return period, _period(whole, marks, sampled) if marks else period


def _up_to_now(state: State, rank: RankState, unsettled: Sequence[Leg]) -> Tally:
    tally = copy_of(rank.tally)
    lost_us, slack_us = rank.stretch.lost_us, 0
    for leg in unsettled:  # no peer has been seen to arrive yet, or to leave
        lost_us = list(map(add, lost_us, leg.stretch.lost_us))
        slack_us += leg.blocked_us
        tally.peer_us += leg.blocked_us
    now = rank.now
    if now is not None and now.open_us:
        open_us = tallied(now.open_us)
        tally.phases_us[: len(open_us)] = map(add, tally.phases_us, open_us)
        # The host's phase says nothing of a device that still has work queued.
        if rank.facts.clock != "cuda" or rank.stream or now.for_us > 2 * (rank.usual_step_us or now.for_us):
            phase = codes.BLOCKED if rank.waiting else now.phase
            tally.phases_us[phase] += now.for_us
            if rank.waiting:
                wait_us = _wait_so_far_us(state, rank)
                tally.peer_us += wait_us
                slack_us += wait_us
            if rank.warm_up_us is not None and not rank.facts.in_profiler:
                tally.steady_us += now.for_us
                lost_us = _with_phase_in_progress(rank, tally, lost_us, phase)
    if slack_us or any(lost_us):
        tally.lead_us = [lead + slack_us for lead in map(add, tally.lead_us, lost_us)]
    return tally


def _wait_so_far_us(state: State, rank: RankState) -> int:
    assert rank.now and rank.waiting
    if rank.waiting.op in codes.UNMATCHED_OPS:
        return 0
    if rank.waits_for:
        return rank.now.for_us
    # All have arrived. The latest arrival among a few peers is near enough, until the collective ends.
    peers = [each for _, each in zip(range(16), state.ranks.values(), strict=False)]
    stays_us = [each.now.for_us for each in peers if each.now and each.waiting == rank.waiting]
    others = [each for each in peers if each.waiting and each.waiting.group == rank.waiting.group]
    return rank.now.for_us - min([rank.now.for_us, *stays_us]) if len(stays_us) >= len(others) else rank.now.for_us


def _with_phase_in_progress(rank: RankState, tally: Tally, lost_us: list[int], phase: int) -> list[int]:
    assert rank.now
    now, lost_us = rank.now, list(lost_us)
    loader = rank.loaders.get(now.loader)
    if now.for_us <= PAUSE_FLOOR_US or (phase == codes.EPOCH_START and not (loader and loader.started)):
        return lost_us
    for cause in _CAUSES.get(phase, ()):
        lost_us[cause] += now.for_us
        tally.lost_us[cause] += now.for_us
        tally.events[cause] += 1
    if phase in codes.DATA_PHASES and now.loader in tally.loaders:
        waits = tally.loaders[now.loader]
        waits.wait_us += now.for_us
        waits.restart_us += now.for_us if phase == codes.EPOCH_START else 0
        if now.worker >= 0:
            waits.owed_us[now.worker] = waits.owed_us.get(now.worker, 0) + now.for_us
    return lost_us


def _period(ends: dict[int, Tally], starts: dict[int, Tally], sampled: bool) -> Period:
    parts, active, walls_us = {}, [], [0]
    for number, end in ends.items():
        start = starts.get(number, _ZERO)
        phases_us = end.phases_us if start is _ZERO else list(map(sub, end.phases_us, start.phases_us))
        parts[number] = parts_of(phases_us, end.peer_us - start.peer_us)
        walls_us.append(sum(phases_us))
        if end.steady_us != start.steady_us:
            active.append((end, start))
    wall_us, steady_us = max(walls_us), max([end.steady_us - start.steady_us for end, start in active], default=0)
    tallies = Differences(ends, starts) if starts else ends
    if sampled:
        return Period(tallies, _sampled_parts(tallies), wall_us, steady_us, _sampled_costs(tallies))
    return Period(tallies, parts, wall_us, steady_us, _costs(active, wall_us))


def parts_of(phases_us: Sequence[int], peer_us: int) -> Parts:
    host, data, epoch_start, forward, backward, optimizer, blocked, gc, compiling, scatter, replicate, gather = tallied(
        phases_us
    )
    peer = min(peer_us, blocked)
    return Parts(
        forward + backward + optimizer,
        blocked - peer + scatter + replicate + gather,
        data + epoch_start,
        peer,
        host + gc + compiling,
    )


def _sampled_parts(tallies: Mapping[int, Tally]) -> dict[int, Parts]:
    """A stack cannot tell backward from the wait at its end. What a rank has more of than any other is waiting."""
    seen = [(tally.phases_us, total) for tally in tallies.values() if (total := sum(tally.phases_us))]
    backward, blocked = (min((us[phase] / total for us, total in seen), default=0) for phase in _MAY_WAIT)
    parts = {}
    for number, tally in tallies.items():
        us, total = list(tally.phases_us), sum(tally.phases_us)
        waited_us = max(0, us[codes.BACKWARD] - round(backward * total))
        us[codes.BACKWARD] -= waited_us
        us[codes.BLOCKED] += waited_us
        parts[number] = parts_of(us, max(0, us[codes.BLOCKED] - round(blocked * total)))
    return parts


def _sampled_costs(tallies: Mapping[int, Tally]) -> list[float]:
    """No collective is matched from outside. Ranks move in step, so the job loses what the worst of them does."""
    return [
        max((each.lost_us[cause] / sum(each.phases_us) for each in tallies.values() if each.steady_us), default=0.0)
        for cause in range(causes.COUNT)
    ]


def _costs(readings: list[tuple[Tally, Tally]], wall_us: int) -> list[float]:
    """Given each rank's tally at the period's end and at its start."""
    if not readings or not wall_us:
        return [0.0] * causes.COUNT
    if len(readings) > 1 and sum([end.syncs - start.syncs for end, start in readings]) <= 2 * len(readings):
        return _unsynced_costs([minus(end, start) for end, start in readings])
    ends, starts = zip(*readings, strict=True)
    lost, lost_before = ([*map(sum, zip(*map(_LOST, each), strict=True))] for each in (ends, starts))
    costs = []
    for cause, most_us in enumerate(map(sub, lost, lost_before)):
        saved_us = most_us and min([end.lead_us[cause] - start.lead_us[cause] for end, start in readings])
        costs.append(max(0.0, min(saved_us, most_us, wall_us) / wall_us))
    return costs


def _unsynced_costs(tallies: list[Tally]) -> list[float]:
    """Ranks that hardly meet each have their own pace, and the slowest one sets the job's."""
    paces = [(sum(each.phases_us) - each.peer_us, each, max(1, each.steps or each.batches)) for each in tallies]
    slowest = max(1e-9, *(busy_us / count for busy_us, _, count in paces))
    return [
        max(0.0, 1 - max((busy_us - each.lost_us[cause]) / count for busy_us, each, count in paces) / slowest)
        for cause in range(causes.COUNT)
    ]
