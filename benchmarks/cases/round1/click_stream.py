"""Symptom: Training on a click log stops partway through and never exits.
Right answer: A malformed row kills rank 1's producer thread, so its main thread waits on the
queue forever. Passing the producer's exception to the consumer and raising it there fixed it.
Kind: hang
Ranks: 1
Source: https://github.com/ludwig-ai/ludwig/pull/3050
"""

import queue
import random
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Batcher:
    def __init__(self, rows, size):
        self.rows, self.size = rows, size
        self.ready = queue.Queue(4)
        threading.Thread(target=self.produce, daemon=True).start()  # culprit

    def produce(self):
        for start in range(0, len(self.rows), self.size):
            chunk = self.rows[start : start + self.size]
            values = [[float(v) for v in row.split(",")] for row in chunk]  # culprit
            self.ready.put(torch.tensor(values))
        self.ready.put(None)

    def __iter__(self):
        while (table := self.ready.get()) is not None:  # culprit
            yield table[:, 1:], table[:, :1].round()


class ClickModel(nn.Sequential):
    def forward(self, x):
        time.sleep(0.03)
        return super().forward(x)


def read_log():
    rng = random.Random(0)
    rows = [",".join(f"{rng.random():.3f}" for _ in range(9)) for _ in range(12800)]
    rows[2501] = "1,0.2,NULL,0.4,0.1,0.9,0.3,0.3,0.7"
    return rows


dist.init_process_group("gloo")
model = DDP(ClickModel(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)))
opt = torch.optim.Adagrad(model.parameters())
for features, clicked in Batcher(read_log()[dist.get_rank() :: dist.get_world_size()], 16):
    opt.zero_grad()
    nn.functional.binary_cross_entropy_with_logits(model(features), clicked).backward()
    opt.step()
dist.destroy_process_group()
