"""Check that a finding's cost predicts what its fix saves: run five demos broken, then fixed.

Both runs do the same steps under ddptop, and the saving comes from the demo's own stopwatch.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from jobs import Finding, JobError, RunningJob, read_report

from ddptop.cli.demo_catalog import DEMOS, Demo, command

# Steps that take about 8 s when broken.
STEPS = {"stalls": 85, "io-bound": 120, "worker-restart": 140, "slow-rank": 110, "slow-logging": 140}
TOLERANCE_POINTS = 10
JOB_TIMEOUT_S = 120


def run_demo(demo: Demo, args: list[str]) -> tuple[float, list[Finding]]:
    """The demo's training time in seconds, and ddptop's findings."""
    with tempfile.TemporaryDirectory(prefix="fixes-") as scratch:
        recording = Path(scratch, "recording")
        with RunningJob(demo.name, command(demo, args), recording) as job:
            job.wait(JOB_TIMEOUT_S)
        trained = re.search(r"trained \d+ steps in ([\d.]+) s", "\n".join(job.output))
        if not trained:
            raise job.error("the demo did not print its training time")
        return float(trained[1]), read_report(recording)["findings"]


def compare(demo: Demo) -> bool:
    steps = ["--steps", str(STEPS[demo.name])]
    broken_s, findings = run_demo(demo, steps)
    fixed_s, _ = run_demo(demo, [*steps, "--fixed"])
    saving = 1 - fixed_s / broken_s
    cost = next((f["cost"] for f in findings if (f["code"], f["cause"]) == (demo.code, demo.cause)), None)
    points = None if cost is None else 100 * (cost - saving)
    cells = [
        f"`{demo.name}`",
        f"`{demo.code}/{demo.cause}`",
        f"{broken_s:.1f} s",
        f"{fixed_s:.1f} s",
        "not found" if cost is None else f"{cost:.0%}",
        f"{saving:.0%}",
        "-" if points is None else f"{points:+.1f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return points is not None and abs(points) <= TOLERANCE_POINTS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demos", nargs="*", metavar="DEMO", help=f"all by default: {', '.join(STEPS)}")
    names = parser.parse_args().demos or list(STEPS)
    if unknown := [name for name in names if name not in STEPS]:
        parser.error(f"{', '.join(unknown)} is not among {', '.join(STEPS)}")

    print("| Demo | Finding | Broken | Fixed | Predicted cost | Measured saving | Difference (points) |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |", flush=True)
    failed = []
    for name in names:
        try:
            if not compare(DEMOS[name]):
                failed.append(name)
        except JobError as error:
            print(f"{name}: {error}", file=sys.stderr)
            failed.append(name)
    if failed:
        print(f"Not predicted within {TOLERANCE_POINTS} points: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
