"""Symptom: the job runs at full speed, but each rank trains its own copy and the weights drift apart.
Right answer: gradients are never synchronised, as forward is called on model.module. All ranks.
Kind: unsynced
Ranks: 0 1
Source: https://github.com/OpenTSLM/OpenTSLM/pull/49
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

    for x in make_loader(260):
        loss = (model.module(x) - 1).square().mean()  # culprit
        update(optimizer, loss)
    print("weight sum", rank, model.module.layer.weight.sum().item())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
