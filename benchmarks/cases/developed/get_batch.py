"""Right answer: each of 280 calls of get_batch reads for 40 ms, between forward and backward.
Kind: input
Ranks: 0 1
"""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net


def get_batch():
    time.sleep(0.04)  # culprit
    return torch.randn(8, 16)


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model.module.seconds = 0.01
model.module.register_forward_hook(lambda module, inputs, output: (output, output.square().mean()))
x = get_batch()
for _ in range(70):
    for micro_step in range(4):
        model.require_backward_grad_sync = micro_step == 3
        _, loss = model(x)
        x = get_batch()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
