"""Symptom: Drawing a few preview images takes as long as the training between previews.
Right answer: The preview code forces a full garbage collection around every stage of every
image. Dropping the forced collections halved the run time.
Kind: pause
Ranks: 0 1
Source: https://github.com/Nerogar/OneTrainer/issues/1459
"""

import gc
import time

import torch
from accelerate import Accelerator
from torch import nn


def free_memory():
    gc.collect()  # culprit
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        time.sleep(0.03 if self.training else 0.002)
        return self.conv(x)


class Tuner:
    def __init__(self):
        self.acc = Accelerator(cpu=True)
        torch.manual_seed(self.acc.process_index)
        net = Denoiser()
        self.net, self.opt = self.acc.prepare(net, torch.optim.AdamW(net.parameters()))

    @torch.no_grad()
    def preview(self):
        free_memory()  # culprit
        x = torch.randn(1, 3, 16, 16)
        for _ in range(4):
            x = x - 0.25 * self.net(x)
        free_memory()  # culprit
        image = x.clamp(-1, 1).add(1).mul(127).byte()
        free_memory()  # culprit
        return image

    def fit(self, steps):
        for step in range(1, steps + 1):
            noise = torch.randn(4, 3, 16, 16)
            loss = (self.net(torch.rand_like(noise) + noise) - noise).square().mean()
            self.acc.backward(loss)
            self.opt.step()
            self.opt.zero_grad()
            if step % 30 == 0:
                self.net.eval()
                self.gallery = [self.preview() for _ in range(3)]  # culprit
                self.net.train()
        self.acc.end_training()


Tuner().fit(150)
