"""Moves the moments in a node's state to another clock."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from .series import Series
from .totals import NodeState, Seen


def _moment(at_us: int, offset_us: int) -> int:
    return at_us + offset_us if at_us > 0 else at_us


def _series(every: dict[str, Series], offset_us: int) -> dict[str, Series]:
    return {name: series.shifted(offset_us) for name, series in every.items()}


def _seen(seen: Seen, offset_us: int) -> Seen:
    stall_us = None if seen.stall_us is None else seen.stall_us + offset_us
    return replace(seen, at_us=seen.at_us + offset_us, stall_us=stall_us)


# By the name of each field that holds any.
OF_RANKS: dict[str, Callable[[Any, int], Any]] = {
    **dict.fromkeys(("at_us", "began_us", "alive_us", "died_us", "worked_us"), _moment),
    "series": _series,
    "last_readings": lambda last, by: last and (last[0] + by, *last[1:]),
    "stacks": lambda stacks, by: [_seen(seen, by) for seen in stacks],
    "moved_us": lambda moves, by: {mover: at_us + by for mover, at_us in moves.items()},
    "loaders": lambda loaders, by: {n: replace(each, at_us=_moment(each.at_us, by)) for n, each in loaders.items()},
    "vitals": lambda vitals, by: {
        mover: replace(each, signs_us=_moment(each.signs_us, by), woke_us=_moment(each.woke_us, by))
        for mover, each in vitals.items()
    },
}


def node(state: NodeState, offset_us: int) -> NodeState:
    gpus = {
        index: replace(gpu, at_us=gpu.at_us + offset_us, faults=[(us + offset_us, fault) for us, fault in gpu.faults])
        for index, gpu in state.gpus.items()
    }
    return replace(state, at_us=state.at_us + offset_us, gpus=gpus, series=_series(state.series, offset_us))
