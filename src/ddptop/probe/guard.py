"""The one guard between the probe and the job: a hook that fails is turned off and reported."""

from __future__ import annotations

import functools
import signal
import sys
from collections.abc import Callable
from time import thread_time_ns
from types import BuiltinFunctionType
from typing import Any

from ..wire import debug
from ..wire.debug import dropped, ignoring
from . import private
from .meter import meter
from .patching import as_called_from, put_in_place, skipped_by_warnings

RAISED = object()  # the result that `after` gets when the wrapped call raised

problems: list[str] = []
listeners: list[Callable[[], None]] = []  # hear of each new problem
error_callbacks: list[Callable[[BaseException], None]] = []  # hear of each error of the job's that passes a hook
recoveries: list[Callable[[], None]] = []  # undo what a hook that failed may have left half done


def report(feature: str, reason: object) -> None:
    note(f"{feature} is off: {reason}")


def note(problem: str) -> None:
    if (text := problem[:300]) not in problems:
        debug.log(f"probe: {problem}")
        problems.append(text)
        _call_all(listeners)


def _call_all(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        with ignoring(Exception):  # it may rest on the very thing that failed
            function()


def witness(error: BaseException) -> None:
    is_end = isinstance(error, StopIteration)
    for each in error_callbacks if isinstance(error, (Exception, KeyboardInterrupt)) and not is_end else ():
        each(error)


def signal_handlers() -> set[object]:
    """The code of each of the job's."""
    handlers: list[Any] = [signal.getsignal(number) for number in signal.valid_signals()]
    codes: set[object] = set()
    for handler in filter(callable, handlers):
        handler = getattr(handler, "func", handler)  # functools.partial
        codes.add(getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None))
    return codes


def raise_if_theirs(error: BaseException) -> None:
    """A signal handler's exception surfaces in whatever code is running, and belongs to the job."""
    trace, codes = error.__traceback__, signal_handlers()
    while trace is not None:
        if trace.tb_frame.f_code in codes:
            raise error
        trace = trace.tb_next


class Guard:
    """Hooks that are wrong without each other share one, and so go off together."""

    __slots__ = ("feature", "on")

    def __init__(self, feature: str) -> None:
        self.feature = feature
        self.on = True

    def fail(self, error: Exception) -> None:
        raise_if_theirs(error)
        debug.dropped(f"probe: {self.feature} failed")
        self.on = False
        _call_all(recoveries)
        report(self.feature, repr(error))


def guarded(feature: str | Guard, function: Callable[..., object]) -> Callable[..., None]:
    """`function` as a callback that returns nothing, never raises, and stays out of compiled graphs."""
    guard = Guard(feature) if isinstance(feature, str) else feature
    is_compiling = private.is_dynamo_compiling

    def callback(*args: Any) -> None:
        if is_compiling() or not guard.on:
            return
        began_ns = meter.on and thread_time_ns()
        try:
            function(*args)
        except Exception as error:  # noqa: BLE001
            guard.fail(error)
        if began_ns:
            meter.own_ns += thread_time_ns() - began_ns

    return callback


def wrap(
    feature: str | Guard,
    target: private.Target,
    before: Callable[..., Any],
    after: Callable[[Any, Any], None] | None = None,
) -> None:
    """Call `before(args, kwargs)` around a torch function and, unless it gave None, `after(it, result)`."""
    guard = Guard(feature) if isinstance(feature, str) else feature
    try:
        original = getattr(*private.resolve(target))
    except (AttributeError, KeyError):
        dropped()
        guard.on = False
        report(guard.feature, f"this torch has no {target.path}")
        return
    is_compiling, is_native = private.is_dynamo_compiling, type(original) is BuiltinFunctionType

    def ddptop_hook(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        token, result, began_ns = None, RAISED, meter.on and thread_time_ns()
        try:
            token = before(args, kwargs) if guard.on else None
        except Exception as error:  # noqa: BLE001
            guard.fail(error)
        if began_ns:
            meter.own_ns += thread_time_ns() - began_ns
        try:
            if is_native:
                result = as_called_from(sys._getframe().f_back)(original, args, kwargs)
            else:
                result = original(*args, **kwargs)
            return result
        except BaseException as error:
            # The job's tracebacks are to read as they would without the hook's frames.
            for _ in range(1 + is_native):
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            witness(error)
            raise
        finally:
            if token is not None and after is not None:
                began_ns = meter.on and thread_time_ns()
                try:
                    after(token, result)
                except Exception as error:  # noqa: BLE001
                    guard.fail(error)
                if began_ns:
                    meter.own_ns += thread_time_ns() - began_ns

    ddptop_hook.__code__ = skipped_by_warnings(ddptop_hook.__code__)
    put_in_place(target, ddptop_hook, original)


class Passing:
    """A wrapper around a method that runs in every step, but has something to tell in only a few."""

    def __init__(
        self, feature: str, target: private.Target, before: Callable[..., Any], after: Callable[[Any, Any], None]
    ) -> None:
        self._target = target
        self._wrap = functools.partial(wrap, Guard(feature), target, before, after)
        self._placed: tuple[Any, Any] | None = None  # the wrapper, and what it replaced

    def keep(self, wanted: bool) -> None:
        owner, name = private.resolve(self._target)
        current = vars(owner).get(name)
        if wanted and self._placed is None:
            self._wrap()
            self._placed = vars(owner).get(name), current
        elif not wanted and self._placed is not None and self._placed[0] is current is not None:
            setattr(owner, name, self._placed[1])
            self._placed = None
