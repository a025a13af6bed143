"""One bare torchrun job, which goes through one fault after another. The last leaves it hung for good."""

import contextlib
import json
import os
import signal
from pathlib import Path

import psutil
import pytest
from harness import finding, line_of, python, torchrun, until, warnings_of

JOB = Path(__file__).with_name("bare_job.py")


def training(sandbox, command):
    os.mkfifo(sandbox.folder / "gate")
    process = sandbox.spawn(command)
    until(lambda: sandbox.read("job.out").count("training") == 2, "the job to train")
    return process


@pytest.fixture(scope="module")
def pid(module_sandbox):
    return training(module_sandbox, torchrun(2, JOB)).pid


@pytest.fixture
def box(module_sandbox, pid):
    return module_sandbox


@contextlib.contextmanager
def fault(box, name, gated=False):
    (box.folder / "fault").write_text(name)
    try:
        yield
    finally:
        (box.folder / "fault").unlink()
        if gated:
            (box.folder / "gate").write_text("")


def hang_of(box, pid):
    report = box.report_when(lambda report: finding(report, "hang"), pid, "the hang")
    assert report["job"]["state"] == "hung"
    (found,) = [each for each in warnings_of(report) if each["code"] == "hang"]
    return found["cause"], found["ranks"], found["workers"], found["where"] and found["where"]["line"]


def children_of(pid):
    """In the order in which they started."""
    return [each.pid for each in sorted(psutil.Process(pid).children(), key=lambda p: (p.create_time(), p.pid))]


def moves(box, pid):
    return box.report_when(lambda report: report["job"]["state"] == "running", pid, "the job to move")


def test_ls_lists_the_job_and_touches_nothing(box, pid):
    (row,) = [each for each in json.loads(box.ddptop("ls", "--json").stdout) if each["pid"] == pid]
    assert (row["id"], row["source"], row["world_size"]) == (f"bare_job-{pid}", "outside", 2)
    assert not box.runtime.exists() and not (box.folder / "ddptop-runs").exists()


def test_a_healthy_job_shows_ranks_workers_and_an_estimate(box, pid):
    report = box.report_when(lambda report: all(len(each["workers"]) == 2 for each in report["ranks"]), pid)
    assert (report["job"]["source"], report["job"]["state"], warnings_of(report)) == ("outside", "running", [])
    for number, rank in enumerate(report["ranks"]):
        assert (rank["rank"], rank["clock"], rank["steps"]) == (number, "estimate", None)
        assert psutil.Process(rank["pid"]).environ()["RANK"] == str(number)
        assert [each["pid"] for each in rank["workers"]] == children_of(rank["pid"])
        assert rank["seconds"]["compute"] > rank["seconds"]["total"] / 2
    assert "estimated from outside" in box.ddptop("attach", pid, "--once").stdout


def test_every_form_of_name_finds_it(box, pid):
    rank = box.report(pid)["ranks"][1]
    rendezvous = psutil.Process(rank["pid"]).environ()["TORCHELASTIC_RUN_ID"]
    for name in ("bare_j", rank["pid"], rank["workers"][0]["pid"], rendezvous):
        assert box.report(name)["job"]["id"] == f"bare_job-{pid}"


def test_slow_input_is_named_and_is_no_hang(box, pid):
    def named(report):
        assert finding(report, "hang") is None
        return (found := finding(report, "slow-input")) and found["severity"] != "info" and found["where"]

    with fault(box, "slow"):
        report = box.report_when(named, pid)
    found = finding(report, "slow-input")
    assert (found["ranks"], found["where"]["line"]) == ([1], line_of(JOB, "slow"))
    assert report["ranks"][0]["seconds"]["peer_wait"] > report["ranks"][1]["seconds"]["peer_wait"]


def test_a_stuck_worker_is_named_recorded_and_not_injected(box, pid):
    with fault(box, "stuck", gated=True):
        assert hang_of(box, pid) == ("stuck-worker", [1], [1], line_of(JOB, "stuck"))
        refused = box.ddptop("attach", pid, "--inject", "--once")
        assert (refused.returncode, "the job is hung" in refused.stderr) == (2, True)
        assert finding(box.report(box.recording(f"bare_job-{pid}")), "hang")["workers"] == [1]
    moves(box, pid)


def test_a_missing_rank_is_named(box, pid):
    with fault(box, "missing", gated=True):
        assert hang_of(box, pid) == ("missing-rank", [1], [], line_of(JOB, "missing"))
    moves(box, pid)


def test_a_stopped_rank_is_named_with_ptrace_and_without(box, pid, tmp_path):
    refusing = tmp_path / "py-spy"
    refusing.write_text(
        "#!/bin/sh\necho 'Permission Denied: Try running again with elevated permissions' >&2\nexit 1\n"
    )
    refusing.chmod(0o755)
    rank = box.report(pid)["ranks"][1]["pid"]
    os.kill(rank, signal.SIGSTOP)
    try:
        assert hang_of(box, pid)[:2] == ("rank-stopped", [1])
        until(lambda: not list(box.runtime.iterdir()), "the collector to leave")
        env = {"DDPTOP_PY_SPY": str(refusing), "KUBERNETES_SERVICE_HOST": "set"}
        blind = until(
            lambda: finding(r := json.loads(box.ddptop("report", pid, "--json", env=env).stdout), "hang") and r
        )
    finally:
        os.kill(rank, signal.SIGCONT)
    assert finding(blind, "hang")["ranks"] == [1]
    assert any("SYS_PTRACE to securityContext" in notice for notice in blind["notices"])
    assert [(rank["seconds"]["total"], len(rank["workers"])) for rank in blind["ranks"]] == [(None, 2)] * 2
    until(lambda: not list(box.runtime.iterdir()), "the collector to leave")


def test_a_mismatched_collective_is_named(box, pid):
    with fault(box, "barrier"):
        assert hang_of(box, pid) == ("mismatched-collective", [1], [], line_of(JOB, "barrier"))


def test_spawned_ranks_and_tasks_with_no_launcher_each_make_one_job(sandbox):
    spawned = training(sandbox, python(JOB, "spawn"))
    idler = python("-c", "import time, torch; print('ready', flush=True); time.sleep(600)")
    step = {"SLURM_JOB_ID": "4711", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
    tasks = [sandbox.spawn(idler, f"task{n}", {**step, "SLURM_PROCID": str(n)}) for n in (3, 2)]
    until(lambda: all("ready" in sandbox.read(f"task{n}.out") for n in (2, 3)), "the tasks")
    report = sandbox.report(spawned.pid)
    assert [rank["pid"] for rank in report["ranks"]] == sorted(
        each.pid for each in psutil.Process(spawned.pid).children()
    )
    report = sandbox.report("4711")
    assert [(rank["rank"], rank["pid"]) for rank in report["ranks"]] == [(2, tasks[1].pid), (3, tasks[0].pid)]
    assert (report["job"]["world_size"], warnings_of(report)) == (4, [])


def test_the_workers_of_two_loaders_are_told_apart(sandbox):
    script = (
        "import time, torch; "
        "held = [iter(torch.utils.data.DataLoader(range(99), num_workers=n, multiprocessing_context='fork')) "
        "for n in (2, 3)]; print('ready', flush=True); time.sleep(600)"
    )
    job = sandbox.spawn(python("-c", script))
    until(lambda: "ready" in sandbox.read("job.out"), "the workers")
    report = sandbox.report_when(lambda report: sum(len(rank["workers"]) for rank in report["ranks"]) == 5, job.pid)
    workers = report["ranks"][0]["workers"]
    assert [(each["loader"], each["id"]) for each in workers] == [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)]
    assert [each["pid"] for each in workers] == children_of(job.pid)


def test_a_job_that_a_notebook_starts_is_one_of_its_own(sandbox):
    notebook = training(
        sandbox, python("-c", "import subprocess, sys, torch; subprocess.run(sys.argv[1:])", *python(JOB, "fork"))
    )
    (job,) = psutil.Process(notebook.pid).children()
    listed = {each["pid"]: each["world_size"] for each in json.loads(sandbox.ddptop("ls", "--json").stdout)}
    assert (listed[notebook.pid], listed[job.pid]) == (1, 2)
    assert sandbox.report(job.children()[-1].pid)["job"]["id"] == f"bare_job-{job.pid}"
