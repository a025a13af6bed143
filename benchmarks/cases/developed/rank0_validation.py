"""Symptom: a hang after the first epoch, when rank 0 alone validates.
Right answer: rank 0 calls the DDP wrapper, which broadcasts buffers, while rank 1 is at a barrier. Use model.module.
Kind: hang
Ranks: 0
Source: https://github.com/pytorch/pytorch/issues/54059
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = DDP(nn.Sequential(nn.BatchNorm1d(16), Net()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    training, validation = make_loader(80), make_loader(10)
    for _ in range(3):
        model.train()
        for x in training:
            update(optimizer, model(x).square().mean())
        if rank == 0:
            model.eval()
            with torch.no_grad():
                for x in validation:
                    model(x)  # culprit
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
