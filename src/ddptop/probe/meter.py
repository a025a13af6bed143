"""Measures the probe's own time in one step of every few: on a core, so that a crowded host does not add to it."""

from __future__ import annotations

from time import monotonic_ns

_FIRST = 3
_EVERY, _YOUNG = (7, 63), 250  # steps: at first and from then on. Neither keeps time with the probe's other rare steps.
_ENOUGH_NS = 10_000_000


class _Meter:
    __slots__ = ("_of_ns", "_since_ns", "on", "own_ns")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.on = False
        self.own_ns = self._of_ns = self._since_ns = 0  # each hook adds to the first while it is on

    def start(self) -> None:
        """A job that never calls a model is measured all the time."""
        self.on, self._since_ns = True, monotonic_ns()

    def turn(self, step: int) -> None:
        """As a call of the model begins."""
        if (step % _EVERY[step > _YOUNG] == _FIRST) is not self.on:
            self._of_ns += (monotonic_ns() - self._since_ns) * self.on
            if step < _FIRST:  # start-up is no part of it
                self.own_ns = self._of_ns = 0
            self.on, self._since_ns = not self.on, monotonic_ns()

    def share(self) -> float | None:
        of_ns = self._of_ns + (monotonic_ns() - self._since_ns) * self.on
        return min(1.0, self.own_ns / of_ns) if of_ns > _ENOUGH_NS else None


meter = _Meter()
