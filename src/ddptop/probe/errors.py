"""Describes an exception without running any of the job's code."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from .responder import without_collections

_MESSAGE_CHARS = 8000  # a worker's has its traceback
_FRAMES = 48


def describe(error: BaseException) -> dict[str, Any]:
    parts = [
        repr(each) if type(each) is int else str.__str__(each)
        for each in error.args
        if type(each) is int or issubclass(type(each), str)
    ]
    if isinstance(error, OSError) and type(error.filename) is str:
        parts.append(error.filename)
    frames = [
        (frame.f_code.co_filename, line or 0, getattr(frame.f_code, "co_qualname", frame.f_code.co_name))
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    message = ": ".join(parts)[:_MESSAGE_CHARS]
    return {"type": type(error).__name__, "message": message, "frames": frames[: -_FRAMES - 1 : -1]}


def being_handled(thread: int | None) -> BaseException | None:
    """In an `except`, a `finally` or an `__exit__`, or in the exit handlers of a process that it has ended."""
    with without_collections():
        found: Any = sys._current_exceptions().get(thread or 0) if sys.version_info >= (3, 10) else None
    error = found[1] if isinstance(found, tuple) else found
    return error if error is not None or hasattr(sys, "ps1") else getattr(sys, "last_value", None)
