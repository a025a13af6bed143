"""The live parts of finding a GPU's idle time. Recordings test the rules, in `test_recorded_gpu_jobs.py`."""

import pytest
from cuda_jobs import HERE, assert_probe_held
from harness import finding, line_of, python, until

GPU_JOBS = HERE.parents[1] / "benchmarks" / "gpu_jobs"
pytestmark = pytest.mark.gpu


def test_the_calls_that_sync_are_those_that_torch_warns_of(sandbox):
    done = sandbox.call(python(HERE / "syncs_job.py"))
    assert done.stdout == "checked 53\n", done.stderr


def test_a_trace_with_stacks_names_the_function_that_works_on_the_cpu(sandbox):
    trace = sandbox.folder / "trace.json.gz"
    assert sandbox.call(python(GPU_JOBS / "window_sr.py", "--seconds", 0.01, "--trace", trace)).returncode == 0
    found = finding(sandbox.report(trace), "idle-gpu")
    assert (found["cause"], found["where"]["function"]) == ("host-code", "region_mask")


def test_a_copy_from_pageable_memory_is_no_loading_and_is_counted_once(sandbox):
    report = sandbox.record(python(HERE / "copying_job.py"))
    found, seconds = finding(report, "slow-input"), report["ranks"][0]["seconds"]
    assert (found["cause"], found["where"]["line"]) == ("copy", line_of(HERE / "copying_job.py", "the copy"))
    assert seconds["compute"] == pytest.approx(60 * 0.03, rel=0.15)


def test_without_the_probe_an_idle_gpu_gets_no_all_clear(sandbox):
    job = sandbox.spawn(python(GPU_JOBS / "window_sr.py", "--seconds", 600))
    report = until(
        lambda: (
            (done := sandbox.ddptop("report", job.pid)).returncode == 0 and "NVML shows" in done.stdout and done.stdout
        )
    )
    assert "No findings" not in report and "its idle time counts as compute" in " ".join(report.split())


def test_no_look_at_the_stream_keeps_a_tensor_alive(sandbox):
    script = (
        "import gc, time, weakref, torch\n"
        "gc.disable()\n"
        "model, kept = torch.nn.Linear(1, 1).cuda(), []\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "def step():\n"
        "    loss = model(torch.ones(1, device='cuda'))\n"
        "    kept.append(weakref.ref(loss)), time.sleep(0.01), loss.backward(), optimizer.step()\n"
        "for _ in range(100): step()\n"
        "time.sleep(0.5)\n"
        "assert not [number for number, loss in enumerate(kept) if loss() is not None]\n"
    )
    assert_probe_held(sandbox.record(python("-c", script)))


def test_quick_calls_of_a_model_are_all_counted_and_a_pause_after_them_is_the_hosts(sandbox):
    script = (
        "import time, torch\n"
        "model, inputs = torch.nn.Linear(1, 1).cuda().eval(), torch.ones(3, 1).cuda()\n"
        "for _ in range(4):\n"
        "    for _ in range(1000): model(inputs)\n"
        "    time.sleep(0.7)\n"
        "for _ in range(96): model(inputs)\n"
    )
    report = sandbox.record(python("-c", script))
    assert_probe_held(report)
    (rank,), (stalls,) = report["ranks"], report["incidents"]
    assert (rank["steps"], stalls["kind"], stalls["count"]) == (4096, "host", 4)


def test_with_no_optimizer_and_no_loader_a_step_is_a_backward_pass(sandbox):
    script = (
        "import torch\n"
        "model, inputs = torch.nn.Linear(1, 1).cuda(), torch.ones(1).cuda()\n"
        "for _ in range(50): model(model(model(inputs))).backward()\n"
    )
    assert sandbox.record(python("-c", script))["ranks"][0]["steps"] == pytest.approx(50, abs=2)
