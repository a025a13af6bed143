"""Why ranks that hang have diverged, from how each came to be where it is."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...job.snapshot import Snapshot
from ...job.state import Position, ranks_of
from ...wire import codes, roles
from ...wire.frames import own_frame
from ...wire.samples import Frame, LoopState
from .. import settings, words

_NAMES_SAID = 3
_ON_THE_RANK = re.compile(r"rank|main_process|master|global_zero|process_index", re.IGNORECASE)
_CALLS_ONE = re.compile(r"dist\w*\.|reduce|gather|barrier|broadcast|scatter|all_to_all|wait_for_everyone")
_DDPS_OWN = ("gradients", "buffers", "wait")

_Known = list[tuple[Position, LoopState]]


class Divergence(NamedTuple):
    why: str
    culprits: list[Position]
    sentence: str
    fix: str
    where: Frame | None
    evidence: dict[str, object]


def explain(snapshot: Snapshot, positions: Sequence[Position]) -> Divergence | None:
    """The first reason that holds for some of these ranks, and not for all."""
    known = [(position, position.loop_state) for position in positions if position.loop_state]
    if len(known) < 2:
        return None
    return _exception(known) or _unused(snapshot, known) or _skipped(known) or _forward(known) or _left(snapshot, known)


def extra_collective(snapshot: Snapshot, culprits: list[Position], others: list[Position]) -> Divergence | None:
    """Where no other reason holds. `culprits` are the fewer, or else those that left the usual order."""
    first, other = culprits[0], others[0]
    if not (first.loop_state and other.loop_state and first.waiting and other.waiting):
        return None
    if {first.waiting.op, other.waiting.op} <= {*_DDPS_OWN, *codes.MESSAGE_OPS}:
        return None
    guarded = [
        position
        for position in (first, other)
        if position.loop_state and position.loop_state.condition_at and not _in_ddp(position)
    ]
    if _in_ddp(first) or _in_ddp(other):
        caller = other if _in_ddp(first) else first
    elif guarded and first.loop_state.condition_at != other.loop_state.condition_at:
        caller = guarded[0]
    elif not first.familiar or (other.routine and not first.routine):
        caller = first
    else:
        return None
    assert caller.waiting and caller.loop_state
    callers, rest = (culprits, others) if caller is first else (others, culprits)
    condition, step = caller.loop_state.condition_at, first.loop_state.step
    if (rank := snapshot.ranks[first.rank]).facts.on_device:  # its host may have gone on for many steps
        step = min(step, rank.steps or step)
    if (
        condition
        and len(culprits) == len(others)
        and caller.familiar
        and not (_in_ddp(first) or _in_ddp(other) or caller.routine)
    ):
        # Earlier steps do not tell who is at fault. A condition on the rank does, and one on the data does not.
        both = sorted([*culprits, *others], key=lambda position: position.rank)
        culprits = callers if _ON_THE_RANK.search(condition.source) else both
    sentence = (
        f"{words.ranks_do(ranks_of(callers), 'calls')} one {words.collective(caller.waiting)} more "
        f"than {words.ranks(ranks_of(rest))}, at step {step:,}"
        f"{words.at(condition, ', under the condition at ')}."
    )
    fix = "Call it either on every rank or on none."
    fix += f" The condition{words.at(condition)} must have the same value on all ranks." if condition else ""
    if not condition and caller.where and caller.where.source and not _CALLS_ONE.search(caller.where.source):
        fix = (
            f"If every rank reaches {words.place(caller.where)}, the number of collectives inside that call depends on "
            "the data, for example when a metric gathers each item of a list. Give all ranks the same number of "
            "items, or "
            "concatenate them first."
        )
    if caller.role == roles.METRICS and not condition:
        fix = "Lightning syncs a metric that only some ranks have logged. Call self.log(..., sync_dist=True) "
        fix += "on every rank, or replace sync_dist=True with rank_zero_only=True."
    return Divergence("extra-collective", culprits, sentence, fix, caller.where, {"step": step})


def _in_ddp(position: Position) -> bool:
    return position.waiting is not None and position.waiting.op in _DDPS_OWN


def _some(known: _Known, holds: Callable[[Position, LoopState], object]) -> _Known:
    found = [each for each in known if holds(*each)]
    return found if len(found) < len(known) else []


def _divergence(why: str, found: _Known, did: str, fix: str, where: Frame | None, **evidence: object) -> Divergence:
    culprits = [position for position, _ in found]
    sentence = f"{words.ranks(ranks_of(culprits), 'Rank')} {did}."
    return Divergence(why, culprits, sentence, fix, where, {"step": found[0][1].step, **evidence})


def _exception(known: _Known) -> Divergence | None:
    """A StopIteration that is being handled only starts a loader again."""
    found = _some(known, lambda _, state: state.handling and state.handling.type != "StopIteration")
    if not found or (error := found[0][1].handling) is None:
        return None
    where = own_frame(error.frames)
    return _divergence(
        "exception",
        found,
        f"raised {error.type}{words.at(where)}{f' ({error.message[:160]})' if error.message else ''}, "
        "and hangs while handling it",
        f"Fix this exception. Also let a failing rank exit without calling a collective"
        f"{words.at(found[0][0].where)}, so that the launcher ends the others.",
        where,
        exception={"type": error.type, "message": error.message, "line": words.place(where) if where else None},
    )


def _unused(snapshot: Snapshot, known: _Known) -> Divergence | None:
    if not (found := _some(known, lambda _, state: state.unused)):
        return None
    position, first = found[0]
    more = first.unused_count - _NAMES_SAID
    return _divergence(
        "unused-parameters",
        found,
        f"computed no gradient for {', '.join(first.unused[:_NAMES_SAID])}{f' and {more:,} more' if more > 0 else ''} "
        "in its last backward pass, so its all-reduce never started",
        f"Use every parameter in every step{words.at(first.unused_at)} (multiplying by 0 is enough), or set "
        f"{settings.find_unused(snapshot.ranks[position.rank].facts.framework)}.",
        first.unused_at or position.where,
        unused_parameters=first.unused,
    )


def _skipped(known: _Known) -> Divergence | None:
    furthest = max(state.backwards for _, state in known)
    # One that is past its backward, and in a collective that has always followed that, has skipped this very step.
    skips = {
        position.rank: state.skipped + (state.owes_backward and _has_gone_past(position, state))
        for position, state in known
    }
    least = min(skips.values())
    found = _some(known, lambda position, state: skips[position.rank] > least and state.backwards < furthest)
    if not found:
        return None
    position, first = found[0]
    shared = {step for other, state in known if skips[other.rank] == least for step in state.skipped_steps}
    own = [step for step in first.skipped_steps if step not in shared]
    step, count = own[-1] if own and skips[position.rank] == first.skipped else first.step, skips[position.rank] - least
    return _divergence(
        "skipped-backward",
        found,
        f"skipped {'a backward pass' if count == 1 else f'{count:,} backward passes, the last'} at step {step:,}, "
        "so it has synced gradients fewer times than the others",
        f"Skip the step on all ranks or on none{words.at(first.skips_at)}: all-reduce the condition first, or call "
        "backward() on "
        "loss * 0.",
        first.skips_at or position.where,
        step=step,
        skipped=count,
    )


def _has_gone_past(position: Position, loop_state: LoopState) -> bool:
    if loop_state.loops_left:
        return position.ran_out is not None
    return (
        position.familiar
        and position.waiting is not None
        and position.waiting.op not in _DDPS_OWN
        and not position.on_its_way
    )


def _forward(known: _Known) -> Divergence | None:
    def is_in_forward(position: Position, state: LoopState) -> bool:
        """On CUDA the host has gone on, and only the GPU is still there."""
        return position.waiting is not None and (
            state.inferring or (state.inferred and position.waiting.op == "buffers")
        )

    if not (found := _some(known, is_in_forward)):
        return None
    position = found[0][0]
    assert position.waiting is not None
    return _divergence(
        "forward-on-some-ranks",
        found,
        f"runs the model{words.at(position.where)} while the others do not, and its forward calls a collective",
        f"Call model.module{words.at(position.where)}, in place of the DDP wrapper, or evaluate on all ranks."
        if position.waiting.op in ("buffers", "setup")
        else "Run the model on all ranks, with the same number of batches, or use a copy of it that calls no "
        "collective.",
        position.where,
    )


def _left(snapshot: Snapshot, known: _Known) -> Divergence | None:
    """One that has only come to the end of an epoch has left nothing."""
    least, furthest = min(state.loops_left for _, state in known), max(state.backwards for _, state in known)

    def has_left(position: Position, state: LoopState) -> bool:
        early = position.ran_out is None and (position.epoch or state.leaves_at)
        outside = state.loops_left > least or (state.loops_left > 0 and state.backwards < furthest)  # hosts run ahead
        return outside and bool(state.loops_left == state.loops or early)

    if not (found := _some(known, has_left)):
        return None
    position, first = found[0]
    return _divergence(
        "left-loop",
        found,
        f"left the training loop{words.at(first.leaves_at)} after {words.count(first.step, 'step')}, "
        "while the others go on",
        "Decide to stop on all ranks together: all-reduce the condition, or broadcast it from one rank."
        if first.leaves_at
        else "Give every rank the same number of steps." + settings.join(snapshot.ranks[position.rank].facts),
        first.leaves_at or position.where,
    )
