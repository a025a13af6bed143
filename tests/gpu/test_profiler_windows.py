"""Windows on one real gloo job. The last test ends it."""

import csv
import gzip
import json
import re

import pytest
from gpu_fixtures import HERE
from harness import printed, python, until, warnings_of


@pytest.fixture(scope="module")
def process(module_sandbox):
    process = module_sandbox.start(python(HERE / "windowed_job.py"))
    module_sandbox.report_when(lambda report: len(report["ranks"]) == 2 and report["ranks"][0]["steps"] > 8)
    return process


@pytest.fixture
def job(module_sandbox, process):
    return module_sandbox


def traces_of(job):
    return set((job.recording() / "traces").glob("*.json.gz"))


def window(job, *options):
    before = traces_of(job)
    done = job.ddptop("profile", "job", *options)
    assert done.returncode == 0, done.stderr
    return done.stdout, sorted(traces_of(job) - before)


def own_steps(job):
    """How many steps the job's own trace has, and how many optimizer calls."""
    until((job.folder / "own.json").exists, "the job's own trace")
    names = [event.get("name", "") for event in json.loads(job.read("own.json"))["traceEvents"]]
    (job.folder / "own.json").unlink()
    return tuple(sum(name.startswith(start) for name in names) for start in ("ProfilerStep#", "Optimizer.step#"))


def test_all_ranks_record_the_same_steps_into_the_recording(job):
    text, traces = window(job, "--steps", "4")
    assert re.search(r"Ranks 0-1: recorded 4 steps from step \d+", text), text
    assert "aten::" in text
    assert "all_reduce" in text
    for trace in traces:
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        assert sum(event.get("name", "").startswith("Optimizer.step#") for event in events) == 4
    replayed = job.report(*traces)
    assert [(rank["rank"], rank["steps"]) for rank in replayed["ranks"]] == [(0, 4), (1, 4)]


def test_only_the_chosen_rank_records(job):
    _, (trace,) = window(job, "--ranks", "1", "--steps", "1")
    assert ".rank1." in trace.name


@pytest.mark.parametrize(("options", "why"), [(("--ranks", "5"), "rank 5"), (("--steps", "0"), "between 1 and 100")])
def test_a_bad_request_is_refused(job, options, why):
    done = job.ddptop("profile", "job", *options)
    assert (done.returncode, why in done.stderr) == (2, True), done.stderr


def test_no_window_opens_during_the_warm_up_of_the_jobs_own_profiler(job):
    for name in ("warm", "profile"):
        (job.folder / name).touch()
    until((job.folder / "warming").exists, "the warm-up")
    done = job.ddptop("profile", "job", "--ranks", "0")
    (job.folder / "warm").unlink()
    assert (done.returncode, "the job's own profiler is running" in done.stderr) == (2, True), done.stderr
    assert own_steps(job) == (3, 3)


def test_an_open_window_yields_to_the_jobs_own_profiler(job):
    (job.folder / "ambush").touch()
    text, traces = window(job, "--ranks", "0", "--steps", "50")
    assert "recorded 1 step" in text
    assert len(traces) == 1
    assert own_steps(job) == (3, 3)


def test_windows_are_marked_and_raise_no_finding(job):
    window(job, "--steps", "2")
    assert warnings_of(job.report("job")) == []

    def marked():
        rows = csv.DictReader(job.ddptop("export", job.recording(), "--format", "csv", "-o", "-").stdout.splitlines())
        return {int(row["step"]) for row in rows if row["rank"] == "1" and row["profiled"] == "1"}

    first = max(int(re.search(r"\.step(\d+)\.", trace.name)[1]) for trace in traces_of(job))
    steps = until(lambda: first + 3 in (steps := marked()) and steps, "the marked steps")
    assert {first + 1, first + 2} <= steps
    assert 1 not in steps


def test_a_hung_job_is_refused(job):
    (job.folder / "hang").touch()
    job.report_when(lambda report: report["job"]["state"] == "hung")
    done = job.ddptop("profile", "job")
    (job.folder / "hang").unlink()
    assert (done.returncode, "hung" in done.stderr) == (2, True), done.stderr


def test_weights_and_output_are_as_without_windows(job, process):
    job.report_when(lambda report: report["job"]["state"] == "running")
    window(job)
    (job.folder / "stop").touch()
    assert process.wait(120) == 0, job.read("job.err")
    assert sorted(printed(job.read("job.out"))) == ["rank 0: same weights", "rank 1: same weights"]
    assert "Probe:" not in job.read("job.err")


def test_profile_every_keeps_recording_windows(sandbox):
    process = sandbox.start(python(HERE / "windowed_job.py"), options=("--profile-every", "2s"))
    until(lambda: len(traces_of(sandbox)) >= 4, "two windows on each rank")
    (sandbox.folder / "stop").touch()
    assert process.wait(120) == 0, sandbox.read("job.err")
    report = sandbox.report(sandbox.recording())
    assert (warnings_of(report), report["incidents"]) == ([], [])
    chatter = [line for line in sandbox.read("job.err").splitlines() if re.search("(?i)kineto|warn|STAGE", line)]
    assert [line for line in chatter if "comm-bound/transfer" not in line] == []
