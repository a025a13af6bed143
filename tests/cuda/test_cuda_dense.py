"""A group with many collectives, of which the probe counts all and times few."""

import pytest
from cuda_jobs import HERE, assert_probe_held, hung, line
from harness import forking, line_of

JOB = HERE / "dense_group_job.py"
pytestmark = pytest.mark.gpu(count=2)


@pytest.mark.parametrize("scenario", ["stall", "read"])
def test_a_stall_is_its_own_ranks_alone_and_every_collective_is_counted(sandbox, scenario):
    report = sandbox.record(forking(JOB, scenario))
    assert_probe_held(report)
    assert "counted True" in sandbox.last.stdout
    long = [each for alike in report["incidents"] for each in alike["stalls"] if each["seconds"] > 0.9]
    assert [each["rank"] for each in long] == [1, 1, 1]
    assert report["ranks"][0]["seconds"]["peer_wait"] > 2.7 and report["ranks"][1]["caused_wait_s"] > 2.7
    assert [group["calls"] for group in report["groups"]] == [2400]
    assert not [notice for notice in report["notices"] if "matched" in notice or "cannot be timed" in notice]


def test_a_hang_names_its_call_and_its_line(sandbox):
    _, found = hung(sandbox, forking(JOB, "hang"), lambda found: found["where"] and "reduce_sc" in found["summary"])
    assert "counted True" in sandbox.read("job.out")
    assert (found["cause"], found["ranks"], line(found)) == ("missing-rank", [1], line_of(JOB, "stall"))
    (call,) = found["evidence"]["collectives"]
    assert (call["op"], call["seq"], call["line"]) == ("reduce_scatter", 997, f"{JOB.name}:{line_of(JOB, 'missed')}")


def test_calls_that_differ_only_in_size_are_told_apart(sandbox):
    _, found = hung(sandbox, forking(JOB, "size"))
    assert "counted True" in sandbox.read("job.out")
    assert (found["cause"], found["ranks"]) == ("mismatched-collective", [1])
    assert "#991 of 64 bytes" in found["summary"] and "#991 of 256 bytes" in found["summary"]
