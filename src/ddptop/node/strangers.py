"""A process with the probe that is not yet known to be a rank of this job, or of another in the same sweep."""

import os
import time

from ..wire import codes, procfs, ring
from ..wire.debug import dropped

_STEPS_ALONE = 3  # without a process group, after which it is not going to join one
_ALONE_NS = 5_000_000_000  # the same for one that trains nothing
_ARRIVAL_NS = 5_000_000_000  # that the ranks of one group are given to reach their rendezvous


class Stranger:
    """It reads no record, so that whichever collector takes the process finds them all."""

    def __init__(self, pid: int, folder: str) -> None:
        self.pid = pid
        self.rendezvous: str | None = None  # that it has entered
        self.group_size: int | None = None  # once it has joined
        self._arrived_ns = 0
        self.has_worked = self.is_damaged = self._is_gone = False
        self._path = os.path.join(folder, f"{pid}{ring.RANK.suffix}")

    @property
    def family(self) -> str:
        return self.rendezvous or f"pid {self.pid}"

    @property
    def is_settled(self) -> bool:
        return self.rendezvous is not None or self.has_worked or self._is_gone

    @property
    def awaits_others(self) -> bool:
        """Whether it came to its rendezvous long ago, or has ended since."""
        return self._is_gone or time.monotonic_ns() - self._arrived_ns > _ARRIVAL_NS

    def look(self) -> None:
        self._is_gone = not procfs.is_alive(self.pid)
        try:
            reader = ring.RingReader(self._path, ring.RANK)
            try:
                facts, slot = reader.news(ring.FACTS), reader.slot()
            finally:
                reader.close()
        except (OSError, ring.DamagedRing):
            dropped()
            self.is_damaged = self._is_gone = True
            return
        if isinstance(facts, dict) and isinstance(family := facts.get("family"), str):
            self.rendezvous, self._arrived_ns = family, self._arrived_ns or time.monotonic_ns()
            self.group_size = size if facts.get("joined") and isinstance(size := facts.get("world_size"), int) else None
        if slot is not None and (began_ns := slot[ring.BEGAN_NS - 1]):
            steps, batches = slot[ring.STEPS - 1 : ring.BATCHES]
            computes = slot[ring.TOTALS_NS - 1 + codes.FORWARD] > 0
            is_alone_for_long = computes and batches > _STEPS_ALONE and time.monotonic_ns() - began_ns > _ALONE_NS
            self.has_worked |= steps >= _STEPS_ALONE or is_alone_for_long or (computes and self._is_gone)
