"""`ddptop attach`."""

from __future__ import annotations

import argparse
from typing import Any

from ..timeline.timeline import Timeline
from . import screen
from .targets import open_live
from .terminal import is_interactive
from .watch import inject, until_telling


def run(options: argparse.Namespace) -> int:
    live: Any = open_live(options.job, True, options.hosts, options.via)
    if options.inject:
        inject(live)
    if options.once or not is_interactive():
        until_telling(live)
        screen.print_frame(Timeline(live))
    else:
        screen.show(Timeline(live))
    return 0
