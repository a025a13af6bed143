"""Counters that only add up, so that any stretch of the run is the difference of two readings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from operator import sub

from msgspec import Struct, field, structs

from ..wire.codes import GPU_WORK, OPTIMIZER
from . import causes

_BUCKETS_PER_DOUBLING = 2


by_cause = ([0] * causes.COUNT).copy


class LoaderTally(Struct, omit_defaults=True, gc=False):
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


class Tally(Struct, omit_defaults=True, gc=False):
    """The first group covers all of a rank's time. The second leaves out warm-up and profiled steps."""

    phases_us: list[int] = field(default_factory=lambda: [0] * GPU_WORK)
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


def tallied(us: Sequence[int]) -> Sequence[int]:
    """A span's durations by the phases that totals have, where the optimizer's includes the GPU's other work."""
    if len(us) <= GPU_WORK:
        return us
    return (*us[:OPTIMIZER], us[OPTIMIZER] + us[GPU_WORK], *us[OPTIMIZER + 1 : GPU_WORK])


def minus(later: Tally, earlier: Tally) -> Tally:
    """Spelled out, as it can run for every rank each second."""
    return Tally(
        list(map(sub, later.phases_us, earlier.phases_us)),
        later.peer_us - earlier.peer_us,
        later.comm_us - earlier.comm_us,
        later.caused_us - earlier.caused_us,
        later.steps - earlier.steps,
        later.batches - earlier.batches,
        later.steady_us - earlier.steady_us,
        list(map(sub, later.lost_us, earlier.lost_us)),
        list(map(sub, later.events, earlier.events)),
        list(map(sub, later.lead_us, earlier.lead_us)),
        later.syncs - earlier.syncs,
        later.sync_bytes - earlier.sync_bytes,
        later.extra_syncs - earlier.extra_syncs,
        later.lone_batches - earlier.lone_batches,
        list(map(sub, later.compute_us, earlier.compute_us)),
        {key: _loader_minus(each, earlier.loaders.get(key) or LoaderTally()) for key, each in later.loaders.items()},
    )


def _loader_minus(later: LoaderTally, earlier: LoaderTally) -> LoaderTally:
    return LoaderTally(
        later.batches - earlier.batches,
        later.wait_us - earlier.wait_us,
        later.restart_us - earlier.restart_us,
        later.restarts - earlier.restarts,
        later.pass_us - earlier.pass_us,
        {key: us - earlier.owed_us.get(key, 0) for key, us in later.owed_us.items()},
        {key: count - earlier.fetches.get(key, 0) for key, count in later.fetches.items()},
        later.fetch_us - earlier.fetch_us,
        later.cpu_us - earlier.cpu_us,
        later.delay_us - earlier.delay_us,
        later.read_kb_s - earlier.read_kb_s,
        later.readings - earlier.readings,
    )


class Differences(Mapping[int, Tally]):
    """Each rank's tally between two readings. One is worked out when it is asked for, as most never are."""

    def __init__(self, ends: dict[int, Tally], starts: dict[int, Tally]) -> None:
        self._ends = ends
        self._starts = starts
        self._known: dict[int, Tally] = {}

    def __getitem__(self, rank: int) -> Tally:
        if rank not in self._known:
            end, start = self._ends[rank], self._starts.get(rank)
            self._known[rank] = end if start is None else minus(end, start)
        return self._known[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self._ends)

    def __len__(self) -> int:
        return len(self._ends)


def copy_of(tally: Tally) -> Tally:
    """`lead_us` and `compute_us` are never changed in place, so they are shared."""
    copy = structs.replace(tally)
    copy.phases_us, copy.lost_us, copy.events = tally.phases_us.copy(), tally.lost_us.copy(), tally.events.copy()
    copy.loaders = {}
    for number, each in tally.loaders.items():
        loader = copy.loaders[number] = structs.replace(each)
        loader.owed_us, loader.fetches = each.owed_us.copy(), each.fetches.copy()
    return copy


def share_of_waits(tally: Tally, loader: int) -> float:
    return tally.loaders[loader].wait_us / (sum(each.wait_us for each in tally.loaders.values()) or 1)


@lru_cache(maxsize=1024)  # lengths come with two significant digits
def bucket_of(us: int) -> int:
    return round(math.log2(max(1, us)) * _BUCKETS_PER_DOUBLING)


def bucket_us(bucket: int) -> float:
    return float(2 ** (bucket / _BUCKETS_PER_DOUBLING))
