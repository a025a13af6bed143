"""What the probe adds to a collective and to a new DataLoader iterator, and whether `job.overhead` knows it.

    python benchmarks/hooks.py [KIND...]

`fsdp2` and `nccl_all_reduce` need the CUDA environment and the stand-in GPU. `make bench` runs them that way.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from figures import verdict
from jobs import DDPTOP, read_report

JOB = str(Path(__file__).with_name("hooks_job.py"))
LAUNCHES = 5
CALLS = 200  # as in the job


class Launch(NamedTuple):
    paced: float  # the usual call, as a multiple of the pace
    pace_us: float
    reported: float = 0  # job.overhead


def launch(kind: str, probed: bool) -> Launch:
    with tempfile.TemporaryDirectory() as folder:
        result, recording = Path(folder, "result.json"), Path(folder, "recording")
        under = [*DDPTOP, "run", "--no-tui", "--out", str(recording), "--"] * probed
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "DDPTOP_RUNTIME_DIR": f"{folder}/runtime"}
        subprocess.run(
            [*under, sys.executable, JOB, kind, str(result)], env=environment, capture_output=True, check=True
        )
        reported = read_report(recording)["job"]["overhead"] if probed else 0
        return Launch(**json.loads(result.read_text()), reported=reported)


def measure(kind: str) -> bool:
    """The machine's speed drifts, so each launch is set against the bare one just before it."""
    pairs = [(launch(kind, False), launch(kind, True)) for _ in range(3 if kind == "fsdp2" else LAUNCHES)]
    added = [(probed.paced - bare.paced) * bare.pace_us for bare, probed in pairs]
    bare_us, added_us = median(bare.paced * bare.pace_us for bare, _ in pairs), median(added)
    ratio = median(probed.paced / bare.paced for bare, probed in pairs)
    reported = median(probed.reported for _, probed in pairs)
    print(f"\n{kind}: {bare_us:,.0f} µs bare, {added_us:+,.1f} µs, by launch {[round(each) for each in added]}")
    period_us = median(each.pace_us * (each.paced + 1) for _, each in pairs) + 200 * CALLS * (kind == "all_reduce")
    share = added_us / period_us
    print(f"ddptop's share of the time: {share:.1%} measured, {reported:.1%} in the report")
    if kind.endswith("all_reduce"):
        print(f"Each call: {bare_us / CALLS:.1f} µs bare, {added_us / CALLS:+.1f} µs")
        return verdict("Beside the bare call", ratio, 1.3, "times")
    if kind.startswith("loaders"):
        return verdict("Added to an iterator and its two batches", added_us / 1000, 0.3, "ms")
    return verdict("Added to the host's step", 100 * (ratio - 1), 3, "%")


if __name__ == "__main__":
    met = [measure(kind) for kind in sys.argv[1:] or ["all_reduce", "dtensor", "loaders-24", "loaders-128"]]
    sys.exit(0 if all(met) else 1)
