"""Two ranks whose hosts are the limit, with 24 small collectives in each forward pass.

stall   rank 1 sleeps in a step whose collectives are not all timed
read    the same, while rank 0's host waits for its GPU within forward
hang    rank 1 never goes on from there
size    rank 1 gives an all_reduce too small a tensor there
"""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

SCENARIO = sys.argv[1]
STEPS, STALLS = 100, (41, 57, 73)


class Layers(nn.Linear):
    def forward(self, hidden, step):
        for layer in range(24):
            if dist.get_rank() == 1 and layer == 6 and step in STALLS and SCENARIO == "size":
                dist.all_reduce(hidden[0])
            if dist.get_rank() == 1 and layer == 12 and step in STALLS and SCENARIO != "size":
                time.sleep(3600 if SCENARIO == "hang" else 1)  # stall
            time.sleep(0.001)
            if layer == 12:
                dist.reduce_scatter_tensor(hidden[0], hidden[1:3].flatten())  # missed
            else:
                dist.all_reduce(hidden)
            if SCENARIO == "read" and layer == 12:
                hidden[0, 0].item()
        return super().forward(hidden)


def were_any_only_counted():
    (rank,) = [module.rank for name, module in sys.modules.items() if name.endswith(".probe.rank")]
    return rank.clock.estimated_ns > 0


dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
model = Layers(16, 16).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for step in range(STEPS):
    model(torch.zeros(4, 16, device="cuda"), step).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    if step == STALLS[0] - 1:
        print("counted", were_any_only_counted(), flush=True)
dist.destroy_process_group()
