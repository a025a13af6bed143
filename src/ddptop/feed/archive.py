"""Ticks that can be read again from any moment: a recording's, or those made from traces."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Protocol

from msgspec import Struct

from ..job.model import Model
from ..job.time_series import Outline
from ..wire.samples import Tick

FOREVER_US = 1 << 62


class IncidentTime(Struct, frozen=True, order=True):
    """When an incident was: all that a timeline needs of it."""

    at_us: int
    for_us: int


class Feed(Protocol):
    """A model, and the ticks that follow it."""

    @property
    def model(self) -> Model: ...

    def next_us(self) -> int | None:
        """The time of the next tick. None at the end, until the archive grows."""

    def step(self) -> None:
        """Have the model take that tick, or a digest that stands for it."""

    def use_ticks(self) -> None:
        """From here on, no digests: each span is wanted."""

    def pop(self) -> Tick:
        """After `use_ticks`: that tick, which the caller must apply to the model."""


class Archive(ABC):
    @property
    def notices(self) -> list[str]:
        return []

    @abstractmethod
    def bounds(self) -> tuple[int, int] | None: ...

    @abstractmethod
    def feed_before(self, at_us: int, with_incidents: bool = True) -> Feed:
        """Its model stands at `at_us` or earlier, or as early as any does."""

    def outline_before(self, at_us: int) -> Outline | None:
        """Of the latest summary by then, if there is one on disk that is not of format 1."""
        return None

    def whole_from_us(self) -> int:
        """Ticks up to this time have been thinned away, and only summaries tell of them."""
        return 0

    def incident_times(self) -> list[IncidentTime]:
        return []

    def is_abandoned(self, age_us: int) -> bool:
        """Whether no more ticks will come, given how old the last one seems."""
        return False

    def successor(self) -> Archive | None:
        """What to follow instead, once a node has joined or the job has restarted."""
        return None


class PlainFeed:
    """Over ticks that are in order of time."""

    def __init__(self, model: Model, ticks_after: Callable[[int], Iterator[Tick]]) -> None:
        self.model = model
        self._ticks_after = ticks_after
        self._ticks: Iterator[Tick] = iter(())
        self._next: Tick | None = None

    def next_us(self) -> int | None:
        self._next = self._next or next(self._ticks, None)
        if self._next is None:
            self._ticks = self._ticks_after(self.model.state.at_us)
            self._next = next(self._ticks, None)
        return self._next.at_us if self._next else None

    def step(self) -> None:
        self.model.apply(self.pop())

    def use_ticks(self) -> None:
        pass

    def pop(self) -> Tick:
        tick, self._next = self._next, None
        assert tick is not None
        return tick


class Imported(Archive):
    """Ticks held in memory."""

    def __init__(self, ticks: list[Tick]) -> None:
        self._ticks = ticks

    def bounds(self) -> tuple[int, int] | None:
        return (self._ticks[0].at_us, self._ticks[-1].at_us) if self._ticks else None

    def feed_before(self, at_us: int, with_incidents: bool = True) -> Feed:
        return PlainFeed(Model(), self._after)

    def _after(self, after_us: int) -> Iterator[Tick]:
        return iter(self._ticks[bisect_right(self._ticks, after_us, key=lambda tick: tick.at_us) :])
