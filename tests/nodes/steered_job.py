"""A DDP job whose last rank has a slow forward pass. Files in the current folder steer it.

`hang` blocks the last rank on the FIFO `gate`, `crash` makes it fail once, and `stop` ends the job.
"""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Linear):
    def forward(self, inputs):
        time.sleep(0.02)
        if dist.get_rank() == dist.get_world_size() - 1:
            time.sleep(float(os.getenv("SLOW_S", "0.15")))  # slow
        return super().forward(inputs)


def main():
    dist.init_process_group("gloo")
    rank, last = dist.get_rank(), dist.get_rank() == dist.get_world_size() - 1
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(Net(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for (inputs,) in DataLoader(TensorDataset(torch.randn(40_000, 8)), batch_size=4):
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if last and Path("hang").exists():
            Path("gate").read_text()  # hang
        if last and Path("crash").exists():
            Path("crash").unlink()
            os._exit(3)
        stop = torch.tensor(float(Path("stop").exists()))
        dist.all_reduce(stop)
        if stop:
            break
    dist.destroy_process_group()


main()
