"""Who waits for whom at this moment, and how the job stands when nothing moves."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from msgspec import structs

from ..wire import codes
from ..wire.samples import Sync, WorkerRow
from . import incidents
from .groups import Groups
from .state import Position, RankState, Standstill, State, is_sampled

_HANG_US = 5_000_000
_HANG_STEPS = 10
_BUSY_PCT = 10
_DEVICE_STALL_US = 1_000_000
_SAMPLES_APART_US = 4_000_000
_FEW = 64  # at any moment of a large job many ranks are about to arrive, so more are named only in a lasting wait
_LASTING_US = 3_000_000
_RECOVERY_US = 4_000_000
_COMPILER = ("/torch/_inductor/async_compile.py", "/torch/_inductor/graph.py", "/torch/_inductor/scheduler.py")


def update_waits(state: State, groups: Groups) -> None:
    if is_sampled(state):
        _update_sampled_waits(state)
        return
    furthest = dict(sorted(sync[:2] for rank in state.ranks.values() for sync in rank.flight))
    behind: dict[tuple[int, int], list[RankState]] = {}

    def absent_from(sync: Sync) -> list[RankState]:
        if sync[:2] not in behind:
            members = (state.ranks[each] for each in groups.members(sync.group) if each in state.ranks)
            behind[sync.group, sync.seq] = [each for each in members if each.entered.get(sync.group, 0) < sync.seq]
        return behind[sync.group, sync.seq]

    for rank in state.ranks.values():
        now = rank.now
        rank.waiting, rank.waits_for, rank.left_behind = (
            None,
            [],
            _left_behind(rank, furthest) if rank.flight else None,
        )
        if now is None or now.phase in codes.DATA_PHASES:
            continue
        if now.phase == codes.BLOCKED and now.sync and now.sync.op != "wait":
            rank.waiting = now.sync
        elif rank.flight:
            rank.waiting = rank.flight[0]
        elif now.phase == codes.BLOCKED:
            rank.waiting = now.sync
        elif rank.facts.clock == "cuda" and not rank.stream and now.for_us > _DEVICE_STALL_US and now.sync:
            # The device is out of sight, but it cannot pass a collective that a peer has not launched.
            held = now.sync.op not in codes.UNMATCHED_OPS and absent_from(now.sync)
            rank.waiting = now.sync if held else None
        sync = rank.waiting
        if sync is None:
            continue
        if sync.op in ("send", "recv"):
            rank.waits_for = [sync.seq] if sync.seq in state.ranks else []
        elif sync.op not in codes.UNMATCHED_OPS:
            # A reading of a peer from before this wait began says nothing about it.
            began_us = rank.at_us - now.for_us
            absent = absent_from(sync)
            if len(absent) <= _FEW or now.for_us > _LASTING_US:
                rank.waits_for = [each.facts.rank for each in absent if each.at_us >= began_us]


def _left_behind(rank: RankState, furthest: dict[int, int]) -> Sync | None:
    """Its oldest unfinished collective, if a peer's flight recorder shows that one as finished."""
    sync = rank.flight[0]
    return sync if sync.op not in codes.ROOTED_OPS and furthest[sync.group] > sync.seq else None


def _update_sampled_waits(state: State) -> None:
    """With no sequence numbers, those that wait are waiting for those that do not."""
    stalled: list[int] = []
    moving: list[int] = []
    for number, rank in state.ranks.items():
        now, process = rank.now, rank.usage.state if rank.usage else ""
        rank.waiting = now.sync if now and now.phase == codes.BLOCKED and process not in ("T", "t") else None
        if rank.waiting is None and (now or process == "X"):
            (stalled if now is None or now.for_us > _DEVICE_STALL_US else moving).append(number)
    for rank in state.ranks.values():
        # One that seems to move may only have been sampled a moment before it arrived.
        long = rank.now is not None and rank.now.for_us > _SAMPLES_APART_US
        rank.waits_for = sorted(stalled + moving * long) if rank.waiting and (long or len(stalled) <= _FEW) else []


def chain_ends(waits_for: Callable[[int], list[int]], start: Iterable[int]) -> list[int]:
    """Follow waits to the ranks that wait for nobody. Empty if they only go round in a circle."""
    seen, todo, ends = set(start), list(start), []
    while todo:
        rank = todo.pop()
        further = waits_for(rank)
        if not further:
            ends.append(rank)
        todo += [each for each in further if each not in seen]
        seen.update(further)
    return sorted(ends)


def owing_worker(rank: RankState) -> WorkerRow | None:
    """The worker that the rank is waiting for at this moment."""
    now = rank.now
    loader = rank.loaders.get(now.loader) if now and now.phase in codes.DATA_PHASES else None
    if now is None or loader is None:
        return None
    owing = now.worker if loader.next_worker is None or loader.at_us < rank.at_us else loader.next_worker
    if rank.facts.clock == "estimate" and (owing < 0 or now.for_us < _DEVICE_STALL_US):
        return None  # workers' stacks tell who is owed only in a long wait
    if owing < 0:  # batches come in any order, so all are late, and the slowest stands for them
        busy = [row for row in loader.workers if row.state == codes.FETCHING]
        return max(busy, key=lambda row: row.for_ms or 0, default=None)
    return next((row for row in loader.workers if row.id == owing), None)


def update_standstill(state: State, heard: set[int]) -> None:
    usual_us = sorted(rank.usual_step_us for rank in state.ranks.values() if rank.usual_step_us)
    threshold_us = max(_HANG_US, _HANG_STEPS * usual_us[len(usual_us) // 2] if usual_us else 0)
    stays_us = [rank.now.for_us for number, rank in state.ranks.items() if rank.now and number in heard]
    for_us, earlier = max(stays_us, default=0), state.standstill
    if earlier is not None and earlier.final and state.stepped_us - earlier.at_us > _RECOVERY_US > for_us:
        state.standstill = None  # steps have gone on for longer than a dying job's do
    elif earlier is not None and (earlier.final or any(_fell(state, each) for each in earlier.positions)):
        state.standstill = structs.replace(earlier, final=True, for_us=max(for_us, earlier.for_us))
    elif for_us >= threshold_us:
        positions = [_position(rank) for _, rank in sorted(state.ranks.items())]
        state.standstill = Standstill(positions, for_us, threshold_us, state.at_us)
    else:
        state.standstill = None


def _fell(state: State, position: Position) -> bool:
    """Whether the rank has died, or left its place without getting anything done, as an exception does."""
    now = state.ranks[position.rank].now
    if position.phase is None:
        return False
    if position.sampled:  # from outside, a rank that leaves its place may as well have moved on
        return now is None and (usage := state.ranks[position.rank].usage) is not None and usage.state == "X"
    return now is None or (position.waiting is not None and _HANG_US <= position.for_us > now.for_us)


def _position(rank: RankState) -> Position:
    position = Position(rank.facts.rank, batches=rank.batches)
    position.process_state = rank.usage.state if rank.usage else None
    # The training loader is the one that has given the most batches.
    tallies = rank.tally.loaders
    loader = max(
        rank.facts.loaders,
        key=lambda each: tallies[each.id].batches if each.id in tallies else 0,
        default=None,
    )
    position.ran_out, position.epoch = (loader.last_length, loader.epochs) if loader else (None, 0)
    position.warm, position.sampled = rank.warm_up_us is not None, rank.facts.clock == "estimate"
    now = rank.now
    if now is None:
        return position
    worker = owing_worker(rank)
    mover, usage = (worker.id, worker.usage) if worker else (-1, rank.usage)
    position.busy = bool(usage and (usage.cpu_pct or 0) > _BUSY_PCT)
    position.phase, position.for_us = now.phase, now.for_us
    position.frozen_us = min(now.for_us, rank.at_us - rank.moved_us.get(mover, 0))
    position.waiting, position.waits_for = rank.waiting, rank.waits_for
    position.left_behind, position.gpu_busy = rank.left_behind, bool(rank.stream and rank.stream.busy)
    position.on_its_way = rank.waiting is not None and (rank.last_op, *rank.waiting[2:]) in rank.turns
    if now.phase == codes.BACKWARD and _is_compiling(rank):
        position.phase = codes.COMPILE
    position.where = incidents.where_now(rank)
    position.loader = now.loader if now.phase in codes.DATA_PHASES else -1
    if worker is not None:
        position.worker, position.worker_where = worker, incidents.where_now(rank, worker.id)
    return position


def _is_compiling(rank: RankState) -> bool:
    """Backward is compiled when it first runs. Before torch 2.8 no callback tells of that, but a stack does."""
    latest = next((seen for seen in reversed(rank.stacks) if seen.stack.worker < 0), None)
    return latest is not None and any(frame.file.endswith(_COMPILER) for frame in latest.stack.frames)
