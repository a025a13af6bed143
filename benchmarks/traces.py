"""Time `ddptop report` and HolisticTraceAnalysis on the same folder of torch.profiler traces.

    python benchmarks/traces.py FOLDER [--runs N]

Each run is a fresh process, imports included. The first use installs HTA into build/hta-venv.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import NamedTuple

HTA_VERSION = "0.5.0"
HTA_VENV = Path(__file__).resolve().parents[1] / "build" / "hta-venv"
# HTA's own requirements bring in Jupyter, which its analysis does not import.
HTA_NEEDS = ["numpy", "pandas<3", "plotly", "networkx", "pydot", "psutil", "pyyaml"]
HTA_PROGRAM = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False))
"""


class Run(NamedTuple):
    wall_s: float
    peak_mib: float  # of the largest single process


def hta_python() -> Path:
    python, ready = HTA_VENV / "bin" / "python", HTA_VENV / f"ready-{HTA_VERSION}"
    if not ready.exists():
        print(f"Installing HolisticTraceAnalysis {HTA_VERSION} into {HTA_VENV}", file=sys.stderr)
        venv.create(HTA_VENV, with_pip=True)
        install = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*install, *HTA_NEEDS], check=True)
        subprocess.run([*install, "--no-deps", f"HolisticTraceAnalysis=={HTA_VERSION}"], check=True)
        ready.touch()
    return python


def measure(name: str, command: list[str]) -> Run:
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{name} exited with {process.returncode}:\n{output.read().decode(errors='replace')}")
    return Run(wall_s, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="one job's traces")
    parser.add_argument("--runs", type=int, default=3, help="of each tool, taken in turns (default: 3)")
    options = parser.parse_args()
    if not options.folder.is_dir() or options.runs < 1:
        parser.error("give a folder of traces, and at least one run")
    folder = str(options.folder.resolve())
    commands = {
        "ddptop report": [sys.executable, "-m", "ddptop", "report", folder],
        f"HTA {HTA_VERSION}": [str(hta_python()), "-c", HTA_PROGRAM, folder],
    }
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for _ in range(options.runs):
        for name, command in commands.items():
            runs[name].append(measure(name, command))
    print(f"{'':14} {'median s':>9} {'range s':>13} {'peak MiB':>9}")
    results = []
    for name, measured in runs.items():
        walls = [run.wall_s for run in measured]
        results.append(Run(statistics.median(walls), max(run.peak_mib for run in measured)))
        spread = f"{min(walls):.2f}-{max(walls):.2f}"
        print(f"{name:14} {results[-1].wall_s:9.2f} {spread:>13} {results[-1].peak_mib:9.0f}")
    ours, theirs = results
    print(f"{theirs.wall_s / ours.wall_s:.1f} times as fast, in {ours.peak_mib / theirs.peak_mib:.0%} of the memory")


if __name__ == "__main__":
    main()
