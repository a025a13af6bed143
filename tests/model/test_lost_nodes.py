"""A node whose samples stop, or come late, while its ranks train on."""

from dataclasses import replace

import pytest
from harness import finding, warnings_of
from simulated_jobs import folded, model_of
from simulator import Fault, Job, Run

from ddptop.findings.diagnose import diagnose
from ddptop.present.report_json import report

JOB = Job(data=3, ranks_per_node=1, layer_us=25_000, steps=300, fault=Fault("input", (2,), 1))
FROM_S = 8


def ticks_with_a_gap(node, gap_s):
    """After the gap one tick has all the spans, as when a collector was suspended."""
    ticks, held, seconds = [], [], 0
    for tick in folded(Run(JOB).ticks()):
        if tick.node == node:
            seconds += 1
            if FROM_S < seconds <= FROM_S + gap_s:
                held += tick.ranks[0].spans
                continue
            tick.ranks[0].spans, held = held + tick.ranks[0].spans, []
        ticks.append(tick)
    return ticks


@pytest.mark.parametrize("gap_s", [15, 45, 1000])
@pytest.mark.parametrize("node", ["node0", "node2"])
def test_the_others_figures_and_the_cost_stay_as_they_were(node, gap_s):
    true, found = (report(diagnose(model_of(ticks_with_a_gap(node, each)).snapshot())) for each in (0, gap_s))
    for part, seconds in found["ranks"][1]["seconds"].items():
        assert seconds == pytest.approx(true["ranks"][1]["seconds"][part], abs=0.5), part
    assert found["groups"][0]["calls"] == pytest.approx(true["groups"][0]["calls"], abs=3)
    assert found["ranks"][1]["caused_wait_s"] < 0.5
    if (node, gap_s) == ("node2", 1000):  # the culprit is out of view
        assert [each for each in found["findings"] if each["code"] != "slow-input"] == []
    else:
        assert [each["code"] for each in found["findings"]] == ["slow-input"]
        assert finding(found, "slow-input")["cost"] == pytest.approx(JOB.saving(), abs=0.03)


def test_rows_do_not_pile_up_while_a_node_is_lost():
    assert len(model_of(ticks_with_a_gap("node0", 1000)[:-4]).state.rows) < 100


def test_a_recording_that_stops_on_one_node_is_no_crash_if_the_others_train_on():
    snapshot = replace(model_of(ticks_with_a_gap("node0", 1000)).snapshot(), cut_short=True)
    found = report(diagnose(snapshot))
    assert finding(found, "crash") is None and len(warnings_of(found)) == 1
    assert any(notice.startswith("Lost") for notice in found["notices"])
