"""Prints the figures in docs/recording.md."""

from __future__ import annotations

import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from generated_job import START_US, busy_ticks

from ddptop.recording import layout
from ddptop.recording.reader import Recording
from ddptop.recording.writer import Writer

SECONDS = 900
DAY_S = 86_400


def write(folder: Path) -> None:
    ticks = list(busy_ticks(SECONDS))
    before_s = time.process_time()
    writer = Writer(folder, "node1", 1 << 40)
    for second, tick in enumerate(ticks):
        writer.write(tick)
        if second % 30 == 29:
            writer.write_summary(0, tick.at_us, random.randbytes(4096), b"")
        writer.flush(60)
    writer.close(60)
    print(f"writer: {(time.process_time() - before_s) / SECONDS:.2%} of a core")
    for kind in (layout.TICKS, layout.STATES):
        size = sum(path.stat().st_size for path in folder.rglob(f"*.{kind}"))
        print(f"{kind}: {size * DAY_S / SECONDS / 1e6:.1f} MB a day")


def lengthen(folder: Path, days: int) -> None:
    """A seek lists every file but opens only those of its moment, so links can stand for earlier ones."""
    for kind, span_s in ((layout.TICKS, 300), (layout.STATES, 3600)):
        real = max(folder.rglob(f"*.{kind}"))
        for back_s in range(span_s, days * DAY_S, span_s):
            first_us = START_US - back_s * 1_000_000
            path = real.with_name(str(layout.Name(first_us, first_us + 1, f"{back_s:08x}", kind)))
            if not path.exists():
                os.link(real, path)


def open_and_seek_ms(folder: Path, at_us: int) -> float:
    before_s = time.perf_counter()
    recording = Recording(folder)
    attempt = recording.attempts()[-1]
    [node] = recording.nodes(attempt)
    recording.bounds(attempt, node)
    summary = recording.summary(attempt, node, at_us)
    assert summary
    next(tick for tick in recording.ticks(attempt, node, summary[0]) if tick.at_us >= at_us)
    return (time.perf_counter() - before_s) * 1000


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write(Path(name))
        for days in (1, 10):
            lengthen(Path(name), days)
            times_ms = [open_and_seek_ms(Path(name), START_US + s * 1_000_000) for s in range(40, 880, 23)]
            print(f"open and seek, {days} days: median {statistics.median(times_ms):.0f} ms")
