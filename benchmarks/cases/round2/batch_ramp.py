"""Symptom: None; optimizer steps take four times as long at the end as at the start.
Right answer: Nothing is wrong. The schedule raises the number of accumulated micro-batches,
tokens per second stay level, and both ranks skip the same bad update together.
Kind: healthy
Ranks: none
"""

import contextlib
import time

import torch
import torch.distributed as dist
from torch import nn

SCHEDULE = [1] * 40 + [2] * 40 + [3] * 40 + [4] * 40


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        time.sleep(0.03)
        logits = self.head(self.embed(tokens[:, :-1]))
        return nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])


def accumulate(model, count, scale):
    for micro in range(count):
        with contextlib.nullcontext() if micro == count - 1 else model.no_sync():
            (model(torch.randint(50, (4, 17))) * scale / count).backward()


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(LanguageModel())
optimizer = torch.optim.AdamW(model.parameters())
for step, count in enumerate(SCHEDULE):
    optimizer.zero_grad()
    spike = (step, dist.get_rank()) == (70, 1)  # One rank meets an outlier document.
    accumulate(model, count, 1e4 if spike else 1.0)
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 100:
        print(f"rank {dist.get_rank()}: skipped step {step}")
        continue
    optimizer.step()
dist.destroy_process_group()
