"""Symptom: the job dies in mid-epoch with "Too many open files".
Right answer: each rank keeps a tensor from every batch, and each of those holds a file descriptor.
Kind: memory
Ranks: 0 1
Source: https://github.com/pytorch/pytorch/issues/11201
"""

import resource

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update


def main():
    dist.init_process_group("gloo")
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    seen = []
    for x in make_loader(400, num_workers=1):
        update(optimizer, model(x).square().mean())
        seen.append(x)  # culprit
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
