"""Four blocks of known time, regions and pauses. Usage: layered_job.py cpu|cuda [fsdp] [slow], on two ranks.

Two blocks are checkpointed, one in each way. With `slow`, one module of rank 1 takes longer.
On the CPU each rank writes what its own stopwatch has read.
"""

import contextlib
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint

RANK, DEVICE, STEPS = int(os.environ["RANK"]), sys.argv[1], 60
watch = Counter()


@contextlib.contextmanager
def stopwatch(name):
    began = time.monotonic()
    yield
    watch[name] += time.monotonic() - began


def work(name, ms):
    with stopwatch(name):
        torch.cuda._sleep(ms * 1_000_000) if DEVICE == "cuda" else time.sleep(ms / 1000)


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, name, ms):
        context.work = name, ms
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        work(*context.work)
        return gradient, None, None


class Part(nn.Linear):
    def __init__(self, name, forward_ms, backward_ms):
        super().__init__(8, 8)
        self.name, self.forward_ms, self.backward_ms = name, forward_ms, backward_ms

    def forward(self, tensor):  # the forward
        again = torch._C._current_graph_task_id() >= 0
        work(f"{self.name} {'backward' if again else 'forward'}", self.forward_ms)
        return super().forward(Backward.apply(tensor, f"{self.name} backward", self.backward_ms))


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        extra_ms = 60 if "slow" in sys.argv and (RANK, number) == (1, 1) else 0
        self.attention = Part(f"blocks.{number}.attention", 6, 12)
        self.mlp = Part(f"blocks.{number}.mlp", 3 + extra_ms, 6)

    def forward(self, tensor):
        return tensor + self.mlp(self.attention(tensor))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks, self.head = nn.Linear(8, 8), nn.ModuleList(map(Block, range(4))), Part("head", 10, 20)

    def forward(self, tensor):
        tensor = self.blocks[1](self.blocks[0](self.embed(tensor)))
        tensor = checkpoint(self.blocks[2], tensor, use_reentrant=False)
        return self.head(checkpoint(self.blocks[3], tensor, use_reentrant=True))


def format_table():
    with stopwatch("format_table"):
        time.sleep(0.045)  # the table


def upload():
    with stopwatch("upload"):
        time.sleep(0.015)


def log():
    format_table()
    upload()


def main():
    if DEVICE == "cuda":
        torch.cuda.set_device(RANK)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    model = Net().to(DEVICE)
    if "fsdp" in sys.argv:
        from torch.distributed.fsdp import fully_shard

        for each in (*model.blocks, model):
            fully_shard(each)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-3), torch.ones(4, 8, device=DEVICE)
    marked = torch.cuda.nvtx.range if DEVICE == "cuda" else record_function
    for step in range(STEPS):
        with record_function(f"step {step}"):
            with marked("loss"), stopwatch("loss"):  # the region
                loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if DEVICE == "cpu":
            log()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    Path(f"{RANK}.json").write_text(json.dumps(watch))


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # after DDP is freed, or torch can deadlock
