"""Finds the GPUs that a rank works on from its tensors, so that the probe never creates a context."""

from __future__ import annotations

import atexit
import itertools
from threading import get_ident
from typing import Any

import torch

from ..wire.codes import FORWARD, GATHER, REPLICATE, SCATTER
from .cuda_clock import Capture, CudaClock
from .guard import guarded, wrap
from .private import Target
from .rank import rank

_forwards = itertools.count(1)
_adopted: list[Any] = []


def install() -> None:
    rank.resets.append(_adopted.clear)
    graph = "CUDAGraph.capture"
    wrap("the CUDA clock", Target("torch.cuda", f"{graph}_begin"), _begin_capture, _check_capture_began)
    wrap("the CUDA clock", Target("torch.cuda", f"{graph}_end"), lambda args, kwargs: True, _end_capture)
    for method, phase in (("scatter", SCATTER), ("replicate", REPLICATE), ("gather", GATHER)):
        wrap(
            "timing DataParallel",
            Target("torch.nn", f"DataParallel.{method}"),
            lambda args, kwargs, phase=phase: _enter_data_parallel(args[0], phase),
            lambda token, result: rank.switch(FORWARD),
        )
    atexit.register(guarded("the CUDA clock", _read_last_marks))


def observe_model(model: Any) -> None:
    clock = rank.clock
    if isinstance(clock, CudaClock):
        clock.follow_stream()
    elif not _adopted and torch.cuda.is_initialized():
        count = next(_forwards)
        if not count & (count - 1):  # ever more rarely, for a job whose model stays on the CPU
            _adopt(next(model.parameters(), None))


def observe_loss(outputs: Any) -> None:
    if not _adopted and outputs:
        _adopt(outputs[0])


def _adopt(tensor: Any) -> None:
    if getattr(tensor, "is_cuda", False) and torch.cuda.is_initialized() and not Capture.depth:
        _adopted.append(tensor.device)
        _start_clock()


def _start_cuda_clock() -> None:
    rank.clock = CudaClock(rank.ledger, _adopted[0], get_ident())
    _name_gpus()


_start_clock = guarded("the CUDA clock", _start_cuda_clock)


def _name_gpus() -> None:
    """By UUID, as CUDA and NVML number devices differently. Reading properties makes no context."""
    uuids = [getattr(torch.cuda.get_device_properties(device), "uuid", None) for device in _adopted]
    rank.facts["gpus"] = [f"GPU-{uuid}" for uuid in uuids if uuid is not None]
    rank.publish()


def _enter_data_parallel(module: Any, phase: int) -> bool | None:
    if rank.phase != FORWARD or get_ident() != rank.thread:
        return None
    if isinstance(rank.clock, CudaClock) and len(_adopted) < len(module.device_ids):
        others = [torch.device("cuda", index) for index in module.device_ids if index != _adopted[0].index]
        _adopted[1:] = rank.clock.devices[1:] = others
        _name_gpus()
    rank.switch(phase)
    return True


def _begin_capture(args: object, kwargs: object) -> bool:
    Capture.depth += 1
    return True


def _check_capture_began(token: bool, result: object) -> None:
    if result is not None:  # it raised
        _end_capture(token, result)


def _end_capture(token: bool, result: object) -> None:
    Capture.depth = max(0, Capture.depth - 1)


def _read_last_marks() -> None:
    if isinstance(rank.clock, CudaClock) and get_ident() == rank.thread:
        rank.clock.read()
        rank.switch(rank.phase)
