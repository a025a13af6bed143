"""One rank, pinned to one core, that times one kind of call. Run by hooks.py, with and without ddptop."""

import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import torch
import torch.distributed as dist
from overhead_job import pin
from torch import nn
from torch.utils.data import DataLoader

MEASURED_S = 3
CALLS = 200
FSDP_STEPS = 1600  # by the last of them, the probe looks at the stream as seldom as in a long run
ON_GPUS = ("fsdp2", "nccl_all_reduce")
Call = Callable[[], object]


def all_reduce(device: str = "cpu") -> Call:
    """A step whose forward pass is nothing but CALLS of them."""
    tensor = torch.ones(16, device=device)

    class Layers(nn.Linear):
        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            for _ in range(CALLS):
                dist.all_reduce(tensor)
            return tensor

    return Layers(1, 1, device=device)


def nccl_all_reduce() -> Call:
    return all_reduce("cuda")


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
    if kind in ON_GPUS:
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "nccl" if kind in ON_GPUS else "gloo", f"file://{result}.store", rank=rank, world_size=ranks
    )
    if kind.startswith("loaders"):
        list(DataLoader(range(1)))  # the probe begins to count
    call = iterators(int(kind.partition("-")[2])) if kind.startswith("loaders") else globals()[kind]()
    if ranks == 1:
        pin()
    times_us: list[float] = []
    paces_us, matrix = [], torch.randn(320, 320)
    until = time.monotonic() + MEASURED_S
    while len(times_us) < FSDP_STEPS if ranks > 1 else time.monotonic() < until:
        began = time.perf_counter_ns()
        call()
        times_us.append((time.perf_counter_ns() - began) / 1000)
        paces_us.append(pace_us(matrix) if kind == "dtensor" else 1)  # a few percent are lost in the core's drift
        if kind == "all_reduce":  # about 5,000 a second
            time.sleep(CALLS / 5000)
    if rank == 0:
        paced = [time_us / pace for time_us, pace in zip(times_us, paces_us, strict=True)][len(times_us) // 2 :]
        means = [fmean(paced[at : at + 16]) for at in range(0, len(paced) - 15, 16)]  # one step of 16 is timed in full
        result.write_text(json.dumps({"paced": median(means), "pace_us": median(paces_us)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    count = 2 if sys.argv[1] == "fsdp2" else 1
    torch.multiprocessing.start_processes(main, (sys.argv[1], Path(sys.argv[2]), count), count, start_method="fork")
