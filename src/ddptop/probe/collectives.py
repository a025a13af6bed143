"""Hooks around explicit collectives."""

from __future__ import annotations

import functools
import os
import sys
import weakref
import zlib
from datetime import timedelta
from threading import get_ident
from typing import Any
from urllib.parse import parse_qsl

import torch

from ..wire.codes import BLOCKED, COMPUTE_PHASES, FORWARD, HOST, JOINED, LAUNCH, OPS
from ..wire.runtime import INJECTED_VARIABLE
from . import activity, dense, groups, private, side_streams
from .cuda_clock import Capture, CudaClock
from .guard import RAISED, wrap
from .private import Target
from .rank import rank, whole_number
from .responder import calling_line
from .timer import NO_SYNC, SyncFields

Args = tuple[Any, ...]

# The phase to go back to, or None if the call is not timed; the group twice; and its seq before.
Launch = tuple[int | None, Any, groups.Group, int]

_RENDEZVOUS, _SEND, _RECV, _WAIT = map(OPS.index, ("rendezvous", "send", "recv", "wait"))
_launched: weakref.WeakKeyDictionary[Any, list[SyncFields]] = weakref.WeakKeyDictionary()  # by work
_BARRIER = OPS.index("barrier")
_MESSAGES = (_SEND, _RECV)
_AVERAGING = (*map(OPS.index, ("all_reduce", "reduce_scatter", "reduce")), _SEND)
_WORK = getattr(torch.distributed, "Work", None)
_unwaited = [NO_SYNC]
_blocking = [0, HOST]  # the work that is about to be waited for, and the phase to go back to
_batched: list[list[SyncFields]] = []  # the calls of each batch that is being put together
_miscounted: weakref.WeakSet[Any] = weakref.WeakSet()  # groups with messages that were not counted


def install() -> None:
    feature = "timing collectives"
    if os.environ.pop(INJECTED_VARIABLE, None):
        _miscounted.update(private.process_groups())
    if torch.distributed.is_initialized():  # the probe has come after the rendezvous
        _note_family("env://")
    for op, methods in private.GROUP_METHODS.items():
        for method in methods:
            if hasattr(torch.distributed.ProcessGroup, method):
                before = functools.partial(_enter_launch, OPS.index(op))
                wrap(feature, Target("torch.distributed", f"ProcessGroup.{method}"), before, _leave_launch)
    wrap(feature, Target("torch.distributed", "Work.wait"), _enter_wait, leave)
    wrap(feature, private.START_BATCH, lambda args, kwargs: can_block() or None, _begin_batch)
    wrap(feature, private.END_BATCH, lambda args, kwargs: _batched.pop() if _batched else None, _end_batch)
    wrap(feature, Target("torch.distributed", "init_process_group"), _enter_rendezvous, _leave_rendezvous)
    side_streams.install(can_block, _wait, leave)


def can_block() -> bool:
    phase = rank.phase
    if phase != HOST and phase not in COMPUTE_PHASES:
        return False
    return (get_ident() == rank.thread or rank.is_training_thread()) and (rank.ring is not None or rank.open())


def enter(sync: SyncFields) -> int:
    """Begin to wait in a collective. Returns the phase for `leave` to go back to."""
    phase = rank.phase
    rank.set_sync(sync)
    if rank.clock is not None and get_ident() == rank.thread:  # by the time the device waits, the host has gone on
        rank.site = calling_line()
    _unwaited[0] = NO_SYNC
    rank.switch(BLOCKED)
    return phase


def _wait(sync: SyncFields) -> int | None:
    """As `enter`, but None where there is nothing to leave."""
    return None if isinstance(rank.clock, CudaClock) and dense.only_counts(sync, rank.clock) else enter(sync)


def leave(phase: int, result: object) -> None:
    rank.end_span(phase, result is not RAISED)


def begin_launch(
    op: int, process_group: Any, tensors: Any, peer: int = -1, tag: int = 0, waits: bool = False
) -> Launch | None:
    """A message's `peer` is its rank within the group. If it `waits`, the current stream does at once."""
    is_message = op in _MESSAGES
    if not can_block():
        if is_message:
            _miscounted.add(process_group)
        elif rank.started and not rank.is_training_thread() and (key := groups.key_of(process_group)):
            activity.note_other_thread(key)
        return None
    group = groups.known(process_group)
    seq = group.seq(process_group)
    if type(tensors) is list and len(tensors) == 1:
        tensors = tensors[0]
    if type(tensors) is torch.Tensor and not private.is_observed() and tensors.layout is torch.strided:
        nbytes = tensors.nbytes
    else:
        with private.unobserved():
            nbytes = _nbytes(tensors)
    if nbytes > groups.largest_reduction[0] and op in _AVERAGING:
        groups.largest_reduction[0] = nbytes
    if not is_message:
        if rank.phase == HOST and rank.backwards:
            activity.note_own_collective(nbytes)
        sync = (group.key, seq + 1, op, nbytes, 0)
    elif 0 <= peer < len(group.members):
        tag = 0 if "nccl" in group.backend else tag  # which has no tags
        message = 0 if process_group in _miscounted else group.number_message(op, peer, tag)
        sync = (group.key, group.members[peer], op, nbytes, message)
    else:
        _miscounted.add(process_group)
        sync = (group.key, -1, op, nbytes, 0)
    if (is_message or rank.phase == FORWARD) and "model_parallel" not in rank.facts:
        rank.note("model_parallel", True)
    if Capture.depth:  # its replays will pass every hook by
        group.note_untimed()
    if not isinstance(clock := rank.clock, CudaClock):
        return enter(sync), process_group, group, seq
    if waits and clock.current_stream_id() == clock.stream.stream_id:
        return _wait(sync), process_group, group, seq
    if dense.is_dense(sync) and not _batched:  # its launch only enqueues it
        rank.set_sync(sync)
        return None, process_group, group, seq
    return enter(sync), process_group, group, seq


def count_launch(launch: Launch) -> None:
    """Keep the group's numbers in step with torch's, once the call has returned."""
    _, process_group, group, seq = launch
    op, advanced = rank.sync[2], group.seq(process_group) - seq
    if op in _MESSAGES:
        group.skew += advanced
    elif advanced:
        group.timed += advanced
    else:
        group.side_seq += 1
        rank.set_sync((group.side_key(), group.side_seq, *rank.sync[2:]))


def begin_wait(syncs: list[SyncFields]) -> int | None:
    """Like `enter`, for what was launched earlier, as one call or as a batch."""
    if side_streams.defer(syncs[-1]):
        return None
    for sync in syncs[:-1]:
        rank.set_sync(sync)
        rank.end_span(rank.phase, JOINED)
    return _wait(syncs[-1]) if len(syncs) == 1 else enter(syncs[-1])


def _enter_launch(op: int, args: Args, kwargs: dict[str, Any]) -> tuple[Launch, bool] | None:
    if op in _MESSAGES and len(args) > 3:
        launch = begin_launch(op, args[0], args[1], args[2], args[3])
        return launch and (launch, False)
    waits = private.waits_at_once(sys._getframe(2), kwargs.get("opts", args[-1]))
    launch = begin_launch(op, args[0], args[1] if len(args) > 1 else (), -1, 0, waits and not _batched)
    return launch and (launch, waits)


def _leave_launch(token: tuple[Launch, bool], work: Any) -> None:
    launch, waits_at_once = token
    phase, is_work = launch[0], work is not None and work is not RAISED
    count_launch(launch)
    if phase is None:
        _leave_untimed(work, waits_at_once)
        return
    if rank.clock is not None and (is_work or (work is None and rank.sync[2] != _BARRIER)):
        rank.note_enqueued()
    if waits_at_once and type(work) is _WORK and not _batched and rank.clock is None:
        _blocking[:] = id(work), phase  # the rank stays blocked until that wait has ended
        return
    if is_work:
        _launched[work] = [rank.sync]
    if _batched and work is not RAISED:  # nothing is launched until the batch ends
        _batched[-1].append(rank.sync)
        rank.switch(phase)
    elif is_work or (work is None and side_streams.defer(rank.sync)):
        _unwaited[0] = rank.sync
        rank.end_span(phase, LAUNCH)
    else:  # NCCL ran it on the current stream, and there will be no wait()
        leave(phase, work)


def _leave_untimed(work: Any, has_waited: bool) -> None:
    if work is None:
        if not side_streams.defer(rank.sync) and not has_waited and (phase := _wait(rank.sync)) is not None:
            rank.note_enqueued()  # native code ran it on this stream
            leave(phase, None)
    elif work is not RAISED:
        _launched[work], _unwaited[0] = [rank.sync], rank.sync


def _begin_batch(token: bool, result: object) -> None:
    if result is not RAISED:
        _batched.append([])


def _end_batch(calls: list[SyncFields], work: Any) -> None:
    """A batch has one `Work`. Its messages each have a peer, but its collectives become one."""
    if calls and work is not None and work is not RAISED:
        messages = sorted((call for call in calls if call[2] in _MESSAGES), key=lambda each: each[2])
        syncs = _launched[work] = messages or [(*calls[-1][:3], sum(call[3] for call in calls), 0)]
        for sync in syncs:
            rank.set_sync(sync)
            rank.end_span(rank.phase, LAUNCH)


def _enter_wait(args: Args, kwargs: object) -> int | None:
    if id(args[0]) == _blocking[0]:
        _blocking[0] = 0
        return _blocking[1]
    return begin_wait(_launched.pop(args[0], [(0, 0, _WAIT, 0, 0)])) if can_block() else None


def _enter_rendezvous(args: Args, kwargs: dict[str, Any]) -> int | None:
    private.enable_flight_recorder()  # as late as possible, so that a size that the script sets stands
    given = dict(zip(("backend", "init_method", "timeout", "world_size", "rank"), args, strict=False)) | kwargs
    in_url = dict(parse_qsl(str(given.get("init_method")).partition("?")[2]))
    # Before the collector first sees this process, or it would have to guess the rank.
    for name in ("rank", "world_size"):
        if (number := str(in_url.get(name, given.get(name)))).isdecimal():
            rank.facts[name] = int(number)
    if not can_block():
        return None
    # A script may set WORLD_SIZE for itself, but only a launcher sets both.
    local, timeout = whole_number("LOCAL_WORLD_SIZE"), given.get("timeout")
    _note_family(given.get("init_method") or "env://")
    rank.facts["rendezvous"] = {
        "launched": local and whole_number("WORLD_SIZE"),
        "local": local,
        "timeout_s": timeout.total_seconds() if isinstance(timeout, timedelta) else None,
    }
    rank.publish()
    return enter((0, 0, _RENDEZVOUS, 0, 0))


def _note_family(init_method: object) -> None:
    """It is the same for all ranks of one job, and through torchrun's restarts."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    address = os.environ.get("MASTER_PORT") if init_method == "env://" else str(init_method).partition("?")[0]
    rank.facts.setdefault("family", str(zlib.crc32(os.fsencode(str(address if run_id == "none" else run_id)))))


def _leave_rendezvous(phase: int, result: object) -> None:
    leave(phase, result)
    if result is not RAISED:
        groups.known(torch.distributed.group.WORLD)


def _nbytes(tensors: Any) -> int:
    if type(tensors) is list or type(tensors) is tuple:
        return sum(map(_nbytes, tensors))
    nbytes: int = tensors.nbytes if isinstance(tensors, torch.Tensor) and tensors.layout is torch.strided else 0
    return nbytes


def is_in_flight(sync: SyncFields) -> bool:
    """Whether the latest collective was launched and never waited for, as a comm hook's are."""
    return sync is _unwaited[0]
