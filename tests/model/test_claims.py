"""How findings act on each other: a harmless fact changes no verdict, and no fault hides another."""

from dataclasses import replace

import pytest
from simulated_jobs import faulty, folded, model_of
from simulator import Fault, Job, Run

from ddptop.findings import resolver
from ddptop.findings.diagnose import diagnose
from ddptop.findings.finding import Finding
from ddptop.findings.hangs.in_collectives import by_collective
from ddptop.job.state import Position
from ddptop.wire.samples import Frame, GpuFacts, GpuFault, GpuReading, Switch, Sync

TOP_MHZ = 2000


def findings_of(job, *facts):
    ticks = folded(Run(job).ticks())
    for add in facts:
        add(job, ticks)
    return diagnose(model_of(ticks).snapshot()).findings


def switch_on(job, ticks, ranks=None):
    for facts in (each for tick in ticks for each in tick.facts if ranks is None or each.rank in ranks):
        facts.switches = [Switch("distributed-debug")]


def warm_gpu(job, ticks, clock_mhz=0.97 * TOP_MHZ):
    """The first culprit's GPU is throttled."""
    culprit = job.fault.ranks[0]
    for tick in (each for each in ticks if any(rank.rank == culprit for rank in each.ranks)):
        tick.gpu_facts = [GpuFacts(0, "GPU-0", max_clock_mhz=TOP_MHZ)]
        tick.gpus = [GpuReading(0, clock_mhz=round(clock_mhz), reasons=0x20)]
        for facts in (each for each in tick.facts if each.rank == culprit):
            facts.gpus = ["GPU-0"]


def corrected_ecc_errors(job, ticks):
    warm_gpu(job, ticks, TOP_MHZ)
    next(each for each in ticks if each.gpus).gpu_faults = [GpuFault(0, 92)]


def first_priced(findings):
    return next(each for each in findings if each.cost and each.ranks)


@pytest.mark.parametrize("fact", [switch_on, warm_gpu, corrected_ecc_errors])
@pytest.mark.parametrize("kind", ["compute", "pair", "stage", "input", "pause"])
@pytest.mark.parametrize("seed", [0, 7])
def test_a_harmless_fact_changes_neither_the_culprit_nor_its_cost(fact, kind, seed):
    job = replace(faulty(seed, kind), steps=30)
    plain, found = first_priced(findings_of(job)), first_priced(findings_of(job, fact))
    assert (found.name, found.ranks, found.fix) == (plain.name, plain.ranks, plain.fix)
    assert found.cost == pytest.approx(plain.cost, abs=0.03)


@pytest.mark.parametrize(("kind", "name"), [("input", "slow-input/no-workers"), ("pause", "host-pause/code")])
@pytest.mark.parametrize("mesh", [{"data": 4}, {"data": 2, "tensor": 2}])
def test_two_unrelated_faults_are_both_found(kind, name, mesh):
    job = Job(**mesh, layer_us=25_000, steps=30, fault=Fault("compute", (3,), 3), second_fault=Fault(kind, (0,), 1.6))
    found = {each.name: each for each in findings_of(job)}
    assert (found["slow-compute/one-rank"].ranks, found[name].ranks) == ([3], [0])
    saving = 1 - Run(replace(job, fault=None, second_fault=None)).length_us / Run(job).length_us
    assert (len(found), sum(each.cost for each in found.values())) == (2, pytest.approx(saving, abs=0.05))
    assert all("only when both are fixed" in each.fix for each in found.values())


STRAGGLER = Job(data=4, layer_us=25_000, steps=60, fault=Fault("compute", (3,), 2))


def test_a_switch_on_the_slow_rank_alone_explains_it():
    (found,) = findings_of(STRAGGLER, lambda job, ticks: switch_on(job, ticks, [3]))
    assert (found.code, found.ranks, found.cost) == ("debug-mode", [3], pytest.approx(STRAGGLER.saving(), abs=0.05))


@pytest.mark.parametrize(("clock", "throttle_share"), [(0.5, 1), (0.8, 0.4)])
def test_a_throttled_gpu_takes_what_its_clock_explains_and_the_rest_stays(clock, throttle_share):
    found = findings_of(STRAGGLER, lambda job, ticks: warm_gpu(job, ticks, clock * TOP_MHZ))
    costs = {each.code: each.cost for each in found}
    assert sum(costs.values()) == pytest.approx(STRAGGLER.saving(), abs=0.05)
    assert costs["throttled-gpu"] == pytest.approx(throttle_share * STRAGGLER.saving(), abs=0.05)


@pytest.mark.parametrize(
    ("code", "cost", "severity"),
    [("duplicate-data", 0.01, "warning"), ("duplicate-data", 0.5, "warning"), ("slow-input", 0.2, "info")],
)
def test_growth_is_demoted_only_by_what_explains_it(code, cost, severity):
    growth = Finding("slowing-down", "compute", "warning", "", "", [0], cost=0.25)
    other = Finding(code, None, "warning", "", "", [0], cost=cost)
    snapshot = model_of(Run(Job()).ticks()).snapshot()
    assert resolver.resolved(snapshot, [growth, other]) == [replace(growth, severity=severity), other]


@pytest.mark.parametrize(("line", "cost"), [(20, 0.3), (10, 0.1)])
def test_waste_that_all_ranks_have_takes_nothing_from_one_that_is_slow_at_another_line(line, cost):
    waste = Finding("idle-gpu", None, "warning", "", "", [0, 1], cost=0.2, where=Frame("train.py", 10, "step"))
    waste = replace(waste, explains=("slow-compute",), within_compute=True)
    slow = Finding("slow-compute", "one-rank", "warning", "", "", [1], cost=0.3, where=Frame("train.py", line, "step"))
    found = resolver.resolved(model_of(Run(Job(data=2)).ticks()).snapshot(), [waste, slow])
    assert {each.code: each.cost for each in found} == pytest.approx({"idle-gpu": 0.2, "slow-compute": cost})


def test_a_rank_whose_all_reduce_has_no_known_size_is_taken_to_be_in_the_usual_one():
    waiters = [Position(rank, waiting=Sync(1, 7, "all_reduce", size)) for rank, size in enumerate((64, 0, 128, 64))]
    assert [[each.rank for each in side] for side in by_collective(waiters)] == [[0, 1, 3], [2]]
