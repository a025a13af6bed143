"""Model-parallel jobs, in which the ranks named by --slow have more to compute. They use GPUs where there are any."""

import argparse
import contextlib
import gc
import os
import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH, MICROBATCHES = 16, 8
ON_GPU = "VGPU_DIR" in os.environ or os.path.exists("/dev/nvidiactl")
DEVICE = "cuda" if ON_GPU else "cpu"

parser = argparse.ArgumentParser()
parser.add_argument("kind")
parser.add_argument("--ranks", type=int, default=2)
parser.add_argument("--slow", type=int, nargs="*", default=[])
parser.add_argument("--ms", type=float, default=15, help="for each piece of work")
parser.add_argument("--steps", type=int, default=16)
parser.add_argument("--trace", help="a folder for torch.profiler's traces")
args = parser.parse_args()


@torch.library.custom_op("job::work", mutates_args=())
def work(x: torch.Tensor) -> torch.Tensor:
    ms = args.ms * (3 if dist.get_rank() in args.slow else 1)
    if ON_GPU:
        from gpu_time import keep_busy

        keep_busy(ms)
    else:
        time.sleep(ms / 1000)  # the work
    return x.clone()


work.register_fake(torch.empty_like)
work.register_autograd(lambda context, gradient: gradient)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):  # the block
        return x + self.down(work(self.up(x)))


class Sharded(nn.Module):
    """Tensor parallelism by hand, so that a compiled graph holds the collective."""

    def __init__(self, group):
        super().__init__()
        self.block, self.group = Block(), group

    def forward(self, x):
        y = self.block(x)
        return y + functional.all_reduce(y.detach(), "sum", self.group)


class Experts(Block):
    def forward(self, x):
        def exchanged(y):
            dist.all_to_all_single(received := torch.empty_like(y), y.detach())
            return y + received

        return exchanged(super().forward(exchanged(x)))


class Hidden(Block):
    """Calls the backend itself, as native code does."""

    def forward(self, x):
        dist.group.WORLD._get_backend(torch.device(DEVICE)).allreduce([x.detach().clone()]).wait()
        return super().forward(x)


def batch(rows=8):
    return torch.randn(rows, WIDTH, device=DEVICE)


def plain(model, average_over=None):
    def step():
        model(batch()).sum().backward()
        if average_over is not None:
            dist.all_reduce(next(model.parameters()).grad, group=average_over)

    return model.to(DEVICE), step


def pipeline(schedule, chunks=1):
    rank, size = dist.get_rank(), dist.get_world_size()
    blocks = nn.ModuleList(Block() for _ in range(chunks)).to(DEVICE)
    stages = [
        pipelining.PipelineStage(block, rank + chunk * size, chunks * size, torch.device(DEVICE))
        for chunk, block in enumerate(blocks)
    ]
    plan = schedule(stages if chunks > 1 else stages[0], MICROBATCHES, loss_fn=nn.functional.mse_loss)
    inputs = [batch(MICROBATCHES)] * (rank == 0)
    return blocks, lambda: plan.step(*inputs, **{"target": batch(MICROBATCHES)} if rank == size - 1 else {})


def pipeline_by_hand():
    """1F1B with batches of sends and receives. torch's own needs values, which the stand-in GPU does not compute."""
    rank, last, block = dist.get_rank(), dist.get_world_size() - 1, Block().to(DEVICE)

    def exchange(peer, sent=None, receives=False):
        got = batch(1)
        calls = [dist.P2POp(dist.isend, sent.detach(), peer)] if sent is not None else []
        calls += [dist.P2POp(dist.irecv, got, peer)] * receives
        for each in dist.batch_isend_irecv(calls) if 0 <= peer <= last and calls else ():
            each.wait()
        return got

    def forward(x):
        passes.append((x.requires_grad_(), block(x)))
        return passes[-1][1]

    def backward(gradient):
        x, y = passes.pop(0)
        y.backward(gradient)
        return x.grad

    def step():
        for _ in range(last - rank):
            exchange(rank + 1, forward(exchange(rank - 1, receives=True)))
        x = exchange(rank - 1, receives=True)
        for left in reversed(range(MICROBATCHES - last + rank)):
            x = exchange(rank - 1, backward(exchange(rank + 1, forward(x), receives=True)), receives=left > 0)
        for _ in range(last - rank):
            exchange(rank - 1, backward(exchange(rank + 1, receives=True)))

    passes = []
    return block, step


def dtensor():
    mesh, styles = init_device_mesh(DEVICE, (args.ranks,)), {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return plain(nn.Sequential(*(parallelize_module(Block().to(DEVICE), mesh, styles) for _ in range(3))))


def mesh(layers=4):
    groups = init_device_mesh(DEVICE, (args.ranks // 2, 2), mesh_dim_names=("dp", "tp"))
    return plain(nn.Sequential(*(Sharded(groups.get_group("tp")) for _ in range(layers))), groups.get_group("dp"))


def compiled():
    model = nn.Sequential(*(Sharded(dist.group.WORLD) for _ in range(3)))
    return plain(torch.compile(model, backend="aot_eager", fullgraph=True))


KINDS = {
    "1f1b": lambda: pipeline(pipelining.Schedule1F1B),
    "gpipe": lambda: pipeline(pipelining.ScheduleGPipe),
    "interleaved": lambda: pipeline(pipelining.ScheduleInterleaved1F1B, chunks=2),
    "by-hand": pipeline_by_hand,
    "dtensor": dtensor,
    "mesh": mesh,
    "dense": lambda: mesh(layers=20),
    "compiled": compiled,
    "experts": lambda: plain(nn.Sequential(*(Experts() for _ in range(3)))),
    "hidden": lambda: plain(nn.Sequential(*(Hidden() for _ in range(3)))),
}


def train(rank, store):
    if ON_GPU:
        torch.cuda.set_device(rank)
    backend = {"backend": "nccl", "device_id": torch.device("cuda", rank)} if ON_GPU else {"backend": "gloo"}
    dist.init_process_group(init_method=f"file://{store}", rank=rank, world_size=args.ranks, **backend)
    model, step = KINDS[args.kind]()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, foreach=False)
    profiler = args.trace and torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=2, warmup=1, active=args.steps - 3),
        on_trace_ready=torch.profiler.tensorboard_trace_handler(args.trace, f"rank{rank}"),
        record_shapes=True,
    )
    with profiler or contextlib.nullcontext():
        for _ in range(args.steps):
            step()
            optimizer.step()
            optimizer.zero_grad()
            if ON_GPU:
                torch.cuda.synchronize()
            if profiler:
                profiler.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)], lr=1)  # the first optimizer imports for seconds, so do that once
    gc.freeze()  # or each rank's full collections, and the exit, would walk all of torch
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (f"{folder}/store",), args.ranks, start_method="fork")
