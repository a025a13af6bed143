"""Symptom: every step waits for data, yet the workers are idle, and more of them change nothing.
Right answer: the batch sampler is slow, and it runs in the training process. All ranks, no worker.
Kind: input
Ranks: 0 1
Source: https://github.com/pykeen/pykeen/issues/614
"""

import random
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader
from toy import Net, update


class Neighbourhoods:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def __len__(self):
        return 100

    def __iter__(self):
        for _ in range(len(self)):
            time.sleep(0.06)  # culprit
            yield self.random.sample(range(4096), 8)


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    loader = DataLoader(torch.randn(4096, 16), batch_sampler=Neighbourhoods(rank), num_workers=2)
    for x in loader:
        update(optimizer, model(x).square().mean())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
