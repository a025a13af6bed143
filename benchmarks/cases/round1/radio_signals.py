"""Symptom: Noise augmentation helps less with several loader workers than with none.
Right answer: The transform's own numpy Generator is copied into every worker, so the workers draw
the same noise, and draw it again each epoch. Reseeding it in worker_init_fn fixed it.
Kind: wrong-data
Ranks: 0 1
Source: https://github.com/TorchDSP/torchsig/issues/343
"""

import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class ChannelNoise:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)  # culprit

    def __call__(self, signal):
        return signal + self.rng.normal(0, 0.3, signal.shape)  # culprit


class Tones(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 2048

    def __getitem__(self, i):
        clean = np.sin(np.arange(64) * (1 + i % 8) / 4 + i)
        return self.transform(clean).astype("float32"), i % 8


class Classifier(nn.Sequential):
    def forward(self, x):
        time.sleep(0.03)
        return super().forward(x)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    data = Tones(ChannelNoise(seed=100 + dist.get_rank()))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=8, sampler=sampler, num_workers=2)  # culprit
    model = DDP(Classifier(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)))
    opt = torch.optim.Adam(model.parameters())
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for signal, label in loader:
            opt.zero_grad()
            nn.functional.cross_entropy(model(signal), label).backward()
            opt.step()
    dist.destroy_process_group()
