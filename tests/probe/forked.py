"""Starts ranks by fork, which spares each of them the import of torch."""

import gc
import os

import torch
import torch.distributed as dist


def run(train, ranks, *arguments):
    torch.optim.SGD([torch.zeros(1)], lr=1)  # the first optimizer imports for seconds, so do that once
    gc.freeze()  # or each rank's full collections, and the exit, would walk all of torch
    store = f"file://{os.path.abspath('store')}.{os.getpid()}"
    torch.multiprocessing.start_processes(_rank, (train, ranks, store, arguments), ranks, start_method="fork")


def _rank(rank, train, ranks, store, arguments):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    train(rank, *arguments)
    dist.destroy_process_group()
