"""Takes in one rank's spans: each becomes a row, and counts toward its loaders, steps and stalls."""

from __future__ import annotations

from collections.abc import Callable

from ..wire import codes
from ..wire.samples import Span, Sync
from . import incidents, mesh, rows
from .loaders import count_wait, loader_of, waits_in
from .state import RankState
from .tally import tallied
from .totals import Incident

_WARM_UP_STEPS = 2
_WARM_UP_BATCHES = 3
PAUSE_FLOOR_US = 3000  # shorter gaps are any loop's overhead, or the scheduler's
_NOTABLE_US = 20_000
_STEPS_KEPT = 24
_TURNS_KEPT = 64
_BATCH_KEPT = 256
_NO_SYNC = Sync(0, 0, "")


def fold(rank: RankState, span: Span, end_us: int, report: Callable[[Incident], None]) -> int | None:
    """Returns the length of a step, if the span ended one."""
    us, sync = tallied(span.us), span.sync
    total_us, other_gpu_work = sum(us), sum(span.us[codes.GPU_WORK : codes.GPU_WORK + 1])
    flags = span.flags & (codes.LAUNCH | codes.JOINED)
    stalls = 0
    if rank.warm_up_us is None or span.flags & codes.DISTURBED:
        flags |= rows.UNSTEADY
    else:
        if rank.reading >= 0:
            loader_of(rank, rank.reading).tally.pass_us += total_us
        if span.loader >= 0:
            count_wait(loader_of(rank, span.loader).tally, *waits_in(rank, span.loader, us), span.worker, span.batches)
        if total_us - us[codes.BLOCKED] > incidents.MIN_US:
            stalls = _report_stalls(rank, span, us, end_us, report)
    # A final save copies from the GPU too, and is no work.
    worked = sum(us[codes.DATA : codes.OPTIMIZER + 1]) > other_gpu_work
    rank.worked_us = end_us if worked else rank.worked_us
    if us[codes.OPTIMIZER] > other_gpu_work or span.steps:
        rank.gradient_bytes = None
    if sync and sync.op == "gradients":
        flags |= rows.EXTRA * (rank.gradient_bytes == sync.nbytes and rank.steps > 0)
        rank.gradient_bytes = sync.nbytes
    progress = span.steps if rank.steps or span.steps else span.batches
    seen_waiting = rank.waits_for and rank.now and us[codes.BLOCKED] >= rank.now.for_us
    counts = (span.steps, span.batches, progress, span.items, worked, stalls)
    rank.rows += _row(rank, us, span.loader, counts, sync, flags, end_us, rank.waits_for[0] if seen_waiting else -1)
    if span.loader >= 0:
        rank.reading = span.loader if span.batches else -1
        loader_of(rank, span.loader).started |= span.batches > 0
    mesh.follow_messages(rank, span, worked)
    if sync and sync.group:
        _pass(rank, sync, flags)
    rank.total_us += total_us
    rank.step_us += total_us
    return _count_progress(rank, span, progress)


def open_row(rank: RankState, absent: int) -> bytes:
    """The time since the rank's last span."""
    now = rank.now
    if now is None or not now.open_us:
        return b""
    us, sync = tallied(now.open_us), None
    # The host's phase says nothing of a device that still has work queued.
    if not rank.facts.on_device or rank.stream or now.for_us > 2 * (rank.usual_step_us or now.for_us):
        sync = rank.waiting
        us[codes.BLOCKED if sync else now.phase] += now.for_us
    flags = rows.OPEN | rows.UNSTEADY * (rank.warm_up_us is None or rank.facts.in_profiler)
    return _row(rank, us, now.loader, (0,) * 6, sync, flags, rank.at_us, absent if sync else -1)


def _row(
    rank: RankState, us: list[int], loader: int, counts: tuple[int, ...], sync: Sync | None, flags: int, *end: int
) -> bytes:
    lost_us = [0, 0, 0, 0, 0]
    if not flags & rows.UNSTEADY:
        pause_us = us[codes.HOST] if us[codes.HOST] > PAUSE_FLOOR_US else 0
        lost_us = [*waits_in(rank, loader, us), pause_us, us[codes.GC], us[codes.COMPILE]]
    notable_us = max(PAUSE_FLOOR_US, min(_NOTABLE_US, (rank.usual_step_us or 0) // 8))
    group, seq, op, nbytes, message = sync or _NO_SYNC
    end_us, absent = end
    wait_us = us[codes.BLOCKED] if (group or absent >= 0) and not flags & codes.LAUNCH else 0
    return rows.pack(
        *us[: codes.BLOCKED], us[codes.BLOCKED] - wait_us, *us[codes.BLOCKED + 1 :], *counts, *lost_us,
        *[each > notable_us for each in lost_us], wait_us, group, seq, rows.OPS.get(op, 0), nbytes, message, flags,
        end_us, rank.steps or rank.batches - rows.BY_BATCHES, absent if wait_us else -1,
    )  # fmt: skip


def enter(rank: RankState, sync: Sync) -> None:
    """Note how far the rank has come, by which its peers' waits are read."""
    if sync.message:
        key = (sync.group, sync.seq, sync.op, sync.message >> codes.TAG_SHIFT)
        rank.posted[key] = max(sync.message, rank.posted.get(key, 0))
    elif sync.op not in codes.UNMATCHED_OPS:
        rank.entered[sync.group] = max(sync.seq, rank.entered.get(sync.group, 0))


def _pass(rank: RankState, sync: Sync, flags: int) -> None:
    enter(rank, sync)
    if flags & codes.JOINED or rank.joined:
        rank.joined = [*rank.joined[-_BATCH_KEPT:], sync] if flags & codes.JOINED else []
    if sync.op not in codes.UNMATCHED_OPS and not flags & codes.LAUNCH:
        if len(rank.turns) < _TURNS_KEPT:
            rank.turns.add((rank.last_op, sync.op, sync.nbytes))
        rank.last_op = sync.op


def _report_stalls(rank: RankState, span: Span, us: list[int], end_us: int, report: Callable[[Incident], None]) -> int:
    kinds = {"data": waits_in(rank, span.loader, us)[0] or us[codes.DATA]}
    kinds.update(host=us[codes.HOST], gc=us[codes.GC], compile=us[codes.COMPILE])
    if rank.facts.timed and rank.usual_step_us is not None:  # with no steps to go by, long compute may be usual
        kinds["compute"] = sum(us[codes.FORWARD : codes.OPTIMIZER + 1])
    stalls = {kind: for_us for kind, for_us in kinds.items() if for_us > incidents.threshold_us(rank)}
    for kind, for_us in stalls.items():
        blamed = (span.worker, span.loader) if kind == "data" else (-1, -1)
        start_us = end_us - (for_us if kind == "data" else sum(us))
        report(incidents.make(rank, kind, start_us, end_us - us[codes.BLOCKED], for_us, *blamed))
    return len(stalls)


def _count_progress(rank: RankState, span: Span, progress: int) -> int | None:
    if span.steps and not rank.steps:
        rank.recent_steps_us, rank.usual_step_us = [], None  # until now, batches stood in for steps
    rank.steps += span.steps
    rank.batches += span.batches
    if not progress:
        return None
    step_us, rank.step_us = rank.step_us // progress, 0
    if rank.warm_up_us is not None:
        rank.recent_steps_us = [*rank.recent_steps_us[1 - _STEPS_KEPT :], step_us]
        rank.usual_step_us = sorted(rank.recent_steps_us)[len(rank.recent_steps_us) // 3]
    elif rank.steps >= _WARM_UP_STEPS or (not rank.steps and rank.batches >= _WARM_UP_BATCHES):
        rank.warm_up_us = rank.total_us
    return None if rank.steps == span.steps > 0 else step_us  # the first optimizer step began before the record
