"""A 2-rank job whose rank 1 has a slow forward. It trains until the file `finish` exists, and prints a checksum.

With the argument `start` it calls ddptop.start() first. With a number, it trains for that many steps.
"""

import gc
import hashlib
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


class Net(torch.nn.Sequential):
    def forward(self, inputs):
        if dist.get_rank() == 1 and not STEPS:
            time.sleep(0.08)  # slow
        return super().forward(inputs)


def train(rank):
    torch.manual_seed(rank)
    layers = (torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.Dropout(), torch.nn.Linear(64, 1))
    model = torch.nn.parallel.DistributedDataParallel(Net(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(DataLoader(torch.randn(200_000, 64), 8), 1):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        dist.all_reduce(finish := torch.tensor(int(step == STEPS if STEPS else Path("finish").exists())))
        if step == 3 and rank == 0:
            print("training", flush=True)
        if finish:
            break
    state = [*model.state_dict().values(), torch.get_rng_state()]
    Path(f"{rank}.sum").write_text(f"{step} {hashlib.sha256(b''.join(t.numpy().tobytes() for t in state)).hexdigest()}")


def main(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    train(rank)
    dist.destroy_process_group()  # after DDP is freed, or torch can deadlock


STEPS = int(sys.argv[1]) if sys.argv[1:] and sys.argv[1].isdecimal() else 0
if __name__ == "__main__":
    if sys.argv[1:] == ["start"]:
        import ddptop

        assert ddptop.start("job") == ddptop.start() == "job"
    torch.optim.SGD([torch.zeros(1)], lr=1)  # the first optimizer imports for seconds, so do that once
    gc.freeze()  # or each rank's full collections, and the exit, would walk all of torch
    store = Path(f"store{time.monotonic_ns()}").absolute().as_uri()
    torch.multiprocessing.start_processes(main, (store,), 2, start_method="fork")
