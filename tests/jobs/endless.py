"""A torchrun job that trains until it is ended."""

import itertools
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for step in itertools.count():
    model(torch.ones(4)).sum().backward()
    time.sleep(0.05)
    if step == 3 and dist.get_rank() == 0:
        print("training", flush=True)
