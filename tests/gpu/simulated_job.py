"""Training loops for the simulated device. Usage: simulated_job.py SCENARIO

Each rank writes what its device really did to truth-RANK.json.
"""

import simulated_cuda as cuda  # isort: skip

import gc
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader


class Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, seconds, hook):
        ctx.seconds, ctx.hook = seconds, hook
        hook()
        cuda.launch(seconds / 3)
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.hook()
        cuda.launch(2 * ctx.seconds / 3)
        return gradient, None, None


class Model(nn.Module):
    def __init__(self, step_s, hook=lambda: None):
        super().__init__()
        self.layer, self.step_s, self.hook = nn.Linear(2, 2), step_s, hook

    def forward(self, inputs):
        return Kernels.apply(self.layer(inputs), self.step_s, self.hook)


class Samples:
    def __init__(self, count, delay_s=lambda index: 0):
        self.count, self.delay_s = count, delay_s

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.delay_s(index))  # slow
        return torch.tensor([float(index), float(os.getpid())])


def train(model, loader, after_step=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    optimizer.register_step_pre_hook(lambda *args: cuda.launch(0.001))
    began = time.monotonic()
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
        after_step()
    tell_truth(began)


def tell_truth(began):
    cuda.drain()
    stream = cuda.stream()
    truth = {"total": time.monotonic() - began, "busy": stream.busy_s, "waited": stream.waited_s}
    Path(f"truth-{cuda.state.rank}.json").write_text(json.dumps({**truth, "events": cuda.state.events}))


def until_told(loader):
    for batch in loader:
        if os.path.exists("stop"):
            return
        yield batch


def hidden(rank):
    """The host waits for data for most of the time, and the device never does."""
    train(cuda.to_device(Model(0.09)), DataLoader(Samples(30, lambda index: 0.06)))


def graphs(rank):
    """A whole step is captured and replayed, and workers are forked for each epoch."""
    model = cuda.to_device(Model(0.06))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    loader = DataLoader(Samples(12), num_workers=1, multiprocessing_context="fork", worker_init_fn=collect)

    def step():
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    began = time.monotonic()
    step()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    step()
    gc.collect()
    graph.capture_end()
    for _ in range(3):
        for _ in loader:
            graph.replay()
    tell_truth(began)


def collect(worker):
    gc.collect()


def replicated(model):
    model = nn.parallel.DistributedDataParallel(model)
    cuda.use_nccl(model)
    return cuda.to_device(model)


def starved(rank):
    """Rank 1 has a slow sample now and then, and at last one that lasts until the file `go` appears."""

    def delay_s(index):
        while rank == 1 and index == 48 and not os.path.exists("go"):
            time.sleep(0.05)  # stuck
        return 0.9 if rank == 1 and index % 8 == 7 else 0

    train(replicated(Model(0.045)), DataLoader(Samples(52, delay_s)), cuda.drain)


def sharded(rank):
    """As FSDP does, forward and backward each wait for a collective on a side stream. Rank 1 is starved."""
    side = torch.cuda.Stream()

    def gather():
        training = torch.cuda.current_stream(cuda.state.device)
        side.wait_stream(training)
        with cuda.on_stream(side):
            dist.all_reduce(torch.ones(1))
        training.wait_event(side.record_event())

    train(cuda.to_device(Model(0.03, gather)), DataLoader(Samples(25, lambda index: 0.1 * rank)), cuda.drain)


class Spread(nn.DataParallel):
    """Its scatter, replicate and gather are the real class's, and the functions that they call are simulated."""

    def forward(self, inputs):
        self.scatter(inputs, {}, self.device_ids)
        self.replicate(self.module, self.device_ids)
        return self.gather(self.module(inputs), 0)


def data_parallel(rank):
    functions = sys.modules["torch.nn.parallel.data_parallel"]
    functions.scatter_kwargs = lambda *args, **kwargs: cuda.launch(0.003)
    functions.replicate = lambda *args: cuda.launch(0.03)
    functions.gather = lambda outputs, *args, **kwargs: outputs
    model = Spread(cuda.to_device(Model(0.03)))
    model.device_ids, model.dim = [1, 2], 0
    train(model, until_told(DataLoader(Samples(100_000))), cuda.drain)


def be_rank(scenario, rank, world):
    if world > 1:
        dist.get_backend_config = lambda group: "cuda:nccl"
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=world)
    cuda.initialise(rank + 1, rank, world)
    scenario(rank)


def main():
    scenario = globals()[sys.argv[1]]
    if scenario not in (starved, sharded):
        be_rank(scenario, 0, 1)
        return
    ranks = [multiprocessing.get_context("fork").Process(target=be_rank, args=(scenario, n, 2)) for n in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
