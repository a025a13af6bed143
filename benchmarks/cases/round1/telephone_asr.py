"""Symptom: Speech training waits for every batch although a thread pool prepares the next one.
Right answer: The sinc resampling kernel is rebuilt for every utterance, so the pool cannot keep
up. Building it once per pair of sample rates and reusing it fixed it.
Kind: input
Ranks: 0 1
Source: https://github.com/lhotse-speech/lhotse/pull/657
"""

import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def sinc_kernel(src, dst, width=64):
    taps = torch.arange(-width, width + src, dtype=torch.float64) / src
    rows = []
    for phase in range(dst):  # culprit
        t = ((taps - phase / dst) * dst).clamp(-width, width)  # culprit
        rows.append(torch.sinc(t) * torch.cos(t * torch.pi / width / 2) ** 2)  # culprit
    return torch.stack(rows).float().unsqueeze(1)  # culprit


def load_utterance():
    wave = torch.randn(1, 1, 2205)
    kernel = sinc_kernel(441, 160)  # culprit
    return nn.functional.conv1d(wave, kernel, stride=441).transpose(1, 2).flatten()


def batches(count, size=4):
    with ThreadPoolExecutor(1) as pool:
        pending = [pool.submit(load_utterance) for _ in range(size)]
        for _ in range(count):
            ready, pending = pending, [pool.submit(load_utterance) for _ in range(size)]
            yield torch.stack([f.result() for f in ready])  # culprit


class Acoustic(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(640, 29)

    def forward(self, audio):
        time.sleep(0.03)
        return self.proj(audio)


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = DDP(Acoustic())
opt = torch.optim.Adam(model.parameters())
for audio in batches(160):
    loss = nn.functional.cross_entropy(model(audio), torch.randint(29, (len(audio),)))
    opt.zero_grad()
    loss.backward()
    opt.step()
dist.destroy_process_group()
