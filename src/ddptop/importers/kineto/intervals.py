"""Arithmetic on stretches of time, in microseconds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Track(NamedTuple):
    """Sorted intervals that do not overlap, each with a small integer."""

    starts: Floats
    ends: Floats
    values: Ints

    @property
    def length_us(self) -> float:
        return float((self.ends - self.starts).sum())

    def where(self, mask: Mask) -> Track:
        return Track(self.starts[mask], self.ends[mask], self.values[mask])

    def valued(self, value: int) -> Track:
        return Track(self.starts, self.ends, np.full(len(self.starts), value))

    def at(self, times: Floats, default: int = -1) -> Ints:
        """The value at each time. A time that is NaN gets the default."""
        if not len(self.starts):
            return np.full(len(times), default)
        index = np.searchsorted(self.starts, times, "right") - 1
        return np.where((index >= 0) & (times < self.ends[index]), self.values[index], default)

    def covered_before(self, times: Floats) -> Floats:
        if not len(self.starts):
            return np.zeros(len(times))
        totals = np.cumsum(self.ends - self.starts)
        index = np.searchsorted(self.starts, times, "right") - 1
        return np.where(index >= 0, totals[index] - np.maximum(self.ends[index] - times, 0), 0.0)

    def covered_within(self, starts: Floats, ends: Floats) -> Floats:
        return self.covered_before(ends) - self.covered_before(starts)

    def gaps(self) -> Track:
        return Track(self.ends[:-1], self.starts[1:], self.values[1:])


def union(starts: Floats, ends: Floats, value: int = 0, bridge_us: float = 0.0) -> Track:
    """The time that any of the intervals covers, with gaps of up to `bridge_us` filled in."""
    if not len(starts):
        return Track(starts, ends, np.zeros(0, np.int64))
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    breaks = starts[1:] > reach[:-1] + bridge_us
    firsts = starts[np.append(True, breaks)]
    return Track(firsts, reach[np.append(breaks, True)], np.full(len(firsts), value))


def outermost(starts: Floats, ends: Floats, values: Ints) -> Track:
    """The intervals that begin inside no other."""
    order = np.lexsort((-ends, starts))
    track = Track(starts[order], ends[order], values[order])
    reach = np.append(-np.inf, np.maximum.accumulate(track.ends))[:-1]
    return track.where(track.starts >= reach)


def innermost(starts: Floats, ends: Floats, values: Ints) -> Track:
    """At each moment, the value of the interval that began last and has not ended."""
    edges = np.unique(np.concatenate([starts, ends]))
    painted = np.full(max(len(edges) - 1, 0), -1)
    order = np.lexsort((-ends, starts))
    firsts, lasts = np.searchsorted(edges, starts[order]), np.searchsorted(edges, ends[order])
    for first, last, value in zip(firsts.tolist(), lasts.tolist(), values[order].tolist(), strict=True):
        painted[first:last] = value
    return Track(edges[:-1], edges[1:], painted).where(painted >= 0)


def overlay(layers: Sequence[Track], start: float, end: float, default: int) -> Track:
    """A partition of `start` to `end`, in which later layers hide earlier ones."""
    points = np.concatenate([[start, end], *(side for layer in layers for side in layer[:2])])
    edges = np.unique(np.clip(points, start, end))
    values = np.full(len(edges) - 1, default)
    for layer in layers:
        if len(layer.starts):
            found = layer.at(edges[:-1])
            values = np.where(found >= 0, found, values)
    changes = np.flatnonzero(np.diff(values, prepend=-2))
    edges = np.append(edges[changes], edges[-1])
    return Track(edges[:-1], edges[1:], values[changes])


def self_times(starts: Floats, ends: Floats) -> Floats:
    """Each interval's length less that of those nested in it. All are of one thread."""
    order = np.lexsort((-ends, starts))
    own = (ends - starts).tolist()
    stack: list[tuple[float, int]] = []
    for index, start, end in zip(order.tolist(), starts[order].tolist(), ends[order].tolist(), strict=True):
        while stack and stack[-1][0] <= start:
            stack.pop()
        if stack:
            end = min(end, stack[-1][0])
            own[stack[-1][1]] -= end - start
        stack.append((end, index))
    return np.array(own, np.float64).clip(min=0.0)
