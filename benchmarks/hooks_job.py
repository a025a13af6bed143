"""One rank, pinned to one core, that times one kind of call. Run by hooks.py, with and without ddptop."""

import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from overhead_job import pin
from torch import nn
from torch.utils.data import DataLoader

MEASURED_S = 3
Call = Callable[[], object]


def all_reduce() -> Call:
    tensor = torch.ones(16)
    return lambda: dist.all_reduce(tensor)


def dtensor() -> Call:
    """A step of a tensor-parallel model with 20 collectives, each after a matrix product of about a millisecond."""
    from torch.distributed._functional_collectives import all_reduce
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

    mesh = init_device_mesh("cpu", (1,))
    weight = DTensor.from_local(torch.randn(320, 320), mesh, [Replicate()])

    class Layers(nn.Module):
        def forward(self) -> None:
            for _ in range(20):
                hidden = weight @ weight
                # With one rank DTensor leaves its collective out, so this is the call that it would make.
                all_reduce(hidden.to_local()[0], "sum", mesh).wait()

    return Layers()


def fsdp2() -> Call:
    """On the stand-in GPU, where the host is the limit. It makes three collectives for each layer."""
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(*(nn.Linear(64, 64, device="cuda") for _ in range(16)))
    for part in (*model, model):
        fully_shard(part)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0), torch.ones(8, 64, device="cuda")

    def step() -> None:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def iterators(count: int) -> Call:
    loaders = itertools.cycle([DataLoader(range(2)) for _ in range(count)])
    return lambda: list(next(loaders))


def pace_us(matrix: torch.Tensor) -> float:
    """How fast the core is just now, by work that no hook sees."""
    began = time.perf_counter_ns()
    for _ in range(4):
        matrix @ matrix
    return (time.perf_counter_ns() - began) / 1000


def main(rank: int, kind: str, result: Path, ranks: int) -> None:
    torch.set_num_threads(1)
    if kind == "fsdp2":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if kind == "fsdp2" else "gloo", f"file://{result}.store", rank=rank, world_size=ranks
    )
    nn.Linear(1, 1)(torch.ones(1))  # the probe begins to count
    call = iterators(int(kind.partition("-")[2])) if kind.startswith("loaders") else globals()[kind]()
    if ranks == 1:
        pin()
    times_us: list[float] = []
    paces_us, matrix = [], torch.randn(320, 320)
    until = time.monotonic() + MEASURED_S
    while len(times_us) < 60 if ranks > 1 else time.monotonic() < until:
        began = time.perf_counter_ns()
        call()
        times_us.append((time.perf_counter_ns() - began) / 1000)
        paces_us.append(pace_us(matrix) if kind == "dtensor" else 1)  # a few percent are lost in the core's drift
        if kind == "all_reduce" and len(times_us) % 50 == 0:  # about 1,000 a second
            time.sleep(0.048)
    nn.Linear(1, 1)(torch.ones(1))  # or all that would be tear-down
    if rank == 0:
        paced = [time_us / pace for time_us, pace in zip(times_us, paces_us, strict=True)][len(times_us) // 4 :]
        result.write_text(json.dumps({"paced": median(paced), "pace_us": median(paces_us)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    count = 2 if sys.argv[1] == "fsdp2" else 1
    torch.multiprocessing.start_processes(main, (sys.argv[1], Path(sys.argv[2]), count), count, start_method="fork")
