"""Collectives on a stream of their own, as FSDP's are, hold training up only where its stream waits for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .cuda_clock import CudaClock, capturing
from .guard import wrap
from .private import Target
from .rank import rank
from .timer import SyncFields

Args = tuple[Any, ...]


class _Deferred:
    """A collective that training has yet to wait for. Each event that is recorded after it carries this."""

    def __init__(self, sync: SyncFields) -> None:
        self.sync = sync
        self.awaited = False


_latest: dict[int, _Deferred] = {}  # by the id of a stream


def install(
    can_block: Callable[[], bool], enter: Callable[[SyncFields], int | None], leave: Callable[[int, object], None]
) -> None:
    def enter_wait(args: Args, kwargs: object) -> int | None:
        if len(args) != 2 or (deferred := getattr(args[1], "_ddptop_follows", None)) is None or deferred.awaited:
            return None
        if not (isinstance(rank.clock, CudaClock) and args[0] == rank.clock.stream and can_block()):
            return None
        deferred.awaited = True
        return enter(deferred.sync)

    def leave_wait(phase: int, result: object) -> None:
        rank.note_enqueued()
        leave(phase, result)

    feature = "timing collectives on side streams"
    rank.resets.append(_latest.clear)
    # Stream.wait_stream is made of these two.
    wrap(feature, Target("torch.cuda", "Stream.record_event"), _before_record, _after_record)
    wrap(feature, Target("torch.cuda", "Stream.wait_event"), enter_wait, leave_wait)


def defer(sync: SyncFields) -> bool:
    """If the current stream is not training's, keep the collective for the wait that is yet to come."""
    clock = rank.clock
    if not isinstance(clock, CudaClock):
        return False
    if (stream := clock.current_stream_id()) == clock.stream.stream_id or capturing():
        return False
    _latest[stream] = _Deferred(sync)
    return True


def _before_record(args: Args, kwargs: object) -> _Deferred | None:
    return _latest.get(args[0].stream_id) if _latest else None


def _after_record(deferred: _Deferred, event: Any) -> None:
    # On the event itself: in torch 2.10 to 2.12 a weak reference to one dangles once it is freed.
    if isinstance(event, torch.cuda.Event):
        event._ddptop_follows = deferred
