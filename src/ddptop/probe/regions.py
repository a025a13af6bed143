"""Times the ranges that the job marks with record_function or NVTX. Torch's own are left out."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

import torch

from ..wire.ring import MAX_REGIONS, SLICES
from . import private
from .guard import RAISED, Guard, note, wrap
from .private import Target
from .rank import rank
from .responder import calling_line

Args = tuple[Any, ...]

_NAMES_KEPT = 4096
_OPEN_KEPT = 64
_LONGEST_NAME = 80
_NUMBER = re.compile(r"\d+")  # names that differ only by one, such as the step's or a layer's, are one region
_STRIDE, _OFTEN_NS = 13, 5_000_000  # on a GPU, of calls that come more often than this only each so many are timed
_TORCH = os.path.dirname(torch.__file__) + "/"


class _Call:
    __slots__ = ("began_ns", "region", "timed")

    def __init__(self, region: int) -> None:
        self.region, self.began_ns, self.timed = region, 0, False


class _Regions:
    def __init__(self) -> None:
        self.torchs: set[str] = set()  # names
        self.hooked = False
        self.reset()

    def reset(self) -> None:
        self.known: dict[tuple[int, str], int] = {}  # by parent and name
        self.patterns: dict[tuple[int, str], int] = {}  # the same, without numbers
        self.facts: list[dict[str, Any]] = []
        self.open: dict[int, _Call] = {}  # by the id of its record_function, or its depth in NVTX; the innermost last
        self.pushed = 0
        self.slices = 0
        self.board: Any = None  # as `ring.REGIONS` lays it out


_regions = _Regions()
_guard = Guard("timing the job's own regions")


def install() -> None:
    rank.resets.append(_regions.reset)
    wrap(_guard, private.range_method("__init__"), _made)
    wrap(_guard, Target("torch.cuda.nvtx", "range_push"), lambda args, kwargs: [*args, *kwargs.values()], _pushed)
    wrap(_guard, Target("torch.cuda.nvtx", "range_pop"), _pop)


def _made(args: Args, kwargs: dict[str, Any]) -> None:
    """Torch marks several ranges in each step, which pay for the other hooks only in a job that has its own."""
    name = args[1] if len(args) > 1 else kwargs.get("name")
    if type(name) is not str or name in _regions.torchs:
        return
    if sys._getframe(2).f_code.co_filename.startswith(_TORCH):
        if len(_regions.torchs) >= _NAMES_KEPT:  # the profiler's have the step's number
            _regions.torchs.clear()
        _regions.torchs.add(name)
    elif not _regions.hooked:
        _regions.hooked = True
        wrap(_guard, private.range_method("__enter__"), _enter)
        wrap(_guard, private.range_method("__exit__"), lambda args, kwargs: _end(id(args[0])))


def _enter(args: Args, kwargs: object) -> None:
    name = args[0].name
    if type(name) is str and name not in _regions.torchs and rank.is_training_thread():
        _begin(id(args[0]), name)


def _pushed(args: list[Any], result: object) -> None:
    if result is not RAISED and rank.is_training_thread():
        _regions.pushed += 1
        _begin(_regions.pushed, args[0] if type(args[0]) is str else "?")


def _pop(args: Args, kwargs: object) -> None:
    if _regions.pushed and rank.is_training_thread():
        _end(_regions.pushed)
        _regions.pushed -= 1


def _begin(key: int, name: str) -> None:
    calls = _regions.open
    if key in calls or len(calls) >= _OPEN_KEPT:  # a decorated function calls itself
        return
    parent = next(reversed(calls.values())).region if calls else -1
    if (region := _regions.known.get((parent, name))) is None and (region := _add(parent, name)) is None:
        return
    call = calls[key] = _Call(region)
    count = _regions.board[3 * region] if _regions.board and rank.clock is not None else 0
    if count < _STRIDE**2 or not count % _STRIDE or count * _OFTEN_NS < rank.through_ns - rank.began_ns:
        call.timed = not rank.started or rank.when_reached(_began, call)


def _add(parent: int, name: str) -> int | None:
    known, facts = _regions.known, _regions.facts
    if len(known) >= _NAMES_KEPT:
        known.clear()
    key = (parent, _NUMBER.sub("*", name[:_LONGEST_NAME]))
    region = _regions.patterns.get(key)
    if region is None and len(facts) >= MAX_REGIONS:
        note(f"regions after the first {MAX_REGIONS} are not timed")
        return None
    if region is None:
        region = _regions.patterns[key] = len(facts)
        facts.append({"name": name[:_LONGEST_NAME], "parent": parent, "where": calling_line()})
        rank.facts["regions"] = facts
        rank.publish()
    elif facts[region]["name"] not in (key[1], name[:_LONGEST_NAME]):
        facts[region]["name"] = key[1]
        rank.publish()
    known[parent, name] = region
    return region


def _end(key: int) -> None:
    if (call := _regions.open.pop(key, None)) is None or not rank.started or rank.ring is None:
        return
    if _regions.board is None:
        _regions.board = rank.ring.region_array()
    _regions.board[3 * call.region] += 1
    if call.timed:
        rank.when_reached(_ended, call)


def _began(call: _Call, phase: int, at_ns: int) -> None:
    call.began_ns = at_ns


def _ended(call: _Call, phase: int, at_ns: int) -> None:
    board, at, began_ns = _regions.board, 3 * call.region, call.began_ns or rank.began_ns
    for_ns, slot = max(0, at_ns - began_ns), 3 * (MAX_REGIONS + _regions.slices % SLICES)
    board[at + 1] += 1
    board[at + 2] += for_ns
    board[slot], board[slot + 1], board[slot + 2] = call.region, began_ns, for_ns
    _regions.slices += 1
