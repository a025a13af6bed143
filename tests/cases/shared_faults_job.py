"""Four faults that no comparison of the ranks finds, each at the line that is marked with its cause."""

import random
import resource
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


class Noisy:
    def __init__(self):
        self.random = random.Random(dist.get_rank())

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return torch.full((4,), index + self.random.random())  # across-workers


dist.init_process_group("gloo")
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
torch.autograd.set_detect_anomaly(True)  # anomaly
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
model.module.register_forward_hook(lambda *_: time.sleep(0.04))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
kept = []
for batch in DataLoader(Noisy(), num_workers=2):
    model.module(batch).sum().backward()  # bypassed-ddp
    optimizer.step()
    kept.append(batch)  # open-files
