"""Ticks of a made-up 8-rank job at 2 steps a second, with noise where a real job has it."""

from __future__ import annotations

import random
from collections.abc import Iterator

from ddptop.wire import samples as s

START_US = 1_790_000_000_000_000


def busy_ticks(count: int, node: str = "node1") -> Iterator[s.Tick]:
    rng = random.Random(0)

    def noisy(mean: float) -> int:
        return max(1, int(rng.gauss(mean, mean / 5)))

    def spans(second: int) -> list[s.Span]:
        made = []
        for step in (2 * second, 2 * second + 1):
            sync = s.Sync(0x5A17C0DE, step, "gradients", 102_228_128)
            made += [
                s.Span((noisy(900), noisy(3000)), 0, 1, None, 0, step % 8, 256),
                s.Span((noisy(400), 0, 0, noisy(150_000), noisy(300_000), 0, noisy(25_000)), sync=sync),
                s.Span((noisy(200), 0, 0, 0, noisy(500), noisy(20_000)), 1),
            ]
        metric = s.Sync(0x5A17C0DE, second, "all_reduce", 4)
        return [*made, s.Span((noisy(300), 0, 0, 0, 0, 0, noisy(800)), sync=metric)]

    def worker(rank: int, number: int) -> s.WorkerRow:
        usage = s.Usage(rng.choice("RS"), noisy(40), noisy(9000), 410 + number + rng.randrange(4))
        ready = rng.randrange(3)
        pid = 42000 + rank * 8 + number
        return s.WorkerRow(number, pid, rng.choice((1, 2)), noisy(900), 2, 0, ready, usage)

    def rank_tick(rank: int, second: int) -> s.RankTick:
        loader = s.LoaderTick(
            0,
            [worker(rank, number) for number in range(8)] if second % 5 == 0 else [],
            (2 * second + 2) % 8,
            [round(noisy(1_500_000), -5) for _ in range(2)],
            noisy(2_500_000),
            noisy(20_000),
        )
        sync = s.Sync(0x5A17C0DE, second, "all_reduce", 4)
        now = s.Now(rng.choice((3, 4, 4, 6)), noisy(90_000), (noisy(400), 0, 0, noisy(150_000)), sync)
        usage = s.Usage(rng.choice("RRS"), noisy(100), noisy(40), 5200 + rng.randrange(8))
        steps = 2 * second + 2
        return s.RankTick(rank, steps, steps, spans(second), now, usage, [loader], [(noisy(20_000), 31_000)])

    def reading(gpu: int) -> s.GpuReading:
        process = s.GpuProcess(41800 + gpu, 31_400)
        busy, heat = rng.randrange(90, 101), rng.randrange(66, 70)
        return s.GpuReading(gpu, busy, 31_900, noisy(300), heat, 1980, 0, (process,))

    uuids = [f"GPU-{rng.getrandbits(128):032x}" for _ in range(8)]
    where = s.Frame("/src/train.py", 88, "main", True, "loader = DataLoader(images, 256, num_workers=8)")
    facts = []
    for rank in range(8):
        passes = [s.Pass([f"{rng.getrandbits(64):016x}" for _ in range(3)], n, True) for n in range(2)]
        loader = s.LoaderFacts(0, where, "Images", "DistributedSampler", False, 8, 256, 2, True, passes)
        group = s.Group(0x5A17C0DE, "default", [(0, 7)], "nccl", 600.0)
        facts.append(s.RankFacts(rank, 41800 + rank, 8, "cuda", "2.8.0", [uuids[rank]], [loader], [group]))

    for second in range(count):
        tick = s.Tick(node, START_US + second * 1_000_000 + rng.randrange(2000))
        tick.ranks = [rank_tick(rank, second) for rank in range(8)]
        tick.gpus = [reading(gpu) for gpu in range(8)]
        tick.host = s.HostReading(96.0, round(rng.uniform(30, 50), 1), noisy(400_000), noisy(3000), 500_000)
        if second % 30 == 0:
            tick.job = s.JobFacts("simclr-0412", node, command=["torchrun", "--nproc-per-node=8", "train.py"])
            tick.facts = facts
            tick.gpu_facts = [s.GpuFacts(n, uuids[n], "NVIDIA H100", 81_559, 700, 1980) for n in range(8)]
        yield tick
