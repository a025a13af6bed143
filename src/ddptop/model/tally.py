"""Counters that only add up, so that any stretch of the run is the difference of two readings."""

from __future__ import annotations

import math
from operator import sub
from typing import Any, TypeVar

from msgspec import Struct, field, structs

from ..wire.codes import PHASES
from . import causes

_BUCKETS_PER_DOUBLING = 2


def by_cause() -> list[int]:
    return [0] * causes.COUNT


class LoaderTally(Struct, omit_defaults=True):
    batches: int = 0
    wait_us: int = 0
    restart_us: int = 0  # of the wait
    restarts: int = 0
    pass_us: int = 0  # all of the rank's time during passes over this loader
    owed_us: dict[int, int] = {}  # the wait, by the worker that owed the batch
    fetches: dict[int, int] = {}  # how many, by `bucket_of` their length
    fetch_us: int = 0
    cpu_us: int = 0
    delay_us: int = 0
    read_kb_s: int = 0  # summed over `readings`, each of which covers all of its workers
    readings: int = 0


class Tally(Struct, omit_defaults=True):
    """The first group covers all of a rank's time. The second leaves out warm-up and profiled steps."""

    phases_us: list[int] = field(default_factory=lambda: [0] * PHASES)
    peer_us: int = 0  # of the time blocked; the rest is communication, or not matched yet
    comm_us: int = 0
    caused_us: int = 0  # other ranks' peer wait, charged to this one
    steps: int = 0
    batches: int = 0

    steady_us: int = 0
    lost_us: list[int] = field(default_factory=by_cause)  # this rank's own time, by cause
    events: list[int] = field(default_factory=by_cause)
    lead_us: list[int] = field(default_factory=by_cause)  # how far ahead it would be without each cause
    syncs: int = 0
    sync_bytes: int = 0
    extra_syncs: int = 0
    lone_batches: int = 0  # worked through while the other ranks had none
    compute_us: list[int] = field(default_factory=lambda: [0, 0, 0])  # forward, backward, optimizer
    loaders: dict[int, LoaderTally] = {}


Counters = TypeVar("Counters", Tally, LoaderTally)


def minus(later: Counters, earlier: Counters) -> Counters:
    return type(later)(*map(_minus, structs.astuple(later), structs.astuple(earlier)))


def _minus(later: Any, earlier: Any) -> Any:
    if type(later) is int:
        return later - earlier
    if type(later) is list:
        return list(map(sub, later, earlier))
    if type(later) is dict:
        return {key: _minus(value, earlier.get(key) or type(value)()) for key, value in later.items()}
    return minus(later, earlier)


def copy_of(tally: Tally) -> Tally:
    return minus(tally, Tally())


def bucket_of(us: int) -> int:
    return round(math.log2(max(1, us)) * _BUCKETS_PER_DOUBLING)


def bucket_us(bucket: int) -> float:
    return float(2 ** (bucket / _BUCKETS_PER_DOUBLING))
