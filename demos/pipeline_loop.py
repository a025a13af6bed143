"""A pipeline with a stage on each rank: all microbatches go forward, and then all go back."""

import time

import torch
import torch.distributed as dist
from toy_models import occupy
from training_loop import Job

WIDTH = 64


class Stage(torch.nn.Module):
    """Each layer takes 5 ms for eight rows."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = layers
        self.linear = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        seconds = 0.005 * self.layers * len(hidden) / 8
        occupy(hidden.device, seconds) if hidden.is_cuda else time.sleep(seconds)
        return self.linear(hidden)


def train(job: Job, layers: list[int], microbatches: int, rows: int = 64) -> None:
    stage = Stage(layers[job.rank]).to(job.device)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.01)
    first, last = job.rank == 0, job.rank == job.world_size - 1
    began = time.monotonic()
    for step in range(1, 1 + (job.steps or 10**9)):
        passes = []
        for _ in range(microbatches):
            hidden = torch.randn(rows // microbatches, WIDTH, device=job.device)
            if not first:
                dist.recv(hidden, job.rank - 1)
            passes.append((hidden.requires_grad_(), stage(hidden)))
            if not last:
                dist.send(passes[-1][1].detach(), job.rank + 1)
        for hidden, output in passes:
            gradient = torch.ones_like(output)
            if not last:
                dist.recv(gradient, job.rank + 1)
            output.backward(gradient)
            if not first:
                dist.send(hidden.grad, job.rank - 1)
        optimizer.step()
        optimizer.zero_grad()
        output.sum().item()
        if job.is_last(step, time.monotonic() - began):
            break
    if first:
        print(f"trained {step} steps in {time.monotonic() - began:.2f} s", flush=True)
    dist.destroy_process_group()
