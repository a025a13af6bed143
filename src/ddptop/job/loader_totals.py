"""Each loader's counters: the waits for it, and its workers' fetches."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct, structs

from ..wire import codes
from ..wire.samples import LoaderTick, Now
from .state import RankState
from .tally import tallied
from .totals import LoaderState, LoaderTally

MOVING_KB_S = 4  # reading or writing this much is progress
_BUCKETS_PER_DOUBLING = 2
_SLOW_KEPT = 6
_COPIED_STEP_MB, _COPIED_RISE, _COPIED_KEPT = 8, 1.1, 12


class Reading(Struct, frozen=True, gc=False):
    """Those fields of a rank's state from which its loaders' tallies follow."""

    loaders: dict[int, LoaderState]
    loader_baselines: list[dict[int, LoaderTally]]
    now: Now | None
    warm_up_us: int | None
    relayed: int


def reading_of(rank: RankState) -> Reading:
    return Reading(rank.loaders, rank.loader_baselines, rank.now, rank.warm_up_us, rank.relayed)


def loader_of(rank: RankState, loader: int) -> LoaderState:
    return rank.loaders.get(loader) or rank.loaders.setdefault(loader, LoaderState())


def waits_in(rank: RankState | Reading, loader: int, us: Sequence[int]) -> tuple[int, int]:
    """The wait for data in these durations, and the part of it that began an epoch. A first start is start-up."""
    restart_us = us[codes.EPOCH_START] if loader in rank.loaders and rank.loaders[loader].started else 0
    return (us[codes.DATA] + restart_us, restart_us) if loader >= 0 else (us[codes.DATA], 0)


def count_wait(tally: LoaderTally, wait_us: int, restart_us: int, worker: int, batches: int) -> None:
    tally.batches += batches
    tally.wait_us += wait_us
    tally.restart_us += restart_us
    tally.restarts += batches if restart_us else 0
    if worker >= 0:
        tally.owed_us[worker] = tally.owed_us.get(worker, 0) + wait_us


def fold_loader(rank: RankState, tick: LoaderTick, at_us: int) -> None:
    loader = loader_of(rank, tick.id)
    tally = loader.tally
    if tick.workers is not None:
        loader.workers, loader.next_worker, loader.at_us = tick.workers, tick.next_worker, at_us
        rates = {row.id: row.usage.io_kb_s for row in tick.workers if row.usage and row.usage.io_kb_s is not None}
        rank.moved_us.update({worker: at_us for worker, rate in rates.items() if rate > MOVING_KB_S})
        tally.read_kb_s += sum(rates.values())
        tally.readings += bool(rates)
    if tick.slow:
        loader.slow = (loader.slow + tick.slow)[-_SLOW_KEPT:]
    loader.mount = tick.mount or loader.mount
    loader.position = loader.position if tick.position is None else tick.position
    loader.largest, loader.generator = tick.largest or loader.largest, tick.generator or loader.generator
    if tick.copied_mb is not None:
        _follow_copies(loader, tick.copied_mb)
    for bucket in map(bucket_of, tick.fetch_us):
        tally.fetches[bucket] = tally.fetches.get(bucket, 0) + 1
    tally.fetch_us += sum(tick.fetch_us)
    tally.cpu_us += tick.cpu_us
    tally.delay_us += tick.delay_us


def _follow_copies(loader: LoaderState, copied_mb: int) -> None:
    last_mb = loader.copying_mb[-1] if loader.copying_mb else 0
    if copied_mb < last_mb:  # new workers
        loader.copying_mb = []
    elif copied_mb >= max(last_mb + _COPIED_STEP_MB, _COPIED_RISE * last_mb):
        loader.copying_mb = [*loader.copying_mb[1 - _COPIED_KEPT :], copied_mb]
        loader.copied_mb = max(loader.copied_mb, loader.copying_mb, key=lambda series: series[-1:])


def unshare(rank: RankState) -> None:
    """Before they change, as snapshots have the old ones."""
    rank.loaders = {
        number: structs.replace(loader, tally=_copied(loader.tally)) for number, loader in rank.loaders.items()
    }


def _copied(tally: LoaderTally) -> LoaderTally:
    return structs.replace(tally, owed_us=tally.owed_us.copy(), fetches=tally.fetches.copy())


def up_to_now(rank: RankState | Reading) -> dict[int, LoaderTally]:
    """With the wait in progress."""
    tallies, now = {number: loader.tally for number, loader in rank.loaders.items()}, rank.now
    if now and now.phase in codes.DATA_PHASES and now.loader in tallies and rank.warm_up_us is not None:
        us, tallies[now.loader] = tallied([0] * now.phase + [now.for_us]), _copied(tallies[now.loader])
        count_wait(tallies[now.loader], *waits_in(rank, now.loader, us), now.worker, 0)
    return tallies


def minus(later: LoaderTally, earlier: LoaderTally | None) -> LoaderTally:
    def less(new: Any, old: Any) -> Any:
        return {key: each - old.get(key, 0) for key, each in new.items()} if isinstance(new, dict) else new - old

    return later if earlier is None else LoaderTally(*map(less, structs.astuple(later), structs.astuple(earlier)))


def share_of_waits(tallies: Mapping[int, LoaderTally], loader: int) -> float:
    return tallies[loader].wait_us / (sum(tally.wait_us for tally in tallies.values()) or 1)


@lru_cache(maxsize=1024)  # lengths come with two significant digits
def bucket_of(us: int) -> int:
    return round(math.log2(max(1, us)) * _BUCKETS_PER_DOUBLING)


def bucket_us(bucket: int) -> float:
    return float(2 ** (bucket / _BUCKETS_PER_DOUBLING))
