"""The run from start to end, for charts: readings at evenly spread moments, and what happened between them."""

from __future__ import annotations

import copy
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Raw, Struct, field, msgpack

from ..wire.samples import Volume
from . import pause_kinds
from .arrays import Floats, Ints
from .periods import sampled_parts
from .scale import beat_s
from .snapshot import Snapshot
from .state import CACHE_VERSION, values_of
from .tally import NAMES, SPAN, Parts, parts_in
from .throughput import readers
from .totals import Table

_CELLS = 256 * 1024  # ranks times moments
_FEWEST, _MOST = 32, 480  # moments
_LEAST_PAUSE_US = 800_000  # short of a second, as ticks are not punctual
_STEPS_AROUND = 50  # a batch is counted before its step, so what a step holds is a mean over this many to either side
_NEEDED = ("phases_us.", "steady_phases_us.", "lost_us.", "peer_us", "stalled_us", "lone_us", "idle_us", "copy_us")


class _Reading(NamedTuple):
    at_us: int
    counters: Table = Table()
    volume: tuple[int, ...] = (0, 0)  # samples and tokens
    # The rest is the lowest rank's.
    steps: int = 0
    batches: int = 0  # until it makes a step
    total_us: int = 0
    step_times_us: tuple[int, ...] = ()


class _Counts(Struct, gc=False):
    steps: int = 0
    batches: int = 0
    volume: Volume | None = None


class Outline(Struct):
    """The few fields of a summary that make a reading. Those of a large job are read ten times as fast as all."""

    cache: int
    at_us: int
    attempt: int = 0
    nodes: dict[str, Raw] = {}
    ranks: dict[int, _Counts] = {}
    counters: Table = field(default_factory=Table)
    current: Raw = field(default_factory=Raw)  # of the cache
    step_times_us: list[int] = []


class Slices(NamedTuple):
    """The run, cut at its readings. What is not known is NaN."""

    edges_us: list[int]  # one more than there are slices
    parts_us: Ints  # by slice, rank and part
    steps: Ints  # the count at each edge
    step_us: Floats  # the mean
    samples_per_s: Floats
    tokens_per_s: Floats


def moments(ranks: int) -> int:
    """How many readings are worth keeping."""
    return min(_MOST, max(_FEWEST, _CELLS // max(1, ranks)))


class TimeSeries:
    """It stays bounded: when it is full, every second reading goes, and they come half as often."""

    def __init__(self) -> None:
        self.pause_us = _LEAST_PAUSE_US  # after a reading, until the next is worth taking
        self._readings: list[_Reading] = []
        self._view = (0, 0)

    def note(self, snapshot: Snapshot) -> bool:
        """Whether it had anything new."""
        if _view(snapshot) > self._view:
            self._readings, self._view, self.pause_us = [], _view(snapshot), _LEAST_PAUSE_US
        if _view(snapshot) < self._view or (self._readings and snapshot.at_us <= self._readings[-1].at_us):
            return False
        self._readings.append(_read(snapshot))
        if len(snapshot.nodes) > 1:  # a slice must have a tick of each, and a beat
            self.pause_us = max(self.pause_us, _LEAST_PAUSE_US + 1_000_000 * beat_s(len(snapshot.ranks)))
        if len(self._readings) > moments(len(snapshot.ranks)):
            self._readings = self._readings[::-2][::-1]
            self.pause_us = (snapshot.at_us - self._readings[0].at_us) // len(self._readings)
        return True

    def note_outline(self, outline: Outline, final: Snapshot) -> None:
        """In order of time, for a run that has ended in `final`."""
        is_new = not self._readings or outline.at_us > self._readings[-1].at_us
        if (outline.attempt, len(outline.nodes)) != _view(final) or not (is_new and outline.ranks):
            return
        has_cache = outline.cache == CACHE_VERSION and len(outline.current)
        table = msgpack.decode(outline.current, type=Table) if has_cache else outline.counters
        lowest, ranks = outline.ranks[number := min(outline.ranks)], outline.ranks
        own = [ranks[rank.number].volume for rank in readers(final) if rank.number in ranks and not final.unseen]
        total_us = int(values_of(table, [number], NAMES[SPAN["phases_us"]]).sum())
        counts = (lowest.steps, 0 if lowest.steps else lowest.batches, total_us, tuple(outline.step_times_us))
        self._readings.append(_Reading(outline.at_us, _needed(table), _volume(own), *counts))
        self._view = _view(final)

    def copy(self) -> TimeSeries:
        """For another thread to read, while this one goes on."""
        other = copy.copy(self)
        other._readings = list(self._readings)
        return other

    def slices(self, final: Snapshot) -> Slices:
        between = [reading for reading in self._readings if final.first_us < reading.at_us < final.at_us]
        last = _read(final)
        readings = [_Reading(final.first_us), *between * (_view(final) == self._view), last]
        steps = np.maximum.accumulate([reading.steps if last.steps else reading.batches for reading in readings])
        step_us = _step_times_us(readings, steps)
        samples, tokens = (_per_step(steps, [reading.volume[at] for reading in readings]) for at in (0, 1))
        edges_us = [reading.at_us for reading in readings]
        return Slices(
            edges_us, _parts_us(readings, final), steps, step_us, samples / step_us * 1e6, tokens / step_us * 1e6
        )


def _view(snapshot: Snapshot) -> tuple[int, int]:
    """Readings compare only within one. A view of fewer nodes counts waits for the others as comm."""
    return snapshot.attempt, len(snapshot.nodes)


def _read(snapshot: Snapshot) -> _Reading:
    if not snapshot.ranks:
        return _Reading(snapshot.at_us)
    lowest, table = snapshot.ranks[min(snapshot.ranks)], snapshot.counters
    return _Reading(
        snapshot.at_us,
        _needed(table),
        _volume([rank.life.volume for rank in readers(snapshot) if not snapshot.unseen]),
        lowest.steps if lowest.batches is None else 0,
        lowest.batches or 0,
        snapshot.whole.parts[lowest.number].total,
        tuple(snapshot.step_times_us),
    )


def _needed(table: Table) -> Table:
    return Table(table.keys, {name: column for name, column in table.columns.items() if name.startswith(_NEEDED)})


def _volume(every: list[Volume | None]) -> tuple[int, int]:
    return sum(volume.samples for volume in every if volume), sum(volume.tokens for volume in every if volume)


def _parts_us(readings: list[_Reading], final: Snapshot) -> Ints:
    """They add up to the totals, so they go by what was known in the end.

    Pauses are sorted by all the samples. Time in progress that was later taken back, as tear-down is, is left out.
    """
    numbers, shares = list(final.ranks), pause_kinds.shares(list(final.ranks.values()))
    parts_us = np.zeros((len(readings) - 1, len(numbers), len(Parts._fields)), np.int64)
    after = values_of(readings[-1].counters, numbers, NAMES)
    for at in reversed(range(len(parts_us))):
        before = np.minimum(values_of(readings[at].counters, numbers, NAMES), after)
        counters, after = pause_kinds.sort_pauses(after - before, shares), before
        parts_us[at] = (
            parts_in(counters) if final.job.can.time_phases else sampled_parts(counters[:, SPAN["phases_us"]])
        )
    return parts_us


def _step_times_us(readings: list[_Reading], steps: Ints) -> Floats:
    """Of the steps that ended in each slice. One in which none did has the figure of the step that outlasted it."""
    means_us, since = np.full(len(readings) - 1, np.nan), None
    for at, (before, after) in enumerate(pairwise(readings)):
        if not (count := steps[at + 1] - steps[at]):
            continue
        if count <= len(after.step_times_us) or (since is None and count <= 2 * len(after.step_times_us)):
            times_us = after.step_times_us[-count:]
            means_us[at if since is None else since : at], means_us[at] = times_us[0], np.mean(times_us)
        elif after.step_times_us:  # they are too many to be listed, so a step more or less does not show
            means_us[at] = (after.total_us - before.total_us) / count
        since = at + 1
    return np.where(means_us > 0, means_us, np.nan)


def _per_step(steps: Ints, counts: list[int]) -> Floats:
    """Samples or tokens, from the running count at each edge."""
    low, high = np.maximum(steps[:-1] - _STEPS_AROUND, 0), np.minimum(steps[1:] + _STEPS_AROUND, steps[-1])
    totals = np.where(steps > 0, counts, 0)
    each = (np.interp(high, steps, totals) - np.interp(low, steps, totals)) / np.maximum(high - low, 1)
    return np.where(each > 0, each, np.nan)
