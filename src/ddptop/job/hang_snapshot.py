"""Where each rank is while nothing moves."""

from bisect import bisect_left
from operator import attrgetter

from msgspec import structs

from ..stacks.classify import activity_of, classify
from ..stacks.signs import EVALUATING
from ..wire import codes
from ..wire.frames import own_frame
from ..wire.pace import SEEN_US, Pace
from ..wire.samples import Frame, RankTick, Span, Sync
from . import incidents, signs_of_life
from .digest import Digest, Move
from .process_groups import Groups
from .snapshot import STALE_US
from .state import HangSnapshot, Position, RankState, State
from .totals import Waited
from .waits import chain_ends_by_rank, owing_worker

_STEPS_FOR_A_ROUTINE = 10
_BUSY_PCT = 10
_RECOVERY_US = 4_000_000
_LATE_KEPT = 64


def cut_off(state: State, rank: RankState, tick: RankTick) -> list[Span]:
    """The stall that a rank was in when it was killed, which no record of its own closes."""
    now = rank.now
    if tick.now is not None or now is None or not now.open_us or state.hang_snapshot is None or not rank.facts.timed:
        return []
    if sum(sum(span.us) for span in tick.spans) >= now.for_us:
        return []
    us = [0] * codes.PHASES
    us[codes.BLOCKED if rank.waiting else now.phase] = now.for_us
    flags = codes.UNFINISHED if rank.stream and rank.stream.busy and not rank.waiting else 0
    return [Span(tuple(us), loader=now.loader, worker=now.worker, flags=flags)]


def moves_of(state: State, rank: RankState, tick: RankTick) -> list[Move]:
    """Before the tick is folded in."""
    now = rank.now
    if now is None or now.for_us < SEEN_US * state.can.see_time:
        return []
    # A folded span may have been held back since before the stall.
    moved = any(span.steps or span.batches or (span.sync and not span.flags & codes.FOLDED) for span in tick.spans)
    moved = moved or any(sync.seq > rank.entered.get(sync.group, 0) for sync in tick.entered)
    killed = bool(tick.now is None and tick.steps == rank.steps and tick.death and tick.death.exit_code)
    return [Move(tick.rank, now.for_us, killed)] * moved


def note_progress(state: State, groups: Groups, digest: Digest) -> None:
    """Ends the hang snapshot, unless it is NCCL's timeout that has freed a rank's GPU before it ends the process.

    What a job does once it is told to end, as in a handler that saves a checkpoint, is no way out of a hang either.
    """
    if state.hang_snapshot is not None and digest.interrupted:
        state.hang_snapshot = structs.replace(state.hang_snapshot, final=True, interrupted=True)
    if digest.stepped:
        state.stepped_us = state.at_us
    for number, for_us, killed in digest.moves:
        if (still := state.hang_snapshot) and for_us >= still.threshold_us and not still.final:
            aborted = (sync := state.ranks[number].waiting) and groups.timed_out(sync.group, for_us + SEEN_US)
            state.hang_snapshot = structs.replace(still, final=True) if aborted or killed else None
            state.resumed_us = state.ranks[number].at_us


def has_timed_out(state: State, groups: Groups, numbers: list[int]) -> bool:
    """Whether NCCL's timeout has come by the next tick. All ranks then write a dump, which is no sign of life."""
    positions = state.hang_snapshot.positions if state.hang_snapshot and numbers else []
    first = bisect_left(positions, numbers[0], key=attrgetter("rank")) if positions else 0
    for position in positions[first : first + len(numbers)]:
        group = (
            position.waiting
            and state.ranks[position.rank].facts.on_device
            and groups.by_key.get(position.waiting.group)
        )
        if group and group.timeout_s and position.for_us + 2 * SEEN_US > 1e6 * group.timeout_s:
            return True
    return False


def update(state: State, heard: set[int]) -> None:
    usual_us = sorted(rank.usual_step_us for rank in state.ranks.values() if rank.usual_step_us)
    threshold_us = Pace(usual_us[len(usual_us) // 2] if usual_us else None).hung_us
    threshold_us *= state.can.see_time
    stays_us = [rank.now.for_us for number, rank in state.ranks.items() if rank.now and number in heard]
    for_us, earlier = max(stays_us, default=0), state.hang_snapshot
    if state.ended_well and not (earlier and earlier.interrupted and state.stepped_us <= earlier.at_us):
        state.hang_snapshot = None
    elif earlier is not None and earlier.final and state.stepped_us - earlier.at_us > _RECOVERY_US > for_us:
        state.hang_snapshot = None  # steps have gone on for longer than a dying job's do
    elif earlier is not None and (earlier.final or any(_fell(state, position) for position in earlier.positions)):
        state.hang_snapshot = structs.replace(earlier, final=True, for_us=max(for_us, earlier.for_us))
    elif for_us >= threshold_us and any(state.ranks[number].at_us < state.resumed_us for number in heard):
        return  # ranks that seem to wait may have been released since their reading
    elif for_us >= threshold_us:
        hidden = _out_of_view(state, heard, state.at_us - for_us, threshold_us)
        positions = [_position(rank) for number, rank in sorted(state.ranks.items()) if number not in hidden]
        for position in positions if hidden else ():
            position.waits_for = [number for number in position.waits_for if number not in hidden]
        state.hang_snapshot = HangSnapshot(positions, for_us, threshold_us, state.at_us)
    else:
        state.hang_snapshot = None


def _out_of_view(state: State, heard: set[int], began_us: int, threshold_us: int) -> set[int]:
    """The ranks of lost nodes. Their last reading says where they are only if it has them stuck in this very stall."""
    lost = {name for name, node in state.nodes.items() if not node.end and node.at_us < state.at_us - STALE_US}
    if not lost:
        return set()
    has_clocks = any(state.ranks[number].steps or state.ranks[number].batches for number in heard)
    return {
        number
        for number, rank in state.ranks.items()
        if rank.node in lost and rank.now and (rank.now.for_us < threshold_us or (has_clocks and rank.at_us < began_us))
    }


def note_long_waits(state: State) -> None:
    """A timeout ends the ranks, and with them all sign of who was late."""
    long = [rank for rank in state.ranks.values() if rank.waits_for and rank.now and rank.now.for_us > SEEN_US]
    blames, seen = chain_ends_by_rank(state) if long else {}, {}
    for rank in long:
        late, earlier = blames[rank.facts.rank][:_LATE_KEPT], rank.waited
        assert rank.waiting and rank.now
        if late[0] not in seen:
            seen[late[0]] = _busy_with(state.ranks[late[0]], rank.at_us - rank.now.for_us)
        where, doing = seen[late[0]]
        if where is None and earlier and (earlier.sync, earlier.ranks) == (rank.waiting, late):
            where, doing = earlier.where, earlier.doing
        rank.waited = Waited(rank.waiting, rank.at_us, rank.now.for_us, late, where, doing)


def _busy_with(rank: RankState, since_us: int) -> tuple[Frame | None, str]:
    worker = owing_worker(rank)
    stack = incidents.stack_now(rank, worker.id if worker else -1) or incidents.stack_during(rank, since_us, rank.at_us)
    if stack is not None:
        return own_frame(stack.frames), activity_of(stack)
    return (rank.facts.evaluates_at[-1], EVALUATING) if rank.inferring[0] and rank.facts.evaluates_at else (None, "")


def _fell(state: State, position: Position) -> bool:
    """Whether the rank has died, or left its place without getting anything done, as an exception does."""
    now = state.ranks[position.rank].now
    if position.phase is None:
        return False
    if position.sampled:  # from outside, a rank that leaves its place may as well have moved on
        return now is None and (usage := state.ranks[position.rank].usage) is not None and usage.state == "X"
    return now is None or (position.waiting is not None and Pace().hung_us <= position.for_us > now.for_us)


def _position(rank: RankState) -> Position:
    position = Position(rank.facts.rank, before_us=rank.total_us, batches=rank.batches)
    position.process_state = rank.usage.state if rank.usage else None
    # The training loader is the one that has given the most batches.
    batches = {number: loader.tally.batches for number, loader in rank.loaders.items()}
    loader = max(rank.facts.loaders, key=lambda loader: batches.get(loader.id, 0), default=None)
    if loader:
        # Lightning counts the batches, and never asks for one more.
        is_at_end = loader.id in rank.loaders and rank.loaders[loader.id].position == loader.length
        position.ran_out = loader.length if loader.length and is_at_end else loader.last_length
        position.epoch, position.pass_length = loader.epochs, loader.length or 0
    position.warm, position.sampled = rank.warm_up_us is not None, not rank.facts.timed
    now = rank.now
    if now is None:
        return position
    worker = owing_worker(rank)
    usage = worker.usage if worker else rank.usage
    position.busy = bool(usage and (usage.cpu_pct or 0) > _BUSY_PCT)
    position.phase, position.for_us = now.phase, now.for_us
    position.before_us += sum(now.open_us)
    position.frozen_us, position.polls = signs_of_life.frozen_us(rank), not rank.waiting and signs_of_life.polls(rank)
    position.signs = signs_of_life.signs_since(rank, signs_of_life.mover(rank), rank.at_us - now.for_us)
    position.trains = rank.trains or rank.steps > 0
    position.waiting, position.waits_for = rank.waiting, rank.waits_for
    position.left_behind, position.gpu_busy = rank.left_behind, bool(rank.stream and rank.stream.busy)
    alike = [turn for turn in rank.turns if _is_alike(rank.waiting, *turn[1:])]
    position.on_its_way = any(turn[0] == rank.last_op for turn in alike)
    before = sum(map(rank.turns.__getitem__, alike))
    position.familiar, position.routine = before > 0, 2 * before > max(_STEPS_FOR_A_ROUTINE, rank.steps)
    position.loop_state = rank.loop_state
    if now.phase == codes.BACKWARD and _is_compiling(rank):
        position.phase = codes.COMPILE
    position.where, stack = incidents.where_now(rank), incidents.stack_now(rank)
    position.role, position.in_loop = (stack.role, stack.in_loop) if stack else ("", None)
    if stack is not None:
        position.idle_for = stack.waits_for
        position.doing = activity_of(stack) or (EVALUATING if rank.loop_state and rank.loop_state.inferring else "")
    position.loader = now.loader if now.phase in codes.DATA_PHASES else -1
    if worker is not None:
        position.worker, position.worker_where = worker, incidents.where_now(rank, worker.id)
    return position


def _is_alike(sync: Sync | None, op: str, nbytes: int) -> bool:
    """The flight recorder may give a call without its size."""
    return sync is not None and sync.op == op and sync.nbytes in (0, nbytes)


def _is_compiling(rank: RankState) -> bool:
    """Backward is compiled when it first runs. Before torch 2.8 no callback tells of that, but a stack does."""
    latest = next((seen for seen in reversed(rank.stacks) if seen.stack.worker < 0), None)
    return latest is not None and classify(latest.stack.frames).phase == codes.COMPILE
