"""Symptom: a hang at the end of the epoch, long after rank 1 skipped one batch whose loss was not finite.
Right answer: rank 1 skipped a backward pass, so it is one gradient sync behind. Both loaders have the same length.
Kind: hang
Ranks: 1
Source: https://github.com/pytorch/pytorch/issues/44353
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for step, x in enumerate(make_loader(100)):
        if rank == 1 and step == 40:
            x = x * float("nan")
        loss = model(x).square().mean()
        if not loss.isfinite():
            continue  # culprit
        update(optimizer, loss)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
