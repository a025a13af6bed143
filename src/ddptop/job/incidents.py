"""Stalls that are over, and the stacks that were taken while they lasted."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..wire.frames import own_frame
from ..wire.pace import SAMPLED_STALL_US, Pace
from ..wire.samples import Frame, Stack
from . import signs_of_life
from .state import RankState
from .totals import Incident, Seen

KEPT = 2000  # by a model, the latest; a recording has them all
MIN_US = Pace().stalled_us
SLACK_US = 100_000
_NEEDED_FOR_US = 30_000_000
_SEEN_KEPT = 8
_FRAMES_KEPT = 20


def threshold_us(rank: RankState) -> int:
    return rank.pace.stalled_us if rank.facts.timed else SAMPLED_STALL_US


def remember(rank: RankState, stack: Stack, at_us: int) -> None:
    stall_us = None if stack.stall_age_us is None else at_us - stack.stall_age_us
    own = [seen for seen in rank.stacks if (seen.stack.loader, seen.stack.worker) == (stack.loader, stack.worker)]
    last = own[-1] if own else None
    if last and stall_us is not None and last.stall_us is not None and abs(stall_us - last.stall_us) < SLACK_US:
        if last.stack.frames != stack.frames:
            rank.moved_us[stack.worker] = at_us
        elif last.stack.gpu_busy == stack.gpu_busy:
            last.stack, last.at_us, last.count = stack, at_us, last.count + 1
            return
    # Older ones stay only as long as a stall that has just ended may need them.
    stale = [seen for seen in own if seen.stall_us is None or at_us - seen.at_us > _NEEDED_FOR_US] + own[
        : 1 - _SEEN_KEPT
    ]
    rank.stacks = [seen for seen in rank.stacks if not any(seen is old for old in stale)]
    rank.stacks.append(Seen(stack, at_us, stall_us))


def stack_during(rank: RankState, start_us: int, end_us: int, worker: int = -1) -> Stack | None:
    """Of a stall that began between these times, the stack at the line that was seen most.

    A GPU starves later than its host stalls, so a stack that was taken since then counts too.
    """
    candidates = [
        seen
        for seen in rank.stacks
        if seen.stack.worker == worker and seen.stall_us is not None and not seen.stack.gpu_busy
        if seen.stall_us <= end_us
        if seen.stall_us >= start_us - SLACK_US
        or (seen.stack.age_us is not None and seen.at_us - seen.stack.age_us >= start_us)
    ]
    votes: Counter[Frame | None] = Counter()
    for seen in candidates:
        votes[own_frame(seen.stack.frames)] += seen.count
    best = max(reversed(candidates), key=lambda seen: votes[own_frame(seen.stack.frames)], default=None)
    return best.stack if best else None


def where_now(rank: RankState, worker: int = -1) -> Frame | None:
    """The line at which the rank or a worker sits, if that was seen during the stall in progress."""
    if rank.stream and rank.stream.called_at:
        return rank.stream.called_at
    if rank.flight and rank.flight_called_at and rank.waiting and rank.waiting[:3] == rank.flight[0][:3]:
        return rank.flight_called_at
    stack = stack_now(rank, worker)
    return own_frame(stack.frames) if stack else None


def stack_now(rank: RankState, worker: int = -1) -> Stack | None:
    if rank.now is None or not rank.stacks:
        return None
    start_us = rank.at_us - rank.now.for_us
    return stack_during(rank, start_us, start_us + SLACK_US, worker)


def make(
    rank: RankState, kind: str, start_us: int, end_us: int, for_us: int, worker: int = -1, loader: int = -1
) -> Incident:
    last_start_us = max(start_us, end_us - for_us // 2)
    found = [stack_during(rank, start_us, last_start_us, whose) for whose in dict.fromkeys((worker, -1))]
    stacks = [
        replace(stack, frames=stack.frames[:_FRAMES_KEPT], stall_age_us=None, age_us=None) for stack in found if stack
    ]
    line = own_frame(found[0].frames) if found[0] else None
    step, signs = rank.steps or rank.batches, signs_of_life.signs_since(rank, worker, start_us + for_us // 2)
    return Incident(start_us, for_us, step, kind, rank.facts.rank, worker, loader, line, stacks, signs)


def before_tear_down(past: Iterable[Incident], ranks: Mapping[int, RankState]) -> tuple[Incident, ...]:
    """Those that work followed: their own rank's, or any rank's for a slow transfer."""
    worked_us: dict[int | None, int] = {number: rank.worked_us for number, rank in ranks.items() if rank.worked_us}
    worked_us[None] = max(worked_us.values(), default=0)
    return tuple(
        incident for incident in past if not 0 < worked_us.get(incident.rank, 0) < incident.at_us + incident.for_us // 2
    )


def before_failure(past: tuple[Incident, ...], ranks: Mapping[int, RankState]) -> tuple[Incident, ...]:
    """A rank that has failed takes a while to exit, which is no stall."""
    died_us: dict[int | None, int] = {
        number: rank.died_us for number, rank in ranks.items() if rank.death and rank.death.error
    }
    return (
        tuple(
            incident for incident in past if incident.at_us + incident.for_us // 2 < died_us.get(incident.rank, 1 << 62)
        )
        if died_us
        else past
    )


class IncidentGroup(NamedTuple):
    """Stalls with one cause, oldest first."""

    kind: str
    where: Frame | None
    members: list[Incident]

    @property
    def total_us(self) -> int:
        return sum(incident.for_us for incident in self.members)


def grouped(incidents: Iterable[Incident]) -> list[IncidentGroup]:
    """The costliest first. Without a line to tell causes apart, the rank does."""
    groups: dict[object, IncidentGroup] = {}
    for incident in incidents:
        key = (incident.kind, incident.where[:2] if incident.where else incident.rank)
        groups.setdefault(key, IncidentGroup(incident.kind, incident.where, [])).members.append(incident)
    return sorted(groups.values(), key=lambda group: -group.total_us)
