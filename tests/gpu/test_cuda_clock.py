"""The probe's real hooks on the simulated device, through `ddptop run` to a report."""

import json

import pytest
from gpu_fixtures import SIMULATED_JOB, build_driver, cpu_build_only
from harness import Sandbox, faults_of, finding, line_of, python, until
from stand_in_driver import uuid_of

pytestmark = cpu_build_only()


def truth_of(sandbox, rank=0):
    return json.loads(sandbox.read(f"truth-{rank}.json"))


def assert_lawful(sandbox, report):
    assert not (sandbox.folder / "violations").exists(), sandbox.read("violations")
    assert not [notice for notice in report["notices"] if notice.startswith("Probe:")]
    assert {rank["clock"] for rank in report["ranks"]} == {"cuda"}


def test_a_wait_that_queued_work_hides_is_no_data_wait(sandbox):
    report = sandbox.record(python(SIMULATED_JOB, "hidden"))
    assert_lawful(sandbox, report)
    (rank,), truth = report["ranks"], truth_of(sandbox)
    # The host waited 60 ms for each of 30 batches. The stream starved for whatever it was not busy.
    assert rank["seconds"]["data_wait"] <= truth["total"] - truth["busy"] + 0.05
    assert rank["seconds"]["compute"] >= truth["busy"] - 0.1
    assert rank["steps"] == 30
    assert truth["events"] < 100, "events are used again: there were 240 marks"


def test_graphs_are_captured_in_silence_and_their_replays_are_steps(sandbox):
    report = sandbox.record(python(SIMULATED_JOB, "graphs"))
    assert_lawful(sandbox, report)  # which covers the workers forked after the clock began
    (rank,) = report["ranks"]
    assert rank["steps"] == 1 + 3 * 12
    assert rank["seconds"]["compute"] >= truth_of(sandbox)["busy"] - 0.1


def test_collectives_on_a_side_stream_are_charged_to_the_late_rank(sandbox):
    report = sandbox.record(python(SIMULATED_JOB, "sharded"))
    assert_lawful(sandbox, report)
    seconds = report["ranks"][0]["seconds"]
    assert seconds["peer_wait"] + seconds["comm"] == pytest.approx(truth_of(sandbox)["waited"], rel=0.15)
    assert seconds["peer_wait"] > 3 * seconds["comm"]
    assert [(each["code"], each["ranks"]) for each in faults_of(report)] == [("slow-input", [1])]


@pytest.fixture(scope="module")
def starved(tmp_path_factory):
    """DDP on NCCL, seen while rank 1 is stuck in a sample and again at the end."""
    box = Sandbox(tmp_path_factory.mktemp("starved"))
    driver = build_driver(box.folder / "driver", count=4)
    driver.set(2, power=80_000)
    driver.set(1, utilization=0, power=69_000)
    try:
        process = box.start(python(SIMULATED_JOB, "starved"), env=driver.env)
        until((box.folder / "nccl-dump-0").exists, "a dump of NCCL's flight recorder")
        box.stuck = box.report_when(
            lambda report: report["ranks"][1]["steps"] >= 47 and report["ranks"][0]["waits_for"] == [1]
        )
        box.frames = {
            width: box.ddptop("attach", "job", "--once", env={"COLUMNS": str(width)}).stdout for width in (80, 160)
        }
        (box.folder / "go").touch()
        assert process.wait(120) == 0, box.read("job.err")
        box.final = box.report(box.recording())
        yield box
    finally:
        box.close()


def test_each_part_is_what_the_device_saw(starved):
    assert_lawful(starved, starved.final)
    for rank in starved.final["ranks"]:
        seconds, truth = rank["seconds"], truth_of(starved, rank["rank"])
        near = 0.05 * truth["total"]
        assert seconds["total"] == pytest.approx(truth["total"], abs=near)
        assert seconds["compute"] == pytest.approx(truth["busy"], abs=near)
        assert seconds["peer_wait"] + seconds["comm"] == pytest.approx(truth["waited"], abs=near)
        assert rank["steps"] == 52


def test_the_starved_rank_is_blamed_and_not_the_one_that_spins(starved):
    assert [(each["code"], each["ranks"]) for each in faults_of(starved.final)] == [("slow-input", [1])]
    lines = {line_of(SIMULATED_JOB, marker) for marker in ("slow", "stuck")}
    assert finding(starved.final, "slow-input")["where"]["line"] in lines


def test_a_host_that_has_run_past_the_collective_still_waits_for_its_peer(starved):
    waiter, late = starved.stuck["ranks"]
    assert (waiter["phase"], waiter["waits_for"], late["phase"]) == ("host", [1], "data")


def test_a_busy_gpu_that_only_waits_is_explained(starved):
    summaries = " ".join(each["summary"] for each in starved.stuck["findings"])
    assert "100% busy at 80 of 700 W" in summaries


def test_gpus_are_matched_by_uuid_and_carry_the_allocators_memory(starved):
    gpus = [gpu for rank in starved.stuck["ranks"] for gpu in rank["gpus"]]
    assert [(gpu["index"], gpu["uuid"]) for gpu in gpus] == [(2, f"GPU-{uuid_of(2)}"), (1, f"GPU-{uuid_of(1)}")]
    assert (gpus[0]["memory_mb"], gpus[0]["allocated_mb"], gpus[0]["reserved_mb"]) == (31744, 20000, 30000)


@pytest.mark.parametrize("width", [80, 160])
def test_the_overview_has_gpu_columns(starved, width):
    lines = starved.frames[width].splitlines()
    assert max(map(len, lines)) <= width
    assert any("100%" in line and "80/700W" in line for line in lines)
