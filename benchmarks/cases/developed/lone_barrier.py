"""Right answer: rank 0 alone calls a barrier, as it saves at the end of an epoch.
Kind: hang
Ranks: 0
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = make_loader(40)
for _ in range(3):
    for x in loader:
        update(optimizer, model(x).square().mean())
    if rank == 0:
        dist.barrier()  # culprit
dist.destroy_process_group()
