"""Rank 1 has delays in its dataset, forward, backward and between steps. Each rank times itself into RANK.json."""

import contextlib
import json
import sys
import time
from collections import Counter
from pathlib import Path

import forked
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCHES = 16
seconds = Counter()
marks = {}


def delay(late_s):
    time.sleep(late_s if dist.get_rank() == 1 else 0.01)


@contextlib.contextmanager
def timed(part):
    began = time.perf_counter()
    yield
    seconds[part] += time.perf_counter() - began


class Samples(Dataset):
    def __init__(self, count):
        self.items = torch.randn(count, 4, 8)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        delay(0.04)
        return self.items[index]


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        delay(0.03)
        return gradient


@torch.compiler.disable
def planted(outputs):
    delay(0.03)
    return SlowBackward.apply(outputs)


class Net(nn.Sequential):
    def forward(self, inputs):
        return planted(super().forward(inputs))


def batches(loader):
    with timed("data_wait"):
        iterator = iter(loader)
    for _ in range(len(loader)):
        with timed("data_wait"):
            batch = next(iterator)
        yield batch


def train(rank, variant):
    net = Net(nn.Linear(8, 8), nn.BatchNorm1d(8) if variant == "batchnorm" else nn.ReLU(), nn.Linear(8, 1))
    model = net if variant in ("collectives", "evaluation") else nn.parallel.DistributedDataParallel(net)
    model = torch.compile(model, backend="eager") if variant == "compile" else model
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    # DDP waits inside forward and backward, so compute is timed from within them.
    if variant != "compile":
        net.register_forward_pre_hook(lambda *_: marks.update(forward=time.perf_counter()))
    # Launching the last bucket is still backward. A callback that is queued now runs after that, and before the wait.
    at_the_end = torch.autograd.Variable._execution_engine.queue_callback
    net[0].weight.register_hook(lambda _: at_the_end(lambda: marks.update(backward=time.perf_counter())))
    loaders = [DataLoader(Samples(BATCHES // 2), None) for _ in range(2)]
    loaders = loaders if variant == "loaders" else [DataLoader(Samples(BATCHES), None)]

    began = time.perf_counter()
    for number, batch in enumerate((batch for loader in loaders for batch in batches(loader)), 1):
        with timed("host"):
            delay(0.02)
        skips = variant == "accumulate" and number % 2
        with model.no_sync() if skips else torch.set_grad_enabled(variant != "evaluation"):
            marks["forward"] = time.perf_counter()
            loss = model(batch).mean()
            marks["backward"] = time.perf_counter()
            if variant != "evaluation":
                loss.backward()
        seconds["compute"] += marks["backward"] - marks["forward"]
        if model is net:
            dist.all_reduce(loss if variant == "evaluation" else net[0].weight.grad)
        if variant != "evaluation" and not skips:
            with timed("compute"):
                optimizer.step()
    if variant == "evaluation":
        with timed("compute"):
            model(batch)  # a finished job is measured up to its last work
    Path(f"{rank}.json").write_text(json.dumps({**seconds, "total": time.perf_counter() - began}))


if __name__ == "__main__":
    forked.run(train, 2, sys.argv[1])
