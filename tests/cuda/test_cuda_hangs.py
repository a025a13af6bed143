"""Hangs under NCCL, where the host runs on and only the GPU stops, and waits that are no hang."""

import pytest
from cuda_jobs import LOOPS, PLANTED, announced, hung, line, loop, planted, tell_nvml, verdict
from harness import PATIENCE_S, finding, line_of

pytestmark = pytest.mark.gpu(count=2)


@pytest.mark.parametrize(
    ("flags", "cause", "marker"),
    [
        ("--hang frozen", "missing-rank", "the frozen rank"),
        ("--hang frozen --fsdp", "missing-rank", "the frozen rank"),
        ("--hang skip --metric", "mismatched-collective", "the metric"),
        ("--hang extra", "mismatched-collective", "the extra collective"),
        ("--hang leave", "mismatched-collective", "leaves the loop"),
    ],
)
def test_the_rank_that_departed_is_named_at_its_line_and_step(sandbox, flags, cause, marker):
    report, found = hung(sandbox, planted(f"{flags} --gpu-ms 30"), line)
    assert verdict(report) == [(f"hang/{cause}", [1])]
    assert line(found) == line_of(PLANTED, marker)
    assert [rank["steps"] for rank in report["ranks"]] == [30, 30]
    if cause == "mismatched-collective":
        assert found["evidence"]["why"] == ("left-loop" if "leave" in flags else "extra-collective")
        assert found["evidence"]["step"] == 30


@pytest.mark.parametrize(
    ("scenario", "cause", "ranks", "marker"),
    [
        ("both_receive", "mismatched-collective", [0, 1], "the receive"),
        ("batch_unanswered", "missing-rank", [1], "never answers"),
        ("frozen_beside_a_graph", "missing-rank", [1], "beside the graph"),
        ("functional_collective_unanswered", "missing-rank", [1], "before the functional collective"),
        ("gathers_alone", "mismatched-collective", [0, 1], "the lone gather"),
    ],
)
def test_hangs_in_sends_and_in_collectives_that_pass_no_hook(sandbox, scenario, cause, ranks, marker):
    report, found = hung(sandbox, loop(scenario), line)
    assert (verdict(report), line(found)) == ([(f"hang/{cause}", ranks)], line_of(LOOPS, marker))
    assert set(announced(sandbox.read("job.err"))) <= {f"hang/{cause}"}


def test_it_needs_no_flight_recorder(sandbox):
    sandbox.env["TORCH_FR_BUFFER_SIZE"] = "0"
    report, found = hung(sandbox, planted("--hang skip --metric --gpu-ms 30"), line)
    assert (verdict(report), line(found)) == ([("hang/mismatched-collective", [1])], line_of(PLANTED, "the metric"))


def test_the_hang_stays_the_verdict_after_nccls_timeout(sandbox):
    sandbox.env["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "300"
    report = sandbox.record(planted("--hang frozen --item --timeout-s 12"), exit_code=1)
    assert verdict(report) == [("hang/missing-rank", [1])]
    assert "making progress again" not in sandbox.last.stderr
    assert report["ranks"][0]["seconds"]["peer_wait"] > 10 > report["ranks"][0]["seconds"]["comm"]
    assert sandbox.ddptop("report", sandbox.recording(), "--fail-on", "critical").returncode == 1


def test_a_job_that_is_ended_leaves_the_dumps_of_the_recorder_in_use(sandbox):
    sandbox.env["VGPU_SPIN"] = "1"  # a host that spins in CUDA shows no sign of life by that
    run = sandbox.start(planted("--hang frozen --item --gpu-ms 30"), options=["--end-hung-after", "1s"])
    assert run.wait(PATIENCE_S) == 75
    assert verdict(sandbox.report(sandbox.recording() / "dumps")) == [("hang/missing-rank", [1])]


@pytest.mark.gpu(count=2, stand_in=True)
def test_a_stuck_gpu_is_a_hardware_fault_only_once_its_driver_says_so(sandbox):
    report, found = hung(sandbox, planted("--hang kernel --gpu-ms 30"))
    assert (verdict(report), line(found)) == ([("hang/missing-rank", [1])], None)

    tell_nvml(sandbox, 1, xid=13)  # a program's own error
    tell_nvml(sandbox, 0)  # and a fault of the GPU that only waits
    report = sandbox.report_when(lambda report: all(rank["gpus"][0]["faults"] for rank in report["ranks"]))
    found = finding(report, "hang")
    assert not {"hardware", "Xid"} & set(f"{found['summary']} {found['fix']}".split())
    assert "Rank 0's GPU 0 reported an uncorrected ECC error." in report["notices"]

    tell_nvml(sandbox, 1, xid=79)
    found = finding(sandbox.report_when(lambda report: "Xid 79" in finding(report, "hang")["summary"]), "hang")
    assert (found["ranks"], found["evidence"]["gpu_faults"]) == ([1], [{"rank": 1, "gpu": 1, "xid": 79}])
    assert found["fix"].startswith("Leave GPU 1 of ")


@pytest.mark.parametrize("scenario", ["late_then_save", "slow_to_compile_backward"])
def test_a_long_wait_for_a_rank_that_works_is_no_hang(sandbox, scenario):
    report = sandbox.record(loop(scenario))
    assert not [name for name in announced(sandbox.last.stderr) if name.startswith("hang")]
    if scenario == "late_then_save":
        assert (line(report["incidents"][0]), report["incidents"][0]["stalls"][0]["rank"]) == (
            line_of(LOOPS, "the save"),
            0,
        )
