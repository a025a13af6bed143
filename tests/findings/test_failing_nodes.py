"""Recordings of real jobs on three nodes, with a rank on each, in which a whole node or its ddptop fails."""

import functools

import pytest
from harness import FIXTURES, warnings_of

from ddptop.cli.announcer import Announcer
from ddptop.feed.cursor import Cursor
from ddptop.feed.opening import open_recording
from ddptop.feed.recorded import open_node
from ddptop.findings.diagnose import diagnose
from ddptop.present.periods import whole_period
from ddptop.present.report_json import report
from ddptop.present.summary import closing

RECORDINGS = FIXTURES / "failing-nodes"
AT_FAULT = {
    "frozen": {0},  # for 28 s, and then it goes on
    "suspended-in-turn": {1, 2},  # node-c for 8 s longer than node-a, and node-b for 4 s
    "late-after-a-hang": {2},  # ddptop on node-b is stopped until --end-hung-after has ended the job
    "killed": {1},
    "preempted": {2},  # after 32 steps of 85 ms it gets SIGTERM, and enters a barrier alone
    "unwatched": {0},  # ddptop on node-a is killed, and later rank 0 saves for 25 s
    "vanished": {1},  # it freezes for good, and the others time out
}


@functools.cache
def reports(case):
    """The report after each tick."""
    feed, found = open_recording(RECORDINGS / case).feed_before(0), []
    while feed.next_us() is not None:
        feed.step()
        found.append(report(diagnose(feed.model.snapshot())))
    return found


@pytest.mark.parametrize("case", AT_FAULT)
def test_no_warning_ever_blames_the_network_or_another_rank(case):
    for moment in reports(case):
        for warning in warnings_of(moment):
            assert {*warning["ranks"]} <= AT_FAULT[case]
            assert warning["cause"] not in ("transport", "comm") and "network" not in warning["fix"]


@pytest.mark.parametrize(("case", "host", "rank", "lost_s"), [("frozen", "a", 0, 28), ("suspended-in-turn", "c", 2, 8)])
def test_a_node_that_was_suspended_while_others_waited_is_named(case, host, rank, lost_s):
    final = reports(case)[-1]
    (found,) = warnings_of(final)
    assert (found["code"], found["cause"], found["ranks"]) == ("host-pause", "suspended", [rank])
    total_s = max(each["seconds"]["total"] for each in final["ranks"])
    assert f"node-{host}" in found["summary"] and found["cost"] * total_s == pytest.approx(lost_s, abs=1)
    assert any(each.startswith(f"On node-{host}: ddptop and the job were suspended") for each in final["notices"])


def test_steps_that_a_node_reports_after_the_end_are_no_way_out_of_the_hang():
    (found,) = warnings_of(reports("late-after-a-hang")[-1])
    assert (found["code"], found["ranks"], found["where"]["line"]) == ("hang", [2], 15)


@pytest.mark.parametrize(("case", "code"), [("killed", "crash"), ("vanished", "hang")])
def test_the_job_has_failed_once_the_other_nodes_have_and_the_silent_one_is_named(case, code):
    final = reports(case)[-1]
    (found,) = warnings_of(final)
    assert (final["job"]["state"], found["code"]) == ("failed", code)
    assert "rank 1 on node-b" in found["summary"] and "times out in" not in found["summary"]


def test_the_time_before_a_hang_is_the_same_on_all_nodes_however_their_ranks_ended():
    """One rank's collective raised an error, the others were killed, and each node reports at its own moment."""
    (cursor := Cursor(open_recording(RECORDINGS / "preempted"))).seek_end()
    before = whole_period(diagnose(cursor.snapshot()))
    assert [before.parts[rank].total / 1e6 for rank in range(3)] == pytest.approx([2.7] * 3, abs=0.1)


@pytest.mark.parametrize(("rank", "is_the_culprit"), [(0, False), (2, True)])
def test_a_launcher_that_does_not_lead_tells_only_of_its_own_culprit(rank, is_the_culprit):
    folder = RECORDINGS / "late-after-a-hang"
    feed, said = open_node(folder, sorted(open_recording(folder).nodes)[rank], 0).feed_before(0), []
    announcer = Announcer(said.append, None)
    while feed.next_us() is not None:
        feed.step()
        announcer.hear(own := diagnose(feed.model.snapshot()), another_leads=True)
    assert own.hang and ["Rank 2 is stuck" in line for line in said] == [True] * is_the_culprit
    last = closing(own, [], "/shared/run")
    assert ("CRITICAL hang" in last, "ddptop report /shared/run" in last) == (is_the_culprit, not is_the_culprit)


def test_a_job_that_trains_on_shows_that_only_ddptop_was_lost():
    final = reports("unwatched")[-1]
    assert (final["job"]["state"], warnings_of(final)) == ("unknown", [])
    assert any(each.startswith("Lost node-a") and "only ddptop" in each for each in final["notices"])
