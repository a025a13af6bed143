"""Try `diff --fail-if-slower 10` on real runs with periodic evaluation: equal pairs, and pairs a quarter apart.

Each round records a run, its twin, and one whose forward pass is a quarter longer.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import DDPTOP, RunningJob

JOB = Path(__file__).with_name("gate_job.py")
FORWARD_S = {"before": 0.16, "equal": 0.16, "slower": 0.2}
JOB_TIMEOUT_S = 180


def record(folder: Path) -> None:
    for name, forward_s in FORWARD_S.items():
        if not (folder / name).exists():
            with RunningJob(f"gate-{name}", [sys.executable, str(JOB), str(forward_s)], folder / name) as job:
                job.wait(JOB_TIMEOUT_S)


def is_right(folder: Path, name: str) -> bool:
    command = [*DDPTOP, "diff", str(folder / "before"), str(folder / name), "--json", "--fail-if-slower", "10"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    result = json.loads(done.stdout)
    changes = (
        f"{key} {result[key]['change']:+.1%} ± {result[key]['noise_ms'] / result[key]['before_ms']:.1%}"
        for key in ("step", "training_step")
    )
    print(f"{folder.name} {name}: {', '.join(changes)}, exit {done.returncode}")
    return done.returncode == (name == "slower")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=20, help="of each kind")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="record here, and reuse what is here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gate-") as scratch:
        folders = [Path(options.keep or scratch, str(number)) for number in range(options.pairs)]
        for folder in folders:
            record(folder)
        equal, slower = (sum(is_right(folder, name) for folder in folders) for name in ("equal", "slower"))
    print(f"Of {options.pairs} equal pairs {equal} passed, and of {options.pairs} a quarter apart {slower} failed.")
    return int(min(equal, slower) < options.pairs)


if __name__ == "__main__":
    sys.exit(main())
