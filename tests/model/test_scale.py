"""Jobs with many collectives and many ranks."""

import socket
from functools import partial
from itertools import islice

from generated_job import START_US, GeneratedNode
from simulated_jobs import folded, model_of
from simulator import Fault, Job, Run

from ddptop.feed.live.cluster import Cluster
from ddptop.feed.live.pipes import Pipe
from ddptop.feed.recorder.recorder import Recorder
from ddptop.findings.diagnose import diagnose
from ddptop.job.model import Model
from ddptop.job.state import CACHE_VERSION, State
from ddptop.node.protocol import Update, Welcome, frame, greeting
from ddptop.present.heading import without_findings
from ddptop.recording.codec import encode, pack
from ddptop.wire import codes
from ddptop.wire.samples import End, RankTick, Span, Sync, Tick, Usage


def hung(nodes):
    every = [GeneratedNode(index, nodes, mesh=True) for index in range(nodes)]
    ticks = [[*islice(node.ticks(), 4), *islice(node.hang(3, START_US + 3_000_000), 8)] for node in every]
    return model_of(tick for second in zip(*ticks, strict=True) for tick in second)


def test_a_hang_of_many_ranks_names_one_and_its_state_grows_linearly():
    small, large = hung(24), hung(48)
    (found,) = diagnose(large.snapshot()).findings
    assert (found.name, found.ranks) == ("hang/stuck-worker", [3])
    assert len(encode(large.state)) < 2.1 * len(encode(small.state))


def test_spans_that_were_held_back_are_no_progress_when_a_hung_job_is_killed():
    model = model_of(folded(Run(Job(data=2, tensor=2, layers=18, fault=Fault("freeze", (1,)))).ticks(12_000_000)))
    ranks = []
    for number, rank in model.state.ranks.items():
        group, seq = max(rank.entered.items(), key=lambda each: each[1])
        held = Span((0, 0, 0, 900), sync=Sync(group, seq - 1, "all_reduce"), flags=codes.FOLDED, calls=3)
        ranks.append(RankTick(number, rank.steps, rank.batches, [held], None, Usage("X")))
    model.apply(Tick(rank.node, model.state.at_us + 1_000_000, ranks=ranks, end=End(-15)))
    assert [(each.name, each.ranks) for each in diagnose(model.snapshot()).findings] == [("hang/missing-rank", [1])]


def test_a_viewer_that_is_behind_keeps_its_nodes_in_step():
    ends, nodes = {}, [GeneratedNode(index, 4, slow_rank=29, mesh=True) for index in range(4)]
    digests = {node.name: map(Recorder(None, Model()).take, node.ticks(30)) for node in nodes}
    for name, own in digests.items():
        ends[name] = socket.socketpair()
        welcome = Welcome(pack(State()), pack([]), [next(own)], node=name, version=CACHE_VERSION)
        ends[name][1].sendall(greeting() + frame(Update(welcome=welcome)))
    cluster = Cluster({name: partial(Pipe, ours) for name, (ours, _) in ends.items()})
    cluster.connect()
    for name, own in digests.items():
        ends[name][1].sendall(b"".join(frame(Update(digest=digest)) for digest in own))
    while not cluster.ended:
        cluster.poll(1)
        times_us = [node.at_us for node in cluster.model.state.nodes.values()]
        assert max(times_us) - min(times_us) < 2_000_000
    assert [(each.name, each.ranks) for each in cluster.diagnosis().findings] == [("slow-compute/one-rank", [29])]
    assert not cluster.snapshot().unmatched
    cluster.close()
    for _, theirs in ends.values():
        theirs.close()


def test_no_green_tick_while_a_node_is_lost_or_out_of_view():
    def first_line(*seconds):
        ticks = [tick for node, own in enumerate(seconds) for tick in islice(GeneratedNode(node, 2).ticks(), own)]
        label, _, text = without_findings(diagnose(model_of(sorted(ticks, key=lambda tick: tick.at_us)).snapshot()))
        return f"{label}  {text}"

    assert "No findings" in first_line(30, 30)
    assert "No verdict  Lost node2 (ranks 8-15)" in first_line(30, 20)
    assert "No verdict  No data from ranks 8-15" in first_line(30)
