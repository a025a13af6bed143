"""Folds the hundreds of collectives in a step of a model-parallel job into one span for each group.

Each rank does that alone, by rules that give the same cuts on all ranks. A folded span keeps the length of each
stay, from which the transfers are found. For a group that lies within the node, that is done here too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from ..wire import codes
from ..wire.samples import Group, RankTick, Span, Sync

CUT_EVERY = 1024  # of a group's sequence numbers, in loops that have no other cut
AT_ONCE_US = 500  # between a launch and its wait, in a call that blocks


@dataclass
class Calls:
    """Some collectives of one group."""

    sync: Sync  # the last
    stays_us: list[int]
    nbytes: int = 0


class Stretch(NamedTuple):
    """Many spans in a row that end in collectives of folded groups, with no cut or pause among them."""

    own_us: tuple[int, ...]
    calls: list[Calls]
    entered: list[Sync]
    inferences: int
    total_us: int


class Folder:
    """For one rank. A step, a batch and any sync that is not folded are the cuts."""

    def __init__(self) -> None:
        self.entered: dict[int, Sync] = {}  # the latest of each group that is folded
        self.dense: set[int] = set()
        self._counts: Counter[int] = Counter()
        self._runs: dict[int, Calls] = {}  # since the last cut
        self._own: list[tuple[int, ...]] = []  # the durations that are held back
        self._flags = self._inferences = 0

    def take(self, span: Span) -> list[Span]:
        """The spans that this one completes."""
        us, steps, batches, sync, loader, _, _, flags, _, _, inferences = span
        if sync is None and not (steps or batches or loader >= 0 or flags & codes.MERGED):
            return [*self._own_span(), span]  # a pause keeps its place, but is no cut, as the other ranks have none
        if sync is None or sync.op not in codes.FOLDED_OPS or steps or batches or loader >= 0 or flags & codes.MERGED:
            return [*self.cut(), span]
        if sync.group not in self.dense:
            self._counts[sync.group] += not flags & codes.LAUNCH
            if self._counts[sync.group] >= codes.DENSE:
                self.dense.add(sync.group)
            return [*self._flush(), span]
        done = []
        if _is_pause(us):
            done = [*self._own_span(), Span(_own_time(us), flags=flags & codes.DISTURBED)]
            us = (0,) * codes.BLOCKED + us[codes.BLOCKED : codes.GC]
        self._flags |= flags & codes.DISTURBED
        self._inferences += inferences
        if sync.seq > self.entered.setdefault(sync.group, sync).seq:
            self.entered[sync.group] = sync
        if flags & codes.LAUNCH:
            self._own.append(us)
            return done
        self._own.append(_own_time(us))
        run = self._runs.get(sync.group) or self._runs.setdefault(sync.group, Calls(sync, []))
        run.sync = sync
        run.nbytes += sync.nbytes
        run.stays_us.append(us[codes.BLOCKED] if len(us) > codes.BLOCKED else 0)
        return done if sync.seq % CUT_EVERY else done + self._flush()

    def take_stretch(self, stretch: Stretch) -> None:
        """As `take` would each of its spans."""
        self._own.append(stretch.own_us)
        self._inferences += stretch.inferences
        for sync in stretch.entered:
            self.entered[sync.group] = max(self.entered.get(sync.group, sync), sync, key=lambda each: each.seq)
        for calls in stretch.calls:
            run = self._runs.setdefault(calls.sync.group, Calls(calls.sync, []))
            run.sync, run.nbytes = calls.sync, run.nbytes + calls.nbytes
            run.stays_us += calls.stays_us

    def cut(self) -> list[Span]:
        self._counts.clear()
        return self._flush()

    def with_held_time(self, us: tuple[int, ...]) -> tuple[int, ...]:
        blocked = (0,) * codes.BLOCKED + (sum(sum(run.stays_us) for run in self._runs.values()),)
        return _added([us, blocked, *self._own]) if self._own or self._runs else us

    def _own_span(self) -> list[Span]:
        own, inferences, self._own, self._inferences = self._own, self._inferences, [], 0
        return [Span(_added(own), flags=self._flags | codes.FOLDED, inferences=inferences)] if own else []

    def _flush(self) -> list[Span]:
        """The busiest group comes first, as it is the one that a late rank holds up first."""
        if not self._own and not self._runs:
            return []
        spans = self._own_span()
        for run in sorted(self._runs.values(), key=lambda run: -len(run.stays_us)):
            us, sync = (0,) * codes.BLOCKED + (sum(run.stays_us),), run.sync._replace(nbytes=run.nbytes)
            flags, stays_us, inferences = self._flags | codes.FOLDED, tuple(run.stays_us), 0
            if len(spans) == 1 and spans[0].sync is None and not any(spans[0].us[codes.BLOCKED : codes.GC]):
                us, inferences = _added([spans[0].us, us]), spans.pop().inferences
            spans.append(
                Span(us, sync=sync, flags=flags, calls=len(stays_us), stays_us=stays_us, inferences=inferences)
            )
        self._runs, self._flags = {}, 0
        return spans


def settle_within_node(ranks: list[RankTick], groups: Iterable[Group]) -> None:
    """Where all of a group's ranks have a folded span in this tick, leave in each only the sum of the transfers."""
    found: defaultdict[tuple[int, int, int], list[tuple[list[Span], int]]] = defaultdict(list)
    for rank in ranks:
        for at, span in enumerate(rank.spans):
            if span.sync and span.stays_us:
                found[span.sync.group, span.sync.seq, span.calls].append((rank.spans, at))
    wanted = {group for group, _, _ in found}
    sizes = {
        key: len(group.members) for key, group in {group.key: group for group in groups if group.key in wanted}.items()
    }
    for (group, _, _), places in found.items():
        if len(places) == sizes.get(group):
            transfers_us = (sum(map(min, zip(*[spans[at].stays_us for spans, at in places], strict=True))),)
            for spans, at in places:
                spans[at] = spans[at]._replace(stays_us=transfers_us)


def _is_pause(us: tuple[int, ...]) -> bool:
    return bool(us) and (us[codes.HOST] > codes.PAUSE_FLOOR_US or any(us[codes.GC : codes.COMPILE + 1]))


def _own_time(us: tuple[int, ...]) -> tuple[int, ...]:
    return (*us[: codes.BLOCKED], 0, *us[codes.GC :]) if len(us) > codes.GC else us[: codes.BLOCKED]


def _added(durations: list[tuple[int, ...]]) -> tuple[int, ...]:
    us = list(map(sum, zip_longest(*durations, fillvalue=0)))
    while len(us) > 1 and not us[-1]:
        us.pop()
    return tuple(us)
