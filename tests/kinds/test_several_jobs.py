"""One command that is several jobs, and one job that is several commands."""

import json
import shlex
from pathlib import Path

import pytest
from harness import FIXTURES, python, warnings_of

JOBS = Path(__file__).with_name("jobs")


def test_the_trials_of_a_sweep_are_separate_jobs(sandbox):
    trials = [f"RANK={n} WORLD_SIZE=2 {shlex.join(python(JOBS / 'trial.py', ms))} &" for n, ms in enumerate((0, 100))]
    done = sandbox.ddptop("run", "--out", "sweep", "--", "sh", "-c", " ".join([*trials, "wait"]))
    assert done.returncode == 0 and "2 separate jobs" in done.stderr and "DistributedSampler" not in done.stderr
    reports = [sandbox.report(folder) for folder in sorted((sandbox.folder / "sweep").iterdir())]
    assert [[rank["steps"] for rank in report["ranks"]] for report in reports] == [[60], [60]]
    assert sorted([each["code"] for each in warnings_of(report)] for report in reports) == [[], ["slow-input"]]
    assert done.stderr.rpartition("VERDICT")[2].count("slow-input") == 1


def test_no_trial_is_lost_however_short_it_is_or_late_it_begins(sandbox):
    assert sandbox.ddptop("run", "--out", "sweep", "--", *python(JOBS / "mixed_trials.py")).returncode == 0
    reports = [sandbox.report(folder) for folder in (sandbox.folder / "sweep").glob("[0-9]*")]
    assert sorted([rank["steps"] for rank in report["ranks"]] for report in reports) == [[10], [20], [30]]


def test_a_requeued_job_has_a_row_for_each_attempt_and_its_repeated_work(sandbox):
    sandbox.record(python(JOBS / "requeued.py"), exit_code=1)
    job = sandbox.record(python(JOBS / "requeued.py"))["job"]
    first, second = job["attempts"]
    assert [(row["steps"], row["ended"]) for row in job["attempts"]] == [(40, "crash/exception"), (30, "finished")]
    before = json.loads(sandbox.ddptop("report", sandbox.recording(), "--attempt", "0", "--json").stdout)["job"]
    assert (
        first["repeated_s"] == pytest.approx(before["seconds"]["training"] / 2, rel=0.02) and not second["repeated_s"]
    )
    assert job["goodput"] * job["seconds"]["wall"] <= job["seconds"]["training"] - 0.8 * first["repeated_s"]
    assert "DONE AGAIN" in sandbox.last.stderr


def test_an_ignored_finding_stays_in_the_json_and_fails_no_gate(sandbox):
    gate = ["report", FIXTURES / "jobs" / "group-per-step", "--json", "--fail-on", "warning"]
    assert sandbox.ddptop(*gate, "--ignore", "memory/threads").returncode == 1
    done = sandbox.ddptop(*gate, "--ignore", "memory/process-groups")
    assert done.returncode == 0
    assert [each["ignored"] for each in json.loads(done.stdout)["findings"] if each["code"] == "memory"] == [True]
    assert "invalid value 'memroy'" in sandbox.ddptop(*gate, "--ignore", "memroy").stderr


def test_an_ignored_finding_notifies_nobody(sandbox):
    options = ["--ignore", "slow-input", "--notify", "touch told"]
    done = sandbox.ddptop("run", *options, "--", *python(JOBS / "trial.py", 60))
    assert "Ignored: critical slow-input" in done.stderr and not (sandbox.folder / "told").exists()
