"""Symptom: None; a vocoder and its critic take turns, with two critic updates per generator update.
Right answer: Nothing is wrong. The frozen critic is called outside its wrapper on purpose, and
both networks stay equal across ranks.
Kind: healthy
Ranks: none
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Net(nn.Sequential):
    def forward(self, x):
        time.sleep(0.015)
        return super().forward(x)


def update(opt, loss):
    opt.zero_grad()
    loss.backward()
    opt.step()


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
vocoder = DDP(Net(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 64)))
critic = DDP(Net(nn.Linear(64, 32), nn.LeakyReLU(), nn.Linear(32, 1)))
opt_v = torch.optim.AdamW(vocoder.parameters(), lr=2e-4)
opt_c = torch.optim.AdamW(critic.parameters(), lr=2e-4)
wanted = torch.cat([torch.ones(8, 1), torch.zeros(8, 1)])
for _ in range(190):
    real = torch.sin(torch.arange(64) * torch.rand(8, 1))
    fake = vocoder(torch.fft.rfft(real).abs()[:, :8])
    for _ in range(2):
        update(opt_c, (critic(torch.cat([real, fake.detach()])) - wanted).square().mean())
    critic.requires_grad_(False)
    update(opt_v, (critic.module(fake) - 1).square().mean() + (fake - real).abs().mean())
    critic.requires_grad_(True)
dist.destroy_process_group()
