"""Adds one rank's spans to its tally."""

from __future__ import annotations

from collections.abc import Callable

from ..wire import codes
from ..wire.samples import Span, Sync
from . import causes, incidents
from .state import Incident, Leg, LoaderState, RankState, Stretch, Tail
from .tally import LoaderTally, tallied

_WARM_UP_STEPS = 2
_WARM_UP_BATCHES = 3
PAUSE_FLOOR_US = 3000  # shorter gaps are any loop's overhead, or the scheduler's
_NOTABLE_US = 20_000
_STEPS_KEPT = 24
_TURNS_KEPT = 64
_USUAL_PHASES = codes.BLOCKED + 1
_ZEROS = (0,) * codes.PHASES


def fold(rank: RankState, span: Span, end_us: int, report: Callable[[Incident], None]) -> Leg | None:
    """Returns the span's leg, if it ended in a collective that other ranks will report too."""
    own_us, steps, batches, sync, loader, _, items, flags = span
    other_gpu_work = 0
    if len(own_us) > codes.GPU_WORK:
        own_us, other_gpu_work = tuple(tallied(own_us)), own_us[codes.GPU_WORK]
    host, data, epoch_start, forward, backward, optimizer, blocked = (own_us + _ZEROS)[:_USUAL_PHASES]
    tally, stretch = rank.tally, rank.stretch
    phases_us, total, compute = tally.phases_us, sum(own_us), forward + backward + optimizer
    phases_us[codes.HOST] += host
    if waited := data + epoch_start:
        phases_us[codes.DATA] += data
        phases_us[codes.EPOCH_START] += epoch_start
    if compute:
        phases_us[codes.FORWARD] += forward
        phases_us[codes.BACKWARD] += backward
        phases_us[codes.OPTIMIZER] += optimizer
        stretch.compute_us += compute
    if blocked:
        phases_us[codes.BLOCKED] += blocked
    if has_more := len(own_us) > _USUAL_PHASES:
        for phase in range(_USUAL_PHASES, len(own_us)):
            phases_us[phase] += own_us[phase]
    if compute > other_gpu_work or waited:  # a final save copies from the GPU too
        work = rank.work = rank.work + 1
        rank.tail_us, rank.tail = (0, 0, 0), None
    else:
        work = -rank.work
        comm_us, peer_us, host_us = rank.tail_us
        rank.tail_us = (comm_us, peer_us, host_us + total - blocked - compute)
    stretch.busy_us += total - blocked

    if rank.warm_up_us is None or flags:
        stretch.unsteady = True
    else:
        tally.steady_us += total
        if rank.reading >= 0:
            (tally.loaders.get(rank.reading) or loader_tally(rank, rank.reading)).pass_us += total
        if compute:
            before = tally.compute_us
            tally.compute_us = [before[0] + forward, before[1] + backward, before[2] + optimizer]
        if loader >= 0:
            _count_wait(rank, span, data, epoch_start)
        if host > PAUSE_FLOOR_US or has_more:
            _count_pauses(rank, own_us + _ZEROS, tail_of(rank, work))
        if total - blocked > incidents.MIN_US:
            _report_stalls(rank, span, (own_us + _ZEROS)[: codes.PHASES], end_us, report, tail_of(rank, work))
    if loader >= 0:
        rank.reading = loader if batches else -1
        loader_of(rank, loader).started |= batches > 0
    rank.step_us += total
    if steps or batches or items:
        stretch.items += items
        _count_progress(rank, steps, batches)
    if optimizer > other_gpu_work or steps:
        rank.gradient_bytes = None
    if sync is not None and sync.group and sync.op not in codes.UNMATCHED_OPS:
        return _end_leg(rank, sync, blocked, end_us, work)
    if blocked:
        wait_us = unmatched_wait_us(rank, span)
        add_blocked(rank, blocked - wait_us, wait_us, work)
    return None


def loader_of(rank: RankState, loader: int) -> LoaderState:
    return rank.loaders.get(loader) or rank.loaders.setdefault(loader, LoaderState())


def loader_tally(rank: RankState, loader: int) -> LoaderTally:
    return rank.tally.loaders.get(loader) or rank.tally.loaders.setdefault(loader, LoaderTally())


def _in_tail(rank: RankState, work: int) -> bool:
    """Given a span's `work`: whether the span held no work, and none has followed."""
    return work < 0 and -work == rank.work


def tail_of(rank: RankState, work: int) -> Tail | None:
    if not _in_tail(rank, work):
        return None
    rank.tail = rank.tail or Tail()
    return rank.tail


def add_blocked(rank: RankState, comm_us: int, peer_us: int, work: int) -> None:
    rank.tally.comm_us += comm_us
    rank.tally.peer_us += peer_us
    if _in_tail(rank, work):
        comm, peer, host = rank.tail_us
        rank.tail_us = (comm + comm_us, peer + peer_us, host)


def _count_wait(rank: RankState, span: Span, data_us: int, epoch_start_us: int) -> None:
    if epoch_start_us and not loader_of(rank, span.loader).started:
        epoch_start_us = 0  # a loader's first start is start-up, whenever it comes
    tally, wait_us = loader_tally(rank, span.loader), data_us + epoch_start_us
    tally.batches += span.batches
    tally.wait_us += wait_us
    if epoch_start_us:
        tally.restart_us += epoch_start_us
        tally.restarts += span.batches
        lose(rank, causes.RESTART, epoch_start_us)
    if (worker := span.worker) >= 0:
        tally.owed_us[worker] = tally.owed_us.get(worker, 0) + wait_us
    lose(rank, causes.INPUT, wait_us)


def _count_pauses(rank: RankState, us: tuple[int, ...], tail: Tail | None) -> None:
    lose(rank, causes.PAUSE, us[codes.HOST] if us[codes.HOST] > PAUSE_FLOOR_US else 0, tail)
    lose(rank, causes.GC, us[codes.GC], tail)
    lose(rank, causes.COMPILE, us[codes.COMPILE], tail)
    lose(rank, causes.DATA_PARALLEL, sum(us[codes.SCATTER : codes.GATHER + 1]))


def lose(rank: RankState, cause: int, us: int, tail: Tail | None = None) -> None:
    rank.stretch.lost_us[cause] += us
    rank.tally.lost_us[cause] += us
    if notable := us > PAUSE_FLOOR_US and (us > _NOTABLE_US or us > (rank.usual_step_us or 0) // 8):
        rank.tally.events[cause] += 1
    if tail is not None:
        tail.lost_us[cause] += us
        tail.events[cause] += notable


def _report_stalls(
    rank: RankState, span: Span, us: tuple[int, ...], end_us: int, report: Callable[[Incident], None], tail: Tail | None
) -> None:
    started = span.loader >= 0 and loader_of(rank, span.loader).started
    kinds = {
        "data": us[codes.DATA] + (us[codes.EPOCH_START] if started else 0),
        "host": us[codes.HOST],
        "gc": us[codes.GC],
        "compile": us[codes.COMPILE],
        "compute": sum(us[codes.FORWARD : codes.OPTIMIZER + 1]),
    }
    if (
        rank.facts.clock == "estimate" or rank.usual_step_us is None
    ):  # with no steps to go by, a long stretch of compute may be the usual one
        del kinds["compute"]
    for kind, for_us in kinds.items():
        if for_us > incidents.threshold_us(rank):
            blamed = (span.worker, span.loader) if kind == "data" else (-1, -1)
            start_us = end_us - (for_us if kind == "data" else sum(us))
            report(incidents.make(rank, kind, start_us, end_us - us[codes.BLOCKED], for_us, *blamed))
            rank.stretch.has_incident = True
            if tail is not None:
                tail.stalls += 1


def _count_progress(rank: RankState, steps: int, batches: int) -> None:
    if steps:
        if not rank.steps:
            rank.recent_steps_us, rank.usual_step_us = [], None  # until now, batches stood in for steps
        rank.steps += steps
        rank.tally.steps += steps
    if batches:
        rank.batches += batches
        rank.tally.batches += batches
        rank.stretch.batches += batches
    count = steps if rank.steps else batches
    if not count:
        return
    if rank.warm_up_us is not None:
        recent_us = rank.recent_steps_us
        recent_us.append(rank.step_us // count)
        del recent_us[:-_STEPS_KEPT]
        rank.usual_step_us = sorted(recent_us)[len(recent_us) // 3]
    elif rank.steps >= _WARM_UP_STEPS or (not rank.steps and rank.batches >= _WARM_UP_BATCHES):
        rank.warm_up_us = sum(rank.tally.phases_us)
    rank.step_us = 0


def unmatched_wait_us(rank: RankState, span: Span) -> int:
    """A collective that raised, or never ended, has no match. It may have been seen to wait for someone."""
    blocked_us = sum(span.us[codes.BLOCKED : codes.BLOCKED + 1])
    return blocked_us if span.sync is None and rank.waits_for and rank.now and blocked_us >= rank.now.for_us else 0


def _end_leg(rank: RankState, sync: Sync, blocked_us: int, end_us: int, work: int) -> Leg:
    group, seq, op, nbytes = sync
    if seq > rank.entered.setdefault(group, 0):
        rank.entered[group] = seq
    if len(rank.turns) < _TURNS_KEPT:
        rank.turns.add((rank.last_op, op, nbytes))
    rank.last_op = op
    total_us, anchor = sum(rank.tally.phases_us), rank.anchor
    if op in codes.ROOTED_OPS:
        arrival = anchor and (anchor[0], anchor[1], total_us - blocked_us - anchor[2])
        return Leg(sync, blocked_us, end_us, Stretch(unsteady=rank.stretch.unsteady), arrival, work)
    leg = Leg(sync, blocked_us, end_us, rank.stretch, None, work)
    if blocked_us > incidents.MIN_US or leg.stretch.busy_us > incidents.MIN_US:
        leg.step = rank.steps or rank.batches
    rank.stretch, rank.anchor = Stretch(), (group, seq, total_us)
    if op == "gradients":
        leg.extra = rank.gradient_bytes == nbytes and rank.steps > 0
        rank.gradient_bytes = nbytes
    return leg
