"""Hooks around forward, backward and the optimizer, and the pauses that interrupt them."""

from __future__ import annotations

import atexit
import gc
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from threading import get_ident, get_native_id
from time import monotonic_ns
from typing import Any

from torch import Tensor, is_anomaly_enabled, is_grad_enabled
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..wire.codes import BACKWARD, BLOCKED, COMPILE, COMPUTE_PHASES, FORWARD, GC, HOST, OPTIMIZER
from . import devices, gpu_memory, gradients, groups, inference_runs, inspection, layers, private, switches, tuning
from .batches import elements, volume
from .ddp import Marker
from .gpu_memory import state as memory
from .guard import RAISED, Guard, guarded, wrap
from .imports import after_import
from .inference_runs import state as runs
from .inspection import plan
from .layers import schedule
from .loop import begin_run, count_backward, loop, note_loss, take_batch
from .meter import meter
from .modules import INNER, in_nested_forward, wrap_modules
from .rank import rank
from .responder import calling_line, frames_of, outside_torch
from .switches import Anomaly
from .timer import SWITCHING, Site

Args = tuple[Any, ...]
Token = tuple[int, int]  # the phase to go back to, and the model's id

_FIRST_COUNT, _COUNT_EVERY = 4, 256
_SYNC_CHECK_EVERY = 16
_GC_LINES_KEPT = 64
_CALLS_NOTED = 32
_HANDOVERS = 2
_QUICK_BATCHES = 32  # in a span, where calls share their marks
_BEFORE_FORWARD = frozenset({HOST, OPTIMIZER})
# Younger collections take microseconds. Python 3.14 has two generations where others have three.
_OLD_GENERATION = 1 if sys.version_info >= (3, 14) else 2


class _State:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.first_model = 0
        self.met_module = False
        self.forwards = 0
        self.next_count = (_FIRST_COUNT, 0)  # of untimed collectives: at which forward, and the steps at the last
        self.has_loss = False  # the latest forward returned it
        self.compiled_calls: list[Token | None] = []
        self.optimizer_depth = 0
        self.before_optimizer = HOST
        self.first_optimizer = 0  # of the latest step
        self.other_optimizers: set[int] = set()  # that have joined it
        self.handovers = 0  # of that role, from one optimizer to another
        self.batches_at_step = -1
        self.has_new_optimizer = False  # since the latest step, as when each task or fold makes its own
        self.interrupted: dict[int, tuple[int, int]] = {}  # GC or COMPILE to the phase and thread that it broke into
        self.gc_began_ns = 0
        self.gc_ns: Counter[Site | None] = Counter()  # by the line at which each collection began


_state = _State()
_untimed_counter = guarded("counting untimed collectives", groups.count_untimed)
_check_switches = guarded("checking for debugging switches", switches.check)
_check_sync = guarded("checking that gradients are synced", gradients.check_sync)
_explain_shortfall = guarded("finding unused parameters", Marker.explain_shortfall)


def install() -> None:
    rank.resets += [_state.reset, in_nested_forward.clear]
    wrap_modules(Guard("timing forward"), layers.heard, _enter_forward, _leave_forward)
    wrap("timing backward", private.RUN_BACKWARD, _enter_backward, _leave_backward)
    optimizer = Guard("timing the optimizer and counting steps")
    register_optimizer_step_pre_hook(guarded(optimizer, _enter_optimizer))
    register_optimizer_step_post_hook(guarded(optimizer, _leave_optimizer))
    made = private.Target("torch.optim", "Optimizer.__init__")
    wrap(optimizer, made, lambda args, kwargs: _meet_optimizer(args[0]))
    gc.callbacks.append(guarded(collecting := Guard("timing garbage collection"), _on_gc))
    atexit.register(setattr, collecting, "on", False)  # the interpreter's last collections are no pause
    after_import(private.DYNAMO_CALLBACKS, guarded("timing compilation", _hook_compiler))
    after_import(private.DYNAMO_FRAMES, guarded("timing compiled functions", _hook_compiled_functions))


def _meet_optimizer(optimizer: object) -> None:
    gpu_memory.meet_optimizer(optimizer)
    if not rank.facts.get("has_optimizer"):
        inspection.start_again()  # the calls of the model so far were no steps
    rank.note("has_optimizer", True)
    _state.has_new_optimizer = rank.steps > 0


def _hook_compiler() -> None:
    # Registered callbacks would be dropped by torch.compiler.reset(); these stay.
    guard = Guard("timing compilation")
    wrap(guard, private.COMPILE_START, lambda args, kwargs: _begin_compiling())
    wrap(guard, private.COMPILE_END, lambda args, kwargs: _resume(COMPILE))


def _begin_compiling() -> None:
    inspection.spoil()
    _interrupt(COMPILE)


def _hook_compiled_functions() -> None:
    """A compiled function calls no module, as its modules have become part of its graph."""
    guard = Guard("timing compiled functions")
    begin, end = guarded(guard, _enter_compiled), guarded(guard, _leave_compiled)

    def watch(context: Any, result: object) -> None:
        model = id(context)

        def enter() -> Callable[[], None]:
            begin(model)
            return end

        private.around_compiled_calls(context, enter)

    wrap(guard, private.COMPILE_CONTEXT, lambda args, kwargs: args[0], watch)


def _enter_compiled(model: int) -> None:
    if get_ident() == rank.thread:
        _state.compiled_calls.append(_enter_forward(model, None, (), None))


def _leave_compiled() -> None:
    if get_ident() == rank.thread and _state.compiled_calls and (token := _state.compiled_calls.pop()):
        _leave_forward(token, None)


def _enter_forward(model: int, module: Any, args: Args, kwargs: object) -> Token | None:
    """Only the outermost call counts, but in a step whose modules are timed. An optimizer's closure may hold one."""
    phase = rank.phase
    if phase not in _BEFORE_FORWARD or get_ident() != rank.thread:
        if schedule.step is None or not rank.is_training_thread():
            return None
        layers.enter(module, model)
        return INNER
    if not _state.met_module:
        if not rank.started and not rank.start():
            return None
        _meet_model(model, module)
    _state.forwards += 1
    meter.turn(rank.steps or rank.batches)
    if _state.forwards == _state.next_count[0]:
        _count_untimed()
        _check_switches()
        tuning.check()
    if rank.between_steps is not None and phase == HOST:
        rank.between_steps()
    if rank.batches > plan.due and not (rank.steps or _state.compiled_calls or rank.facts.get("has_optimizer")):
        inspection.turn(rank.batches - 1)
    # The stream and the size of the batch are then taken to be those of the last call.
    is_quick = rank.clock is not None and rank.clock.shares_marks and bool(_state.forwards % _QUICK_BATCHES)
    if private.cuda_is_up() and module is not None and not is_quick:
        devices.observe_model(module)
    # A module from torch.jit.freeze has no `training`.
    inferring = not is_grad_enabled() or (module is not None and not getattr(module, "training", False))
    if loop.inferring and not inferring:
        rank.end_span(FORWARD)  # so that evaluation can be told from the step that follows it
    else:
        rank.resume(FORWARD)
    if inferring is not loop.inferring:
        begin_run(inferring)
        if not (rank.has_loader or inferring or private.is_tracing()):
            with private.unobserved():
                rank.items += (items := elements((args, kwargs), depth=4))
                loop.volume = (*volume((args, kwargs)), items)
    if inferring:
        decodes = inference_runs.begin_call(model, args, kwargs)
        if not (rank.has_loader or rank.backwards or decodes or private.is_tracing()) and model == _state.first_model:
            with private.unobserved():
                take_batch(loop.volume if is_quick else (*volume((args, kwargs)), elements((args, kwargs), depth=4)))
        rank.inferences += 1
        loop.batches_before = rank.batches
    else:
        if runs.run is not None:
            inference_runs.end_run()
        loop.forwards += 1
        if tuning.shapes.watched and loop.forwards == 1:
            tuning.note_input(args, kwargs)
        loop.called_from = outside_torch(frames_of(sys._getframe())) if _state.forwards <= _CALLS_NOTED else None
    if memory.device is not None and not is_quick:
        gpu_memory.begin_call(module, inferring, (args, kwargs))
    if (rank.steps or rank.batches) >= schedule.due:
        layers.turn()
    if schedule.step is not None:
        layers.enter(module, model)
    else:
        in_nested_forward.append(None)
    return phase, model


def _count_untimed() -> None:
    steps = rank.steps or rank.batches
    _untimed_counter(steps - _state.next_count[1])
    _state.next_count = (_state.forwards + min(_state.forwards, _COUNT_EVERY), steps)


def _meet_model(model: int, module: Any) -> None:
    _state.first_model = _state.first_model or model
    _state.met_module = module is not None
    if module is None:
        return
    kinds = {kind.__name__ for each in Module.modules(module) for kind in type(each).__mro__[:3]}
    if kinds & {"FSDPModule", "FullyShardedDataParallel"}:
        rank.facts["fsdp"] = 2 if "FSDPModule" in kinds else 1
        rank.publish()
    # A model that is spread over ranks may be given the same batch on each, on purpose.
    if any(type(parameter).__name__ == "DTensor" for parameter in Module.parameters(module)):
        rank.note("model_parallel", True)


def _leave_forward(token: Token, result: Any) -> None:
    if schedule.step is not None:
        layers.leave(result)
    if token is INNER:
        return
    phase, model = token
    in_nested_forward.clear()
    if runs.run is not None:
        inference_runs.end_call()
    with private.unobserved():
        _state.has_loss = not result.ndim if type(result) is Tensor else _holds_loss(result)
    # With neither a loader nor an optimizer, a batch is a call of the model. Once the job trains, it is a backward.
    is_batch = (
        not (rank.steps or rank.has_loader or rank.backwards) and model == _state.first_model and result is not RAISED
    )
    rank.batches += is_batch
    if is_batch and not (rank.clock and rank.clock.shares_marks and rank.batches % _QUICK_BATCHES):
        rank.end_span(phase)
    else:
        rank.switch(phase)


def _holds_loss(result: object) -> bool:
    if isinstance(result, dict):
        return dict.get(result, "loss") is not None
    return type(result) is tuple and any(type(each) is Tensor and not each.ndim for each in result[:4])


def _enter_backward(args: Args, kwargs: dict[str, Any]) -> tuple[int, Marker | None, Args] | None:
    phase = rank.phase
    if phase == BACKWARD:  # reentrant checkpointing
        if Marker.latest is not None and args[0]:
            Marker.latest.watch_nested(args[0][0])
        if schedule.step is None or not rank.is_training_thread():
            return None
        layers.enter_backward(args[0])
        return phase, None, ()
    # A module or a compiled function may hold the whole step, but autograd.grad() in one is part of its forward.
    if phase != HOST and phase != OPTIMIZER and not (phase == FORWARD and kwargs.get("accumulate_grad")):
        return None
    if (get_ident() != rank.thread or not rank.started) and not _becomes_training_thread():
        return None
    if private.cuda_is_up():
        devices.observe_loss(args[0])
        rank.site = calling_line()  # for the collectives on autograd's thread, whose stack has no such line
    if runs.run is not None:
        inference_runs.end_run()
    if memory.measuring:
        gpu_memory.enter_backward()
    rank.backwards += 1
    if schedule.step is not None and len(args) > 3 and args[3] is True:
        inspection.note_hidden_work("it takes gradients of gradients")
    count_backward()
    if is_anomaly_enabled() or Anomaly.on:
        Anomaly.on = is_anomaly_enabled()
        Anomaly.backwards += Anomaly.on
    if not _state.has_loss:
        rank.phase = FORWARD  # what led up to this was the loss, though no module computed it
        if loop.called_from:
            note_loss()
    rank.resume(BACKWARD)
    if schedule.step is not None:
        layers.enter_backward(args[0])
    marker = Marker.latest
    return phase, marker.watch(args[0][0]) if marker is not None and args[0] else None, args[0]


def _leave_backward(token: tuple[int, Marker | None, Args], result: object) -> None:
    phase, marker, roots = token
    if schedule.step is not None:
        layers.leave(None)
    if phase == BACKWARD:
        return
    if memory.measuring and result is not RAISED:
        gpu_memory.leave_backward()
    if marker is not None:
        marker.stop_watching()
        if marker.fell_short:
            _explain_shortfall(marker, roots[0])
    is_batch = rank.backwards > 1 and not (rank.steps or rank.has_loader)
    rank.batches += is_batch
    if rank.phase == BLOCKED or is_batch:
        rank.end_span(phase, rank.phase == BLOCKED and result is not RAISED)
    else:
        rank.switch(phase)


def _becomes_training_thread() -> bool:
    """The training thread is the main one, unless another is the first to train."""
    if get_ident() != rank.thread:
        if rank.thread is None or rank.backwards or rank.steps or rank.phase != HOST:
            return False
        rank.thread = get_ident()
        rank.note("thread_id", get_native_id())
    return rank.started or rank.start()


def _enter_optimizer(optimizer: object, args: object, kwargs: object) -> None:
    if not (rank.is_training_thread() and rank.started) and not _becomes_training_thread():
        return
    if _state.optimizer_depth and private.optimizer_steps_running() <= 1:
        _state.optimizer_depth = 0  # a step that raised never left
    if rank.phase == HOST or (rank.phase == FORWARD and not _state.optimizer_depth):
        _state.before_optimizer = rank.phase
        in_nested_forward.clear()  # a module may hold the whole step, and the optimizer's closure call another
        if rank.steps % _SYNC_CHECK_EVERY == 1 and gradients.uses:
            _check_sync(optimizer)
        rank.resume(OPTIMIZER)
    _state.optimizer_depth += 1


def _leave_optimizer(optimizer: object, args: object, kwargs: object) -> None:
    if not _state.optimizer_depth or not rank.is_training_thread():
        return
    _state.optimizer_depth -= 1
    if _state.optimizer_depth:
        return
    # Several optimizers that share a batch make one step.
    is_new = (
        rank.batches != _state.batches_at_step or id(optimizer) == _state.first_optimizer or _state.has_new_optimizer
    )
    is_new |= not rank.has_loader and id(optimizer) in _state.other_optimizers  # models that train in turns
    _state.has_new_optimizer = False
    _state.other_optimizers.add(id(optimizer))
    if is_new:
        _state.other_optimizers.clear()
        if not rank.steps:  # one that was made before an injected probe came
            gpu_memory.meet_optimizer(optimizer)
        if rank.steps and id(optimizer) != _state.first_optimizer and not rank.facts.get("changes_models"):
            _state.handovers += 1
            rank.note("changes_models", _state.handovers >= _HANDOVERS)
        _state.first_optimizer, _state.batches_at_step = id(optimizer), rank.batches
        rank.steps += 1
        loop.items_at_step = loop.trained_items
    if rank.phase == OPTIMIZER:
        rank.end_span(_state.before_optimizer)
    elif is_new:  # one optimizer for each parameter, run from within backward
        rank.end_span(rank.phase)
    if is_new and rank.steps >= plan.due and rank.phase != BACKWARD and not _state.compiled_calls:
        inspection.turn(rank.steps)


def _on_gc(event: str, info: dict[str, int]) -> None:
    if info["generation"] >= _OLD_GENERATION:
        if event != "start":
            if rank.phase == GC:
                _note_collection()
            _resume(GC)
        elif not _is_switching():
            _state.gc_began_ns = monotonic_ns()
            _interrupt(GC)


def _note_collection() -> None:
    """A line is named once it has begun most of the collector's time, and more than one collection."""
    line, by_line = calling_line(), _state.gc_ns
    again = line in by_line
    by_line[line if again or len(by_line) < _GC_LINES_KEPT else None] += monotonic_ns() - _state.gc_began_ns
    top, top_ns = by_line.most_common(1)[0]
    if 3 * top_ns < 2 * sum(by_line.values()):
        rank.note("collects_at", None)
    elif again and line == top:
        rank.note("collects_at", top)


def _is_switching() -> bool:
    """A collection can begin anywhere, even in the middle of a change of phase."""
    return any(frame.f_code in SWITCHING for frame, _ in traceback.walk_stack(sys._getframe()))


def _interrupt(phase: int) -> None:
    if (rank.phase == HOST or rank.phase in COMPUTE_PHASES) and rank.started and rank.is_training_thread():
        _state.interrupted[phase] = rank.phase, get_ident()
        rank.switch(phase)


def _resume(phase: int) -> None:
    if rank.phase == phase and _state.interrupted[phase][1] == get_ident():
        rank.switch(_state.interrupted[phase][0])
