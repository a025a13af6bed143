"""Puts every hook in place, once torch has been imported."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

import torch

from ..wire.runtime import INJECTED_VARIABLE
from . import (
    activity,
    collectives,
    compute,
    ddp,
    dense,
    devices,
    ending,
    fatal_signals,
    functional,
    gpu_memory,
    gradients,
    groups,
    guard,
    inference_runs,
    inspection,
    layers,
    loaders,
    loop,
    notebook,
    private,
    regions,
    responder,
    saving,
    switches,
    tuning,
    window,
    worker,
)
from .rank import rank

_MARK = "_ddptop_probed"


def install() -> None:
    if getattr(torch, _MARK, False):
        return
    setattr(torch, _MARK, True)
    rank.loaded_ns = None if INJECTED_VARIABLE in os.environ else time.monotonic_ns()
    guard.listeners.append(rank.publish)
    guard.recoveries.append(rank.recover)
    os.register_at_fork(after_in_child=guard.guarded("following forks", rank.after_fork))
    guard.guarded("hiding from torch.compile", _hide_from_dynamo)()
    if guard.problems:
        rank.open()  # to report that, as hooks that torch.compile can see would slow the job
        return
    parts = [responder, compute, layers, inspection, tuning, regions, loop, switches, ending, fatal_signals, saving]
    parts += [devices, gpu_memory, loaders, worker, window, inference_runs, activity, notebook]
    if torch.distributed.is_available():
        parts += [groups, dense, collectives, functional, ddp, gradients]
    # An injected probe is installed beside the training thread, which must not start as a rank with half of it.
    thread, rank.thread = rank.thread, None
    for part in parts:
        guard.guarded(part.__name__.rpartition(".")[2], part.install)()
    rank.thread = thread


def _hide_from_dynamo() -> None:
    root = __name__.partition(".")[0]
    for name, module in list(sys.modules.items()):
        if name.startswith((f"{root}.probe.", f"{root}.wire.")):
            for code in _codes(vars(module).values(), getattr(module, "__file__", None)):
                private.hide_from_dynamo(code, and_callees=True)


def _codes(members: Iterable[object], file: str | None) -> Iterator[CodeType]:
    for member in list(members):
        if isinstance(member, FunctionType):
            member = member.__code__
        if isinstance(member, CodeType) and member.co_filename == file:
            yield member
            yield from _codes(member.co_consts, file)
        elif isinstance(member, type) and getattr(sys.modules.get(member.__module__), "__file__", "") == file:
            yield from _codes(vars(member).values(), file)
