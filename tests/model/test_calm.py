"""A healthy job's ranks are compared less often, which must change no answer."""

from dataclasses import replace

import pytest
from simulated_jobs import folded, healthy, model_of
from simulator import Fault, Job, Run

from ddptop.findings.diagnose import diagnose
from ddptop.present.report import report


def both_models(job, calm_ticks, until_us=None):
    ticks = folded(Run(job).ticks(until_us))
    plain = model_of(ticks)
    for tick in ticks[calm_ticks]:
        tick.calm = True
    return plain, model_of(ticks)


@pytest.mark.parametrize("seed", [0, 3, 6, 9, 15])
def test_the_figures_at_any_moment_are_those_of_a_job_that_is_compared_each_second(seed):
    job = replace(healthy(seed), steps=40, ranks_per_node=8)
    job = replace(job, layer_us=job.layer_us * 16_000_000 // Run(job).length_us)
    plain, calm = both_models(job, slice(2, None), until_us=14_500_000)
    assert calm.state.calm_beats > 0
    expected, found = (report(diagnose(each.snapshot())) for each in (plain, calm))
    assert found["findings"] == expected["findings"] and found["notices"] == []
    for own, other in zip(found["ranks"], expected["ranks"], strict=True):
        assert own["steps"] == other["steps"]
        assert own["seconds"] == pytest.approx(other["seconds"], abs=0.005)


def test_a_job_with_many_messages_is_compared_before_they_pile_up():
    job = Job(pipeline=4, microbatches=100, layers=1, layer_us=3000, steps=5)
    plain, calm = both_models(job, slice(1, None), until_us=4_500_000)
    held, usual = (sum(len(rank.rows) for rank in each.state.ranks.values()) for each in (calm, plain))
    assert calm.state.calm_beats < 2 and held < 2 * usual


def test_a_hang_is_seen_as_soon_and_has_its_own_seconds_in_the_history():
    job = Job(data=2, layer_us=350_000, steps=5, fault=Fault("freeze", (1,)))  # it freezes after 8.5 s
    plain, calm = both_models(job, slice(2, 9), until_us=40_000_000)
    assert [(each.code, each.ranks) for each in diagnose(calm.snapshot()).findings] == [("hang", [1])]
    assert [rank.history for rank in calm.state.ranks.values()] == [rank.history for rank in plain.state.ranks.values()]
