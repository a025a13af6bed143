"""Two gloo ranks that train until the file `stop` appears. Usage: windowed_job.py

The file `profile` makes rank 0 run a torch.profiler schedule of its own, which stays in its warm-up while
`warm` exists. `ambush` does the same in the middle of one of ddptop's windows. `hang` holds rank 1 up.
At the end it trains again from the start, undisturbed, and says whether the weights are the same.
"""

import multiprocessing
import os
import time

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerAction, profile


def train(rank, steps=None):
    """With `steps`, it runs that many at full speed and heeds no file."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(rank)
    if steps is None:
        model.module.register_forward_hook(lambda *_: time.sleep(0.05))
    own, step, stop = OwnProfiler(), 0, torch.zeros(1)
    while step != steps and not stop:
        model(torch.randn(4, 16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if steps is None:
            while rank == 1 and os.path.exists("hang"):
                time.sleep(0.05)
            if rank == 0:
                own.step()
            stop.fill_(os.path.exists("stop"))
            dist.all_reduce(stop)
    return step, [*model.parameters(), torch.get_rng_state()]


class OwnProfiler:
    """It waits from the start, as a schedule with a long `wait` does, and so writes step markers all along."""

    def __init__(self):
        self.actions = []
        self.profiler = profile(schedule=self.action, on_trace_ready=self.export)
        self.profiler.start()

    def action(self, step):
        trigger = os.path.exists("profile") or (os.path.exists("ambush") and torch.autograd._profiler_enabled())
        if trigger and not self.actions:
            os.unlink("profile" if os.path.exists("profile") else "ambush")
            record = [ProfilerAction.RECORD, ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE]
            self.actions = [ProfilerAction.WARMUP, *record]
        if self.actions and os.path.exists("warm"):
            open("warming", "w").close()
            return ProfilerAction.WARMUP
        return self.actions.pop(0) if self.actions else ProfilerAction.NONE

    def export(self, profiler):
        profiler.export_chrome_trace("draft.json")
        os.rename("draft.json", "own.json")

    def step(self):
        self.profiler.step()


def be_rank(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    steps, watched = train(rank)
    _, again = train(rank, steps)
    print(f"rank {rank}: {'same' if all(map(torch.equal, watched, again)) else 'other'} weights\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = [multiprocessing.get_context("fork").Process(target=be_rank, args=(rank,)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    raise SystemExit(any(process.exitcode for process in ranks))
