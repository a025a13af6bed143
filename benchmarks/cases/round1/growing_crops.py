"""Symptom: None; steps lengthen as the crops grow, and one rank has a few more batches per stage.
Right answer: Nothing is wrong. The larger crops are planned, and join() covers the uneven shards.
Kind: healthy
Ranks: none
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 10, 4, stride=4)

    def forward(self, images):
        time.sleep(0.03 * images.shape[-1] / 16)
        return self.conv(images).mean((2, 3))


def stage_loader(side):
    count = 8 * (120 + 2 * dist.get_rank())
    data = TensorDataset(torch.randn(count, 3, side, side), torch.randint(10, (count,)))
    return DataLoader(data, batch_size=8, shuffle=True)


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = DDP(Backbone())
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for side in (12, 16, 20):
    with model.join():
        for images, labels in stage_loader(side):
            opt.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            opt.step()
dist.destroy_process_group()
