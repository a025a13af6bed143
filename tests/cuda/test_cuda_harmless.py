"""What the probe must never do to a CUDA job. On the stand-in, weights are equal whatever it does."""

import pytest
from cuda_jobs import HERE, assert_probe_held, line, loop
from harness import finding, line_of, python, torchrun

JOB = HERE / "weights_job.py"
pytestmark = pytest.mark.gpu
several = pytest.mark.gpu(count=2)


def test_the_self_test_passes(sandbox):
    done = sandbox.ddptop("doctor", "--self-test")
    assert (done.returncode, "on CUDA" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.parametrize(
    "command",
    [python(JOB, "eager"), python(JOB, "graph"), pytest.param(torchrun(2, JOB, "eager"), marks=several)],
    ids=["eager", "graph", "nccl"],
)
def test_weights_are_identical_and_the_cuda_clock_stays_on(sandbox, command):
    assert sandbox.call(command).returncode == 0
    bare = sandbox.read("0.sum")
    report = sandbox.record(command)
    assert sandbox.read("0.sum") == bare
    assert_probe_held(report)
    assert {rank["steps"] for rank in report["ranks"]} == {50 + 3 * ("graph" in command)}


@several
@pytest.mark.parametrize("scenario", ["captures_in_native_code", "events_of_a_side_stream"])
def test_a_job_that_checks_on_the_probe_passes(sandbox, scenario):
    assert_probe_held(sandbox.record(loop(scenario)))


@several
def test_a_stuck_worker_is_named_and_no_rank_gains_a_context(sandbox):
    sandbox.start(torchrun(2, JOB, "endless"), env={"CUDA_VISIBLE_DEVICES": "1,0"})
    sandbox.report_when(lambda report: [rank["steps"] > 20 for rank in report["ranks"]] == [True] * 2)
    (sandbox.folder / "stall").touch()
    report = sandbox.report_when(lambda report: (finding(report, "hang") or {}).get("where"))
    found, (waiter, late) = finding(report, "hang"), report["ranks"]
    assert (found["cause"], found["ranks"], line(found)) == ("stuck-worker", [1], line_of(JOB, "stalled"))
    assert (waiter["phase"], waiter["waits_for"], late["phase"]) == ("collective", [1], "data")
    gpus = [gpu for rank in report["ranks"] for gpu in rank["gpus"]]
    assert [gpu["index"] for gpu in gpus] == [1, 0]
    assert late["pid"] not in gpus[0]["pids"] and waiter["pid"] not in gpus[1]["pids"]
    assert 0 < gpus[0]["allocated_mb"] <= gpus[0]["reserved_mb"] <= gpus[0]["memory_mb"]


@several
def test_a_job_that_never_sets_its_device_gains_no_context_on_the_first(sandbox):
    sandbox.start(python(HERE / "second_gpu_job.py"))
    sandbox.report_when(lambda report: report["ranks"] and report["ranks"][0]["steps"] > 20)
    assert sandbox.ddptop("profile", "job", "--steps", "1").returncode == 0
    (sandbox.folder / "check").touch()
    report = sandbox.report_when(lambda report: "checked" in sandbox.read("job.out"), sandbox.recording())
    assert sandbox.read("job.out") == "checked: contexts on [1]\n"
    assert_probe_held(report)


def test_the_jobs_other_threads_go_on_while_a_full_queue_blocks_a_launch(sandbox):
    assert_probe_held(sandbox.record(python(HERE / "full_queue_job.py")))


@pytest.mark.gpu(stand_in=True)
def test_a_host_that_gets_too_far_ahead_is_told_of(sandbox):
    script = (
        "import torch\n"
        "model, inputs = torch.nn.Linear(1, 1).cuda(), torch.ones(1).cuda()\n"
        "model(inputs), torch.cuda._sleep(8 * 10**9)\n"
        "for _ in range(2500): model(inputs)\n"
    )
    report = sandbox.record(python("-c", script), env={"VGPU_QUEUE_DEPTH": "100000"})
    assert any("4,096 marks ahead" in notice for notice in report["notices"])
