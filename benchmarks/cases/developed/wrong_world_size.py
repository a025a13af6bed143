"""Symptom: the job prints nothing, and dies at the rendezvous timeout.
Right answer: both ranks wait in init_process_group for a world of 4, and ranks 2 and 3 were never started.
Kind: hang
Ranks: 2 3
Source: https://github.com/pytorch/pytorch/issues/52848
"""

import datetime
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update


def main():
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", rank=rank, world_size=4, timeout=datetime.timedelta(seconds=12))  # culprit
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in make_loader(100):
        update(optimizer, model(x).square().mean())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
