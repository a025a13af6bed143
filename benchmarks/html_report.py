"""The HTML report of a day of 1,024 ranks: its size, and how long it takes to export and to open in Chromium.
And what `report.html` adds to the exit of `ddptop run`.

Folding such a day would take hours, so it is stretched. The last 40 s are generated ticks of every node, merged by
the real model. The rest is summaries, as a thinned recording has them: that model's state, with each rank's counters
grown at their rate in those 40 s. Each phase varies by 30% from one summary to the next, and there are 2,000 stalls.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from browser import chromium, open_page
from figures import cpu_s, verdict
from generated_job import RANKS_PER_NODE, STALLED_AT, START_US, GeneratedNode
from jobs import DDPTOP
from msgspec.structs import replace

from ddptop.export.html.from_recording import course_of
from ddptop.export.html.page import page
from ddptop.feed.cursor import Cursor
from ddptop.feed.opening import open_recording
from ddptop.feed.recorder.recorder import Recorder
from ddptop.findings.diagnose import diagnose
from ddptop.job.incidents import KEPT
from ddptop.job.model import Model
from ddptop.job.state import table_of, values_of
from ddptop.job.tally import NAMES, SPAN
from ddptop.job.totals import Incident
from ddptop.recording.codec import pack
from ddptop.recording.layout import ALL_NODES
from ddptop.recording.writer import Writer
from ddptop.wire.samples import Stack

DAY_S = 86_400
FOLDED_S = 40
SUMMARIES = 288
EXITS = 9
_JOB = """
import os, time, torch
for batch in torch.utils.data.DataLoader(range(40)):
    time.sleep(0.05)
print(time.time(), flush=True)
os._exit(0)
"""
_RUN = "import runpy, ddptop.cli.last_report as last; {}; runpy.run_module('ddptop', run_name='__main__')"
_DRAWN = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"


def generate(folder: Path, ranks: int) -> None:
    nodes = ranks // RANKS_PER_NODE
    for index in range(nodes):
        node = GeneratedNode(index, nodes, ranks * 3 // 4 + 5, mesh=True)
        recorder = Recorder(writer := Writer(folder, node.name, max_bytes=1 << 40), Model())
        for tick in node.ticks(FOLDED_S, START_US + (DAY_S - FOLDED_S) * 1_000_000):
            recorder.take(tick)
        writer.close(60)
    (cursor := Cursor(open_recording(folder))).seek_end()
    last, rng = cursor._feed.merge.checkpoint(), np.random.default_rng(0)
    numbers, every_us = list(last.state.ranks), (last.state.at_us - START_US) // SUMMARIES
    growth = values_of(last.state.current, numbers, NAMES) * (every_us / 1e6 / FOLDED_S)
    counters, writer = np.zeros_like(growth), Writer(folder, ALL_NODES, max_bytes=1 << 40)
    for count in range(1, SUMMARIES + 1):
        noisy = growth.copy()
        noisy[:, SPAN["phases_us"]] *= rng.uniform(0.7, 1.3, noisy[:, SPAN["phases_us"]].shape)
        counters += noisy
        table, at_us = table_of(numbers, NAMES, counters), last.state.at_us - (SUMMARIES - count) * every_us
        steps = 2 * (at_us - START_US) // 1_000_000
        stalls = [
            Incident(at_us - int(rng.integers(every_us)), 3_000_000, steps, "data", rank, 0, 0, STALLED_AT, [stack])
            for rank in rng.integers(ranks, size=KEPT * count // SUMMARIES - KEPT * (count - 1) // SUMMARIES).tolist()
            for stack in [Stack(rank, [STALLED_AT], 0)]
        ]
        state = replace(
            last.state,
            first_us=START_US,
            at_us=at_us,
            ranks={
                number: replace(rank, steps=steps, batches=steps, began_us=START_US)
                for number, rank in last.state.ranks.items()
            },
            incidents=KEPT * count // SUMMARIES,
            **dict.fromkeys(("counters", "current", "settled"), table),
        )
        writer.write_summary(0, at_us, pack(replace(last, state=state)), pack(stalls))
        writer.flush(60)
    writer.close(60)


def exit_s(folder: str, with_page: bool) -> float:
    """From a real job's last line to the end of `ddptop run`."""
    launcher = [sys.executable, "-c", _RUN.format("pass" if with_page else "last.LastReport.begin = lambda *_: None")]
    command = [*launcher, "run", "--", sys.executable, "-c", _JOB]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert ("to share it" in done.stderr) == with_page, done.stderr
    return time.time() - float(done.stdout)


def filling_s(folder: Path) -> float:
    """The processor time that is left for the exit, by when the launcher has the readings."""
    (cursor := Cursor(archive := open_recording(folder))).seek_end()
    diagnosis = diagnose(cursor.snapshot())
    course, began = course_of(archive, diagnosis.snapshot), time.process_time()
    page(diagnosis, course)
    return time.process_time() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="?", type=int, default=1024)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the recording and the page here, and reuse it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve() / f"{options.ranks}-ranks"
        if not folder.exists():
            generate(draft := folder.with_name(f"{folder.name}.{time.time_ns()}"), options.ranks)
            draft.rename(folder)
        began, path = cpu_s(psutil.Process()), folder.with_suffix(".html")
        subprocess.run([*DDPTOP, "export", folder, "--format", "html", "-o", path], check=True)
        quick = verdict("Processor time for the export", cpu_s(psutil.Process()) - began, 10, "s")
        print(f"Filling the page from readings takes {filling_s(folder):.2f} s of it.")
        pairs = [(exit_s(scratch, False), exit_s(scratch, True)) for _ in range(EXITS)]
        without_s, with_s = map(median, zip(*pairs, strict=True))
        print(f"A run of one rank exits {with_s:.2f} s after its job, and {without_s:.2f} s without the page.")
        opening_s = []
        with chromium() as browser:
            for _ in range(5):
                tab = open_page(browser, path)
                opening_s.append(tab.evaluate(_DRAWN) / 1000)
                assert tab.locator("#map canvas").count() == 1 and not tab.troubles, tab.troubles
                tab.close()
        met = verdict("Size", path.stat().st_size / 1e6, 5, "MB")
        what = f"From opening to the first frame with all charts (slowest of 5: {max(opening_s):.2f} s)"
        return 0 if verdict(what, median(opening_s), 2, "s") and met and quick else 1


if __name__ == "__main__":
    sys.exit(main())
