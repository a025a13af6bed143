"""Collectives on a stream of their own, as FSDP's are, hold training up only where its stream waits for them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from .cuda_clock import CudaClock, capturing
from .guard import wrap
from .ledger import SyncFields
from .private import Target
from .rank import rank

Args = tuple[Any, ...]

_latest: dict[Any, SyncFields] = {}  # by stream: its last collective, until training has waited for it
_covered: weakref.WeakKeyDictionary[Any, SyncFields] = weakref.WeakKeyDictionary()  # by event


def install(
    can_block: Callable[[], bool], enter: Callable[[SyncFields], int], leave: Callable[[int, object], None]
) -> None:
    def enter_wait(args: Args, kwargs: object) -> int | None:
        sync = _awaited(*args) if _covered and len(args) == 2 and can_block() else None
        return None if sync is None else enter(sync)

    feature = "timing collectives on side streams"
    rank.resets += [_latest.clear, _covered.clear]
    # Stream.wait_stream is made of these two.
    wrap(feature, Target("torch.cuda", "Stream.record_event"), _before_record, _after_record)
    wrap(feature, Target("torch.cuda", "Stream.wait_event"), enter_wait, leave)


def defer(sync: SyncFields) -> bool:
    """If the current stream is not training's, keep the collective for the wait that is yet to come."""
    clock = rank.clock
    if not isinstance(clock, CudaClock) or capturing():
        return False
    stream = torch.cuda.current_stream(clock.devices[0])
    if stream == clock.stream:
        return False
    _latest[stream] = sync
    return True


def _before_record(args: Args, kwargs: object) -> SyncFields | None:
    return _latest.get(args[0]) if _latest else None


def _after_record(sync: SyncFields, event: Any) -> None:
    if isinstance(event, torch.cuda.Event):
        _covered[event] = sync


def _awaited(stream: Any, event: Any) -> SyncFields | None:
    clock = rank.clock
    if not isinstance(clock, CudaClock) or not isinstance(event, torch.cuda.Event) or stream != clock.stream:
        return None
    sync = _covered.get(event)
    for waiting in (_covered, _latest) if sync else ():  # a collective is waited for once
        for key in [key for key, each in waiting.items() if each == sync]:
            del waiting[key]
    return sync
