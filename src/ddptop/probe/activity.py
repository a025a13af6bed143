"""What a rank does beside its steps: the threads and process groups that it makes, and its own collectives."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from typing import Any

import torch

from ..wire import ring
from . import inference_runs, private
from .guard import RAISED, guarded, wrap
from .imports import after_import
from .meter import meter
from .private import Target
from .rank import rank
from .responder import calling_line
from .timer import Site

_LINES_KEPT = 64
_EVERY_CALL_UNTIL, _STRIDE = 256, 13


class _State:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.threads: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()  # the line that started each
        self.makes_groups_at: Site | None = None
        self.saves_at: Site | None = None  # in the background
        self.count = 0  # of collectives outside the model
        self.calls: Counter[Site | None] = Counter()
        self.sizes: Counter[Site | None] = Counter()
        self.shared: dict[str, Any] | None = None


_state = _State()


def install() -> None:
    feature = "counting threads and process groups"
    rank.resets.append(_state.reset)
    rank.requests["activity"] = lambda request: post()
    wrap(feature, Target("threading", "Thread.start"), _start_thread)
    if torch.distributed.is_available():
        wrap(feature, Target("torch.distributed", "new_group"), lambda args, kwargs: calling_line(), _made_group)
        target = Target("torch.distributed.checkpoint", "async_save")
        after_import(target.module, guarded(feature, lambda: wrap(feature, target, _save_in_background)))


def _start_thread(args: tuple[Any, ...], kwargs: object) -> None:
    kind: Any = type(args[0])
    if rank.ring is not None and kind.__hash__ is object.__hash__ and (line := calling_line()):
        _state.threads[args[0]] = line


def _made_group(line: Site, result: object) -> None:
    _state.makes_groups_at = _state.makes_groups_at if result is RAISED else line


def _save_in_background(args: object, kwargs: object) -> None:
    """Its thread may be a pool's, and has none of the job's frames."""
    _state.saves_at = calling_line()
    rank.note("saved_at_step", rank.steps)


def note_own_collective(nbytes: int) -> None:
    """One that the job calls outside forward, backward and the optimizer. Only some pay for finding their line."""
    _state.count += 1
    weight = 1 if _state.count <= _EVERY_CALL_UNTIL else 0 if _state.count % _STRIDE else _STRIDE
    if weight and ((line := calling_line()) in _state.calls or len(_state.calls) < _LINES_KEPT):
        _state.calls[line] += weight
        _state.sizes[line] += weight * nbytes


def note_other_thread(group: int) -> None:
    """This thread does not train, and has called a collective in the group that has that key."""
    thread = next((thread for thread in threading.enumerate() if thread.ident == threading.get_ident()), None)
    if thread is not None:
        line = calling_line() or _state.saves_at or _state.threads.get(thread)
        _state.shared = {"group": group, "thread": thread.name[:80], "where": line, "step": rank.steps}


def post() -> None:
    if rank.ring is None:
        return
    threads = threading.enumerate()
    lines = Counter(line for thread in threads if (line := _state.threads.get(thread)))
    sizes, calls = _state.sizes.copy(), _state.calls.copy()
    top = max(filter(None, calls), key=lambda line: (sizes[line], calls[line]), default=None)
    posted = {
        "runs": inference_runs.so_far(),
        "threads": len(threads),
        "starts_threads_at": max(lines, key=lines.__getitem__, default=None),
        "process_groups": len(private.process_groups()),
        "makes_groups_at": _state.makes_groups_at,
        "own_collectives": top and {"where": top, "calls": calls[top], "nbytes": sizes[top]},
        "other_thread": _state.shared,
        "steps": rank.steps or rank.batches,
        "probe_share": meter.share(),
    }
    rank.ring.post(ring.ACTIVITY, posted)
