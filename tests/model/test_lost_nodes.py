"""A node whose samples stop, or come late, while its ranks train on."""

import itertools
from dataclasses import replace

import pytest
from harness import finding, warnings_of
from simulated_jobs import faulty, folded, model_of
from simulator import Fault, Job, Run

from ddptop.cli.announcer import Announcer
from ddptop.findings.diagnose import diagnose
from ddptop.findings.hangs.auto_kill import reason_to_spare
from ddptop.job.model import Model
from ddptop.present.report_json import report
from ddptop.wire import codes
from ddptop.wire.samples import End, Now, RankTick, Tick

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


def test_what_a_node_sends_late_does_not_fill_the_chart_at_that_moment():
    true, found = (model_of(ticks_with_a_gap("node2", gap_s)).snapshot().recent_chart for gap_s in (0, 20))
    assert max(sum(point.parts_us) for point in found) < 1.5 * max(sum(point.parts_us) for point in true)


def test_rows_do_not_pile_up_while_a_node_is_lost():
    assert len(model_of(ticks_with_a_gap("node0", 1000)[:-4]).state.rows) < 100


def test_a_recording_that_stops_on_one_node_is_no_crash_if_the_others_train_on():
    snapshot = replace(model_of(ticks_with_a_gap("node0", 1000)).snapshot(), cut_short=True)
    found = report(diagnose(snapshot))
    assert finding(found, "crash") is None and len(warnings_of(found)) == 1
    assert any(notice.startswith("Lost") for notice in found["notices"])


def without(ticks, node, after):
    """That node sends only so many ticks."""
    sent = itertools.count(1)
    return [tick for tick in ticks if tick.node != node or next(sent) <= after]


@pytest.mark.parametrize("seed", [0, 3, 5, 7])  # each has a third rank, which is seen to wait
def test_a_job_is_hung_at_whatever_moment_a_node_was_last_heard_and_no_other_rank_is_blamed(seed):
    job = replace(faulty(seed, "freeze"), ranks_per_node=1)
    (frozen,), run = job.fault.ranks, Run(job)
    for lost, after in itertools.product((frozen, frozen - 1 if frozen else 1), (2, 3, 4, 5, 9)):
        found = report(diagnose(model_of(without(folded(run.ticks(16_000_000)), f"node{lost}", after)).snapshot()))
        assert found["job"]["state"] == "hung", (lost, after)
        hang = finding(found, "hang")
        assert hang["ranks"] == [frozen] or (
            not hang["ranks"] and f"may be rank {lost} on node{lost}," in hang["summary"]
        )
        assert not any("has lasted" in each["summary"] for each in found["findings"])


@pytest.mark.parametrize("seed", range(3))
def test_the_network_is_not_blamed_while_nodes_report_in_turn_that_a_long_pause_has_ended(seed):
    job = Job(data=3, ranks_per_node=1, layer_us=25_000, steps=6, fault=Fault("pause", (2,), 50), seed=seed)
    model, causes = Model(), set()
    for tick in folded(Run(job).ticks()):
        model.apply(tick)
        causes |= {each.cause for each in diagnose(model.snapshot()).findings if each.code == "hang"}
    assert causes == {"missing-rank"}


def test_a_launcher_that_takes_over_notifies_of_the_hang_that_it_had_seen_on_its_own_node():
    ticks = without(
        folded(Run(Job(data=3, ranks_per_node=1, fault=Fault("freeze", (0,)))).ticks(12_000_000)), "node0", 2
    )
    own, whole = (diagnose(model_of(each).snapshot()) for each in ([t for t in ticks if t.node == "node1"], ticks))
    views = []
    announcer = Announcer(lambda text: None, lambda diagnosis, found: views.append([*diagnosis.snapshot.ranks]))
    for diagnosis in (own, own, whole, whole):
        announcer.hear(diagnosis)
    assert views == [[1], [0, 1, 2]]  # the notifier passes over the first, which lacks rank 0


def frozen_with_a_stack(lost, after):
    job = Job(data=4, ranks_per_node=1, layer_us=25_000, fault=Fault("freeze", (2,)))
    snapshot = model_of(without(folded(Run(job).ticks(25_000_000)), lost, after)).snapshot()
    for position in snapshot.hang_snapshot.positions:
        position.doing = "" if position.rank == 2 else None
    return snapshot


@pytest.mark.parametrize("after", [1, 2, 3, 12])
def test_a_lost_node_keeps_a_hung_job_from_being_ended_only_if_the_stuck_rank_may_be_on_it(after):
    assert reason_to_spare(frozen_with_a_stack("node0", after)) is None
    reason = reason_to_spare(frozen_with_a_stack("node2", after))
    assert reason is None if after == 12 else reason.startswith("rank 2 may be saving")  # by 12 it was seen stuck


def test_a_rank_that_was_lost_in_a_pause_has_no_part_in_a_later_hang():
    job = Job(data=3, ranks_per_node=1, layer_us=25_000, steps=5, fault=Fault("pause", (2,), 100))
    paused = without(folded(Run(job).ticks()), "node2", 10)
    for tick in paused:
        tick.end = None
    model = model_of(paused)
    last = {tick.node: tick for tick in paused}
    for second, number in itertools.product(range(1, 20), (0, 1)):
        before, own = last[f"node{number}"], last[f"node{number}"].ranks[0]
        now = Now(codes.FORWARD, second * 1_000_000, (0,))
        ranks = [RankTick(number, own.steps, own.batches, now=now)]
        model.apply(Tick(before.node, before.at_us + second * 1_000_000, ranks=ranks))
    assert [position.rank for position in model.snapshot().hang_snapshot.positions] == [0, 1]


def test_a_job_has_failed_if_all_nodes_but_a_lost_one_say_so():
    ticks = without(
        folded(Run(Job(data=3, ranks_per_node=1, fault=Fault("freeze", (2,)))).ticks(20_000_000)), "node2", 3
    )
    for tick in ticks[-2:]:
        tick.end = End(143)
    found = report(diagnose(replace(model_of(ticks).snapshot(), cut_short=True)))
    assert (found["job"]["state"], found["job"]["exit_code"], found["findings"][0]["code"]) == ("failed", 143, "hang")
