"""Hooks around functional collectives, which DTensor and compiled graphs use, and which pass process groups by."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..wire.codes import LAUNCH, OPS
from . import collectives, private
from .guard import RAISED, Guard, wrap
from .rank import rank
from .timer import SyncFields

Args = tuple[Any, ...]

_SEND, _RECV = OPS.index("send"), OPS.index("recv")
_UNWAITED_KEPT = 1024
_unwaited: dict[int, SyncFields] = {}  # by the storage of a result


def install() -> None:
    guard = Guard("timing functional collectives")
    rank.resets.append(_unwaited.clear)
    for op, names in private.FUNCTIONAL_OPS.items():
        for target in (target for name in names for target in private.functional_targets(name)):
            wrap(guard, target, functools.partial(_enter_launch, OPS.index(op)), _leave_launch)
    for target in private.functional_targets(private.RESHARD):
        wrap(guard, target, functools.partial(_enter_launch, OPS.index("all_to_all"), waits=True), _leave_waited)
    for target in private.functional_targets("wait_tensor"):
        wrap(guard, target, _enter_wait, collectives.leave)


def _is_real(tensor: object) -> bool:
    """The compiler's tensors send nothing, and a subclass calls the operator again with what it wraps."""
    return type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter


def _enter_launch(
    op: int, args: Args, kwargs: dict[str, Any], waits: bool = False
) -> tuple[collectives.Launch, Any] | None:
    if len(args) < 2 or not _is_real(args[0][0] if type(args[0]) is list and args[0] else args[0]):
        return None
    if not collectives.can_block():
        return None
    group = private.group_named(kwargs.get("group_name", args[-1]))
    peer, tag = args[1:3] if op in (_SEND, _RECV) else (-1, 0)
    launch = collectives.begin_launch(op, group, args[0], peer, tag, waits)
    return launch and (launch, args[0])


def _counted(launch: collectives.Launch, result: object) -> bool:
    """False if nothing was sent, as when activation checkpointing answers from its cache."""
    phase, process_group, group, seq = launch
    is_message = rank.sync[2] in (_SEND, _RECV)
    if result is RAISED or not (is_message or group.seq(process_group) > seq or group.has_two_backends):
        rank.set_sync((group.key, seq, *rank.sync[2:]) if not is_message else rank.sync)
        if phase is not None:
            rank.switch(phase)
        return False
    collectives.count_launch(launch)
    if phase is not None:
        rank.note_enqueued()
    return True


def _leave_waited(token: tuple[collectives.Launch, Any], result: object) -> None:
    if _counted(token[0], result) and (phase := token[0][0]) is not None:
        collectives.leave(phase, result)


def _leave_launch(token: tuple[collectives.Launch, Any], result: Any) -> None:
    (launch, given), is_message = token, rank.sync[2] in (_SEND, _RECV)
    if not _counted(launch, result):
        return
    for tensor in [*result] if type(result) is list else [result, given] if is_message else [result]:
        if _is_real(tensor):
            _unwaited[private.storage_id(tensor)] = rank.sync
    while len(_unwaited) > _UNWAITED_KEPT:
        del _unwaited[next(iter(_unwaited))]
    if launch[0] is not None:
        rank.end_span(launch[0], LAUNCH)


def _enter_wait(args: Args, kwargs: object) -> int | None:
    if not (_unwaited and args and _is_real(args[0]) and collectives.can_block()):
        return None
    sync = _unwaited.pop(private.storage_id(args[0]), None)
    return None if sync is None else collectives.begin_wait([sync])
