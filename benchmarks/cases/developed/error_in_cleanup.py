"""Symptom: a hang in mid-epoch, with no traceback.
Right answer: rank 1 raised a ValueError, and waits in its cleanup code before the error can be printed.
Kind: hang
Ranks: 1
Source: https://github.com/pytorch/torchtitan/pull/1342 (a barrier stands for NCCL's collective teardown)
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

    try:
        for step, x in enumerate(make_loader(300)):
            if rank == 1 and step == 80:
                raise ValueError("a label is out of range")  # culprit
            update(optimizer, model(x).square().mean())
    finally:
        dist.barrier()  # culprit
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
