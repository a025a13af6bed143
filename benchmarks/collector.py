"""The collector beside healthy jobs of 8 ranks, and how soon commands answer.

python benchmarks/collector.py [workers] [dense] [flood]
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from figures import cpu_s, peak_mb, verdict
from jobs import DDPTOP, RunningJob, read_report
from terminal import Terminal

HERE = Path(__file__).parent
RANKS = 8
SETTLE_S = 10
MEASURED_S = 40
SETTLED_S, SURVEY_S = 135, 120  # from when, and how often, a healthy job gets its rare burst of samples
TRIES = 7


class Cost(NamedTuple):
    job: RunningJob
    core_pct: float
    memory_mb: float
    overflowed: bool


def help_s() -> float:
    began = time.perf_counter()
    subprocess.run([*DDPTOP, "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def first_frame_s(pid: int) -> float:
    with Terminal([*DDPTOP, "attach", str(pid)]) as terminal:
        return terminal.seconds_until("ms/step")


@contextmanager
def beside(script: str, argument: str = "", settle_s: int = SETTLE_S, for_s: int = MEASURED_S) -> Iterator[Cost]:
    with tempfile.TemporaryDirectory() as folder:
        recording, command = Path(folder, "recording"), [sys.executable, str(HERE / script), argument or folder]
        with RunningJob("collector-benchmark", command, recording) as job:
            while "training" not in job.output:
                if not job.running:
                    raise job.error("the job did not start")
                time.sleep(0.5)
            time.sleep(settle_s)
            launcher = psutil.Process(job.pid)
            collector = next(each for each in launcher.children() if "collect" in each.cmdline())
            before = [cpu_s(collector), cpu_s(launcher)]
            time.sleep(for_s)
            own, its = (100 * (cpu_s(each) - s) / for_s for each, s in zip((collector, launcher), before, strict=True))
            report = read_report(recording)
            ranks, seconds = report["ranks"], report["ranks"][0]["seconds"]["total"]
            assert len(ranks) == RANKS, f"ddptop took {len(ranks)} of the {RANKS} ranks for this job"
            members = {each["rank"] for each in ranks}
            rate = sum(each["calls"] * len(members.intersection(each["ranks"])) for each in report["groups"]) / seconds
            print(
                f"\n{len(ranks)} ranks, {sum(len(rank['workers']) for rank in ranks)} workers, each rank with "
                f"{ranks[0]['steps'] / seconds:.1f} steps and {rate / len(ranks):,.0f} collectives a second"
            )
            print(f"`ddptop run` itself: {its:.2f}% of a core, {peak_mb(launcher):.0f} MB")
            yield Cost(job, own, peak_mb(collector), any("overflow" in each for each in report["notices"]))


def workers() -> list[bool]:
    """At first it measures each worker's memory twice, and samples more often."""
    with beside("collector_job.py") as cost:
        print(f"Collector, in the first minute: {cost.core_pct:.1f}% of a core")
    with beside("collector_job.py", settle_s=SETTLED_S, for_s=SURVEY_S) as cost:
        return [
            verdict("Collector's time", cost.core_pct, 5, "% of a core"),
            verdict("Collector's peak memory", cost.memory_mb, 80, "MB"),
            verdict("attach, to its first frame", median(first_frame_s(cost.job.pid) for _ in range(TRIES)), 1, "s"),
            verdict("ddptop --help", median(help_s() for _ in range(TRIES)), 0.15, "s"),
        ]


def dense() -> list[bool]:
    with beside("dense_job.py", "1000") as cost:
        return [
            verdict("Collector's time", cost.core_pct, 5, "% of a core"),
            verdict("Collector's peak memory", cost.memory_mb, 100, "MB"),
        ]


def flood() -> list[bool]:
    with beside("dense_job.py", "5000") as cost:
        print(f"Collector: {cost.core_pct:.0f}% of a core, {cost.memory_mb:.0f} MB")
        return [verdict("Rings that overflowed", cost.overflowed, 0, "")]


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (workers, dense, flood)}
    met = [each for name in sys.argv[1:] or benchmarks for each in benchmarks[name]()]
    sys.exit(0 if all(met) else 1)
