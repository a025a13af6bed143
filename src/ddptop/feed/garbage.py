"""Keeps Python's garbage collector away from a large job's millions of objects, where it would pause for a second."""

import gc
import time
import weakref

from ..job.scale import beat_s
from ..job.snapshot import Rank, Snapshot

_FULL_EVERY_S = 1800
_due = [time.monotonic() + _FULL_EVERY_S]
_left: list[list[Rank]] = []  # by snapshots that are gone


def spare_garbage_collection(latest: Snapshot) -> None:
    """The model makes no cycles, so its objects are freed all the same. A rare full collection finds other cycles."""
    if beat_s(len(latest.ranks)) == 1:
        return
    if time.monotonic() > _due[0]:
        _due[0] = time.monotonic() + _FULL_EVERY_S
        gc.unfreeze()
        gc.collect()
    gc.freeze()
    weakref.finalize(latest, _left.append, list(latest.ranks.values())).atexit = False
    while _left:
        ranks = _left.pop()
        while ranks:  # one at a time, so that other threads get the GIL
            ranks.pop()
