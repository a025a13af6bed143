"""A job of 40 nodes, whose digests hold changes back, when a node is lost, late, restarted or of another version."""

import shutil
import socket
from functools import partial

import pytest
from generated_digests import Mesh, NodeFiles, in_order
from generated_job import START_US, GeneratedNode, with_details
from harness import PATIENCE_S, until

from ddptop.feed import clock_search, clocks, merge
from ddptop.feed.cursor import Cursor
from ddptop.feed.live import lead
from ddptop.feed.live.cluster import Cluster
from ddptop.feed.live.pipes import Pipe
from ddptop.feed.opening import open_recording
from ddptop.feed.recorder.recorder import Recorder
from ddptop.findings.diagnose import diagnose
from ddptop.job.model import Model
from ddptop.job.state import CACHE_VERSION, State
from ddptop.node.protocol import Update, Welcome, frame, greeting
from ddptop.present.report_json import report
from ddptop.recording import layout, segment
from ddptop.recording.codec import pack
from ddptop.recording.writer import Writer

MESH = Mesh(nodes=40, stages=1, seconds=24)
SLOW = [("slow-compute", [MESH.slow_rank])]


@pytest.fixture(scope="module")
def digests():
    return MESH.digests()


def write(folder, digests):
    files = [NodeFiles(folder, MESH.node(index), START_US) for index in range(MESH.nodes)]
    for at_us, index, packed in in_order(digests):
        files[index].append(at_us, packed)


def read(folder):
    (cursor := Cursor(open_recording(folder))).seek_end()
    return report(diagnose(cursor.model.snapshot()), cursor.archive.notices)


def named(found):
    return [(each["code"], each["ranks"]) for each in found["findings"] if each["ranks"]]


def test_details_that_stay_packed_are_all_in_the_report(tmp_path, digests):
    write(tmp_path, digests)
    found = read(tmp_path)
    assert (named(found), found["notices"]) == (SLOW, [])
    assert all(rank["modules"] and rank["gpu_memory"] and rank["steps"] == 48 for rank in found["ranks"])


def test_a_lost_node_costs_its_own_rows_and_is_named(tmp_path, digests):
    write(tmp_path, [sent[: 10 if index == 5 else None] for index, sent in enumerate(digests)])
    found = read(tmp_path)
    assert named(found) == SLOW
    assert any("Lost node6 (ranks 40-47)" in notice for notice in found["notices"])
    assert [rank["rank"] for rank in found["ranks"] if rank["steps"] < 48] == list(range(40, 48))


def test_a_node_that_a_newer_ddptop_wrote_is_left_out_and_named(tmp_path, digests, monkeypatch):
    write(tmp_path, digests)
    shutil.rmtree(layout.node_folder(tmp_path, 0, layout.file_stem("node1")))
    with monkeypatch.context() as patch:
        patch.setattr(segment, "MAJOR", 3)
        NodeFiles(tmp_path, MESH.node(0), START_US)
    found = read(tmp_path)
    assert named(found) == SLOW and len(found["ranks"]) == 312
    assert any("node1-" in notice and "a newer ddptop" in notice for notice in found["notices"])


def test_the_clocks_of_a_pipeline_are_found_though_each_stage_meets_only_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(clocks, "ENOUGH", 40)
    monkeypatch.setattr(clock_search, "_BATCH_TICKS", 1)
    mesh = Mesh(nodes=8, stages=4, seconds=24)
    files = [NodeFiles(tmp_path, mesh.node(index), START_US) for index in range(mesh.nodes)]
    for at_us, index, packed in in_order(mesh.digests()):
        files[index].append(at_us, packed)
    assert open_recording(tmp_path).knows_clocks


class Hosts:
    """Each connection gets the next welcome of its node."""

    def __init__(self, welcomes):
        self.ends, self._welcomes = {}, welcomes
        self.cluster = Cluster({name: partial(self._open, name) for name in welcomes})
        self.cluster.connect()

    def _open(self, name):
        ours, self.ends[name] = socket.socketpair()
        self.ends[name].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self.ends[name].sendall(greeting() + frame(Update(welcome=self._welcomes[name])))
        return Pipe(ours)

    def send(self, digests, but=()):
        for at_us, index, packed in digests:
            if (name := f"node{index + 1}") not in but:
                self.ends[name].sendall(frame(Update(digest=packed)))
                while self.cluster._merge.taken_us.get(name) != at_us:
                    self.cluster.poll(0.001)

    def report(self):
        return report(self.cluster.diagnosis(), self.cluster.notices)


@pytest.fixture
def hosts(monkeypatch):
    monkeypatch.setattr("ddptop.feed.live.cluster._REST_S", 0)
    monkeypatch.setattr("ddptop.feed.live.hosts._SILENCE_S", PATIENCE_S)
    welcomes = {
        f"node{n + 1}": Welcome(pack(State()), pack([]), node=f"node{n + 1}", version=CACHE_VERSION) for n in range(40)
    }
    made = []
    yield welcomes, lambda: made.append(Hosts(welcomes)) or made[0]
    made[0].cluster.close()
    for end in made[0].ends.values():
        end.close()


def test_a_host_of_another_version_costs_its_own_rows_and_says_so(hosts, digests):
    welcomes, connect = hosts
    welcomes["node6"].version += 1
    (job := connect()).send(in_order(digests), but={"node6"})
    found = job.report()
    assert named(found) == SLOW and len(found["ranks"]) == 312
    assert any("Cannot read node6: its ddptop is of another version" in notice for notice in found["notices"])


def test_a_late_node_that_comes_back_has_its_steps_and_says_what_could_not_be_matched(hosts, digests):
    welcomes, connect = hosts
    job, every = connect(), list(in_order(digests))
    job.send(every[: 8 * 40])
    job.send(every[8 * 40 : 18 * 40], but={"node6"})
    assert any("Lost node6" in notice for notice in job.report()["notices"])
    welcomes["node6"].digests = [packed for _, index, packed in every[: 18 * 40] if index == 5]
    job.ends["node6"].close()
    until(lambda: job.cluster.poll(0.05) is None or not job.cluster.snapshot().lost, "the node", every_s=0)
    job.send(every[18 * 40 :])
    found = job.report()
    assert named(found) == SLOW and {rank["steps"] for rank in found["ranks"]} == {48}
    assert [notice for notice in found["notices"] if "could not be matched" not in notice] == []


def record(folder, restart_at=None, world=512):
    """Two nodes of a large job through their real recorders."""
    for index in range(2):
        node, recorder = GeneratedNode(index, world // 8, 13, mesh=True, stages=2), None
        for second, tick in enumerate(node.ticks(10)):
            if recorder is None or (index, second) == restart_at:
                model = recorder.model if recorder else Model()
                recorder and recorder.writer.close(PATIENCE_S)
                recorder = Recorder(Writer(folder, node.name, 1 << 40), model)
            recorder.take(with_details(tick, second))
        recorder.writer.close(PATIENCE_S)


@pytest.mark.parametrize("trouble", ["restarted", "damaged", "cut", "another version"])
def test_where_digests_are_missing_the_ticks_give_the_same(tmp_path, trouble, monkeypatch):
    record(tmp_path / "whole")
    record(tmp_path / "troubled", (1, 5) if trouble == "restarted" else None)
    path = max((tmp_path / "troubled").rglob("*.digests"))
    data, pieces = path.read_bytes(), list(segment.pieces(path))
    if trouble == "damaged":
        path.write_bytes(data[: pieces[5].start + 50] + data[pieces[5].start + 60 :])
    elif trouble == "cut":
        path.write_bytes(data[: pieces[4].end])
    true = read(tmp_path / "whole")
    monkeypatch.setattr(merge, "CACHE_VERSION", CACHE_VERSION + (trouble == "another version"))
    monkeypatch.setattr("ddptop.feed.node_samples._SILENT_S", 0)
    found = read(tmp_path / "troubled")
    assert (named(found), found["notices"]) == (named(true), true["notices"])
    for own, other in zip(found["ranks"], true["ranks"], strict=True):
        assert (own["steps"], own["modules"]) == (other["steps"], other["modules"])
        assert own["seconds"] == pytest.approx(other["seconds"], abs=0.01)


def test_one_launcher_takes_the_lead_over_and_the_old_one_steps_down(tmp_path, monkeypatch):
    first, *others = (lead.Lead(tmp_path, is_first=number == 0) for number in range(4))
    assert [each.is_held() for each in (first, *others)] == [True, False, False, False]
    assert [each.is_anothers for each in (first, *others)] == [False, True, True, True]
    unshared = lead.Lead(tmp_path / "elsewhere", is_first=False)
    assert not unshared.is_held() and not unshared.is_anothers
    monkeypatch.setattr(lead, "_SILENT_S", 0.2)
    assert until(lambda: sum(each.is_held() for each in others)) == 1
    monkeypatch.setattr(lead, "_SILENT_S", PATIENCE_S)
    assert not first.is_held() and sum(each.is_held() for each in others) == 1
    assert first.is_anothers and sum(each.is_anothers for each in others) == 2
