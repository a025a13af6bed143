"""Takes in one rank's spans: each becomes a row, and counts toward its loaders, steps and stalls."""

from collections.abc import Callable, Sequence

from ..wire import codes, pace, roles
from ..wire.codes import PAUSE_FLOOR_US
from ..wire.samples import Span, Sync
from . import causes, gpu_idle, incidents, mesh, rows
from .loader_totals import bucket_of, count_wait, loader_of, waits_in
from .state import RankState
from .tally import tallied
from .totals import Incident

_NOTABLE_US, _NOTABLE_SHARE = 20_000, 1 / 8  # the second of a step; either makes a loss an event
_QUEUED_STEPS = 2  # of work, at most, that a GPU has left when its host stops
_TURNS_KEPT = 64
_BATCH_KEPT = 256
_PAUSES_HELD = 64
_EVALUATION_CALLS = 4
_NOTHING, _NO_LOSSES = (0,) * 7, (0,) * 2 * causes.OWN
_KEPT_FLAGS = codes.LAUNCH | codes.JOINED | codes.FOLDED
_NO_SYNC = Sync(0, 0, "")


def fold(rank: RankState, span: Span, end_us: int, report: Callable[[Incident], None]) -> int | None:
    """Returns the length of a step, if the span ended one."""
    span = _without_idle_time(rank, span, end_us)
    durations, steps, batches, sync, loader, worker, items, flags, calls, stays_us, inferences = span
    us, total_us = tallied(durations), sum(durations)
    other_gpu_work = durations[codes.GPU_WORK] if len(durations) > codes.GPU_WORK else 0
    steady, stalls = rank.warm_up_us is not None and not flags & codes.DISTURBED, 0
    flags = flags & _KEPT_FLAGS | (0 if steady else rows.UNSTEADY)
    if steady and rank.reading >= 0:
        rank.loaders[rank.reading].tally.pass_us += total_us
    if steady and total_us - us[codes.BLOCKED] > incidents.MIN_US:
        stalls = _report_stalls(rank, span, us, end_us, report)
    # A final save copies from the GPU too, and is no work.
    if worked := sum(us[codes.DATA : codes.OPTIMIZER + 1]) > other_gpu_work:
        rank.worked_us = end_us
    if _is_pause(us, flags, inferences):
        rank.last_pauses_us = [*rank.last_pauses_us[-_PAUSES_HELD:], us[codes.HOST]]
    if worked and rank.last_pauses_us:
        _count_pauses(rank)
    if inferences or rank.inferring[0]:
        _follow_evaluation(rank, us, inferences)
    rank.has_computed |= any(us[codes.FORWARD : codes.OPTIMIZER + 1]) or not rank.facts.timed
    if not rank.has_computed:
        rank.untrained = rank.untrained[0] + batches, rank.untrained[1] + total_us
    rank.trains |= us[codes.BACKWARD] > 0
    if steps or us[codes.OPTIMIZER] > other_gpu_work:
        rank.gradient_bytes = None
    absent = -1
    if sync:
        flags |= _pass(rank, sync, flags)
    if rank.waits_for and rank.now and us[codes.BLOCKED] >= rank.now.for_us:
        absent = rank.waits_for[0]
    progress = steps if rank.steps or steps else batches
    rank.rows += _row(
        rank,
        us,
        loader,
        (steps, batches, progress, items, worked, stalls, inferences),
        gpu_idle.in_span(rank, durations),
        sync,
        flags,
        calls,
        end_us,
        absent,
        stays_us,
    )
    if loader >= 0:
        state = loader_of(rank, loader)
        if steady:
            count_wait(state.tally, *waits_in(rank, loader, us), worker, batches)
        rank.reading, state.started = loader if batches else -1, state.started or batches > 0
    if rank.opening or rank.upstream is not None or (sync and sync.op in codes.MESSAGE_OPS) or rank.posted:
        mesh.follow_messages(rank, span, worked)
    rank.total_us += total_us
    rank.step_us += total_us
    return _count_progress(rank, span, progress, end_us) if steps or batches else None


def _without_idle_time(rank: RankState, span: Span, end_us: int) -> Span:
    """A long wait for work is no time of the job's, as between a notebook's cells."""
    host_us = span.us[codes.HOST] if span.us else 0
    if not span.flags & codes.BETWEEN_CELLS:
        if not rank.stacks or host_us < rank.pace.slow_us:
            return span
        stack = incidents.stack_during(rank, end_us - sum(span.us), end_us - host_us // 2)
        if stack is None or stack.role != roles.IDLE:
            return span
    rank.idle_us += host_us
    return span._replace(us=(0, *span.us[1:]))


def idles_now(rank: RankState) -> bool:
    stack = incidents.stack_now(rank) if rank.now and rank.now.phase == codes.HOST else None
    return stack is not None and stack.role == roles.IDLE


def _is_pause(us: Sequence[int], flags: int, inferences: int) -> bool:
    """Each call of the model brings a little host time with it, which adds up in a loop that only infers."""
    return us[codes.HOST] > PAUSE_FLOOR_US * max(1, inferences - 1) and not flags & codes.FOLDED


def _follow_evaluation(rank: RankState, us: Sequence[int], inferences: int) -> None:
    """A few calls that train nothing are a part of the step, as a teacher's are. A longer run of them is evaluation."""
    if us[codes.BACKWARD] or (us[codes.FORWARD] and not inferences):
        rank.inferring = (0, 0, 0)
        return
    calls, held_us, compute_us = (
        rank.inferring[0] + inferences,
        rank.inferring[1],
        rank.inferring[2] + us[codes.FORWARD],
    )
    # The pause or the long wait that ends a span may be the first of what follows the evaluation.
    has_stopped = _is_pause(us, 0, inferences) or us[codes.BLOCKED] > incidents.MIN_US
    after_us = sum(us) - us[codes.FORWARD] if has_stopped or not inferences else 0
    held_us += sum(us) - after_us
    if calls >= _EVALUATION_CALLS and inferences:
        rank.evaluation_us += held_us
        rank.evaluation_compute_us += compute_us
        held_us = compute_us = 0
    rank.inferring = calls, held_us + after_us, compute_us


def _count_pauses(rank: RankState) -> None:
    rank.pauses = rank.pauses.copy()  # snapshots share the old one
    for us in rank.last_pauses_us:
        count, total_us = rank.pauses.get(bucket := bucket_of(round(us, 2 - len(str(us)))), (0, 0))
        rank.pauses[bucket] = count + 1, total_us + us
    rank.last_pauses_us = []


def open_rows(rank: RankState, absent: int) -> bytes:
    """A step that its node holds back is in the totals, but cannot be priced yet."""
    if not rank.held_us:
        return _open_row(rank, absent)
    held = _row(rank, rank.held_us, -1, _NOTHING, (0, 0), None, rows.OPEN | rows.UNSTEADY, 1, rank.at_us, -1)
    return held + _open_row(rank, absent)


def _open_row(rank: RankState, absent: int) -> bytes:
    """The time since the rank's last span. Collectives that are held back to be folded count as comm until then."""
    now = rank.now
    if now is None or not now.open_us:
        return b""
    us, sync = tallied(now.open_us), None
    held_us = us[codes.BLOCKED]
    # The host's phase says nothing of a device that still has work queued.
    if not rank.facts.on_device or rank.stream or now.for_us > _QUEUED_STEPS * (rank.usual_step_us or now.for_us):
        sync = rank.waiting
        us[codes.BLOCKED if sync else now.phase] += 0 if rank.stacks and idles_now(rank) else now.for_us
    flags = rows.OPEN | rows.UNSTEADY * (rank.warm_up_us is None or rank.facts.in_profiler)
    flags |= rows.FOLDED * (held_us > PAUSE_FLOOR_US and now.phase != codes.HOST)
    no_kernel_us = gpu_idle.in_span(rank, us)
    if not (sync and held_us):
        return _row(rank, us, now.loader, _NOTHING, no_kernel_us, sync, flags, 1, rank.at_us, absent if sync else -1)
    us[codes.BLOCKED], stay_us = held_us, tallied([0] * codes.BLOCKED + [now.for_us])
    before = _row(rank, us, now.loader, _NOTHING, no_kernel_us, None, flags, 1, rank.at_us, -1)
    return before + _row(rank, stay_us, -1, _NOTHING, (0, 0), sync, flags, 1, rank.at_us, absent)


def _row(
    rank: RankState,
    us: list[int],
    loader: int,
    counts: tuple[int, ...],
    no_kernel_us: tuple[int, int],
    sync: Sync | None,
    flags: int,
    calls: int,
    end_us: int,
    absent: int,
    stays_us: Sequence[int] = (),
) -> bytes:
    paused, stalled_us = _is_pause(us, flags, counts[-1]), 0
    losses: Sequence[int] = _NO_LOSSES
    loses = loader >= 0 or paused or us[codes.DATA] or us[codes.GC] or us[codes.COMPILE] or any(no_kernel_us)
    if loses and not flags & rows.UNSTEADY:
        lost_us = [*waits_in(rank, loader, us), us[codes.HOST] * paused, us[codes.GC], us[codes.COMPILE], *no_kernel_us]
        notable_us = max(PAUSE_FLOOR_US, min(_NOTABLE_US, int(_NOTABLE_SHARE * (rank.usual_step_us or 0))))
        losses = lost_us + [each > notable_us for each in lost_us]
        if paused and us[codes.HOST] > incidents.threshold_us(rank):  # its own stack says what it is, and no sample
            stalled_us = us[codes.HOST] * (incidents.stack_during(rank, end_us - sum(us), end_us) is not None)
    group, seq, op, nbytes, message = sync or _NO_SYNC
    wait_us = us[codes.BLOCKED] if (group or absent >= 0) and not flags & codes.LAUNCH else 0
    step = rank.steps or rank.batches - rows.BY_BATCHES
    return rows.pack(
        *us, *counts, stalled_us, *no_kernel_us, *losses, wait_us, sum(stays_us) if stays_us else wait_us, group, seq,
        rows.OPS.get(op, 0), nbytes, message, calls, flags, end_us, step, absent + 1 if wait_us else 0, rank.facts.rank,
    )  # fmt: skip


def enter(rank: RankState, sync: Sync) -> None:
    """Note how far the rank has come, by which its peers' waits are read."""
    if sync.message:
        key = (sync.group, sync.seq, sync.op, sync.message >> codes.TAG_SHIFT)
        rank.posted[key] = max(sync.message, rank.posted.get(key, 0))
    elif sync.seq > rank.entered.get(sync.group, 0) and sync.op not in codes.UNMATCHED_OPS:
        rank.entered[sync.group] = sync.seq


def _pass(rank: RankState, sync: Sync, flags: int) -> int:
    """Note that the rank has launched it or got through it. Gives any further flag for its row."""
    enter(rank, sync)
    if flags & codes.JOINED or rank.joined:
        rank.joined = [*rank.joined[-_BATCH_KEPT:], sync] if flags & codes.JOINED else []
    if sync.op in codes.UNMATCHED_OPS or flags & codes.LAUNCH:
        return 0
    if (count := rank.turns.get(turn := (rank.last_op, sync.op, sync.nbytes), 0)) or len(rank.turns) < _TURNS_KEPT:
        rank.turns[turn] = count + 1
    rank.last_op = sync.op
    if sync.op != "gradients":
        return 0
    earlier, rank.gradient_bytes = rank.gradient_bytes, sync.nbytes
    return rows.EXTRA if earlier == sync.nbytes and rank.steps else 0


def _report_stalls(rank: RankState, span: Span, us: list[int], end_us: int, report: Callable[[Incident], None]) -> int:
    kinds = {"data": waits_in(rank, span.loader, us)[0] or us[codes.DATA]}
    kinds.update(host=us[codes.HOST], gc=us[codes.GC], compile=us[codes.COMPILE])
    if rank.facts.timed and rank.usual_step_us is not None:  # with no steps to go by, long compute may be usual
        kinds["compute"] = sum(us[codes.FORWARD : codes.OPTIMIZER + 1])
    # A run of calls that train nothing is one span, and is long for that reason.
    calls = span.inferences if span.inferences >= _EVALUATION_CALLS else 1
    stalls = {
        kind: for_us
        for kind, for_us in kinds.items()
        if for_us > incidents.threshold_us(rank) * (calls if kind == "compute" else 1)
    }
    # Calls that are batches share a span only if no time passes between them, so its host time is one pause.
    is_summed = calls > max(1, span.batches)
    if is_summed and "host" in stalls and incidents.stack_during(rank, end_us - sum(us), end_us) is None:
        del stalls["host"]
    for kind, for_us in stalls.items():
        blamed = (span.worker, span.loader) if kind == "data" else (-1, -1)
        start_us = end_us - (for_us if kind == "data" else sum(us))
        report(incidents.make(rank, kind, start_us, end_us - us[codes.BLOCKED], for_us, *blamed))
    return len(stalls)


def _count_progress(rank: RankState, span: Span, progress: int, end_us: int) -> int | None:
    if span.steps and not rank.steps:
        rank.recent_steps_us, rank.usual_step_us = [], None  # until now, batches stood in for steps
    rank.steps += span.steps
    rank.batches += span.batches
    if not progress:
        return None
    step_us, rank.step_us = rank.step_us // progress, 0
    if rank.warm_up_us is not None:
        rank.recent_steps_us.append(step_us)
        del rank.recent_steps_us[: -pace.STEPS_KEPT]
        rank.usual_step_us = pace.Pace.of(rank.recent_steps_us).usual_step_us
    elif pace.is_warm(rank.steps, rank.batches) and (rank.has_computed or not rank.facts.has_optimizer):
        rank.warm_up_us = rank.total_us
        rank.stacks = [seen for seen in rank.stacks if (seen.stall_us or seen.at_us) >= end_us - incidents.SLACK_US]
    return None if rank.steps == span.steps > 0 else step_us  # the first optimizer step began before the record
