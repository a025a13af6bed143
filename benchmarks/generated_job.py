"""Ticks of a made-up job at 2 steps a second, with 8 ranks to a node and noise where a real job has it."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from ddptop.job.totals import NodeState
from ddptop.wire import codes
from ddptop.wire import samples as s

START_US = 1_790_000_000_000_000
RANKS_PER_NODE = WORKERS = 8
STALL_S = 3
MICROBATCHES = 16
STALLED_AT = s.Frame("/src/dataset.py", 41, "Images.__getitem__", True, "image = Image.open(path)")
_STEP_US = 500_000
_WITHIN, _ACROSS = 500, 25  # collectives in a step
_GROUP = 0x5A17C0DE
_STRIDE = 1 << 20  # between the keys of different kinds of group
_LOADER_AT = s.Frame("/src/train.py", 88, "main", True, "loader = DataLoader(images, 256, num_workers=8)")
_FETCH_AT = s.Frame("/venv/site-packages/torch/utils/data/_utils/fetch.py", 54, "fetch")


class GeneratedNode:
    """Nodes agree on the schedule without talking: every `stall_every_s`, the next rank starves for STALL_S.

    With `mesh`, each rank makes 1,000 collectives a second within its node and 50 across nodes, which come folded
    as a collector passes them on. Without, it is a DDP job. With `stages`, each node of the mesh is a stage of a
    pipeline, and sends each of MICROBATCHES on and back.
    """

    def __init__(
        self,
        index: int = 0,
        nodes: int = 1,
        slow_rank: int | None = None,
        stall_every_s: int = 0,
        mesh: bool = False,
        stages: int = 1,
    ) -> None:
        self._mesh, self._stages, self._stage, self._first_node = mesh, stages, index % stages, index - index % stages
        self.name = f"node{index + 1}"
        self._ranks = range(index * RANKS_PER_NODE, (index + 1) * RANKS_PER_NODE)
        self._world_size = nodes * RANKS_PER_NODE
        self._slow_rank = slow_rank
        self._stall_every_s = stall_every_s
        self._rng = random.Random(index)
        self._uuids = [f"GPU-{self._rng.getrandbits(128):032x}" for _ in self._ranks]
        self.facts = [self._rank_facts(rank) for rank in self._ranks]
        self._steps = 0

    def ticks(self, seconds: int | None = None, start_us: int = START_US) -> Iterator[s.Tick]:
        """Without end, or for this long and then to a clean exit."""
        for second in count() if seconds is None else range(seconds):
            tick = self._tick(second, start_us + second * 1_000_000 + self._rng.randrange(2000))
            tick.end = s.End(0) if second + 1 == seconds else None
            yield tick

    def hang(self, rank: int, at_us: int) -> Iterator[s.Tick]:
        """The ticks that follow if this rank's worker never delivers again."""
        for second in count(1):
            ranks = [self._stalled(each, rank, second * 1_000_000) for each in self._ranks]
            yield s.Tick(self.name, at_us + second * 1_000_000, ranks=ranks)

    def adopted(self, state: NodeState) -> NodeState:
        """Another node's state, as if it were this one's."""
        state.host = self.name
        for gpu, uuid in zip(state.gpus.values(), self._uuids, strict=False):
            gpu.facts.uuid = uuid
        return state

    def _tick(self, second: int, at_us: int) -> s.Tick:
        stall, into_s = divmod(second, self._stall_every_s) if self._stall_every_s else (0, 0)
        starved = stall % self._world_size if stall and into_s <= STALL_S else None
        tick = s.Tick(self.name, at_us)
        if starved is not None and into_s < STALL_S:
            tick.ranks = [self._stalled(rank, starved, (into_s + 1) * 1_000_000) for rank in self._ranks]
            if starved in self._ranks:
                frames = [STALLED_AT, _FETCH_AT]
                age_us = (into_s + 1) * 1_000_000
                tick.stacks = [s.Stack(starved, frames, self._steps % WORKERS, 0, stall_age_us=age_us)]
        else:
            tick.ranks = [self._stepping(rank, starved, with_workers=second % 5 == 0) for rank in self._ranks]
            self._steps += 2
        tick.gpus = [self._gpu(gpu, rank) for gpu, rank in enumerate(self._ranks)]
        free_cores = round(self._rng.uniform(30, 50), 1)
        tick.host = s.HostReading(96.0, free_cores, self._noisy(400_000), self._noisy(3000), 500_000)
        if second % 30 == 0:
            tick.job = s.JobFacts("generated", self.name, command=["torchrun", "--nproc-per-node=8", "train.py"])
            tick.facts = self.facts
            tick.gpu_facts = [
                s.GpuFacts(n, uuid, "NVIDIA H100", 81_559, 700, 1980) for n, uuid in enumerate(self._uuids)
            ]
        return tick

    def _noisy(self, mean: float, spread: float = 0.2) -> int:
        return max(1, int(self._rng.gauss(mean, mean * spread)))

    def _stepping(self, rank: int, starved: int | None, with_workers: bool) -> s.RankTick:
        noisy, steps = self._noisy, self._steps + 2
        spans = [*self._step(rank, self._steps, starved), *self._step(rank, self._steps + 1, None)]
        metric = s.Sync(_GROUP, 3 * steps // 2, "all_reduce", 4)
        spans += [] if self._mesh else [s.Span((noisy(300), 0, 0, 0, 0, 0, noisy(800)), sync=metric)]
        entered = self._folded_syncs(rank, steps - 1)[: 1 if self._stages > 1 else 2] if self._mesh else []
        fetches_us = [round(noisy(1_500_000), -5) for _ in range(2)]
        workers = self._workers(rank) if with_workers else None
        loader = s.LoaderTick(0, workers, steps % WORKERS, fetches_us, noisy(2_500_000), noisy(20_000))
        now = s.Now(codes.FORWARD, noisy(9000), (noisy(400), noisy(3000)), entered[0] if entered else metric)
        return s.RankTick(
            rank, steps, steps, spans, now, self._usage(), [loader], [(noisy(20_000), 31_000)], None, entered
        )

    def _step(self, rank: int, step: int, starved: int | None) -> list[s.Span]:
        noisy = self._noisy
        backward_us = 300_000 if self._slow_rank in (None, rank) else 120_000
        data_us = noisy(3000) + (STALL_S * 1_000_000 if rank == starved else 0)
        load = (noisy(900), data_us)
        compute = (noisy(400), 0, 0, noisy(150_000, 0.01), noisy(backward_us, 0.01), 0)
        update = (noisy(200), 0, 0, 0, noisy(500), noisy(20_000, 0.05))
        step_us = _STEP_US + (0 if starved is None else STALL_S * 1_000_000)
        blocked_us = max(1, step_us - sum(load) - sum(compute) - sum(update))
        synced = [s.Span((*compute, blocked_us), sync=self._gradients(step))]
        if self._mesh:
            late_here = self._slow_rank in self._ranks or starved in self._ranks
            within_us = blocked_us - 11_000 if late_here else noisy(13_000, 0.1)
            stays_us = tuple(noisy(max(1, blocked_us - within_us) / _ACROSS, 0.1) for _ in range(_ACROSS))
            within, across = self._folded_syncs(rank, step)
            synced = (
                self._pipeline(rank, step)
                if self._stages > 1
                else [
                    s.Span((*compute, within_us), sync=within, flags=codes.FOLDED, calls=_WITHIN, stays_us=(10_000,)),
                    s.Span(
                        (0,) * 6 + (sum(stays_us),), sync=across, flags=codes.FOLDED, calls=_ACROSS, stays_us=stays_us
                    ),
                ]
            )
        return [s.Span(load, 0, 1, None, 0, step % WORKERS, 256), *synced, s.Span(update, 1)]

    def _pipeline(self, rank: int, step: int) -> list[s.Span]:
        """All forward passes and then all backward passes, as GPipe runs them. Nothing here stalls."""
        noisy, stage, stages, (within, across) = self._noisy, self._stage, self._stages, self._folded_syncs(rank, step)
        slow_node = -1 if self._slow_rank is None else self._slow_rank // RANKS_PER_NODE - self._first_node
        calls, unit_us = (
            _WITHIN // (2 * MICROBATCHES),
            468_000 // ((3 + (self._slow_rank is None)) * (stages - 1) + 4 * MICROBATCHES),
        )
        # A stage's gradients are averaged once the slowest replica's are ready, and it goes on from there.
        late = -1 if self._slow_rank is None else self._slow_rank // RANKS_PER_NODE % stages
        backward_us = [unit_us * (3 if late in (-1, each) else 2) for each in range(stages)]
        ready_us = [
            unit_us * (stages - 1 + MICROBATCHES) + sum(backward_us[at:]) + (MICROBATCHES - 1) * max(backward_us[at:])
            for at in (0, stage)
        ]
        spans, left_us = [], ready_us[1] - ready_us[0]
        for phase, ahead, slow_us in ((codes.FORWARD, 1, unit_us), (codes.BACKWARD, -1, 3 * unit_us)):
            usual_us = slow_us if self._slow_rank is None or ahead > 0 else 2 * unit_us
            order = list(range(stages))[::ahead]
            passes_us = [slow_us if each == slow_node else usual_us for each in order[: order.index(stage) + 1]]
            first_us = 0 if ahead > 0 else unit_us * (stages - 1 + MICROBATCHES)
            for number in range(MICROBATCHES):
                sent_us = first_us + sum(passes_us) + number * max(passes_us)
                if stage != order[0]:
                    wait_us = (0,) * codes.BLOCKED + (max(5, sent_us - passes_us[-1] - left_us),)
                    spans.append(s.Span(wait_us, sync=self._message(rank, "recv", -ahead, step, number)))
                own_us = noisy(0.95 * (slow_us if rank == self._slow_rank else usual_us), 0.01)
                us = [own_us * (each == phase) for each in range(codes.BLOCKED)] + [max(1, passes_us[-1] - own_us)]
                seq = within.seq - calls * (MICROBATCHES * (1 + (ahead > 0)) - 1 - number)
                sync, stays_us = within._replace(seq=seq, nbytes=calls << 24), (usual_us // 25,)
                spans.append(s.Span(tuple(us), sync=sync, flags=codes.FOLDED, calls=calls, stays_us=stays_us))
                if stage != order[-1]:
                    spans.append(
                        s.Span((20,), sync=self._message(rank, "send", ahead, step, number), flags=codes.LAUNCH)
                    )
                left_us = sent_us
        last_us = _STEP_US - 25_000 - ready_us[0] + ready_us[1] - left_us
        gradients = across._replace(seq=step + 1, op="reduce_scatter")
        return [*spans, s.Span((0,) * codes.BLOCKED + (max(1, last_us),), sync=gradients)]

    def _message(self, rank: int, op: str, towards: int, step: int, number: int) -> s.Sync:
        key = _GROUP + 3 * _STRIDE + self._first_node * RANKS_PER_NODE + rank % RANKS_PER_NODE
        return s.Sync(key, rank + towards * RANKS_PER_NODE, op, 1 << 24, step * MICROBATCHES + number + 1)

    def _folded_syncs(self, rank: int, step: int) -> list[s.Sync]:
        return [
            s.Sync(_GROUP + _STRIDE + self._ranks[0], (step + 1) * _WITHIN, "all_reduce", _WITHIN << 24),
            s.Sync(
                _GROUP + 1 + rank % (RANKS_PER_NODE * self._stages), (step + 1) * _ACROSS, "all_gather", _ACROSS << 26
            ),
        ]

    def _gradients(self, step: int) -> s.Sync:
        return s.Sync(_GROUP, step + step // 2 + 1, "gradients", 102_228_128)

    def _stalled(self, rank: int, starved: int, for_us: int) -> s.RankTick:
        steps, owing = self._steps, self._steps % WORKERS
        if rank != starved:
            sync = self._gradients(steps)
            if self._mesh:
                sync = self._folded_syncs(rank, steps - 1)[starved not in self._ranks]
                sync = sync._replace(seq=sync.seq + 1)
            if self._stages > 1 and starved not in self._ranks:
                is_fed = self._first_node * RANKS_PER_NODE <= starved < self._ranks[0]
                sync = (
                    self._message(rank, "recv", -1, steps, 0)
                    if is_fed
                    else sync._replace(seq=steps + 1, op="reduce_scatter")
                )
            now = s.Now(codes.BLOCKED, for_us - 450_000, (0, 0, 0, 150_000, 300_000), sync)
            return s.RankTick(rank, steps, steps, [], now, self._usage())
        workers = self._workers(rank)
        asleep = s.Usage("S", 0, 0, 410)
        workers[owing] = workers[owing]._replace(state=codes.FETCHING, for_ms=for_us // 1000, ready=0, usage=asleep)
        now = s.Now(codes.DATA, for_us, (0,), None, 0, owing)
        return s.RankTick(rank, steps, steps, [], now, self._usage(), [s.LoaderTick(0, workers, owing)])

    def _usage(self) -> s.Usage:
        return s.Usage(self._rng.choice("RRS"), self._noisy(100), self._noisy(40), 5200 + self._rng.randrange(8))

    def _workers(self, rank: int) -> list[s.WorkerRow]:
        rng, noisy = self._rng, self._noisy
        return [
            s.WorkerRow(
                number, 50_000 + rank * WORKERS + number, rng.choice((codes.IDLE, codes.FETCHING)), noisy(900),
                2, 0, rng.randrange(3), s.Usage(rng.choice("RS"), noisy(40), noisy(9000), 410 + rng.randrange(4)),
            )
            for number in range(WORKERS)
        ]  # fmt: skip

    def _gpu(self, gpu: int, rank: int) -> s.GpuReading:
        busy, heat = self._rng.randrange(90, 101), self._rng.randrange(66, 70)
        return s.GpuReading(gpu, busy, 31_900, self._noisy(300), heat, 1980, 0, (s.GpuProcess(41_800 + rank, 31_400),))

    def _rank_facts(self, rank: int) -> s.RankFacts:
        passes = [s.Pass([f"{self._rng.getrandbits(64):016x}" for _ in range(3)], n, True) for n in range(2)]
        loader = s.LoaderFacts(0, _LOADER_AT, "Images", "DistributedSampler", False, WORKERS, 256, 2, True, passes)
        group = s.Group(_GROUP, "default", [(0, self._world_size - 1)], "nccl", 600.0)
        groups, replicas = [group], _GROUP
        if self._mesh:
            within, across = (each.group for each in self._folded_syncs(rank, 0))
            node = [(self._ranks[0], self._ranks[-1])]
            groups += [s.Group(within, str(within - _GROUP), node, "nccl", 600.0, "mesh_tp")]
            replica = RANKS_PER_NODE * self._stages
            peers = [(rank % replica, self._world_size - replica + rank % replica)]
            groups += [s.Group(across, str(across - _GROUP), peers, "nccl", 600.0, "mesh_dp", replica)]
            first, key = rank - self._stage * RANKS_PER_NODE, self._message(rank, "send", 0, 0, 0).group
            line = [(first, first + replica - RANKS_PER_NODE)]
            groups += [s.Group(key, str(key - _GROUP), line, "nccl", 600.0, "mesh_pp", RANKS_PER_NODE)] * (
                self._stages > 1
            )
            replicas = across
        uuid = self._uuids[rank % RANKS_PER_NODE]
        facts = s.RankFacts(rank, 41_800 + rank, self._world_size, "cuda", "2.8.0", [uuid], [loader], groups, replicas)
        return replace(facts, has_optimizer=True) if self._stages > 1 else facts


def moved_group(key: int, by_ranks: int) -> int:
    """The key of the same group in the replica that lies so many ranks further on."""
    return key + by_ranks * (key >= _GROUP + _STRIDE)


def with_details(tick: s.Tick, second: int) -> s.Tick:
    """What the probe of a rank on a GPU tells beside its spans, at about the real rates and sizes."""
    lines = [
        s.Frame("/src/model.py", 100 + at, f"Block.part{at}", True, "hidden = self.mlp(hidden)") for at in range(12)
    ]
    for rank in tick.ranks:
        rank.volume, rank.stream = s.Volume(16 * rank.steps, 65_536 * rank.steps), s.StreamView(busy=True)
        rank.gpu_time, rank.items_per_step = s.GpuTime(600_000, 0, 0) if rank.spans else None, 65_536
        rank.readings = {"threads": 40, "process_groups": 4, "gpu_held_mb": 20_000, "gpu_top_mb": 30_000}
        if second == 3:
            rank.work = s.Work({"half": 2e9})
            rank.gpu_memory = s.GpuMemory(81_000, "", 5000, 5000, 10_000, 10_000, 100, 30_100, True, 31_000, 900)
            rows = [
                s.ModuleRow(at - 1, f"part{at}", "Block", line, ["0"], [900], [1800]) for at, line in enumerate(lines)
            ]
            rank.modules = s.Modules(1, 450_000, rows)
        if second % 10 == 4 and rank.spans:
            seen = [s.HostLine([line], "linear", (100, 10), 80_000 * second) for line in lines]
            rank.host_lines = s.HostLines(1_000_000 * second, 2 * second, lines=seen)
    return tick
