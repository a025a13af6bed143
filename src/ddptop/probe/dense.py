"""Which collectives of a GPU job are only counted, and not timed.

An event for each costs the host some tens of microseconds. That is free while the host runs ahead of its GPU, and
slows a job whose host is the limit. There a group with many collectives has them timed in one step of 16, the same on
all ranks, and whenever the GPU falls behind the host, as it does in any wait that matters.
"""

from __future__ import annotations

from collections import Counter

from ..wire.codes import COMPUTE_PHASES, DENSE, FOLDED_OPS, OPS
from .cuda_clock import CudaClock
from .layers import schedule
from .rank import rank
from .timer import SyncFields

_TIMED_EVERY = 16  # steps
_GPU_MATTERS = 0.05  # of the time, in kernels that run on after the host has moved on
_FOLDED = frozenset(map(OPS.index, FOLDED_OPS))


class _State:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.groups: set[int] = set()  # that are dense, by key
        self.may_be: set[int] = set()  # as their collectives run on the GPU
        self.step = -1
        self.waits: Counter[int] = Counter()  # in this step, by group
        self.is_host_bound = self.counts = False
        self.reading = (0, 0)  # the clock's time and its `working_ns`


state = _State()


def install() -> None:
    rank.resets.append(state.reset)


def is_dense(sync: SyncFields) -> bool:
    return sync[0] in state.groups and sync[2] in _FOLDED and rank.phase in COMPUTE_PHASES and not rank.launches_block


def only_counts(sync: SyncFields, clock: CudaClock) -> bool:
    """Call it as the training stream begins to wait for a collective. If True, that is all there is to do."""
    if (step := rank.steps or rank.batches) != state.step:
        _turn(step, clock)
    if not is_dense(sync):
        state.waits[sync[0]] += 1
        return False
    return state.counts and schedule.step is None and not rank.flags and clock.count(sync)


def _turn(step: int, clock: CudaClock) -> None:
    state.groups.update(key for key, count in state.waits.items() if count >= DENSE and key in state.may_be)
    state.waits.clear()
    (before_ns, worked_ns), reading = state.reading, (rank.through_ns, clock.working_ns)
    if reading[0] > before_ns:
        state.is_host_bound = before_ns > 0 and reading[1] - worked_ns < _GPU_MATTERS * (reading[0] - before_ns)
    state.step, state.reading = step, reading
    state.counts = state.is_host_bound and step % _TIMED_EVERY != 0
