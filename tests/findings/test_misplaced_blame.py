"""Time and lines that a rule could take for a fault, and that are none."""

import os

import pytest
from generated_job import STALLED_AT, GeneratedNode
from harness import FIXTURES
from simulated_jobs import model_of

from ddptop.feed.opening import open_recording
from ddptop.findings.diagnose import diagnose
from ddptop.job.model import Model
from ddptop.node.sampling.sampler import drop_tear_down
from ddptop.present.report_json import report
from ddptop.stacks.source_files import Sources
from ddptop.wire import codes
from ddptop.wire.module_rows import Timed, folded
from ddptop.wire.samples import End, Frame, Lines, Modules, RankTick, Span, Sync, Tick


def report_of(ticks):
    model = Model()
    for tick in ticks:
        model.apply(tick)
    return report(diagnose(model.snapshot()))


def span(phase, seconds, sync=None):
    return Span((0,) * phase + (int(seconds * 1e6),), sync=sync)


def torn_down(exit_code, spans_of):
    """A job with stalls, whose ranks go through some more spans once the steps are done."""
    ticks = list(GeneratedNode(stall_every_s=10).ticks(20))
    ticks[-1].end, last = None, ticks[-1].ranks[0]
    barrier = Sync(last.now.sync.group, last.now.sync.seq + 1, "barrier")
    ranks = [RankTick(rank, last.steps, last.batches, spans_of(rank, barrier)) for rank in range(8)]
    return report_of([*ticks, Tick(ticks[-1].node, ticks[-1].at_us + 31_000_000, ranks=ranks, end=End(exit_code))])


TEAR_DOWNS = {
    "all linger": lambda rank, barrier: [span(codes.GC, 10), span(codes.HOST, 20)],
    "one lingers": lambda rank, barrier: [span(codes.HOST, 30)] * (rank == 3),
    "all wait for one": lambda rank, barrier: [
        span(codes.HOST, 30 * (rank == 3)),
        span(codes.BLOCKED, 0.001 + 30 * (rank != 3), barrier),
    ],
    "a long last transfer": lambda rank, barrier: [span(codes.BLOCKED, 30, barrier)],
}


@pytest.mark.parametrize("name", TEAR_DOWNS)
def test_tear_down_changes_no_figure_of_a_job_that_ends_well(name):
    prompt, slow = (torn_down(0, spans_of) for spans_of in (lambda rank, barrier: [], TEAR_DOWNS[name]))
    assert [each["code"] for each in prompt["findings"]] == ["slow-input"]
    for part in ("findings", "incidents", "ranks", "notices"):
        assert slow[part] == prompt[part]


def test_the_last_pause_of_a_job_that_fails_is_kept():
    failed = torn_down(1, TEAR_DOWNS["all wait for one"])
    assert [(each["code"], each["ranks"]) for each in failed["findings"][:2]] == [("crash", []), ("host-pause", [3])]
    assert failed["incidents"][0]["kind"] == "host"


@pytest.mark.parametrize(
    ("fetches_us", "busy_samples", "blamed", "said"),
    [
        ([], 90, STALLED_AT.line, "mostly at dataset.py:41"),
        ([], 4, None, "Rank 0 waits for data. The workers' fetches are not timed"),
        ([20_000] * 2, 4, 88, "where the rest of the wait goes"),
        ([500_000] * 2, 90, STALLED_AT.line, "not known whether a core is free"),
    ],
)
def test_a_workers_line_is_blamed_only_if_the_worker_is_busy(fetches_us, busy_samples, blamed, said):
    ticks = list(GeneratedNode().ticks(10))
    for tick in ticks:
        tick.host, tick.ranks, tick.facts = None, tick.ranks[:1], tick.facts[:1]
        tick.lines = [Lines(0, 100, [(codes.DATA, STALLED_AT, busy_samples)], 0, 0)]
        (rank,) = tick.ranks
        rank.spans = [each._replace(us=(0, 400_000)) if each.batches else each for each in rank.spans]
        rank.loaders[0].fetch_us, rank.loaders[0].cpu_us = fetches_us, sum(fetches_us)
    (found,) = [each for each in report_of(ticks)["findings"] if each["code"] == "slow-input"]
    assert (found["cause"], found["where"] and found["where"]["line"]) == (None, blamed)
    assert said in found["summary"]


@pytest.mark.parametrize(("in_a_module", "blamed"), [(True, 52), (False, 194)])
def test_a_line_outside_the_model_is_blamed_only_if_no_module_has_the_difference(in_a_module, blamed):
    forward, outside = Frame("/src/net.py", 52, "Block.forward", True), Frame("/src/train.py", 194, "main", True)
    ticks = list(GeneratedNode(slow_rank=3).ticks(20))
    for rank in (each for tick in ticks for each in tick.ranks):  # slow in forward, in place of backward
        rank.spans = [each._replace(us=(*each.us[:3], *each.us[3:5][::-1], *each.us[5:])) for each in rank.spans]
    ticks[-1].lines = [Lines(3, 50, [(codes.HOST, outside, 40)])]
    for rank in ticks[-1].ranks:
        extra_us = 200_000 * (rank.rank == 3)
        block = Timed(-1, "", "Block", forward, 100_000 + extra_us * in_a_module, 0)
        rank.modules = Modules(1, 400_000 + extra_us, folded([block]))
    (found,) = [each for each in report_of(ticks)["findings"] if each["code"] == "slow-compute"]
    assert (found["ranks"], found["where"]["line"]) == ([3], blamed)


def test_the_samples_of_a_process_that_exits_end_with_its_last_work():
    torch = "/venv/lib/python3.11/site-packages/torch"
    pause = [("/src/train.py", 30, "main")]
    work = [(f"{torch}/nn/modules/module.py", 1, "_call_impl"), *pause]
    leaving = [(f"{torch}/distributed/distributed_c10d.py", 1, "destroy_process_group"), *pause]
    drop_tear_down(stacks := [work, pause, work, pause, leaving, pause], Sources(os.getpid(), None))
    assert stacks == [work, pause, work]


@pytest.mark.parametrize("folder", sorted((FIXTURES / "leading-host").iterdir()), ids=lambda each: each.name)
def test_of_ranks_that_are_equally_slow_the_one_whose_host_is_behind_is_no_straggler(folder):
    """Its modules take longer on the GPU's clock, which gives a module's line but no line of its own."""
    found = diagnose(model_of(open_recording(folder).ticks(0)).snapshot()).findings
    assert [(each.name, each.ranks) for each in found if each.reaches("warning")] == [("idle-gpu/host-code", [0, 1])]
