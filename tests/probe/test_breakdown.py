"""The five parts, beside the job's own stopwatch."""

import json
from pathlib import Path

import pytest
from harness import python

JOB = Path(__file__).with_name("stopwatch_job.py")
PLANTED_S = 16 * 0.08  # by which rank 1 is later than rank 0, in all
STEPS = {
    "plain": 16,
    "batchnorm": 16,
    "accumulate": 8,
    "evaluation": 16,
    "loaders": 16,
    "collectives": 16,
    "compile": 16,
}


@pytest.mark.parametrize("variant", STEPS)
def test_each_part_is_within_three_points_and_the_late_rank_is_named(sandbox, variant):
    report = sandbox.record(python(JOB, variant))
    for rank in report["ranks"]:
        own, seen = json.loads(sandbox.read(f"{rank['rank']}.json")), rank["seconds"]
        own["blocked"] = 2 * own["total"] - sum(own.values())
        assert sum(seen.values()) == pytest.approx(2 * seen["total"])
        seen["blocked"] = seen["comm"] + seen["peer_wait"]
        if variant == "compile":  # the script's stopwatch cannot see the compiler inside its forward
            own["compute"], seen["compute"] = (each["compute"] + each.pop("host") for each in (own, seen))
            seen["host"] = own["host"] = 0
        assert {part: seen[part] for part in own} == pytest.approx(own, abs=0.03 * own["total"])
        assert (rank["steps"], rank["clock"], len(rank["loaders"])) == (
            STEPS[variant],
            "host",
            1 + (variant == "loaders"),
        )

    prompt, late = report["ranks"]
    assert late["caused_wait_s"] == pytest.approx(prompt["seconds"]["peer_wait"], rel=0.05)
    assert late["caused_wait_s"] > prompt["seconds"]["comm"]
    # Either rank may finish compiling seconds after the other, and is then rightly charged with that wait.
    assert late["caused_wait_s"] > (PLANTED_S / 2 if variant == "compile" else prompt["caused_wait_s"])
    starved = {tuple(each["ranks"]) for each in report["findings"] if each["code"] == "slow-input"}
    assert starved == {(1,)} or (variant == "compile" and not starved)  # a long compile can dwarf the delay
    assert not [notice for notice in report["notices"] if notice.startswith("Probe")]
