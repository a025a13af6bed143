"""Sorts the short pauses of each rank by what its stack samples show: some are input, and some the engine's work.

This is done as the counters are read, so it covers the time before the first sample too.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..stacks.stack_profile import LOOK_US
from ..wire import codes, roles
from . import causes, gpu_idle
from .arrays import Floats, Ints, ratio
from .tally import AT, SPAN
from .totals import RankTotals

_ENOUGH_SAMPLES = 3
_SIGMAS = 3  # of sampling error, by which a share may be larger than it was counted
_ALIKE = 1.5
_MOVED = {codes.DATA: roles.INPUTS, codes.OPTIMIZER: (roles.ENGINE,), None: (roles.IDLE,)}  # the last goes nowhere
_PHASES, _STEADY, _LOST, _EVENTS, _LEAD = (
    SPAN[name].start for name in ("phases_us", "steady_phases_us", "lost_us", "events", "lead_us")
)


class _Sampled(Protocol):
    @property
    def pause_shares(self) -> tuple[float, ...] | None: ...


def shares(ranks: Sequence[_Sampled]) -> Floats | None:
    """A row for each rank, of `shares_of` it."""
    if not any(rank.pause_shares for rank in ranks):
        return None
    unknown = (np.nan,) * 2 * len(_MOVED)
    found = np.array([rank.pause_shares or unknown for rank in ranks]).reshape(len(ranks), 2, -1)
    return found if np.nansum(found) else None


def shares_of(rank: RankTotals) -> tuple[float, ...] | None:
    """For each of those kinds its share of the host's samples, and then for each the most that it has of all."""
    looks = _looks(rank) if rank.stack_profile.samples else Counter()
    if (on_host := sum(looks[role] for role in roles.ON_HOST)) < _ENOUGH_SAMPLES:
        return None
    own = np.array([sum(looks[role] for role in kind) for kind in _MOVED.values()])
    return *(own / on_host).tolist(), *((own + _SIGMAS * np.sqrt(own)) / looks.total()).tolist()


def _looks(rank: RankTotals) -> Counter[str]:
    looks = rank.stack_profile.looks()
    if rank.host_lines and (lines := gpu_idle.working_the_gpu(rank.host_lines)):
        inputs = (sample for sample in rank.stack_profile.samples if sample.role == roles.INPUT and sample.where)
        moved = round(sum(sample.us for sample in inputs if sample.where and sample.where[:2] in lines) / LOOK_US)
        looks[roles.INPUT], looks[roles.CODE] = max(0, looks[roles.INPUT] - moved), looks[roles.CODE] + moved
    return looks


def sort_pauses(counters: Ints, known: Floats | None) -> Ints:
    """A row for each rank, as `shares` has."""
    if known is None:
        return counters
    pause_us, apart_us = counters[:, _LOST + causes.PAUSE], counters[:, AT["stalled_us"]] + counters[:, AT["lone_us"]]
    short_us, steady_us = np.maximum(pause_us - apart_us, 0), counters[:, SPAN["steady_phases_us"]].sum(axis=1)
    host_us = np.maximum(counters[:, _STEADY + codes.HOST] - counters[:, AT["stalled_us"]], 0)
    known = _with_the_unsampled(known, short_us)
    # Bounded by its share of all samples, a kind cannot swallow a pause that has begun since they were taken.
    moved = np.minimum(known[:, 0] * host_us[:, None], known[:, 1] * steady_us[:, None])
    moved_us = (moved * np.minimum(1, ratio(short_us, moved.sum(axis=1)))[:, None]).astype(np.int64)
    input_us, rest_us = moved_us[:, 0], pause_us - moved_us.sum(axis=1)

    counters = counters.copy()
    for first in (_PHASES, _STEADY):
        counters[:, first + codes.HOST] -= moved_us.sum(axis=1)
        counters[:, [first + phase for phase in _MOVED if phase is not None]] += moved_us[:, :-1]
    counters[:, _LOST + causes.PAUSE] = rest_us
    counters[:, _LOST + causes.INPUT] += input_us
    counters[:, _EVENTS + causes.INPUT] += counters[:, _EVENTS + causes.PAUSE] * (input_us > 0)
    # The job loses about what its worst rank does, to each kind.
    worst_us, lead_us = np.append(moved_us.max(axis=0), rest_us.max()), counters[:, _LEAD + causes.PAUSE].copy()
    portions = worst_us / max(1, worst_us.sum()) if worst_us.any() else (0, 0, 0, 1)
    counters[:, _LEAD + causes.INPUT] += (lead_us * portions[0]).astype(np.int64)
    counters[:, _LEAD + causes.PAUSE] = lead_us * portions[-1]
    return counters


def _with_the_unsampled(known: Floats, short_us: Ints) -> Floats:
    """A rank that has not been sampled yet goes by one that has, and that pauses for about as long."""
    unsampled = np.isnan(known[:, 0, 0])
    sampled = np.flatnonzero(~unsampled)
    sampled = sampled[np.argsort(short_us[sampled])]
    like = sampled[np.searchsorted(short_us[sampled], short_us / _ALIKE).clip(max=len(sampled) - 1)]
    alike = (short_us[like] <= _ALIKE * short_us) & (short_us <= _ALIKE * short_us[like])
    return np.where(unsampled[:, None, None], known[like] * alike[:, None, None], known)
