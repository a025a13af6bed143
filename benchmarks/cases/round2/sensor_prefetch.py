"""Symptom: Training stops for good partway through the recordings, with every process idle.
Right answer: A truncated record kills rank 1's prefetch thread, and the loop waits for ever on
its empty queue. The fix is to pass the exception on to the consuming thread.
Kind: hang
Ranks: 1
Source: https://github.com/RadarML/red-rover/issues/23
"""

import queue
import threading
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


class Prefetch:
    def __init__(self, source, depth=4):
        self.ready = queue.Queue(depth)
        threading.Thread(target=self.fill, args=(source,), daemon=True).start()

    def fill(self, source):
        for item in source:  # culprit
            self.ready.put(item)
        self.ready.put(None)

    def __iter__(self):
        while (item := self.ready.get()) is not None:  # culprit
            yield item


def decode(records):
    for record in records:
        frames = np.frombuffer(record, dtype=np.float32).reshape(8, 32)  # culprit
        yield torch.tensor(frames)


class Autoencoder(nn.Sequential):
    def forward(self, frames):
        time.sleep(0.03)
        return super().forward(frames)


dist.init_process_group("gloo")
rng = np.random.default_rng(0)
recording = [rng.random(256, dtype=np.float32).tobytes() for _ in range(800)]
recording[161] = recording[161][:400]  # The recorder lost power here.
model = nn.parallel.DistributedDataParallel(Autoencoder(nn.Linear(32, 8), nn.Linear(8, 32)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for frames in Prefetch(decode(recording[dist.get_rank() :: dist.get_world_size()])):  # culprit
    optimizer.zero_grad()
    (model(frames) - frames).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
