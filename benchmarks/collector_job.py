"""Eight gloo ranks with eight workers each, which step ten times a second until they are ended."""

import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

RANKS = WORKERS = 8
STEP_S = 0.1


def train(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    layer = torch.nn.Linear(8, 1)
    # As a host that waits for its GPU. All ranks wake at the same moments, which keeps the pace exact.
    layer.register_forward_pre_hook(lambda *_: time.sleep(STEP_S - time.monotonic() % STEP_S))
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    data = torch.randn(400_000, 8)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=WORKERS, multiprocessing_context="fork")
    for step, batch in enumerate(loader):
        model(batch).sum().backward()
        optimizer.step()
        if step == 5 and rank == 0:
            print("training", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)], lr=1)  # the first optimizer imports for seconds, so do that once
    torch.multiprocessing.start_processes(train, (sys.argv[1],), RANKS, start_method="fork")
