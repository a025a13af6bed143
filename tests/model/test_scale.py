"""Jobs with many collectives and many ranks."""

from itertools import islice

from generated_job import START_US, GeneratedNode
from simulated_jobs import folded, model_of
from simulator import Fault, Job, Run

from ddptop.findings.diagnose import diagnose
from ddptop.recording.codec import encode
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
