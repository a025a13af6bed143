"""Small recordings for the tests to read, cut and damage."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from ddptop.recording.reader import Recording
from ddptop.recording.writer import Writer
from ddptop.wire.samples import JobFacts, RankTick, Span, Tick

NO_CAP = 1 << 40
PATIENCE_S = 120  # reached only when a test is about to fail


def at(second: int) -> int:
    return 1_790_000_000_000_000 + second * 1_000_000


def tick(second: int, node: str = "a", attempt: int = 0) -> Tick:
    rng = random.Random(second)
    spans = [Span(tuple(rng.randrange(1 << 20) for _ in range(8))) for _ in range(2)]
    job = JobFacts("job") if second % 30 == 0 else None
    return Tick(node, at(second), attempt, job, ranks=[RankTick(0, second, spans=spans)])


def ticks(seconds: Iterable[int]) -> list[Tick]:
    return [tick(second) for second in seconds]


def state(second: int, size: int = 40) -> bytes:
    return random.Random(second).randbytes(size)


def feed(writer: Writer, seconds: Iterable[int], attempt: int = 0, state_bytes: int = 40) -> None:
    """A summary ends each 30 ticks, and every third has incidents."""
    for second in seconds:
        writer.write(tick(second, attempt=attempt))
        if second % 30 == 29:
            incidents = b"incident %d" % second if second % 90 == 29 else b""
            writer.write_summary(attempt, at(second), state(second, state_bytes), incidents)
            assert writer.flush(PATIENCE_S)
    assert writer.flush(PATIENCE_S)


def record(folder: Path, seconds: Iterable[int], max_bytes: int = NO_CAP, **options: int) -> None:
    writer = Writer(folder, "a", max_bytes)
    feed(writer, seconds, **options)
    writer.close(PATIENCE_S)
    assert writer.problem is None


def read(folder: Path) -> list[Tick]:
    return list(Recording(folder).ticks(0, "a", 0))


def files(folder: Path, suffix: str = "") -> list[Path]:
    return sorted(path for path in folder.rglob(f"*{suffix}") if path.is_file())


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
