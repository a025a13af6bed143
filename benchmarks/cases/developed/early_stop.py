"""Right answer: rank 1 alone decides to stop, and waits at the last barrier.
Kind: hang
Ranks: 1
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, x in enumerate(make_loader(200)):
    update(optimizer, model(x).square().mean())
    if rank == 1 and step == 49:
        break  # culprit
dist.barrier()
dist.destroy_process_group()
