"""`ddptop diff`."""

import argparse

from ..feed.archive import Archive
from ..feed.cursor import Cursor
from ..findings.diagnose import diagnose
from ..job.training_steps import WARM_STEPS, HeardSteps
from ..present import periods, run_diff
from ..present.report_json import dumps
from ..wire.errors import UserError
from .targets import open_archive
from .terminal import say

# Of a long run's steps, each block gives this many seconds, and more if they hold too few.
_SAMPLE_US = 15_000_000
_SAMPLE_STEPS = 20


def run(options: argparse.Namespace) -> int:
    before, after = (read_run(open_archive([path]), path) for path in (options.before, options.after))
    for notice in (*before.notices, *after.notices):
        say(notice)
    result = run_diff.compare(before, after, options.fail_if_slower)
    print(dumps(result) if options.json else run_diff.as_text(result))
    if (gate := result["gate"]) is None:
        return 0
    if gate["failed"] is None:
        raise UserError("--fail-if-slower cannot decide, as a run has too few steps. Record 20 or more in each.")
    return int(gate["failed"])


def as_text(before: str, after: str) -> str:
    runs = [read_run(open_archive([path]), path) for path in (before, after)]
    notes = [f"Note: {notice}" for run in runs for notice in run.notices]
    return "\n".join([run_diff.as_text(run_diff.compare(runs[0], runs[1])), *notes])


def read_run(archive: Archive, path: str) -> run_diff.Run:
    cursor = Cursor(archive)
    cursor.seek_step(WARM_STEPS)
    first_us, moments = cursor.at_us, []
    cursor.seek_end()
    final = diagnose(cursor.snapshot())
    last = final.snapshot
    if not last.whole.wall_us:
        raise UserError(f"{path} holds no training time, so there is nothing to compare. `ddptop report` says why.")
    if began_us := periods.hang_began_us(final):  # a hang is not a slow step
        cursor.seek(began_us)
        last = earlier if (earlier := cursor.snapshot()).whole.wall_us and earlier.at_us > first_us else last
    steps = HeardSteps(by_batches=all(rank.batches is not None for rank in last.ranks.values()))
    edges_us = [first_us + (last.at_us - first_us) * block // run_diff.BLOCKS for block in range(run_diff.BLOCKS + 1)]
    for block, edge_us in enumerate(edges_us):
        if not block or cursor.at_us < edge_us:
            cursor.seek(edge_us)
        moment = cursor.model.snapshot()
        # Once the steps are done, the time that follows is tear-down.
        moments.append(moment if moment.steps < last.steps else last)
        if block < run_diff.BLOCKS and first_us >= archive.whole_from_us():  # thinned time has no steps
            _sample(cursor, steps, edges_us[block + 1])
    return run_diff.Run(final, moments, steps, archive.notices)


def _sample(cursor: Cursor, steps: HeardSteps, limit_us: int) -> None:
    cursor.use_ticks()
    steps.listen_to(cursor.model)
    until_us, enough = cursor.at_us + _SAMPLE_US, len(steps) + _SAMPLE_STEPS
    while cursor.at_us < limit_us and (cursor.at_us < until_us or len(steps) < enough) and cursor.step():
        pass
