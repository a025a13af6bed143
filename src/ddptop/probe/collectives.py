"""Hooks around explicit collectives."""

from __future__ import annotations

import functools
import weakref
from threading import get_ident
from typing import Any

import torch

from ..wire.codes import BLOCKED, COMPUTE_PHASES, FORWARD, HOST, OPS
from . import groups, private, side_streams
from .aide import calling_line
from .guard import RAISED, wrap
from .ledger import NO_SYNC, SyncFields
from .private import Target
from .rank import rank

Args = tuple[Any, ...]

_RENDEZVOUS, _SEND, _RECV, _WAIT = map(OPS.index, ("rendezvous", "send", "recv", "wait"))
_launched: weakref.WeakKeyDictionary[Any, SyncFields] = weakref.WeakKeyDictionary()
_unwaited = [NO_SYNC]
_batched: list[list[SyncFields]] = []  # the calls of each batch that is being put together


def install() -> None:
    feature = "timing collectives"
    for op, methods in private.GROUP_METHODS.items():
        for method in methods:
            if hasattr(torch.distributed.ProcessGroup, method):
                before = functools.partial(_enter_launch, OPS.index(op))
                wrap(feature, Target("torch.distributed", f"ProcessGroup.{method}"), before, _leave_launch)
    wrap(feature, Target("torch.distributed", "Work.wait"), _enter_wait, leave)
    wrap(feature, private.START_BATCH, lambda args, kwargs: can_block() or None, _begin_batch)
    wrap(feature, private.END_BATCH, lambda args, kwargs: _batched.pop() if _batched else None, _end_batch)
    wrap(feature, Target("torch.distributed", "init_process_group"), _enter_rendezvous, _leave_rendezvous)
    side_streams.install(can_block, enter, leave)


def can_block() -> bool:
    phase = rank.phase
    return (phase == HOST or phase in COMPUTE_PHASES) and rank.is_training_thread() and rank.open()


def enter(sync: SyncFields) -> int:
    """Begin to wait in a collective. Returns the phase for `leave` to go back to."""
    phase = rank.phase
    rank.set_sync(sync)
    if rank.clock is not None and get_ident() == rank.thread:  # by the time the device waits, the host has gone on
        rank.site = calling_line()
    _unwaited[0] = NO_SYNC
    rank.switch(BLOCKED)
    return phase


def leave(phase: int, result: object) -> None:
    rank.end_span(phase, result is not RAISED)


def _enter_launch(op: int, args: Args, kwargs: object) -> tuple[int, Any, groups.Group, int] | None:
    if not can_block():
        return None
    group = groups.known(args[0])
    seq = group.seq(args[0])
    with private.unobserved():
        nbytes = _nbytes(args[1]) if len(args) > 1 else 0
    if op in (_SEND, _RECV):
        peer = args[2] if len(args) > 3 else -1
        sync = (group.key, group.members[peer] if 0 <= peer < len(group.members) else -1, op, nbytes)
    else:
        sync = (group.key, seq + 1, op, nbytes)
    if rank.phase == FORWARD or op in (_SEND, _RECV):
        rank.note_model_parallel()
    return enter(sync), args[0], group, seq


def _leave_launch(token: tuple[int, Any, groups.Group, int], work: Any) -> None:
    phase, process_group, group, seq = token
    _, _, op, nbytes = rank.sync
    advanced = group.seq(process_group) - seq
    if op in (_SEND, _RECV):
        group.skew += advanced
    elif not advanced:
        group.side_seq += 1
        rank.set_sync((group.side_key(), group.side_seq, op, nbytes))
    if _batched and work is not RAISED:  # nothing is launched until the batch ends
        _batched[-1].append(rank.sync)
        if work is not None:
            _launched[work] = rank.sync
        rank.switch(phase)
    elif work is None and side_streams.defer(rank.sync):
        _unwaited[0] = rank.sync
        rank.switch(phase)
    elif work is None or work is RAISED:  # NCCL ran it on the current stream, and there will be no wait()
        leave(phase, work)
    else:
        _launched[work] = _unwaited[0] = rank.sync
        rank.switch(phase)


def _begin_batch(token: bool, result: object) -> None:
    if result is not RAISED:
        _batched.append([])


def _end_batch(calls: list[SyncFields], work: Any) -> None:
    """A batch has one `Work`. With several peers in it, it is not known which of them keeps it waiting."""
    if calls and work is not None and work is not RAISED:
        group, peer, op, _ = max(reversed(calls), key=lambda each: each[2] == _RECV)
        if op in (_SEND, _RECV) and any(each[1] != peer for each in calls):
            peer = -1
        _launched[work] = (group, peer, op, sum(each[3] for each in calls))


def _enter_wait(args: Args, kwargs: object) -> int | None:
    if not can_block():
        return None
    sync = _launched.pop(args[0], (0, 0, _WAIT, 0))
    return None if side_streams.defer(sync) else enter(sync)


def _enter_rendezvous(args: Args, kwargs: dict[str, Any]) -> int | None:
    private.enable_flight_recorder()  # as late as possible, so that a size that the script sets stands
    if not can_block():
        return None
    for name in ("rank", "world_size"):
        if isinstance(kwargs.get(name), int) and kwargs[name] >= 0:
            rank.facts[name] = kwargs[name]
    rank.publish()
    return enter((0, 0, _RENDEZVOUS, 0))


def _leave_rendezvous(phase: int, result: object) -> None:
    leave(phase, result)
    if result is not RAISED:
        groups.known(torch.distributed.group.WORLD)


def _nbytes(tensors: Any) -> int:
    if isinstance(tensors, (list, tuple)):
        return sum(map(_nbytes, tensors))
    if isinstance(tensors, torch.Tensor) and not tensors.is_sparse:
        return int(tensors.numel() * tensors.element_size())
    return 0


def is_in_flight(sync: SyncFields) -> bool:
    """Whether the latest collective was launched and never waited for, as a comm hook's are."""
    return sync is _unwaited[0]
