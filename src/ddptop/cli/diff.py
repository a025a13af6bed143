"""`ddptop diff`."""

from __future__ import annotations

import argparse
import sys

from ..findings.diagnose import diagnose
from ..playback.cursor import Cursor
from ..present import diff
from ..present.report import dumps
from ..wire.errors import UserError
from .targets import open_archive


def run(options: argparse.Namespace) -> int:
    result = diff.compare(_read(options.before), _read(options.after))
    print(dumps(result) if options.json else diff.as_text(result))
    return 0


def _read(path: str) -> diff.Run:
    cursor = Cursor(open_archive([path]))
    cursor.seek_step(diff.WARM_STEPS)
    first_us, moments = cursor.at_us, []
    cursor.seek_end()
    final = diagnose(cursor.snapshot())
    if not final.snapshot.whole.wall_us:
        raise UserError(f"{path} holds no training time, so there is nothing to compare. `ddptop report` says why.")
    for block in range(diff.BLOCKS + 1):
        cursor.seek(first_us + (final.snapshot.at_us - first_us) * block // diff.BLOCKS)
        moment = cursor.model.snapshot()
        # Once the steps are done, the time that follows is tear-down.
        moments.append(moment if moment.steps < final.snapshot.steps else final.snapshot)
    for notice in cursor.archive.notices:
        print(f"ddptop: {notice}", file=sys.stderr)
    return diff.Run(final, moments)
