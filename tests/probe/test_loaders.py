"""Workers' queues and stacks, for each way of starting and keeping them."""

from pathlib import Path

import pytest
from harness import PATIENCE_S, finding, line_of, python, until, warnings_of

JOB = Path(__file__).with_name("loader_job.py")
TWO_LOADERS = JOB.with_name("two_loaders_job.py")


def held(sandbox):
    """The two workers, once worker 0 has filled its queue behind the batch that worker 1 owes."""

    def settled(ahead, owing):
        return min(ahead["state_s"], owing["state_s"]) > 1 and not ahead["outstanding"]

    def workers(report):
        rows = [row for rank in report["ranks"] for row in rank["workers"] if row["state"] in ("idle", "fetching")]
        return [row["state"] for row in rows] == ["idle", "fetching"] and settled(*rows) and rows

    return until(lambda: workers(sandbox.report("job")), "a held worker")


def test_queues_under_fork_spawn_forkserver_persistence_and_iteration(sandbox):
    run = sandbox.start(python(JOB))
    for kind in ("fork", "spawn", "forkserver", "persistent", "iterable"):
        ahead, owing = held(sandbox)
        assert [(row["id"], row["owes_next"]) for row in (ahead, owing)] == [(0, False), (1, True)], kind
        assert (ahead["ready"], ahead["parked"], owing["ready"], owing["outstanding"]) == (2, 2, 0, 2), kind
        (sandbox.folder / kind).touch()
        until(lambda kind=kind: kind in sandbox.read("job.out").split())
    assert run.wait(PATIENCE_S) == 0
    report = sandbox.report(sandbox.recording())
    assert report["ranks"][0]["steps"] == 120
    assert line_of(JOB, "held") in [each["where"] and each["where"]["line"] for each in report["incidents"]]


@pytest.mark.parametrize(
    ("behaviour", "said"),
    [("echo 'Permission Denied' >&2; exit 1", "py-spy may not read the job"), ("exec sleep 600", "")],
    ids=["refused", "hangs"],
)
def test_stacks_come_from_inside_when_py_spy_cannot_give_them(sandbox, behaviour, said):
    spy = sandbox.folder / "py-spy"
    spy.write_text(f"#!/bin/sh\n{behaviour}\n")
    spy.chmod(0o755)
    sandbox.start(python(JOB), env={"DDPTOP_PY_SPY": str(spy)})
    report = sandbox.report_when(lambda report: (finding(report, "hang") or {}).get("where"))
    found = finding(report, "hang")
    assert (found["cause"], found["workers"], found["where"]["line"]) == ("stuck-worker", [1], line_of(JOB, "held"))
    assert any(said in notice for notice in report["notices"])


def test_each_of_two_slow_loaders_is_blamed_on_its_own_line(sandbox):
    sandbox.start(python(TWO_LOADERS))

    def lines(report):
        return {
            each["evidence"]["num_workers"]: each["where"]["line"]
            for each in warnings_of(report)
            if each["code"] == "slow-input" and each["where"]
        }

    report = sandbox.report_when(lambda report: len(lines(report)) == 2)
    assert lines(report) == {1: line_of(TWO_LOADERS, "in a worker"), 0: line_of(TWO_LOADERS, "in the rank")}
