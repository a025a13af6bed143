"""Symptom: Training stops at regular intervals, with all devices but the first idle.
Right answer: Rank 0 alone generates every preview image while the other rank waits. Splitting
the preview prompts among the ranks shortened the stops.
Kind: pause
Ranks: 0
Source: https://github.com/kohya-ss/sd-scripts/pull/1061
"""

import time

import torch
import torch.distributed as dist
from torch import nn

PROMPTS = ["a fox", "a harbour", "a teapot", "a glacier"]


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.conv = nn.Embedding(len(PROMPTS), 3), nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, latents, prompt):
        time.sleep(0.03)
        return self.conv(latents + self.text(prompt)[:, :, None, None])


@torch.no_grad()
def generate(unet, prompt, steps=10):
    latents = torch.randn(1, 3, 8, 8)
    for _ in range(steps):
        latents = latents - unet(latents, torch.tensor([prompt])) / steps  # culprit
    return latents


def log_previews(unet, step):
    unet.eval()
    images = [generate(unet, prompt) for prompt in range(len(PROMPTS))]  # culprit
    unet.train()
    print(f"step {step}: {len(images)} previews")


def train(steps=175, preview_every=30):
    torch.manual_seed(dist.get_rank())
    unet = nn.parallel.DistributedDataParallel(Denoiser())
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
    for step in range(1, steps + 1):
        clean, noise = torch.rand(4, 3, 8, 8), torch.randn(4, 3, 8, 8)
        predicted = unet(clean + noise, torch.randint(len(PROMPTS), (4,)))
        nn.functional.mse_loss(predicted, noise).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % preview_every == 0 and dist.get_rank() == 0:
            log_previews(unet.module, step)  # culprit


dist.init_process_group("gloo")
train()
dist.destroy_process_group()
