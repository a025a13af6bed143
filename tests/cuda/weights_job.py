"""Trains, and writes a hash of its weights. Usage: weights_job.py eager|graph|endless. Under torchrun it is DDP."""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

RANK = int(os.environ.get("LOCAL_RANK", "0"))


class Samples:
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        while RANK == 1 and Path("stall").exists():
            time.sleep(0.2)  # stalled
        return torch.randn(512, generator=torch.Generator().manual_seed(2 * index + RANK))


def main(scenario):
    torch.manual_seed(0)
    torch.cuda.set_device(RANK)
    model = net = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512)).cuda()
    if "RANK" in os.environ:
        dist.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(net, [RANK])
    optimizer, inputs = torch.optim.SGD(net.parameters(), lr=1e-3), torch.zeros(16, 512, device="cuda")

    def step():
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    graph = torch.cuda.CUDAGraph() if scenario == "graph" else None
    if graph is not None:
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):  # so the capture falls in the first step whose modules are to be timed
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            step()
    for number, batch in enumerate(DataLoader(Samples(), 16, num_workers=2, pin_memory=True), 1):
        inputs.copy_(batch, non_blocking=True)
        step().item() if graph is None else graph.replay()
        if number == 50 and scenario != "endless":
            break
    weights = b"".join(each.detach().cpu().numpy().tobytes() for each in net.parameters())
    Path(f"{RANK}.sum").write_text(hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    main(sys.argv[1])
