"""A healthy job: local SGD. Ranks step on their own under no_sync, and average their weights every 8 steps.
Right answer: no warning.
Kind: healthy
Ranks: none
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update


def main():
    dist.init_process_group("gloo")
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for step, x in enumerate(make_loader(260, num_workers=1), start=1):
        with model.no_sync():
            update(optimizer, model(x).square().mean())
        if step % 8 == 0:
            for parameter in model.parameters():
                dist.all_reduce(parameter.data)
                parameter.data /= dist.get_world_size()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # after DDP is freed, or torch can deadlock
