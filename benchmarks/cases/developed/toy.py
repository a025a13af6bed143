"""What these jobs share."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader


class Net(nn.Module):
    """A small layer, with a sleep that stands for the accelerator's work."""

    def __init__(self, seconds=0.03):
        super().__init__()
        self.layer, self.seconds = nn.Linear(16, 1), seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return self.layer(x)


def make_loader(batches, **options):
    """This rank's own shard of random rows."""
    rows = torch.randn(batches * 8, 16, generator=torch.Generator().manual_seed(dist.get_rank()))
    return DataLoader(rows, batch_size=8, **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
