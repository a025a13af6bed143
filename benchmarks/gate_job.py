"""Two gloo ranks that evaluate now and then, after which rank 0 pauses as if to save.

The argument is the seconds for which a forward pass sleeps. Each is up to a fifth longer or shorter, at random.
"""

import random
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS, EVALUATE_EVERY, EVALUATION_BATCHES = 50, 15, 12


def train(rank, forward_s, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    torch.manual_seed(rank)
    layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    layers[0].register_forward_pre_hook(lambda module, inputs: time.sleep(forward_s * random.uniform(0.8, 1.2)))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    training, validation = (
        DataLoader(TensorDataset(torch.randn(16 * batches, 64)), 16) for batches in (STEPS, EVALUATION_BATCHES)
    )
    for step, (inputs,) in enumerate(training, 1):
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % EVALUATE_EVERY == 0:
            with torch.no_grad():
                dist.all_reduce(sum(model(held_out).mean() for (held_out,) in validation))
            if rank == 0:
                time.sleep(random.uniform(0.2, 0.6))
    del model  # were it the last to hold the group, torch would join gloo's threads with the GIL held, and could hang
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)], lr=1)  # the first optimizer imports for seconds, so do that once
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(train, (float(sys.argv[1]), scratch), 2, start_method="fork")
