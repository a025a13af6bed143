"""Joining the nodes' digests gives what folding all their ticks gives, and what a large job leaves out costs little."""

import copy
from collections import defaultdict
from dataclasses import replace

import pytest
from harness import FIXTURES, finding, warnings_of
from simulated_jobs import MESHES, faulty, folded, healthy, model_of
from simulator import Fault, Job, Run

from ddptop.feed.merge import unpack_digest
from ddptop.feed.opening import open_recording
from ddptop.feed.recorder.recorder import Recorder
from ddptop.findings.diagnose import diagnose
from ddptop.job import exchanges, scale, step_sample
from ddptop.job.model import Model
from ddptop.present.report_json import report


def joined(ticks):
    """As a viewer has the job: each node's own recorder takes its ticks, and passes packed digests on."""
    recorders, model = defaultdict(lambda: Recorder(None, Model())), Model()
    for tick in ticks:
        if packed := recorders[tick.node].take(tick):
            model.join(unpack_digest(packed))
    return model


def answer(model):
    assert not model.state.failures
    return report(diagnose(model.snapshot()))


def ticks_of(job, until_us=None):
    ticks = folded(Run(job).ticks(until_us))
    for facts in (facts for tick in ticks for facts in tick.facts):
        facts.has_optimizer = True
    return ticks


def named(found):
    return [(each["code"], each["cause"], each["ranks"]) for each in found["findings"] if each["ranks"]]


def shares(found):
    total = sum(rank["seconds"]["total"] for rank in found["ranks"])
    return {
        part: sum(rank["seconds"][part] for rank in found["ranks"]) / total for part in found["ranks"][0]["seconds"]
    }


@pytest.mark.parametrize(
    ("kind", "seed"), [(kind, n) for kind in ("compute", "input", "pause") for n in range(0, 16, 3)]
)
def test_digests_give_the_report_that_ticks_give(kind, seed):
    ticks = ticks_of(replace(faulty(seed, kind), ranks_per_node=2))
    assert answer(joined(copy.deepcopy(ticks))) == answer(model_of(ticks))


@pytest.mark.parametrize("seed", range(0, 16, 3))
def test_so_they_do_in_a_hang(seed):
    ticks = ticks_of(replace(faulty(seed, "freeze"), ranks_per_node=1), 12_000_000)
    assert answer(joined(copy.deepcopy(ticks))) == answer(model_of(ticks))


@pytest.mark.parametrize("folder", sorted((FIXTURES / "stand-in").iterdir())[::4], ids=lambda each: each.name)
def test_and_in_real_jobs_with_all_that_they_report(folder):
    assert answer(joined(open_recording(folder).ticks(0))) == answer(model_of(open_recording(folder).ticks(0)))


@pytest.fixture
def as_if_large(monkeypatch):
    """Exchanges, details that stay packed, readings that are held back, and one step of each few replayed."""

    def switch_on():
        monkeypatch.setattr(exchanges, "FROM_RANKS", 1)
        monkeypatch.setattr(scale, "routine_s", lambda ranks: 8)
        monkeypatch.setattr(scale, "_LARGE", 1)
        monkeypatch.setattr(step_sample, "ROWS", 1)

    return switch_on


@pytest.mark.parametrize(
    ("kind", "seed"), [(kind, n) for kind in ("compute", "stage", "input", "pause") for n in range(1, 16, 4)]
)
def test_a_large_job_has_the_same_blame_and_the_cost_is_the_saving(kind, seed, as_if_large):
    job = replace(faulty(seed, kind), steps=30, ranks_per_node=2)
    in_full = answer(model_of(ticks_of(job)))
    as_if_large()
    large = answer(joined(ticks_of(job)))
    assert named(large) == named(in_full) and large["notices"] == []
    assert next(each["cost"] for each in large["findings"] if each["ranks"]) == pytest.approx(job.saving(), abs=0.06)
    assert shares(large) == pytest.approx(shares(in_full), abs=0.02)
    assert [rank["seconds"]["total"] for rank in large["ranks"]] == [
        rank["seconds"]["total"] for rank in in_full["ranks"]
    ]


@pytest.mark.parametrize("seed", range(len(MESHES)))
def test_a_healthy_large_job_blames_nobody_and_has_the_same_bubble_and_groups(seed, as_if_large):
    job = replace(healthy(seed), ranks_per_node=2)
    in_full = answer(model_of(ticks_of(job)))
    as_if_large()
    large = answer(joined(ticks_of(job)))
    assert warnings_of(large) == named(large) == []
    assert [each["role"] for each in large["groups"]] == [each["role"] for each in in_full["groups"]]
    if bubble := finding(in_full, "pipeline-bubble"):
        found = finding(large, "pipeline-bubble")
        assert found["cost"] == pytest.approx(bubble["cost"], abs=0.03)
        assert found["evidence"]["microbatches"] == job.microbatches


@pytest.mark.parametrize("seed", range(0, 16, 2))
def test_a_frozen_rank_of_a_large_job_is_named(seed, as_if_large):
    as_if_large()
    job = replace(faulty(seed, "freeze"), ranks_per_node=2)
    assert named(answer(joined(ticks_of(job, 12_000_000)))) == [("hang", "missing-rank", list(job.fault.ranks))]


def test_a_pause_that_a_late_stage_makes_while_the_pipeline_fills_costs_nothing(as_if_large):
    as_if_large()
    job = Job(pipeline=4, microbatches=4, layers=1, layer_us=20_000, steps=20, fault=Fault("pause", (3,), 0.3))
    assert job.saving() < 0.01
    assert named(answer(joined(ticks_of(job)))) == []


def test_microbatches_of_mixed_lengths_are_seen_in_exchanges_and_a_busy_host_is_not_taken_for_them(as_if_large):
    as_if_large()
    even = Job(pipeline=4, layers=1, microbatches=12, layer_us=6000, steps=30)
    mixed = replace(even, lengths=(0.25, 0.25, 0.5, 3))
    found = finding(answer(joined(ticks_of(mixed))), "slow-compute")
    assert found["cause"] == "rotating"
    assert found["cost"] == pytest.approx(1 - Run(even).length_us / Run(mixed).length_us, abs=0.1)
    assert named(answer(joined(ticks_of(replace(even, noise=0.4))))) == []
