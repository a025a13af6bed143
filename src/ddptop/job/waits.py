"""Who waits for whom at this moment: the graph's edges between operations that have not ended."""

from collections.abc import Callable, Iterable

from ..wire import codes
from ..wire.pace import LASTING_US, SEEN_US
from ..wire.samples import Sync, WorkerRow
from .process_groups import Groups
from .state import RankState, State

_SAMPLES_APART_US = LASTING_US + SEEN_US
_NOBODY: list[int] = []
_FEW = 64  # at any moment of a large job many ranks are about to arrive, so more are named only in a lasting wait


def update_waits(state: State, groups: Groups) -> None:
    if not state.can.time_phases:
        _update_sampled_waits(state)
        return
    furthest = dict(sorted(sync[:2] for rank in state.ranks.values() for sync in rank.flight))
    behind: dict[tuple[int, int], list[RankState]] = {}
    told: set[tuple[int, int]] = set()

    def absent_from(sync: Sync) -> list[RankState]:
        if sync[:2] not in behind:
            members = (state.ranks[member] for member in groups.members(sync.group) if member in state.ranks)
            behind[sync.group, sync.seq] = [rank for rank in members if rank.entered.get(sync.group, 0) < sync.seq]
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
            # Of collectives that were only counted, the probe knows the latest, and the flight recorder the one.
            is_untimed = rank.flight and rank.stream and rank.stream.busy and not rank.stream.called_at
            earlier = [each for each in rank.flight if each.group == now.sync.group] if is_untimed else ()
            rank.waiting = (
                earlier[0] if earlier and earlier[0].seq < now.sync.seq and not now.sync.message else now.sync
            )
        elif rank.flight:
            rank.waiting = rank.flight[0]
        elif now.phase == codes.BLOCKED:
            rank.waiting = now.sync
        elif rank.facts.on_device and not rank.stream and now.for_us > SEEN_US and now.sync:
            # The device is out of sight, but it cannot pass a collective that a peer has not launched.
            held = now.sync.op not in codes.UNMATCHED_OPS and absent_from(now.sync)
            if held:
                first = 1 + min(other.entered.get(now.sync.group, 0) for other in held)
                # The host may have launched later ones, and only its latest is known by name.
                rank.waiting = now.sync if first == now.sync.seq else Sync(now.sync.group, first, "")
        sync = rank.waiting
        if sync is None:
            continue
        if sync.op in codes.MESSAGE_OPS:
            late = [other for other in (*rank.joined, sync) if _is_unanswered(state, rank, other)]
            rank.waiting, rank.waits_for = (late or [sync])[-1], sorted({sync.seq for sync in late})
        elif sync.op not in codes.UNMATCHED_OPS:
            # A reading of a peer from before this wait began says nothing about it.
            began_us = rank.at_us - now.for_us
            absent = absent_from(sync)
            if len(absent) <= _FEW or now.for_us > LASTING_US:
                # The first waiter stands for all. With a list for each, the state would grow quadratically.
                listed = absent[:_FEW] if sync[:2] in told else absent
                rank.waits_for = [rank.facts.rank for rank in listed if rank.at_us >= began_us]
                told.add(sync[:2])


def _is_unanswered(state: State, rank: RankState, sync: Sync) -> bool:
    """Whether the peer of a send or receive is in view, and is not known to have posted its half."""
    peer = state.ranks.get(sync.seq) if sync.op in codes.MESSAGE_OPS else None
    if peer is None or not sync.message or peer.now is None:
        return peer is not None
    half = (sync.group, rank.facts.rank, "recv" if sync.op == "send" else "send", sync.message >> codes.TAG_SHIFT)
    return peer.posted.get(half, 0) < sync.message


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
            (stalled if now is None or now.for_us > SEEN_US else moving).append(number)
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


def chain_ends_by_rank(state: State) -> dict[int, list[int]]:
    """The ranks that each one waits for in the end, or directly where the waits go round in a circle."""
    found: dict[int, list[int]] = dict.fromkeys(state.ranks, _NOBODY)
    known: dict[object, list[int]] = {}
    for number, rank in state.ranks.items():
        if not (own := rank.waits_for):
            continue
        key = rank.waiting[:2] if rank.waiting and len(own) >= _FEW else tuple(own)
        if key not in known:
            known[key] = chain_ends(lambda each: state.ranks[each].waits_for, own) or own
        found[number] = known[key]
    return found


def owing_worker(rank: RankState) -> WorkerRow | None:
    """The worker that the rank is waiting for at this moment."""
    now = rank.now
    loader = rank.loaders.get(now.loader) if now and now.phase in codes.DATA_PHASES else None
    if now is None or loader is None:
        return None
    owing = now.worker if loader.next_worker is None or loader.at_us < rank.at_us else loader.next_worker
    if not rank.facts.timed and (owing < 0 or now.for_us < SEEN_US):
        return None  # workers' stacks tell who is owed only in a long wait
    if owing < 0:  # batches come in any order, so all are late, and the slowest stands for them
        busy = [row for row in loader.workers if row.state == codes.FETCHING]
        return max(busy, key=lambda row: row.for_ms or 0, default=None)
    return next((row for row in loader.workers if row.id == owing), None)
