"""Right answer: rank 1's batches come from a pool of one process, which is too slow.
Kind: input
Ranks: 1
"""

import multiprocessing
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, update


def render(seconds):
    time.sleep(seconds)  # culprit
    return [[0.5] * 16] * 8


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with multiprocessing.get_context("fork").Pool(1) as pool:
    for rows in pool.imap(render, [0.1 if rank == 1 else 0.001] * 140):
        update(optimizer, model(torch.tensor(rows)).square().mean())
dist.destroy_process_group()
