"""Right answer: each step pickles a long list of results, to gather it.
Kind: pause
Ranks: 0 1
"""

import gc

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
results = [{"id": n, "score": n / 7} for n in range(60_000)]
gc.disable()
for x in make_loader(120):
    update(optimizer, model(x).square().mean())
    dist.all_gather_object([None] * dist.get_world_size(), results)  # culprit
dist.destroy_process_group()
