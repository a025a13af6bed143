"""The collector beside a real, healthy job of 8 ranks with 8 workers each, and how soon commands answer."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from figures import cpu_s, peak_mb, verdict
from jobs import DDPTOP, RunningJob, read_report
from terminal import Terminal

JOB = str(Path(__file__).with_name("collector_job.py"))
SETTLE_S = 20
MEASURED_S = 60
TRIES = 7


def help_s() -> float:
    began = time.perf_counter()
    subprocess.run([*DDPTOP, "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def first_frame_s(pid: int) -> float:
    with Terminal([*DDPTOP, "attach", str(pid)]) as terminal:
        return terminal.seconds_until("ms/step")


def main() -> int:
    met = [verdict("ddptop --help", median(help_s() for _ in range(TRIES)), 0.15, "s")]
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "recording")
        with RunningJob("collector-benchmark", [sys.executable, JOB, folder], recording) as job:
            while "training" not in job.output:
                if not job.running:
                    raise job.error("the job did not start")
                time.sleep(0.5)
            time.sleep(SETTLE_S)
            launcher = psutil.Process(job.pid)
            collector = next(each for each in launcher.children() if "collect" in each.cmdline())
            before, steps = [cpu_s(collector), cpu_s(launcher)], read_report(recording)["ranks"][0]["steps"]
            time.sleep(MEASURED_S)
            shares = [
                100 * (cpu_s(each) - s) / MEASURED_S for each, s in zip((collector, launcher), before, strict=True)
            ]
            ranks = read_report(recording)["ranks"]
            workers, rate = sum(len(rank["workers"]) for rank in ranks), (ranks[0]["steps"] - steps) / MEASURED_S
            print(f"{len(ranks)} ranks, {workers} workers, {rate:.1f} steps a second")
            met.append(verdict("Collector's time", shares[0], 2, "% of a core"))
            met.append(verdict("Collector's peak memory", peak_mb(collector), 80, "MB"))
            print(f"`ddptop run` itself: {shares[1]:.2f}% of a core, {peak_mb(launcher):.0f} MB")
            met.append(
                verdict("attach, to its first frame", median(first_frame_s(job.pid) for _ in range(TRIES)), 1, "s")
            )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
