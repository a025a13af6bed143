"""One real job on 16 hosts in network namespaces, watched through ssh and through a shared folder.

The tests run in order, as its collectors and launchers fail one after the other, and then the job hangs.
"""

import json
import os
import shlex
import signal
from functools import partial
from types import SimpleNamespace

import pytest
from harness import DDPTOP, Sandbox, finding, line_of, python, until
from loopback import JOB
from namespaces import Network, address

from ddptop.feed.live.cluster import Cluster
from ddptop.feed.live.pipes import RelayPipe
from ddptop.present.report_json import report

NODES = 16
LAST = NODES - 1


@pytest.fixture(scope="module")
def job(module_sandbox):
    login, out, told = module_sandbox, module_sandbox.folder / "shared", module_sandbox.folder / "told"
    boxes = [Sandbox(login.folder / f"n{number}") for number in range(NODES)]
    network, runs = Network(login, [box.runtime for box in boxes]), []
    options = ["--job", "wide", "--out", out, "--notify", shlex.join(["sh", "-c", f"cat >> {told}"])]
    common = {"MASTER_ADDR": address(0), "MASTER_PORT": "29500", "WORLD_SIZE": str(NODES), "GLOO_SOCKET_IFNAME": "eth0"}
    try:
        for number, box in enumerate(boxes):
            box.folder.mkdir()
            os.mkfifo(box.folder / "gate")
            command = [*network.on(number), *DDPTOP, "run", *options, "--", *python(JOB)]
            runs.append(box.spawn(command, env={**common, "RANK": str(number), "SLOW_S": "0.4"}))
        until(lambda: told.exists() and "one-rank" in told.read_text(), "the first notification", 600)
        via = {f"n{n}": [*network.on(None), *network.ssh.format(host=f"n{n}").split()] for n in range(NODES)}
        cluster = Cluster({host: partial(RelayPipe, words, "wide") for host, words in via.items()})
        cluster.connect(180)
        yield SimpleNamespace(login=login, boxes=boxes, out=out, runs=runs, told=told, cluster=cluster)
        cluster.close()
    finally:
        for box in boxes:
            box.close()


def both_ways(job, condition, what):
    """The reports through ssh and through the folder, once the condition holds for each."""

    def through_ssh():
        job.cluster.poll(1)
        return report(job.cluster.diagnosis(), job.cluster.notices)

    def met(read):
        return until(lambda: condition(found := read()) and found, what, every_s=0.5)

    return met(through_ssh), met(partial(job.login.report, job.out))


def is_whole(found):
    lacking = [notice for notice in found["notices"] if notice.startswith(("Lost", "No data", "Cannot read"))]
    return len(found["ranks"]) == NODES and not lacking


def told(job, code):
    return [each for each in map(json.loads, job.told.read_text().splitlines()) if each["finding"]["code"] == code]


def test_both_ways_name_the_slow_rank_and_its_line(job):
    for found in both_ways(
        job, lambda found: is_whole(found) and (finding(found, "slow-compute") or {}).get("where"), "it"
    ):
        slow = finding(found, "slow-compute")
        assert (slow["ranks"], slow["where"]["line"]) == ([LAST], line_of(JOB, "slow"))
        assert [rank["host"] for rank in found["ranks"]] == [f"n{number}" for number in range(NODES)]
    assert len(list(job.out.rglob("*.digests"))) >= NODES


def test_a_lost_node_costs_its_own_row_and_one_that_is_started_again_goes_on(job):
    (collector := job.boxes[5].collector("wide")).suspend()
    for found in both_ways(job, lambda found: any("Lost n5 (rank 5)" in text for text in found["notices"]), "the loss"):
        assert finding(found, "slow-compute")["ranks"] == [LAST]
    collector.kill()
    for found in both_ways(job, is_whole, "the node to come back"):
        steps = [rank["steps"] for rank in found["ranks"]]
        assert finding(found, "slow-compute")["ranks"] == [LAST] and steps[5] >= max(steps) - 15


def test_another_launcher_takes_over_and_tells_of_a_hang_once_and_of_nothing_twice(job):
    (first,) = (job.out / "lead").iterdir()
    job.runs[0].send_signal(signal.SIGKILL)
    until(lambda: len(list(first.parent.iterdir())) > 1, "another launcher to take the lead")
    (job.boxes[LAST].folder / "hang").touch()
    until(lambda: told(job, "hang"), "the notification")
    for found in both_ways(job, lambda found: (finding(found, "hang") or {}).get("where"), "the hang"):
        assert (finding(found, "hang")["ranks"], finding(found, "hang")["where"]["line"]) == (
            [LAST],
            line_of(JOB, "hang"),
        )
    assert [each["finding"]["ranks"] for each in told(job, "hang")] == [[LAST]]
    assert len([each for each in told(job, "slow-compute") if each["finding"]["ranks"] == [LAST]]) == 1


def test_the_new_leader_closes_with_the_whole_run(job):
    (job.boxes[LAST].folder / "hang").unlink()
    (job.boxes[LAST].folder / "stop").touch()
    (job.boxes[LAST].folder / "gate").write_text("")
    assert [run.wait(180) for run in job.runs[1:]] == [0] * LAST
    (closing,) = [text for box in job.boxes[1:] if f"{NODES} ranks on {NODES} nodes" in (text := box.read("job.err"))]
    found = job.login.report(job.out)
    assert f"Rank {LAST} " in closing and len({rank["steps"] for rank in found["ranks"]}) == 1
    totals = [rank["seconds"]["total"] for rank in found["ranks"]]
    assert min(totals) > 0.9 * max(totals)
