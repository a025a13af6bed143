"""A job that shows signs of life is pausing. One that shows none is hung, and stays so however it is then ended."""

import os
import signal
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
from harness import PATIENCE_S, finding, forking, importing_from, line_of, python, until, warnings_of

JOB = Path(__file__).with_name("pausing_job.py")
LIMIT = ["--end-hung-after", "1s"]


def seconds_in_all(report):
    return report["ranks"][0]["seconds"]["total"] or 0


def let_stand(sandbox, seconds):
    before = seconds_in_all(sandbox.report("job"))
    return sandbox.report_when(lambda report: seconds_in_all(report) > before + seconds)


def test_only_a_deadlock_is_ended_whatever_its_outer_functions_are_called(sandbox):
    run = sandbox.start(python(JOB, "every_pause"), options=LIMIT, env=importing_from(JOB.parents[1] / "probe"))
    until(lambda: "leaves the job running, as rank 6 keeps waking up" in sandbox.read("job.err"), "the polling rank")
    report = let_stand(sandbox, 5)
    found = finding(report, "hang")
    assert (found["ranks"], found["where"]["line"]) == ([6], line_of(JOB, "polls"))
    assert any(notice.startswith("Rank 1 has paused") and "receiving data" in notice for notice in report["notices"])
    (sandbox.folder / "go-on").touch()

    assert run.wait(PATIENCE_S) == 75
    report = sandbox.report(sandbox.recording())
    found = report["findings"][0]
    assert (found["code"], found["ranks"], found["where"]["line"]) == ("hang", [*range(8)], line_of(JOB, "deadlocks"))
    stalls = [stall for group in report["incidents"] for stall in group["stalls"] if stall["step"] == 20]
    signs = {stall["rank"]: stall["signs_of_life"] for stall in stalls if stall["seconds"] > 10}
    expected = {1: "receives", 2: "computes", 3: "writes", 4: "writes", 5: "writes", 7: "receives"}
    assert [rank for rank, sign in expected.items() if sign not in signs[rank]] == [], signs


def test_waiting_for_work_is_no_hang(sandbox):
    os.mkfifo(requests := sandbox.folder / "requests")
    run = sandbox.start(python(JOB, "serves"), options=LIMIT)
    sandbox.report_when(lambda report: report["ranks"] and report["ranks"][0]["steps"] == 20)
    for count in (0, 0):
        assert finding(let_stand(sandbox, 14), "hang") is None
        requests.write_text(str(count))
    assert run.wait(PATIENCE_S) == 0


def test_a_server_is_spared_though_a_peer_waits_for_it_and_a_lock_outside_the_loop_is_a_hang(sandbox):
    probe_tests = importing_from(JOB.parents[1] / "probe")
    run = sandbox.start(python(JOB, "serves_with_peers"), options=LIMIT, env=probe_tests)
    until(lambda: (sandbox.folder / "port").exists(), "the server")
    assert finding(let_stand(sandbox, 12), "hang") is None
    urllib.request.urlopen(f"http://127.0.0.1:{sandbox.read('port')}").close()
    assert run.wait(PATIENCE_S) == 75
    found = finding(sandbox.report(sandbox.recording()), "hang")
    assert (found["ranks"], found["where"]["line"]) == ([0, 1], line_of(JOB, "locks twice"))


def test_native_code_that_sleeps_with_the_gil_outside_the_loop_is_a_hang(sandbox):
    assert sandbox.start(python(JOB, "native_deadlock"), options=LIMIT).wait(PATIENCE_S) == 75
    found = finding(sandbox.report(sandbox.recording()), "hang")
    assert (found["ranks"], found["where"]["line"]) == ([0], line_of(JOB, "keeps the GIL"))
    assert "native code that holds the GIL" in found["summary"]


@pytest.mark.parametrize("with_collector", [True, False], ids=["by a scheduler", "by Ctrl-Z"])
def test_time_in_which_the_job_was_suspended_counts_for_nothing(sandbox, with_collector):
    run = sandbox.start(forking(JOB, "endless"), options=LIMIT)
    sandbox.report_when(lambda report: report["ranks"] and report["ranks"][0]["steps"] > 30)
    collector = sandbox.collector()
    stopped = [each for each in sandbox.processes() if with_collector or each != collector]
    stopped = [each for each in stopped if "py-spy" not in each.name()]
    for act, seconds in ((psutil.Process.suspend, 9), (psutil.Process.resume, 0)):
        for process in stopped:
            act(process)
        time.sleep(seconds)
    report = let_stand(sandbox, 5)
    assert run.poll() is None and "hang" not in sandbox.read("job.err")
    assert [each for each in report["incidents"] if each["seconds"] > 5] == []
    assert any("were suspended for" in notice for notice in report["notices"])


def test_a_hang_stays_the_verdict_when_its_ranks_are_killed_one_by_one(sandbox):
    run = sandbox.start(forking(JOB, "extra_barrier"))
    report = sandbox.report_when(lambda report: finding(report, "hang"))
    os.kill(report["ranks"][0]["pid"], signal.SIGKILL)
    run.wait(PATIENCE_S)
    report = sandbox.report(sandbox.recording())
    assert [(each["code"], each["cause"]) for each in warnings_of(report)] == [("hang", "mismatched-collective")]
    assert report["job"]["seconds"]["hung"] >= 5 and "making progress again" not in sandbox.read("job.err")


@pytest.mark.parametrize("target", ["ddptop", "the job"])
def test_a_hang_stays_the_verdict_when_a_handler_exits_with_0(sandbox, target):
    run = sandbox.start(python(JOB, "saves_and_exits"))
    report = sandbox.report_when(lambda report: finding(report, "hang"))
    os.kill(run.pid if target == "ddptop" else report["ranks"][0]["pid"], signal.SIGTERM)
    assert run.wait(PATIENCE_S) == 0
    report = sandbox.report(sandbox.recording())
    assert report["findings"][0]["where"]["line"] == line_of(JOB, "deadlocks")
    assert report["findings"][0]["code"] == "hang" and report["job"]["seconds"]["hung"] >= 5
