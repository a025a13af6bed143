"""The wrapper around `Module.__call__`. Every layer passes through it, so it replaces torch's own and adds no call."""

from __future__ import annotations

from collections.abc import Callable, Container
from time import thread_time_ns
from typing import Any

import torch

from . import private
from .guard import RAISED, Guard, witness, wrap
from .meter import meter
from .patching import at_last_call_of, put_in_place
from .rank import rank

_TARGET = private.Target("torch.nn", "Module.__call__")
INNER = (-1, 0)  # the token of a call within another, whose errors the outer one may yet catch
in_nested_forward: list[
    None
] = []  # not empty while no call is of interest; each layer tests this faster than the phase


def wrap_modules(
    guard: Guard, phases: Container[int], before: Callable[..., Any], after: Callable[[Any, Any], None]
) -> None:
    """As `wrap` does, with `before(id, module, args, kwargs)`, which need not hear of calls outside these phases."""
    original, is_compiling = torch.nn.Module.__call__, private.is_dynamo_compiling
    if getattr(getattr(original, "__code__", None), "co_names", ()) != private.MODULE_CALLS:
        # It does more than is known.
        wrap(guard, _TARGET, lambda args, kwargs: before(id(args[0]), args[0], args[1:], kwargs), after)
        return

    def ddptop_hook(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(self, *args, **kwargs)
        if not in_nested_forward and rank.phase in phases and guard.on:
            token, began_ns = None, meter.on and thread_time_ns()
            try:
                token = before(id(self), self, args, kwargs)
            except Exception as error:  # noqa: BLE001
                guard.fail(error)
            if began_ns:
                meter.own_ns += thread_time_ns() - began_ns
            if token is not None:
                result = RAISED
                try:
                    result = (self._compiled_call_impl or self._call_impl)(*args, **kwargs)
                    return result
                except Exception as error:
                    if token is not INNER:
                        witness(error)
                    raise
                finally:
                    began_ns = meter.on and thread_time_ns()
                    try:
                        after(token, result)
                    except Exception as error:  # noqa: BLE001
                        guard.fail(error)
                    if began_ns:
                        meter.own_ns += thread_time_ns() - began_ns
        return (self._compiled_call_impl or self._call_impl)(*args, **kwargs)

    ddptop_hook.__code__ = at_last_call_of(original.__code__, ddptop_hook.__code__)
    put_in_place(_TARGET, ddptop_hook, original)
