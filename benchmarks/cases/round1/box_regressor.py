"""Symptom: A detector announces that it has stopped improving, and then the job never ends.
Right answer: Only rank 0 sees the early-stopping decision and leaves the loop, while rank 1 starts
another epoch. Broadcasting the stop flag to all ranks fixed it.
Kind: hang
Ranks: 0
Source: https://github.com/ultralytics/yolov5/pull/4576
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Detector(nn.Linear):
    def forward(self, x):
        time.sleep(0.03)
        return super().forward(x)


class Patience:
    def __init__(self, epochs, margin=0.05):
        self.epochs, self.margin = epochs, margin
        self.best, self.best_epoch = float("inf"), 0

    def __call__(self, epoch, error):
        if error < self.best - self.margin:
            self.best, self.best_epoch = error, epoch
        return epoch - self.best_epoch >= self.epochs


def train(rank):
    model = DDP(Detector(24, 4))
    opt = torch.optim.SGD(model.parameters(), lr=1e-4)
    val_x, val_y = torch.randn(64, 24), torch.rand(64, 4)
    exhausted = Patience(2)
    for epoch in range(20):
        for _ in range(25):
            loss = nn.functional.l1_loss(model(torch.randn(16, 24)), torch.rand(16, 4))
            loss.backward()
            opt.step()
            opt.zero_grad()
        if rank == 0:
            with torch.no_grad():
                error = nn.functional.l1_loss(model.module(val_x), val_y).item()
            if exhausted(epoch, error):  # culprit
                print(f"no progress since epoch {exhausted.best_epoch}", flush=True)
                break  # culprit


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    train(dist.get_rank())
    dist.barrier()  # culprit
    dist.destroy_process_group()
