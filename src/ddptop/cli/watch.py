"""Waiting on a live job from the command line."""

from __future__ import annotations

from ..collect.protocol import Request
from ..timeline.live import Live


def until_telling(live: Live) -> None:
    """Watch for just as long as a verdict needs."""
    live.wait_for_tick(3)


def inject(live: Live) -> None:
    live.send(Request("inject"))
