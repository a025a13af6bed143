"""A 2-rank job that trains, marks time until a file named `finish` exists, and trains some more.

However long it waits, it ends with the same weights, whose hash it prints. While a file named `stall`
exists, rank 1's worker 1 does not deliver. The first argument is its exit code.
"""

import gc
import hashlib
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils.data import DataLoader, Dataset


class Samples(Dataset):
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        if self.rank == 1 and torch.utils.data.get_worker_info().id == 1:
            for _ in iter(lambda: os.path.exists("stall"), False):
                time.sleep(0.2)  # stalled
        return torch.rand(8, generator=torch.Generator().manual_seed(2 * index + self.rank))


def step(model, optimizer, batch, rate):
    optimizer.param_groups[0]["lr"] = rate
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def train(rank):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    layers.register_forward_pre_hook(lambda module, inputs: time.sleep(0.02))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    loader = DataLoader(Samples(rank), 4, num_workers=2, multiprocessing_context="fork")
    for _, batch in zip(range(10), loader, strict=False):
        step(model, optimizer, batch, 0.1)
    if rank == 0:
        print(*sys.argv[2:], "training", flush=True)

    with torch.random.fork_rng():
        for batch in loader:
            step(model, optimizer, batch, 0)
            dist.all_reduce(finish := torch.tensor(int(os.path.exists("finish"))))
            if finish:
                break

    for _, batch in zip(range(10), loader, strict=False):
        step(model, optimizer, batch, 0.1)
    if rank == 0:
        weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
        print("weights", hashlib.sha256(weights).hexdigest(), flush=True)


def main(rank, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    train(rank)
    dist.destroy_process_group()  # after DDP is freed, or torch can deadlock


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)], lr=1)  # the first optimizer imports for seconds, so do that once
    gc.freeze()  # or each rank's full collections, and the exit, would walk all of torch
    mp.start_processes(main, (os.path.abspath(f"rendezvous.{os.getpid()}"),), nprocs=2, start_method="fork")
    sys.exit(int(sys.argv[1]) if sys.argv[1:] else 0)
