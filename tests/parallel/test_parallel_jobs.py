"""Real model-parallel jobs on gloo: each planted culprit is named, and no rank of a healthy twin is."""

from pathlib import Path

import pytest
from harness import FIXTURES, SOAK, finding, line_of, python

from ddptop.feed.opening import open_recording

JOB = Path(__file__).parent / "parallel_job.py"
# Each with its ranks, the slow ones, the cause and the roles of its groups.
KINDS = {
    "1f1b": (3, [1], "stage", {"pipeline"}),
    "dtensor": (2, [1], "one-rank", {"tensor"}),
    "mesh": (4, [2, 3], "one-rank", {"tensor", "data"}),
    "experts": (2, [0], "one-rank", {"expert"}),
}


def record(sandbox, kind, ranks, slow=(), *more):
    steps = 8 if kind in ("1f1b", "interleaved") else 14
    command = python(JOB, kind, "--ranks", ranks, "--ms", 30, "--steps", steps, "--slow", *slow, *more)
    if not slow and not SOAK:
        return sandbox.report(FIXTURES / "cases" / "healthy-parallel" / kind)
    if slow and kind in ("mesh", "dtensor"):  # the other kinds try their hooks
        return sandbox.recorded(f"{kind}-slow", command)
    return sandbox.record(command)


def blamed(report):
    return [
        (each["cause"], each["ranks"])
        for each in report["findings"]
        if each["code"] in ("slow-compute", "unexplained") and each["ranks"]
    ]


def assert_names(report, cause, slow):
    assert blamed(report) == [(cause, slow)]
    caused_s = [rank["caused_wait_s"] for rank in report["ranks"]]
    assert sum(caused_s[each] for each in slow) > 0.75 * sum(caused_s)
    assert not [each for each in report["notices"] if "GPU" not in each]


@pytest.mark.parametrize("kind", KINDS)
def test_the_planted_culprit_is_named(sandbox, kind):
    ranks, slow, cause, roles = KINDS[kind]
    report = record(sandbox, kind, ranks, slow, *["--trace", "traces"] * (kind == "1f1b"))
    assert_names(report, cause, slow)
    assert {each["role"] for each in report["groups"] if each["calls"] >= 8} == roles
    where = finding(report, "slow-compute")["where"]
    # A job that ends before its lines are sampled still has the module that differs.
    assert where["line"] in (line_of(JOB, "the work"), line_of(JOB, "the block"))
    if kind == "1f1b":
        assert blamed(sandbox.report("traces")) == [(cause, slow)]


@pytest.mark.parametrize("kind", ["interleaved", *list(KINDS)[1:]])
def test_a_healthy_twin_has_no_blame(sandbox, kind):
    report = record(sandbox, kind, KINDS.get(kind, [2])[0])
    assert blamed(report) == []
    assert [each for each in report["findings"] if each["ranks"] and each["severity"] != "info"] == []


def test_a_collective_in_a_compiled_graph_is_timed(sandbox):
    report = record(sandbox, "compiled", 2, [1], "--steps", 30)
    assert_names(report, "one-rank", [1])
    assert report["ranks"][0]["seconds"]["peer_wait"] > report["ranks"][0]["seconds"]["compute"]


def test_collectives_that_cannot_be_timed_take_the_place_of_the_tick(sandbox):
    report = record(sandbox, "hidden", 2, [1], "--ms", 5, "--steps", 30)
    assert "cannot be timed" in report["notices"][0]
    screen = sandbox.ddptop("replay", sandbox.recording()).stdout
    assert "cannot be timed" in screen and "No findings" not in screen


def test_folded_collectives_are_all_counted_and_still_show_the_culprit(sandbox):
    report = record(sandbox, "dense", 4, [3], "--ms", 8, "--steps", 10)
    assert_names(report, "one-rank", [3])
    assert {each["calls"] for each in report["groups"] if each["role"] == "tensor"} == {20 * 10}
    spans = [
        span for tick in open_recording(sandbox.recording()).ticks(0) for rank in tick.ranks for span in rank.spans
    ]
    assert len(spans) < 4 * 10 * 10
    assert 0 < report["job"]["overhead"] < 0.05


def test_another_threads_collectives_in_ddps_own_group_are_told_of(sandbox):
    script = (
        "import threading, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(1))\n"
        "for _ in range(40):\n"
        "    model(torch.ones(2, 1)).sum().backward()\n"
        "    (thread := threading.Thread(target=dist.barrier)).start(), thread.join()\n"
    )
    assert "cannot be timed" in sandbox.record(python("-c", script))["notices"][0]
