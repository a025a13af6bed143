"""Hooks around forward, backward and the optimizer, and the pauses that interrupt them."""

from __future__ import annotations

import gc
import sys
from threading import get_ident
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..wire.codes import BACKWARD, COMPILE, COMPUTE_PHASES, FORWARD, GC, HOST, OPTIMIZER
from . import ddp, devices, private
from .guard import guarded, wrap
from .imports import after_import
from .private import Target
from .rank import NO_SYNC, rank

Args = tuple[Any, ...]

# Younger collections take microseconds. Python 3.14 has two generations where others have three.
_OLD_GENERATION = 1 if sys.version_info >= (3, 14) else 2


class _State:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.first_model = 0
        self.optimizer_depth = 0
        self.stepped: set[int] = set()
        self.batches_at_step = -1
        self.interrupted: dict[int, int] = {}  # GC or COMPILE to the phase that it broke into


_state = _State()


def install() -> None:
    rank.resets.append(_state.reset)
    wrap("timing forward", Target("torch.nn", "Module.__call__"), _enter_forward, _leave_forward)
    wrap("timing backward", private.RUN_BACKWARD, _enter_backward, _leave_backward)
    register_optimizer_step_pre_hook(guarded("timing the optimizer", _enter_optimizer))
    register_optimizer_step_post_hook(guarded("counting steps", _leave_optimizer))
    gc.callbacks.append(guarded("timing garbage collection", _on_gc))
    after_import(private.DYNAMO_CALLBACKS, guarded("timing compilation", _hook_compiler))


def _hook_compiler() -> None:
    # Registered callbacks would be dropped by torch.compiler.reset(); these stay.
    wrap("timing compilation", private.COMPILE_START, lambda args, kwargs: _interrupt(COMPILE))
    wrap("timing compilation", private.COMPILE_END, lambda args, kwargs: _resume(COMPILE))


def _enter_forward(args: Args, kwargs: object) -> tuple[int, int] | None:
    """Only the outermost module call counts. An optimizer's closure may hold one."""
    phase = rank.phase
    if (phase != HOST and phase != OPTIMIZER) or get_ident() != rank.thread:
        return None
    if not rank.started and not rank.start():
        return None
    if rank.between_steps is not None and phase == HOST:
        rank.between_steps()
    if not _state.first_model:
        _meet_model(args[0])
    devices.observe_model(args[0])
    rank.switch(FORWARD)
    return phase, id(args[0])


def _meet_model(model: Any) -> None:
    _state.first_model = id(model)
    # A model that is spread over ranks may be given the same batch on each, on purpose.
    if any(type(parameter).__name__ == "DTensor" for parameter in model.parameters()):
        rank.note_model_parallel()


def _leave_forward(token: tuple[int, int], result: object) -> None:
    phase, model = token
    if rank.steps or rank.facts["loaders"] or model != _state.first_model:
        rank.switch(phase)
    else:  # with neither a loader nor an optimizer, each call of the model is a batch
        rank.batches += 1
        rank.switch(phase, NO_SYNC)


def _enter_backward(args: Args, kwargs: object) -> tuple[int, ddp.Marker | None] | None:
    phase = rank.phase
    if phase == BACKWARD:  # reentrant checkpointing
        ddp.watch_nested_backward(args[0])
        return None
    if (phase != HOST and phase != OPTIMIZER) or not _on_training_thread():
        return None
    devices.observe_loss(args[0])
    rank.backwards += 1
    rank.phase = FORWARD  # what leads up to a backward is the loss, though no module may compute it
    rank.switch(BACKWARD)
    return phase, ddp.watch_backward(args[0])


def _leave_backward(token: tuple[int, ddp.Marker | None], result: object) -> None:
    phase, marker = token
    rank.switch(phase, marker.finish() if marker else None)


def _on_training_thread() -> bool:
    """The training thread is the main one, unless another is the first to train."""
    if get_ident() != rank.thread:
        if rank.thread is None or rank.backwards or rank.steps or rank.phase != HOST:
            return False
        rank.thread = get_ident()
    return rank.started or rank.start()


def _enter_optimizer(optimizer: object, args: object, kwargs: object) -> None:
    if not _on_training_thread():
        return
    if rank.phase == HOST:
        _state.optimizer_depth = 0  # a step that raised never left
        rank.switch(OPTIMIZER)
    _state.optimizer_depth += 1


def _leave_optimizer(optimizer: object, args: object, kwargs: object) -> None:
    if get_ident() != rank.thread or not rank.started:
        return
    _state.optimizer_depth -= 1
    if _state.optimizer_depth > 0:
        return
    # Several optimizers that share a batch make one step.
    if id(optimizer) in _state.stepped or rank.batches != _state.batches_at_step:
        _state.stepped.clear()
        _state.batches_at_step = rank.batches
        rank.steps += 1
    _state.stepped.add(id(optimizer))
    rank.switch(HOST if rank.phase == OPTIMIZER else rank.phase, NO_SYNC)


def _on_gc(event: str, info: dict[str, int]) -> None:
    if info["generation"] >= _OLD_GENERATION and not rank.switching:
        if event == "start":
            _interrupt(GC)
        else:
            _resume(GC)


def _interrupt(phase: int) -> None:
    if get_ident() == rank.thread and rank.started and (rank.phase == HOST or rank.phase in COMPUTE_PHASES):
        _state.interrupted[phase] = rank.phase
        rank.switch(phase)


def _resume(phase: int) -> None:
    if rank.phase == phase and get_ident() == rank.thread:
        rank.switch(_state.interrupted[phase])
