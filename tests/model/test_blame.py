"""The model against the simulator, over meshes, schedules, hosts that run ahead, noise and faults."""

from dataclasses import replace

import pytest
from harness import finding, warnings_of
from simulated_jobs import MESHES, diagnosis_of, faulty, healthy, report_of
from simulator import Fault, Job, Run

from ddptop.present.chains import chains

ANSWERS = {
    "compute": ("slow-compute", "one-rank"),
    "layer": ("slow-compute", "one-rank"),
    "pair": ("slow-compute", "one-rank"),
    "stage": ("slow-compute", "stage"),
    "input": ("slow-input", "no-workers"),
    "pause": ("host-pause", "code"),
}
SEEDS = {"compute": range(15), "layer": range(15, 30, 2), "pair": range(7), "stage": range(8)}
CASES = [(kind, seed) for kind in ANSWERS for seed in SEEDS.get(kind, range(kind == "pause", 16, 2))]


def blaming(report):
    return [each for each in report["findings"] if each["ranks"]]


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_the_culprit_alone_is_named_and_charged_and_the_cost_is_the_saving(kind, seed):
    job = faulty(seed, kind)
    report = report_of(job)
    (found,) = blaming(report)
    assert (found["code"], found["cause"], found["ranks"]) == (*ANSWERS[kind], list(job.fault.ranks))
    assert found["cost"] == pytest.approx(job.saving(), abs=0.05)
    assert finding(report, "unexplained") is None
    # Noise makes every rank a little late now and then, and that is its own doing.
    caused_s = {rank["rank"]: rank["caused_wait_s"] for rank in report["ranks"]}
    assert sum(caused_s[rank] for rank in job.fault.ranks) > 0.9 * sum(caused_s.values()) > 0


@pytest.mark.parametrize(("kind", "seed"), CASES[::5])
def test_without_noise_no_victim_is_charged_at_all(kind, seed):
    job = replace(faulty(seed, kind), noise=0)
    victims = [rank for rank in report_of(job)["ranks"] if rank["rank"] not in job.fault.ranks]
    assert max(rank["caused_wait_s"] for rank in victims) < 0.01


@pytest.mark.parametrize("seed", range(len(MESHES)))
def test_a_healthy_job_has_no_warning_and_its_replay_has_its_length(seed):
    report = report_of(healthy(seed))
    assert warnings_of(report) == blaming(report) == []
    assert abs(report["job"]["replay_error"]) < 0.02


@pytest.mark.parametrize("seed", range(len(MESHES)))
def test_a_frozen_rank_is_named_and_charged_while_the_wait_lasts(seed):
    job = faulty(seed, "freeze")
    report = report_of(job, until_us=12_000_000)
    (found,) = blaming(report)
    assert (found["code"], found["cause"], found["ranks"]) == ("hang", "missing-rank", list(job.fault.ranks))
    for rank in report["ranks"]:
        culprit = rank["rank"] in job.fault.ranks
        assert rank["waits_for"] == ([] if culprit else list(job.fault.ranks))
        assert rank["caused_wait_s"] > 7 * (len(job.places) - 1) if culprit else rank["caused_wait_s"] < 0.2


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved"])
def test_the_advised_microbatches_halve_the_bubble(schedule):
    job = Job(pipeline=4, microbatches=4, layers=1, schedule=schedule, steps=24, noise=0.005)
    found = finding(report_of(job), "pipeline-bubble")
    assert (found["cause"], found["ranks"], found["evidence"]["microbatches"]) == ("schedule", [], 4)

    def idle(job):
        return 1 - job.steps * job.microbatches * 3 * job.layer_us / Run(job).length_us

    assert found["cost"] == pytest.approx(idle(job), abs=0.06)
    wanted = found["evidence"]["microbatches_to_halve"]
    advised = replace(job, microbatches=wanted + -wanted % 4 * (schedule == "interleaved"))
    assert idle(advised) == pytest.approx(idle(job) / 2, abs=0.04)


@pytest.mark.parametrize(("stages", "schedule"), [(2, "1f1b"), (4, "1f1b"), (4, "gpipe"), (4, "interleaved")])
def test_microbatches_of_mixed_lengths_are_a_rotating_loss_and_a_busy_host_is_not(stages, schedule):
    even = Job(pipeline=stages, schedule=schedule, layers=1, microbatches=12, layer_us=6000)
    mixed = replace(even, lengths=(0.25, 0.25, 0.5, 3))
    (found,) = blaming(report := report_of(mixed))
    assert (found["cause"], finding(report, "unexplained")) == ("rotating", None)
    assert found["cost"] == pytest.approx(1 - Run(even).length_us / Run(mixed).length_us, abs=0.06)
    assert blaming(report_of(replace(even, noise=0.4))) == []


def test_a_slow_link_in_one_group_is_no_ranks_lateness():
    job = Job(data=2, tensor=2, layer_us=25_000, steps_ahead=1, fault=Fault("link", (0,), 400))
    (found,) = warnings_of(report_of(job))
    assert (found["code"], found["cause"]) == ("comm-bound", "transfer")


def test_waiting_that_moves_from_rank_to_rank_within_a_step_is_unexplained_and_gets_no_tick():
    job = Job(expert=4, layers=40, layer_us=2000, noise=0.35, steps_ahead=1)
    (found,) = report_of(job)["findings"]
    assert (found["code"], found["cause"], found["ranks"]) == ("unexplained", "peer-wait", [])
    assert found["cost"] == pytest.approx(1 - Run(replace(job, noise=0)).length_us / Run(job).length_us, abs=0.06)


def test_groups_have_their_roles_and_share_out_all_time_blocked():
    job = Job(data=2, tensor=2, pipeline=2, expert=2, microbatches=4, steps=6, fault=Fault("compute", (5,)))
    report = report_of(job)
    for axis in ("data", "tensor", "pipeline", "expert"):
        found = {tuple(each["ranks"]) for each in report["groups"] if each["role"] == axis}
        assert found == {job.group(rank, axis) for rank in range(16)}
    assert {each["calls"] for each in report["groups"] if each["role"] == "tensor"} == {6 * 4 * 2 * 2}
    for of_group, of_rank in (("peer_wait_s", "peer_wait"), ("comm_s", "comm")):
        total_s = sum(rank["seconds"][of_rank] for rank in report["ranks"])
        assert sum(each[of_group] for each in report["groups"]) == pytest.approx(total_s, abs=0.01)


def test_a_chain_of_waits_is_followed_through_every_group():
    job = Job(tensor=2, pipeline=2, microbatches=6, fault=Fault("freeze", (3,)))
    assert chains(diagnosis_of(job, 12_000_000)) == ["0-2 wait for 3 through tp, pp"]
    slow = replace(job, fault=Fault("compute", (3,), 3))
    assert chains(diagnosis_of(slow)) == ["0-2 wait for 3 through tp, pp"]


def test_figures_for_each_step_leave_out_the_steps_of_warm_up_with_their_time():
    slow = finding(report_of(Job(data=2, noise=0, steps=8, fault=Fault("compute", (1,), 3))), "slow-compute")
    assert (slow["evidence"]["phase"], slow["evidence"]["typical_ms_per_step"]) == ("backward", 32)
    shared = finding(report_of(Job(data=2, noise=0, steps=8, transfer_us=50_000)), "comm-bound")["evidence"]
    assert (shared["syncs_per_step"], shared["exposed_ms_per_step"]) == (1, 50)


@pytest.mark.parametrize("noise", [0.3, 0.9])
def test_a_rank_that_is_slow_now_and_then_stands_out_among_ranks_that_vary_much(noise):
    job = Job(data=2, layers=1, layer_us=15_000, noise=noise, steps=180, steps_ahead=1)
    assert finding(report_of(job), "slow-compute") is None
    found = finding(report_of(job := replace(job, fault=Fault("spike", (1,), 6))), "slow-compute")
    assert found["ranks"] == [1] and found["cost"] == pytest.approx(job.saving(), abs=0.05)
