"""Right answer: rank 0 builds a large table for its log in each step, and that provokes collections too.
Kind: pause
Ranks: 0
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update


def tabulate():
    return [[n] for n in range(400_000)]  # culprit


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in make_loader(70):
    update(optimizer, model(x).square().mean())
    if rank == 0:
        tabulate()
dist.destroy_process_group()
