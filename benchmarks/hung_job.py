"""How soon `ddptop report PID` names the stuck worker of a torchrun job that was started without ddptop."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time

import psutil
from figures import verdict
from jobs import DDPTOP, label

from ddptop.cli.demo_catalog import DEMOS, command

TRIES = 5
UNTIL_HUNG_S = 25


def report_s() -> float:
    """A new job each time, so that no collector has watched it yet."""
    quiet = subprocess.DEVNULL
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command(DEMOS["stuck-worker"]), stdout=quiet, stderr=quiet) as job,
    ):
        time.sleep(UNTIL_HUNG_S)
        began = time.perf_counter()
        done = subprocess.run([*DDPTOP, "report", str(job.pid), "--json"], cwd=folder, stdout=subprocess.PIPE)
        took_s = time.perf_counter() - began
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            os.kill(process.pid, signal.SIGKILL)
        time.sleep(3)  # for its collector to finish with the folder
    found = next(iter(json.loads(done.stdout or "{}").get("findings", ())), None)
    if not found or label(found) != "hang/stuck-worker" or not (found["ranks"] and found["workers"] and found["where"]):
        print(f"Not named: {found}")
        return float("inf")
    print(f"{took_s:.1f} s: {found['summary']}", flush=True)
    return took_s


if __name__ == "__main__":
    sys.exit(0 if verdict(f"Slowest of {TRIES} reports", max(report_s() for _ in range(TRIES)), 10, "s") else 1)
