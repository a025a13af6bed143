"""Right answer: no warning. All ranks generate, for different lengths, and evaluate for half of the time.
Kind: healthy
Ranks: none
"""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, update


@torch.no_grad()
def generate(net, tokens):
    for _ in range(tokens):
        net(torch.randn(1, 16))
        time.sleep(0.001)


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(160):
    update(optimizer, model(torch.randn(8, 16)).square().mean())
    if step % 20 == 0:
        generate(model.module, 20 + (step // 20 + rank) % 2)
dist.destroy_process_group()
