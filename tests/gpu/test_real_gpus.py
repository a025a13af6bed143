"""On real CUDA devices. Run these first on any machine that has one: `pytest -m gpu`."""

from pathlib import Path

import pytest
from harness import DDPTOP, finding, line_of, python, torchrun, until

from ddptop.doctor.training import find_torch

JOB = Path(__file__).with_name("real_job.py")
GPUS = find_torch().gpus if Path("/dev/nvidiactl").exists() else 0
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]
several = pytest.mark.skipif(GPUS < 2, reason="needs two CUDA devices")


def stepping(sandbox, command):
    sandbox.start(command)
    return sandbox.report_when(lambda report: report["ranks"] and all(rank["steps"] > 20 for rank in report["ranks"]))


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
    assert all(rank["clock"] == "cuda" and rank["steps"] >= 50 for rank in report["ranks"])
    assert not [notice for notice in report["notices"] if notice.startswith("Probe")]


def test_nvml_readings_and_a_profiler_window(sandbox):
    stepping(sandbox, python(JOB, "endless"))
    done = sandbox.ddptop("profile", "job")
    assert (done.returncode, "CUPTI" in done.stderr) == (0, True), done.stderr
    (rank,) = sandbox.report("job")["ranks"]
    (gpu,) = rank["gpus"]
    assert 0 < gpu["allocated_mb"] <= gpu["reserved_mb"] <= gpu["memory_mb"]
    assert 0 < rank["kernels"]["compute_us"] < rank["kernels"]["span_us"]


@several
def test_a_hang_under_nccl_is_named_and_no_rank_gains_a_context(sandbox):
    stepping(sandbox, torchrun(2, JOB, "endless"))
    (sandbox.folder / "stall").touch()
    report = sandbox.report_when(lambda report: (finding(report, "hang") or {}).get("where"))
    found = finding(report, "hang")
    assert (found["cause"], found["ranks"], found["where"]["line"]) == ("stuck-worker", [1], line_of(JOB, "stalled"))
    assert report["ranks"][0]["waits_for"] == [1]
    assert report["ranks"][1]["pid"] not in report["ranks"][0]["gpus"][0]["pids"]


@several
@pytest.mark.parametrize(("demo", "name"), [("dp-inference", "data-parallel/overhead"), ("dp-idle-gpu", "idle-gpu/")])
def test_the_data_parallel_demos(sandbox, demo, name):
    sandbox.spawn([*DDPTOP, "demo", demo, "--job", "job"])
    assert until(lambda: name in sandbox.read("job.err"), name)
