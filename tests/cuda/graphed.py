"""A healthy job whose step is one CUDA graph of 100 ms, and which logs every 80 steps. Run it under torchrun.

Its host runs far ahead, and so spends 8 s at a time in `loss.item()` while the GPU trains.
"""

import os
import time

import torch
import torch.distributed as dist
from gpu_time import keep_busy, take_gpu, tell_window

RANK = int(os.environ["RANK"])

take_gpu(RANK)
dist.init_process_group("nccl")
model, inputs = torch.nn.Linear(64, 64, bias=False).cuda(), torch.zeros(8, 64, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def step():
    optimizer.zero_grad()
    loss = model(inputs).sum()
    keep_busy(100)
    loss.backward()
    dist.all_reduce(model.weight.grad)
    optimizer.step()
    return loss.detach()


began_ns = time.monotonic_ns()
for _ in range(6):
    step().item()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    loss = step()
for number in range(1, 86):
    graph.replay()
    if number % 80 == 0:
        dist.all_reduce(loss)
        loss.item()  # the log
tell_window(began_ns)
dist.destroy_process_group()
