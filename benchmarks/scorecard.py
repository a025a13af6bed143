"""Run real jobs with planted faults, and healthy ones, and score what ddptop says about them.

A faulty case is right when its cause, culprit and line all are, it has no other warning, and any hang was
announced in time. Each run must get 95% of them right, with no warning on a healthy job.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jobs import Finding, JobError, RunningJob, label, read_report
from scorecard_cases import CASES, Case

JOB_SCRIPT = Path(__file__).resolve().with_name("scorecard_job.py")
ASPECTS = ("cause", "culprit", "line")
PASS_SHARE = 0.95
HANG_NAMED_WITHIN_S = 10
HANG_PATIENCE_S = 15
JOB_TIMEOUT_S = 120

Expected = dict[str, Any]


@dataclass
class Score:
    marks: dict[str, str] = field(default_factory=dict)  # by aspect: right, wrong or missed
    warnings: list[str] = field(default_factory=list)  # those that should not be there
    problems: list[str] = field(default_factory=list)
    hang_delay_s: float | None = None

    @property
    def right(self) -> bool:
        return not self.warnings and not self.problems


def expected_answer(case: Case) -> Expected:
    """In the report's own field names. What is null is not scored, and a null code is a healthy job."""
    code, cause = case.finding.split("/") if case.finding else (None, None)
    return {
        "code": code,
        "cause": cause,
        "ranks": case.culprits,
        "workers": None if case.worker is None else [case.worker],
        "where": {"file": JOB_SCRIPT.name, "line": marked_line(case.line)} if case.line else None,
    }


def marked_line(marker: str) -> int:
    lines = enumerate(JOB_SCRIPT.read_text().splitlines(), start=1)
    (number,) = (number for number, text in lines if text.endswith(f"# line: {marker}"))
    return number


def judge(expected: Expected, findings: list[Finding]) -> Score:
    warnings = [finding for finding in findings if finding["severity"] != "info"]
    # The closest warning is taken as the answer, so that a wrong cause can still name the right culprit.
    answer = None
    if expected["code"] and warnings:
        answer = max(warnings, key=lambda f: (label(f) == label(expected), f["code"] == expected["code"]))
    score = Score(warnings=[f"{label(f)}: {f['summary']}" for f in warnings if f is not answer])
    if not expected["code"]:
        return score

    wanted = claims(expected, with_workers=True)
    given = claims(answer, with_workers=expected["workers"] is not None) if answer else {}
    for aspect, truth in wanted.items():
        claim = given.get(aspect)
        score.marks[aspect] = "missed" if claim is None else "right" if claim == truth else "wrong"
        if claim != truth:
            score.problems.append(f"{aspect}: expected {truth}, got {claim or 'none'}")
    return score


def claims(finding: Finding, with_workers: bool) -> dict[str, str]:
    """What a finding says about each aspect, leaving out those on which it is silent."""
    said = {}
    if finding["cause"]:
        said["cause"] = label(finding)
    if finding["ranks"]:
        workers = f" workers {sorted(finding['workers'])}" if with_workers and finding["workers"] else ""
        said["culprit"] = f"ranks {sorted(finding['ranks'])}{workers}"
    if finding["where"]:
        said["line"] = f"{Path(finding['where']['file']).name}:{finding['where']['line']}"
    return said


def job_command(case: Case, folder: Path) -> list[str]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(case.ranks)]
    launcher = torchrun if case.launcher == "torchrun" else []
    return [sys.executable, *launcher, str(JOB_SCRIPT), case.name, str(folder)]


def end_hang(job: RunningJob, note: Path) -> float | None:
    """End the job once ddptop has named its hang, and return how long that took, or None if it never did."""
    give_up = time.monotonic() + JOB_TIMEOUT_S
    while not (note.exists() and note.stat().st_size):
        if not job.running or time.monotonic() > give_up:
            raise job.error("the job did not reach its hang")
        time.sleep(0.1)
    hang = json.loads(note.read_text())

    named: list[float] = []
    while not named and job.running and time.time() < hang["unix_s"] + HANG_PATIENCE_S:
        time.sleep(0.1)
        named = [
            announcement.unix_s - hang["unix_s"]
            for announcement in job.announcements
            if announcement.text.startswith("ddptop: critical hang") and announcement.unix_s > hang["unix_s"]
        ]

    job.terminate()
    # A stopped rank is woken only when SIGTERM has had time to reach it, or it would train on.
    wake_at = time.monotonic() + 1
    while job.running and time.monotonic() < wake_at:
        time.sleep(0.05)
    with contextlib.suppress(ProcessLookupError):
        os.kill(hang["pid"], signal.SIGCONT)
    return named[0] if named else None


def run_case(case: Case, keep: Path | None) -> Score:
    expected = expected_answer(case)
    with tempfile.TemporaryDirectory(prefix="scorecard-") as scratch:
        folder = Path(scratch)
        recording = folder / "recording"
        try:
            with RunningJob(case.name, job_command(case, folder), recording) as job:
                delay_s = end_hang(job, folder / "hang.json") if case.hangs else None
                job.wait(JOB_TIMEOUT_S, may_fail=case.hangs or case.crashes)
            report = read_report(recording)
        except JobError as error:
            return Score(marks=judge(expected, []).marks, problems=[str(error)])
        finally:
            if keep and recording.exists():
                keep_recording(recording, keep / case.name, expected)

    score = judge(expected, report["findings"])
    if not any(rank["steps"] for rank in report["ranks"]):
        score.problems.append("ddptop saw no steps")
    if not case.finding:
        score.warnings += [f"live: {announcement.text}" for announcement in job.announcements]
    score.hang_delay_s = delay_s
    if case.hangs and (delay_s is None or delay_s > HANG_NAMED_WITHIN_S):
        score.problems.append(f"the hang was not announced within {HANG_NAMED_WITHIN_S} s")
    return score


def keep_recording(recording: Path, kept: Path, expected: Expected) -> None:
    if kept.exists():
        shutil.rmtree(kept)
    shutil.copytree(recording, kept)
    (kept / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def print_score(case: Case, score: Score) -> None:
    marks = "".join(f"{score.marks.get(aspect, '-'):9}" for aspect in ASPECTS)
    delay = "" if score.hang_delay_s is None else f", named after {score.hang_delay_s:.1f} s"
    print(f"{case.name:18}{'ok' if score.right else 'FAIL':8}{marks}{case.finding or 'healthy'}{delay}")
    for remark in [*score.problems, *(f"extra warning: {warning}" for warning in score.warnings)]:
        print(f"    {remark}")
    sys.stdout.flush()


def run_all(cases: list[Case], keep: Path | None) -> bool:
    began = time.monotonic()
    print(f"{'CASE':18}{'RESULT':8}{''.join(f'{aspect.upper():9}' for aspect in ASPECTS)}PLANTED", flush=True)
    faulty: list[Score] = []
    healthy: list[Score] = []
    for case in cases:
        score = run_case(case, keep)
        (faulty if case.finding else healthy).append(score)
        print_score(case, score)

    print(f"\n{'':9}right  wrong  missed")
    for aspect in ASPECTS:
        marks = Counter(score.marks.get(aspect) for score in faulty)
        print(f"{aspect:9}{marks['right']:5}{marks['wrong']:7}{marks['missed']:8}")
    right = sum(score.right for score in faulty)
    share = right / len(faulty) if faulty else 1
    extra = sum(len(score.warnings) for score in faulty)
    false_alarms = sum(len(score.warnings) for score in healthy)
    passed = share >= PASS_SHARE and all(score.right for score in healthy)
    print(f"faulty jobs: {right} of {len(faulty)} right ({share:.0%}); extra warnings: {extra}")
    print(f"healthy jobs: {sum(s.right for s in healthy)} of {len(healthy)} right; warnings: {false_alarms}")
    print(f"{'PASS' if passed else 'FAIL'} in {time.monotonic() - began:.0f} s\n", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"all by default: {', '.join(CASES)}")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="runs, each of which must pass")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the latest recording and expected.json in DIR/CASE"
    )
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"no case is named {', '.join(unknown)}; --help lists them")
    if args.repeat < 1:
        parser.error("--repeat must be 1 or more")
    cases = [CASES[name] for name in args.cases or CASES]
    for kept in [args.keep / case.name for case in cases if args.keep]:
        if kept.exists() and not (kept / "expected.json").is_file():
            parser.error(f"{kept} is not a recording that the scorecard kept; choose another --keep")
    results = [run_all(cases, args.keep) for _ in range(args.repeat)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
