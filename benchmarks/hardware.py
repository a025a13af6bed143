"""Checks ddptop on one GPU, with no network. Usage: hardware.py [PART...] [--out DIR] [--only JOB,...]

Each part ends within 9 minutes, and the most valuable comes first. It prints one table, and leaves the recordings,
the traces and that table in the folder. It exits with 1 if a check fails.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import memory_cases
from jobs import DDPTOP, JobError, RunningJob, label, read_report

JOBS = Path(__file__).parent / "gpu_jobs"
ON_STAND_IN = "VGPU_DIR" in os.environ
PART_S, JOB_S = 530, 150
POINTS_OF_COMPUTE, POINTS_OF_GAIN, FLOPS_ERROR, OVERHEAD = 0.05, 0.10, 0.05, 0.01

# Each job's right answer. Where a second line is right too, this is how far above the marked one it may be.
IDLING = {
    "window_sr": ("idle-gpu/host-code", 16),
    "patch_vit": ("idle-gpu/sync", 0),
    "protein_mlm": ("host-pause/gil", 0),
    "chat_sft": ("idle-gpu/allocator", 0),
    "deep_convnet": ("idle-gpu/launch-bound", 0),
    "moe_lm": ("idle-gpu/sync", 1),
}
BUSY = {
    "click_model": ("inefficient/precision", 0),
    "weather_emulator": ("slow-input/copy", 0),
    "dense_detector": ("idle-gpu/autotune", 0),
    "molecule_gnn": ("inefficient/kernel", 0),
    "neural_ode": ("", 0),
    "heat_pinn": ("", 0),
}
WASTEFUL = {
    "long_context": ("inefficient/attention", 0),
    "padded_batches": ("inefficient/padding", 0),
    "odd_vocabulary": ("inefficient/kernel", 0),
    "pairwise_loss": ("idle-gpu/launch-bound", 0),
}
ON_THE_HOST = {
    "ema_on_cpu": ("idle-gpu/host-code", 0),
    "zeros_on_cpu": ("idle-gpu/host-code", 0),
    "batch_lengths": ("idle-gpu/sync", 0),
}


KNOWN_ERRORS = {"batch_lengths": 0.12}  # of compute, as copies of single numbers to the CPU count as that


class Row(NamedTuple):
    job: str
    check: str
    measured: str
    wanted: str
    passed: bool | None  # None if it was not tried, or the machine is too noisy to tell


class Run(NamedTuple):
    figures: dict[str, Any]  # as the job printed them
    report: dict[str, Any]


Check = Callable[[], Iterator[Row]]


class Checks:
    def __init__(self, out: Path, seconds: float) -> None:
        self.out, self.seconds = out, seconds
        self.deadline = 0.0

    @property
    def _limit_s(self) -> float:
        return max(1, min(JOB_S, self.deadline - time.monotonic()))

    def _command(self, job: str, *flags: object) -> list[str]:
        return [sys.executable, str(JOBS / f"{job}.py"), *map(str, flags), "--seconds", str(self.seconds)]

    def _bare(self, job: str, *flags: object) -> dict[str, Any]:
        done = subprocess.run(self._command(job, *flags), capture_output=True, text=True, timeout=self._limit_s)
        return _figures((done.stdout + done.stderr).splitlines())

    def _watched(self, name: str, command: list[str], may_fail: bool = False) -> Run:
        with RunningJob(name, command, self.out / name) as running:
            running.wait(self._limit_s, may_fail=may_fail)
        (self.out / f"{name}.log").write_text("\n".join(running.output))
        return Run({} if may_fail else _figures(running.output), read_report(self.out / name))

    def self_test(self) -> Iterator[Row]:
        done = subprocess.run([*DDPTOP, "doctor", "--self-test"], capture_output=True, text=True, timeout=self._limit_s)
        (self.out / "self-test.log").write_text(done.stdout + done.stderr)
        yield Row("self-test", "exit code", str(done.returncode), "0", not done.returncode)

    def fault(self, job: str, name: str, lines_above: int) -> Iterator[Row]:
        broken = self._watched(job, self._command(job))
        found = next((found for found in broken.report["findings"] if label(found) == name), None)
        others = [label(other) for other in _warnings(broken.report) if other is not found]
        if name:
            line, marked = found and found["where"] and found["where"]["line"], marked_line(job)
            said = ", ".join([f"{name}:{line}"] * bool(found) + others) or "nothing"
            yield Row(job, "finding", said, f"{name}:{marked}", 0 <= marked - (line or 0) <= lines_above and not others)
        else:
            yield Row(job, "warnings", ", ".join(others) or "none", "none", not others)

        bare = self._bare(job, "--trace", self.out / f"{job}.json.gz")
        (self.out / job / "figures.json").write_text(json.dumps({**broken.figures, "kernel_ms": bare["kernel_ms"]}))
        seconds, steps = broken.report["ranks"][0]["seconds"], broken.report["ranks"][0]["steps"]
        shown, true = seconds["compute"] / seconds["total"], bare["kernel_ms"] * steps / 1000 / seconds["total"]
        if name != "idle-gpu/autotune":  # three traced steps hold no new shape
            is_true = abs(shown - true) <= KNOWN_ERRORS.get(job, POINTS_OF_COMPUTE)
            yield Row(job, "compute", f"{shown:.0%}", f"{true:.0%} by kernels", is_true)
        if not name:
            return
        if lacking := _lacking_for_fix(job):
            yield Row(job, "--fixed", f"needs {lacking}", "", None)
            return
        fixed = self._watched(f"{job}-fixed", self._command(job, "--fixed"))
        (self.out / f"{job}-fixed" / "figures.json").write_text(json.dumps(fixed.figures))
        left = [label(other) for other in _warnings(fixed.report)]
        yield Row(job, "--fixed", ", ".join(left) or "no warning", "no warning", not left)
        gain, cost = gain_of(broken, fixed.figures), found["cost"] if found else 0
        yield Row(job, "gain", f"{cost:.0%} foretold", f"{gain:.0%} real", is_near(job, cost, gain))

    def compiled(self, mode: str) -> Iterator[Row]:
        """The job fails if it is compiled a second time."""
        name = f"compile-{mode}"
        run = self._watched(name, self._command("encoder", 128, mode))
        flops, true = run.report["ranks"][0]["flops_per_step"] or 0, run.figures["flops"]
        yield Row(name, "FLOPs", f"{flops:.3g}", f"{true:.3g} by hand", abs(flops / true - 1) <= FLOPS_ERROR)
        said = [
            *map(label, _warnings(run.report)),
            *(text for text in run.report["notices"] if text.startswith("Probe")),
        ]
        yield Row(name, "warnings", ", ".join(said) or "none", "none", not said)

    def hang(self, kind: str, cause: str) -> Iterator[Row]:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
        os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "300"
        report = self._watched(f"hang-{kind}", [*launcher, str(JOBS / "nccl_hang.py"), kind], may_fail=True).report
        said = ", ".join(f"{label(found)} {found['ranks']}" for found in _warnings(report)) or "nothing"
        yield Row(f"hang-{kind}", "finding", said, f"hang/{cause} [1]", said == f"hang/{cause} [1]")

    def _memory_case(self, name: str, case: str, *flags: object, seconds: float = 2, gpus: int = 1) -> Run:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(gpus)] * (gpus > 1)
        command = [sys.executable, *launcher, str(memory_cases.SCRIPT), case, *map(str, flags), f"--seconds={seconds}"]
        return self._watched(f"memory-{name}", command, may_fail=case not in memory_cases.COUNTED)

    def memory_parts(self, case: str) -> Iterator[Row]:
        if (gpus := memory_cases.COUNTED[case]) > _gpus():
            yield Row(case, "memory", f"needs {gpus} GPUs", "", None)
            return
        run = self._memory_case(case, case, gpus=gpus)
        (self.out / f"memory-{case}" / "figures.json").write_text(json.dumps(run.figures))
        error = memory_cases.worst_error(run.report, run.figures)
        yield Row(case, "memory", f"off by {error:.1%} at most", "5%", error <= memory_cases.ERROR)

    def memory_finding(self, case: str) -> Iterator[Row]:
        answer, wanted = memory_cases.ANSWERS[case], memory_cases.wanted(case)
        said = memory_cases.said(self._memory_case(case, case, seconds=answer.seconds).report)
        yield Row(case, "finding", _listed(said), _listed(wanted), said == wanted)
        if answer.has_fix:
            left = memory_cases.said(self._memory_case(f"{case}-fixed", case, "--fixed", seconds=answer.seconds).report)
            yield Row(case, "--fixed", _listed(left), "nothing", not left)

    def headroom(self) -> Iterator[Row]:
        factor = self._memory_case("small-batch", "small-batch").report["ranks"][0]["gpu_memory"]["batch_headroom"]
        larger = self._memory_case("larger-batch", "small-batch", factor or 1).report
        fits = bool(factor) and not larger["job"]["exit_code"]
        yield Row("small-batch", "headroom", f"{factor} times: {larger['job']['state']}", "finished", fits)

    def overhead(self, name: str, batch: int) -> Iterator[Row]:
        """The median of five pairs of runs."""
        pairs = [
            (self._bare("encoder", batch), self._watched(f"{name}-{turn}", self._command("encoder", batch)).figures)
            for turn in range(5)
        ]
        added_ms = statistics.median(watched["ms_per_step"] - bare["ms_per_step"] for bare, watched in pairs)
        step_ms = statistics.median(bare["ms_per_step"] for bare, _ in pairs)
        said = f"{added_ms:+.2f} ms on {step_ms:.1f} ms"
        noise_ms = statistics.stdev(bare["ms_per_step"] for bare, _ in pairs)
        is_clear = noise_ms <= OVERHEAD * 50
        said += "" if is_clear else f", noise {noise_ms:.1f} ms"
        yield Row(name, "overhead", said, "under 1% of 50 ms", added_ms <= OVERHEAD * 50 if is_clear else None)

    def parts(self) -> dict[str, dict[str, Check]]:
        def faults(answers: dict[str, tuple[str, int]]) -> dict[str, Check]:
            return {job: lambda job=job: self.fault(job, *answers[job]) for job in answers}

        return {
            "idle": {"self-test": self.self_test, **faults(IDLING)},
            "busy": faults(BUSY),
            "waste": faults(WASTEFUL | ON_THE_HOST),
            "memory": {
                **{case: partial(self.memory_parts, case) for case in memory_cases.COUNTED},
                "small-batch": self.headroom,
                **{case: partial(self.memory_finding, case) for case in memory_cases.ANSWERS},
            },
            "hangs": {
                "hang-frozen": lambda: self.hang("frozen", "missing-rank"),
                "hang-extra": lambda: self.hang("extra", "mismatched-collective"),
            },
            "compile": {
                f"compile-{mode}": lambda mode=mode: self.compiled(mode) for mode in ("default", "reduce-overhead")
            },
            "overhead": {
                "gpu-bound": lambda: self.overhead("gpu-bound", 48),
                "host-bound": lambda: self.overhead("host-bound", 1),
            },
        }


@cache
def _gpus() -> int:
    return int(subprocess.check_output([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]))


def _listed(findings: list[tuple[str, str | None, int | None]]) -> str:
    return ", ".join(":".join(map(str, filter(None, found))) for found in findings) or "nothing"


def gain_of(broken: Run, fixed: dict[str, Any]) -> float:
    """As a share of the whole run, like a cost. On a real GPU the first step takes seconds."""
    rank, saved_ms = broken.report["ranks"][0], broken.figures["ms_per_step"] - fixed["ms_per_step"]
    return float(saved_ms * rank["steps"] / 1000 / rank["seconds"]["total"])


def is_near(job: str, cost: float, gain: float) -> bool:
    """Where the gain rests on how slow a kernel is, ddptop promises only an estimate on the low side."""
    return gain / 2 <= cost <= gain if job in WASTEFUL else abs(cost - gain) <= POINTS_OF_GAIN


def _lacking_for_fix(job: str) -> str:
    if job == "protein_mlm" and len(os.sched_getaffinity(0)) < 8:
        return "8 cores, for its workers"
    return "a GPU that computes values" if job == "moe_lm" and ON_STAND_IN else ""


def _figures(output: list[str]) -> dict[str, Any]:
    for line in output:
        if line.startswith("RESULT "):
            return dict(json.loads(line.removeprefix("RESULT ")))
    raise JobError("\n    ".join(["the job printed no result; its output ended:", *output[-15:]]))


def _warnings(report: dict[str, Any]) -> list[dict[str, Any]]:
    return [finding for finding in report["findings"] if finding["severity"] != "info"]


def marked_line(job: str) -> int:
    lines = (JOBS / f"{job}.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith("# here"))


def _tried(checks: Checks, name: str, check: Check) -> Iterator[Row]:
    if checks.deadline - time.monotonic() < 3 * checks.seconds:
        yield Row(name, "", "no time was left in this part", "", None)
        return
    try:
        yield from check()
    except (JobError, subprocess.TimeoutExpired) as error:
        (checks.out / f"{name}.error").write_text(str(error))
        yield Row(name, "runs", f"no; see {name}.error", "yes", False)


def _shown(row: Row) -> str:
    verdict = {True: "ok", False: "FAILED", None: "no verdict"}[row.passed]
    return f"{row.job:<24}{row.check:<10}{row.measured:<36} {row.wanted:<35} {verdict}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help="idle, busy, waste, memory, hangs, compile or overhead (default all)"
    )
    parser.add_argument("--out", type=Path, default=Path("hardware-results"))
    parser.add_argument("--only", type=lambda text: text.split(","), metavar="JOB,...")
    parser.add_argument("--seconds", type=float, default=10, help="that each job trains for")
    options = parser.parse_args()
    checks = Checks(options.out.resolve(), options.seconds)
    if unknown := set(options.parts) - checks.parts().keys():
        parser.error(f"no such part: {', '.join(unknown)}. Choose from {', '.join(checks.parts())}.")
    checks.out.mkdir(parents=True, exist_ok=True)
    print("On the stand-in, which shows nothing of hardware." if ON_STAND_IN else "On hardware.")
    print(f"{'JOB':<24}{'CHECK':<10}{'MEASURED':<36} WANTED")
    failed = False
    with open(checks.out / "table.txt", "a") as table:
        for part in options.parts or checks.parts():
            checks.deadline = time.monotonic() + PART_S
            for name, check in checks.parts()[part].items():
                for row in _tried(checks, name, check) if name in (options.only or [name]) else ():
                    for file in (sys.stdout, table):
                        print(_shown(row), file=file, flush=True)
                    failed |= row.passed is False
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
