"""A job that knows nothing of ddptop, under torchrun or, with an argument, forked by mp.spawn.

The file `fault` in the current folder names what rank 1 suffers from, for as long as it exists.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset


def has_fault(name):
    try:
        return dist.get_rank() == 1 and Path("fault").read_text() == name
    except FileNotFoundError:
        return False


class Samples(Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        if has_fault("slow"):
            time.sleep(0.6)  # slow
        if has_fault("stuck") and torch.utils.data.get_worker_info().id == 1:
            Path("gate").read_text()  # stuck
        # Not a tensor: that takes a handshake with the worker, which a loaded machine drags out.
        return index + dist.get_rank() / 2


def train(rank=None, store=None):
    dist.init_process_group("gloo", **({} if store is None else {"init_method": store, "rank": rank, "world_size": 2}))
    layer = torch.nn.Linear(8, 1)
    layer.register_forward_pre_hook(lambda module, inputs: time.sleep(0.08))
    model = torch.nn.parallel.DistributedDataParallel(layer)
    aside = None
    for step, batch in enumerate(DataLoader(Samples(), num_workers=2, collate_fn=list, multiprocessing_context="fork")):
        if has_fault("missing"):
            Path("gate").read_text()  # missing
        if has_fault("barrier"):
            dist.barrier(aside)  # barrier
        model(torch.tensor(8 * batch)).sum().backward()
        if step == 3:
            aside = dist.new_group()
            print("training", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        torch.multiprocessing.start_processes(train, (Path("store").absolute().as_uri(),), 2, start_method="fork")
    else:
        train()
