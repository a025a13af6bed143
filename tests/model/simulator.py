"""A discrete-event simulator of parallel training, which is the model's oracle. The two share only the sample types.

It runs each rank's program to get ticks, and runs it again without the fault to get the true saving.
"""

import random
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from ddptop.wire import codes
from ddptop.wire import samples as s
from ddptop.wire.ranges import to_ranges

START_US = 1_790_000_000_000_000
FAULT_FROM_STEP = 3
FOREVER_US = 10**12
AXES = ("pipeline", "data", "expert", "tensor")  # the last varies fastest


@dataclass(frozen=True)
class Fault:
    kind: str  # compute, spike, layer, stage, balanced, input, pause, link or freeze
    ranks: tuple[int, ...]
    size: float = 2.0  # a factor for compute and links; otherwise a multiple of a step's compute


@dataclass(frozen=True)
class Job:
    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    schedule: str = "1f1b"  # or gpipe, or interleaved
    microbatches: int = 1
    layers: int = 2  # on each rank
    sharded: bool = False  # each layer's weights are gathered one layer ahead
    eager_sends: bool = False  # a send ends whether or not its receive has been posted
    steps_ahead: int = 0  # that the host may run in front of its device; 0 is a job on the CPU
    noise: float = 0.02
    lengths: tuple[float, ...] = (1,)  # a microbatch has one of these, and takes so many times as long in every stage
    layer_us: int = 8000
    transfer_us: int = 150
    steps: int = 14
    evaluate_every: int = 0  # steps; then each rank infers on 20 batches
    ranks_per_node: int = 8
    fault: Fault | None = None
    second_fault: Fault | None = None  # input or pause
    seed: int = 0

    @cached_property
    def places(self):
        return [dict(zip(AXES, each, strict=True)) for each in product(*(range(getattr(self, a)) for a in AXES))]

    def group(self, rank, axis):
        others = [each for each in AXES if each != axis]
        return tuple(n for n, place in enumerate(self.places) if all(place[a] == self.places[rank][a] for a in others))

    def stage(self, number):
        return tuple(rank for rank, place in enumerate(self.places) if place["pipeline"] == number)

    def mended(self):
        """A slow stage is mended by sharing its work out, and any other fault by taking it away."""
        return replace(self, fault=replace(self.fault, kind="balanced") if self.fault.kind == "stage" else None)

    def saving(self):
        return 1 - Run(self.mended()).length_us / Run(self).length_us


class Program:
    """One rank's instructions: work, load, infer, step, and for an operation either launch and wait, or call."""

    def __init__(self, job, rank):
        self.job, self.rank, self.stage = job, rank, job.places[rank]["pipeline"]
        self.groups = {axis: job.group(rank, axis) for axis in AXES}
        self.rng, self.counts, self.code = random.Random(job.seed * 10_000 + rank), Counter(), []
        self.chunks = 2 if job.schedule == "interleaved" and job.pipeline > 1 else 1
        for self.step in range(job.steps):
            self.train()

    def planted(self, *kinds):
        faults = (self.job.fault, self.job.second_fault) if self.step >= FAULT_FROM_STEP else ()
        return next((each.size for each in faults if each and each.kind in kinds and self.rank in each.ranks), 0)

    def work(self, phase, us, layer=None):
        job, factor = self.job, self.planted("compute", "stage") or 1
        if self.step % 11 == 7:
            factor *= self.planted("spike") or 1
        if layer == 0 and phase == codes.FORWARD and self.planted("layer"):
            factor = 1 + (job.fault.size - 1) * 3 * job.layers
        if job.fault and job.fault.kind == "balanced" and self.step >= FAULT_FROM_STEP:
            factor = 1 + (job.fault.size - 1) / job.pipeline
        factor *= self.length if layer is not None else 1
        self.code.append(("work", phase, int(us * factor * max(0.1, self.rng.gauss(1, job.noise)))))

    def collective(self, axis, name):
        members = self.groups[axis]
        self.counts[members] += 1
        return (members, self.counts[members]), members, s.Sync(key_of(members), self.counts[members], name, 1 << 20)

    def message(self, name, towards, tag):
        members = self.groups["pipeline"]
        peer = members[(self.stage + towards) % len(members)]
        pair = (self.rank, peer) if name == "send" else (peer, self.rank)
        self.counts[pair, name, tag] += 1
        number = tag << codes.TAG_SHIFT | self.counts[pair, name, tag]
        return (*pair, number), pair, s.Sync(key_of(members), peer, name, 1 << 16, number)

    def call(self, axis, name):
        if len(self.groups[axis]) > 1:
            self.code.append(("call", self.collective(axis, name)))

    def layers(self, phase, chunk):
        job = self.job
        if phase == codes.FORWARD and self.stage == chunk == 0:
            step_us = 3 * job.layer_us * job.layers
            self.code.append(("load", self.rng.randrange(50, 150) + int(self.planted("input") * step_us)))
        gathers = []
        for layer in range(-1, job.layers):
            if job.sharded and job.data > 1:
                self.code += [("wait", [gathers.pop()])] if gathers else []
                if layer + 1 < job.layers:
                    gathers.append(self.collective("data", "all_gather"))
                    self.code.append(("launch", gathers[0]))
            if layer >= 0:
                self.work(phase, job.layer_us * (1 if phase == codes.FORWARD else 2) // self.chunks, layer)
                self.call("expert", "all_to_all")
                self.call("tensor", "all_reduce")

    def passes(self):
        """The order of this stage's forward and backward passes, each with its chunk."""
        job, count = self.job, self.job.microbatches * self.chunks
        chunks = [index // job.pipeline % self.chunks for index in range(count)]
        forwards = [(codes.FORWARD, chunk) for chunk in chunks]
        backwards = [(codes.BACKWARD, self.chunks - 1 - chunk) for chunk in chunks]
        later = job.pipeline - self.stage - 1
        warm = min(count, count if job.schedule == "gpipe" else later if self.chunks == 1 else 2 * later + job.pipeline)
        steady = [each for pair in zip(forwards[warm:], backwards, strict=False) for each in pair]
        return forwards[:warm] + steady + backwards[count - warm :]

    def train(self):
        job, batch, unwaited, done = self.job, [], [], Counter()
        drawn = random.Random(f"{job.seed} {self.step} {job.places[self.rank]['data']}")
        lengths = drawn.choices(job.lengths, k=job.microbatches)
        for phase, chunk in self.passes():
            self.length = lengths[done[phase, chunk]]
            done[phase, chunk] += 1
            ahead, position = (1 if phase == codes.FORWARD else -1), chunk * job.pipeline + self.stage
            if 0 <= position - ahead < self.chunks * job.pipeline:
                batch.append(self.message("recv", -ahead, phase))
            self.code += [("launch", each) for each in batch]
            # Plain 1F1B waits for a send together with the next receive. The others wait for sends at the end.
            awaited = [each for each in batch if each[2].op == "recv" or job.schedule == "1f1b"]
            unwaited += [each for each in batch if each not in awaited]
            self.code += [("wait", awaited)] if awaited else []
            self.layers(phase, chunk)
            goes_on = 0 <= position + ahead < self.chunks * job.pipeline
            batch = [self.message("send", ahead, phase)] if goes_on else []
        self.code += [("launch", each) for each in batch] + [("wait", [each]) for each in unwaited + batch]
        self.call("data", "reduce_scatter" if job.sharded else "gradients")
        self.work(codes.OPTIMIZER, job.layer_us // 10)
        self.code.append(("step",))
        pause_us = self.planted("pause") * 3 * job.layer_us * job.layers * job.microbatches * 2 * (self.step % 2)
        self.code.append(("work", codes.HOST, FOREVER_US if self.planted("freeze") else 60 + int(pause_us)))
        if job.evaluate_every and (self.step + 1) % job.evaluate_every == 0:
            self.code += [("infer", job.layer_us * job.layers)] * 20


def key_of(members):
    return 1 + hash(members) % (1 << 31)


class Rank:
    def __init__(self, job, number):
        self.number, self.code, self.at = number, Program(job, number).code, 0
        self.now_us = self.host_us = 0
        self.step_ends_us, self.pieces = [], []
        self.spans = []  # each with its start, its pieces in order, and the sync that it is or was in

    def spend(self, phase, us):
        self.pieces.append((phase, us))
        self.now_us += us

    def close(self, **fields):
        us = [sum(length for phase, length in self.pieces if phase == each) for each in range(codes.BLOCKED + 1)]
        self.spans.append((self.now_us, self.pieces, s.Span(tuple(us), **fields)))
        self.pieces = []


class Run:
    def __init__(self, job):
        self.job, self.launches = job, defaultdict(dict)
        self.ranks = [Rank(job, number) for number in range(len(job.places))]
        while sum(map(self.advance, self.ranks)):
            pass
        assert all(rank.at == len(rank.code) for rank in self.ranks), "the schedule deadlocks"
        self.length_us = max(rank.step_ends_us[-1] for rank in self.ranks)

    def done_us(self, rank, op):
        key, members, sync = op
        members = members[:1] if self.job.eager_sends and sync.op == "send" else members
        if any(each not in self.launches[key] for each in members):
            return None
        fault = self.job.fault
        slow = fault and fault.kind == "link" and set(members) & set(fault.ranks)
        return max(self.launches[key][each] for each in members) + int(
            self.job.transfer_us * (fault.size if slow else 1)
        )

    def advance(self, rank):
        began = rank.at
        while rank.at < len(rank.code) and self.execute(rank, *rank.code[rank.at]):
            rank.at += 1
        return rank.at - began

    def execute(self, rank, name, *arguments):
        if name == "work":
            rank.spend(*arguments)
        elif name == "load":
            ahead = self.job.steps_ahead
            held_us = rank.now_us if not ahead else ([0] * (ahead + 1) + rank.step_ends_us)[-1 - ahead]
            rank.host_us = max(rank.host_us, held_us) + arguments[0]
            rank.spend(codes.DATA, max(0, rank.host_us - rank.now_us))
            rank.close(batches=1, loader=0, items=64)
        elif name == "infer":
            rank.spend(codes.FORWARD, arguments[0])
            rank.close(inferences=1)
        elif name == "step":
            rank.step_ends_us.append(rank.now_us)
            rank.close(steps=1)
        elif name == "launch":
            self.launches[arguments[0][0]][rank.number] = rank.now_us
            rank.close(sync=arguments[0][2], flags=codes.LAUNCH)
        else:
            ops = [arguments[0]] if name == "call" else arguments[0]
            self.launches[ops[0][0]].setdefault(rank.number, rank.now_us)
            ends_us = [self.done_us(rank, each) for each in ops]
            if None in ends_us:
                return False
            for each in ops[:-1]:
                rank.close(sync=each[2], flags=codes.JOINED)
            rank.spend(codes.BLOCKED, max(3, max(ends_us) - rank.now_us))
            rank.close(sync=ops[-1][2])
        return True

    def ticks(self, until_us=None):
        """In the order in which they are made. Each node has its own phase in the second, and a clock that is off."""
        job, rng, found = self.job, random.Random(self.job.seed), []
        end_us = until_us or max(rank.now_us for rank in self.ranks)
        for first in range(0, len(self.ranks), job.ranks_per_node):
            ranks, name = self.ranks[first : first + job.ranks_per_node], f"node{first // job.ranks_per_node}"
            skew_us, before_us = START_US + rng.randrange(-100_000, 100_000), -1
            for at_us in [0, *range(rng.randrange(1, 1_000_000), end_us + 1_000_000 * (not until_us), 1_000_000)]:
                tick = s.Tick(name, at_us + skew_us, ranks=[self.sample(rank, before_us, at_us) for rank in ranks])
                if before_us < 0:
                    tick.job, tick.facts = s.JobFacts("simulated", name), [self.facts(rank.number) for rank in ranks]
                tick.end = s.End(0) if at_us >= end_us else None
                found.append((at_us, tick))
                before_us = at_us
        return [tick for _, tick in sorted(found, key=lambda each: each[0])]

    def sample(self, rank, before_us, at_us):
        first, last = (bisect_right(rank.spans, us, key=lambda each: each[0]) for us in (before_us, at_us))
        done = [span for _, _, span in rank.spans[:last]]
        tick = s.RankTick(
            rank.number, sum(each.steps for each in done), sum(each.batches for each in done), done[first:]
        )
        if last < len(rank.spans):
            left_us, open_us = at_us - (rank.spans[last - 1][0] if last else 0), [0] * (codes.BLOCKED + 1)
            for phase, us in rank.spans[last][1]:
                if us > left_us:
                    sync = rank.spans[last][2].sync if phase == codes.BLOCKED else None
                    tick.now = s.Now(phase, left_us, tuple(open_us), sync, 0 if phase == codes.DATA else -1)
                    break
                open_us[phase] += us
                left_us -= us
            busy = tick.now.phase not in (codes.DATA, codes.HOST)
            tick.stream = s.StreamView(busy, ahead=True) if self.job.steps_ahead else None
        return tick

    def facts(self, number):
        job = self.job
        members = {job.group(number, axis) for axis in AXES if getattr(job, axis) > 1}
        groups = [s.Group(key_of(each), str(each), to_ranges(each), "nccl", 600) for each in members]
        return s.RankFacts(
            number, world_size=len(self.ranks), clock="cuda" if job.steps_ahead else "host", groups=groups,
            loaders=[s.LoaderFacts(0, num_workers=0)] * (job.places[number]["pipeline"] == 0),
            fsdp=2 if job.sharded else None,
        )  # fmt: skip
