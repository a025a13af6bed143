"""One step in which each call of a torch function is looked at: its FLOPs by module, and its GPU work by line."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch

from ..wire.codes import BACKWARD, FORWARD, HOST
from . import compiled_graphs, flops, operations, private, slow_kernels
from .function_mode import Args, FunctionMode
from .guard import Guard
from .leak_hunt import hunts
from .loop import loop
from .module_memory import ModuleMemory
from .module_rows import ModuleRows
from .operations import first_tensor, nbytes
from .rank import rank
from .responder import calling_line, is_own, own_line
from .timer import Site

guard = Guard("counting FLOPs and launches")

_ENOUGH_CALLS = 40_000  # it then stops at the next pass, and at twice as many in any case
_LINES_KEPT = 1500
_SLOW_KEPT = 32
_TIMED_COPY_BYTES = 1 << 18
_BACKWARD_LAUNCHES = 2  # for each of forward's
_FAST_PATHS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)
_MUST_MULTIPLY = re.compile(r"Linear|Conv(\dd|Transpose)")


class _Line:
    """What one line of the job has done. The fields are those of `LineWork`."""

    def __init__(self) -> None:
        self.launches = self.views = self.syncs = self.cpu_bytes = self.copy_bytes = self.copy_us = 0
        self.tiny = self.for_backward = self.fetch_bytes = self.fetch_us = 0
        self.sync = ""
        self.pageable = self.convolves = False


class InspectedStep:
    def __init__(self, on_stop: Callable[[], None]) -> None:
        self.calls = 0
        self.unknown = ""  # why the FLOPs are not known
        self.began = (rank.backwards, loop.trained_items)
        self.stopped: tuple[int, int] | None = None  # the same two counts
        self.is_spoilt = False
        self._on_stop = on_stop
        self._on_gpu = rank.clock is not None
        self._mode = FunctionMode(guard, self._before, self._after)
        self._modules = ModuleRows()
        self._row, self._root, self._trains = -1, -1, True
        self._open: list[tuple[int, int | None, Any, int]] = []  # the row, the mode's place, the module, and the FLOPs
        self._compiled = 0  # the depth of `_open` at the outermost compiled call, plus 1
        self._graphs: dict[tuple[str, ...], list[compiled_graphs.Graph]] = {}  # by the names that some code uses
        self._counted = 0
        # By row, number type, root and whether that call of it trains: with backward, and without.
        self._flops: defaultdict[tuple[int, str, int, bool], list[int]] = defaultdict(lambda: [0, 0])
        self._bytes: Counter[int] = Counter()
        self._lines: dict[Site | None, _Line] = {}
        self._slow: dict[tuple[str, str, Site | None], tuple[list[int], set[int]]] = {}  # FLOPs and bytes; rows
        self._last_product: Any = None
        self._to_launch = 0  # in the next backward
        self._copy_ns: list[int] = []
        self.copies_between: list[Site] = []  # lines whose copies are outside the model's phases
        devices: list[Any] = getattr(rank.clock, "devices", [])
        is_counted = devices and torch.cuda.get_allocator_backend() == "native"
        self._memory = ModuleMemory(devices[0]) if is_counted else None
        self._mode.turn_on(len(private.function_modes()))

    @property
    def can_stop(self) -> bool:
        return not (self._mode.depth or self._compiled)

    @property
    def reads(self) -> int:
        return self._memory.reads if self._memory else 0

    def stop(self) -> None:
        if self._mode.turn_off() is None and self._mode.depth:
            self._mode.leave_soon()
        self._mode.hears = False
        self._on_stop()
        self.stopped = self.stopped or (rank.backwards, loop.trained_items)

    def spoil(self) -> None:
        self.is_spoilt = True
        self.stop()

    def enter(self, module: Any, context: int) -> None:
        """A module, or with None a compiled function. Each call is followed by one of `leave`."""
        if private.is_tracing():  # torch.jit.trace keeps the stack of each call
            self.spoil()
        self.calls += 1
        is_outermost = not self._open and rank.phase == FORWARD
        if is_outermost and self.calls > _ENOUGH_CALLS and loop.forwards == 1 and rank.backwards > self.began[0]:
            self.stop()
        elif (
            is_outermost and loop.inferring and self.calls > _ENOUGH_CALLS // 2 and not self.stopped
        ):  # a long evaluation
            self.spoil()
        must_be_off = module is None or not self._mode.hears or _may_take_fast_path(module)
        self._open.append((self._row, self._mode.turn_off() if must_be_off else None, module, self._counted))
        loop.recomputes |= rank.phase == BACKWARD
        if self._memory is not None:
            is_heard = self._mode.hears and not self._compiled and rank.phase != BACKWARD
            self._memory.enter(module, self._row, len(self._modules.rows), is_heard and loop.forwards > 0)
        if not self._mode.hears or self._compiled or rank.phase == BACKWARD:
            return
        if module is None:
            row = self._modules.compiled_row(self._row, context)
            self._enter_compiled()
        else:
            row = self._modules.known(module)
            row = self._modules.learn(module, -1, "") if row is None and self._row < 0 else row
            if must_be_off:
                self.unknown = f"{type(module).__name__} runs on its fused path for inference"
            elif isinstance(module, torch.jit.ScriptModule):
                self.unknown = "it calls a TorchScript module"
        self._row = self._row if row is None else row
        if is_outermost:
            self._root, self._trains = self._row, not loop.inferring

    def enter_backward(self, outputs: Any) -> None:
        """Followed by a call of `leave`, too. What backward computes again is not counted."""
        self._open.append((self._row, self._mode.turn_off(), None, self._counted))
        if self._memory is not None:
            self._memory.end()
        if self._mode.hears and self._on_gpu:
            line = self._line(own_line(sys._getframe()))
            line.launches, line.for_backward = line.launches + self._to_launch, line.for_backward + self._to_launch
            self._to_launch = 0

    def leave(self, result: object) -> None:
        if not self._open:  # the step began inside this call
            return
        if self._memory is not None:
            self._memory.leave(self._row, result)
        self._row, place, module, counted = self._open.pop()
        if self._compiled > len(self._open):
            self._compiled = 0
            if sys.getprofile() == self._on_call:
                sys.setprofile(None)
        if place is not None and self._mode.hears:
            self._mode.turn_on(place)
            return
        if not self._open:
            self._root, self._trains = -1, True
        hides_its_work = counted == self._counted and self._mode.hears and not (self._compiled or self._mode.depth)
        if hides_its_work and rank.phase == FORWARD and _must_multiply(module):
            self.unknown = self.unknown or f"{type(module).__name__} runs kernels of its own"

    def note_hidden_work(self, why: str) -> None:
        if self._mode.hears and not self._compiled:
            self.unknown = why

    def _enter_compiled(self) -> None:
        """No mode may be on in there, so the graphs that run are told by the code that calls them."""
        self._compiled = len(self._open)
        if sys.getprofile() is None:
            sys.setprofile(self._on_call)
        else:
            self.unknown = "a Python profiler is on around compiled code"

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        if event != "call" or not self._mode.hears:
            return
        if (graphs := self._graphs.get(names := frame.f_code.co_names)) is None:
            named = (compiled_graphs.by_name.get(name) for name in names)
            graphs = self._graphs[names] = [graph for graph in named if graph]
        for graph in graphs:
            scale = loop.volume[2] / graph.items if graph.items and loop.volume[2] else 1
            for number, count in graph.flops.items():
                self._add_flops(number, round(count * scale), round(graph.forward_flops[number] * scale))
            self.unknown = self.unknown or graph.unknown
            self._to_launch += graph.operations
            if self._on_gpu:
                self._line(own_line(frame, outside_compiled=True)).launches += graph.operations

    def _before(self, name: str, args: Args) -> None:
        if hunts.current is not None:
            hunts.current.before_call(args)
        if self._on_gpu and operations.may_copy_much(name, args, _TIMED_COPY_BYTES):
            self._copy_ns = times_ns = []
            rank.when_reached(lambda about, phase, at_ns: times_ns.append(at_ns), None)

    def _after(self, function: Any, args: Args, kwargs: dict[str, Any], returned: Any, caller: Any) -> None:
        self.calls += 1
        if self.calls > 2 * _ENOUGH_CALLS:
            self.is_spoilt = True
            self._mode.leave_soon()
            self._on_stop()
        name, result = flops.name_of(function), first_tensor(returned)
        if hunts.current is not None:
            hunts.current.after_call(result, caller)
        slow = None
        if result is not None and result.is_cuda == self._on_gpu and rank.phase in (FORWARD, HOST):
            slow = self._count(function, name, args, kwargs, result, caller)
        if self._on_gpu:
            self._follow(name, args, kwargs, result, own_line(caller))
            if slow is not None and len(self._slow) < _SLOW_KEPT:
                key = (slow.kind, slow.why, calling_line() or own_line(caller))
                amounts, rows = self._slow.setdefault(key, ([0, 0], set()))
                amounts[:] = amounts[0] + slow.flops, amounts[1] + slow.nbytes
                rows.add(self._row)

    def _count(
        self, function: Any, name: str, args: Args, kwargs: dict[str, Any], result: Any, caller: Any
    ) -> slow_kernels.Slow | None:
        try:
            found = flops.products(function, name, args, kwargs, result)
        except flops.Unknown as why:
            self.unknown = str(why)
            return None
        if not found:
            return None if result.is_nested else slow_kernels.of_other(name, args, result, self._last_product)
        whole = forward = sum(product.flops for product in found)
        if result.requires_grad:
            whole = flops.with_backward(found)
        elif self._trains and private.in_function_forward():
            whole = self._within_a_function(found, caller)
        number = flops.number_type(name, result)
        self._add_flops(number, whole, forward)
        if result.ndim > 2 and name != "linear":
            self._last_product = result.shape
        return slow_kernels.of_product(name, args, kwargs, result, whole, number)

    def _within_a_function(self, found: list[flops.Product], frame: FrameType | None) -> int:
        """Reentrant checkpointing records no graph in forward. Only a weight shows that it gets no gradient."""
        while frame and (frame.f_code.co_name != "forward" or frame.f_code.co_varnames[:1] == ("self",)):
            frame = frame.f_back
        name = getattr(frame.f_code, "co_qualname", frame.f_code.co_filename) if frame else ""
        if "checkpoint" not in name.lower():
            self.unknown = f"{name.rpartition('/')[2].partition('.')[0]} has a backward of its own"
        return sum(
            product.flops
            * (3 - sum(isinstance(one, torch.nn.Parameter) and not one.requires_grad for one in product.operands))
            for product in found
        )

    def _add_flops(self, number: str, whole: int, forward: int) -> None:
        counts = self._flops[self._row, number, self._root, self._trains]
        counts[:] = counts[0] + whole, counts[1] + forward
        self._counted += 1

    def _follow(self, name: str, args: Args, kwargs: dict[str, Any], result: Any, site: Site | None) -> None:
        line, inputs = self._line(site), first_tensor(args[0]) if args else None
        sync = operations.sync_of(name, args, kwargs, result)
        if (copy := operations.copy_of(name, args, kwargs, result)) is not None:
            source, target = copy
            line.launches += 1
            if target.is_cuda and source is not None and nbytes(source) >= _TIMED_COPY_BYTES:
                line.copy_bytes += nbytes(source)
                line.pageable |= not private.has_dispatch_mode() and not source.is_pinned()
                rank.when_reached(partial(self._add_copy_time, self._copy_ns, "copy_us"), site)
            elif sync and source is not None and nbytes(source) >= _TIMED_COPY_BYTES:
                line.fetch_bytes += nbytes(source)
                rank.when_reached(partial(self._add_copy_time, self._copy_ns, "fetch_us"), site)
        elif (tensor := inputs if result is None else result) is None or not operations.does_work(name, inputs, result):
            line.views += 1
        elif tensor.is_cuda:
            line.launches += 1
            line.convolves |= name.startswith("conv")
            self._to_launch += (later := _BACKWARD_LAUNCHES * (result is not None and result.requires_grad))
            line.tiny += (1 + later) * operations.is_tiny(name, args, tensor)
            self._bytes[self._row] += 2 * nbytes(tensor)
        else:
            line.cpu_bytes += nbytes(tensor)
        if sync:
            line.syncs, line.sync = line.syncs + 1, line.sync or sync

    def _add_copy_time(self, began_ns: list[int], field: str, site: Site | None, phase: int, at_ns: int) -> None:
        vars(self._line(site))[field] += max(0, at_ns - began_ns[0]) // 1000 if began_ns else 0
        if site and phase == HOST and len(self.copies_between) < _SLOW_KEPT and site not in self.copies_between:
            self.copies_between.append(site)

    def _line(self, site: Site | None) -> _Line:
        if (line := self._lines.get(site)) is None:
            line = self._lines.setdefault(site if len(self._lines) < _LINES_KEPT else None, _Line())
        return line

    def result(self, steps: int) -> dict[str, Any]:
        """For the board, once it has stopped and the whole step is over."""
        assert self.stopped is not None
        backwards, items = (now - before for now, before in zip(self.stopped, self.began, strict=True))
        trained = {root for _, _, root, trains in self._flops if trains and root >= 0 and backwards}
        by_number, by_row = Counter[str](), Counter[int]()
        for (row, number, root, trains), counts in self._flops.items():
            if trains or root not in trained:  # or else it is an evaluation
                by_number[number] += counts[not backwards]
                by_row[row] += counts[not backwards]
        kept = self._memory.nbytes if self._memory and self._memory.is_over else Counter[int]()
        rows = self._modules.with_parents({*by_row, *self._bytes, *kept})
        places = {row: place for place, row in enumerate(rows)}
        return {
            "scale": (rank.backwards - self.began[0]) / backwards / steps if backwards else 1 / steps,
            "items": items,
            "flops": by_number,
            "unknown": self.unknown,
            "kinds": list(self._modules.kinds),
            "rows": [(*named, by_row[row], self._bytes[row]) for row, named in rows.items()],
            "activations": [kept[row] for row in rows] if kept else [],
            "lines": [(site, vars(line)) for site, line in self._lines.items() if site and is_own(site[0])],
            "copies_between": self.copies_between,
            "slow": [
                (*key, *amounts, [places.get(row, -1) for row in own]) for key, (amounts, own) in self._slow.items()
            ],
        }


def _must_multiply(module: Any) -> bool:
    if not _MUST_MULTIPLY.search(type(module).__name__):
        return False
    with private.unobserved():
        return any(weight is not None and weight.ndim > 1 for weight in private.own_parameters(module))


def _may_take_fast_path(module: Any) -> bool:
    """It would round differently without."""
    if not isinstance(module, _FAST_PATHS) or module.training:
        return False
    with private.unobserved():
        return not (torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()))
