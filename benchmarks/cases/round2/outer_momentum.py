"""Symptom: None; replicas train apart for ten steps at a time, by design.
Right answer: Nothing is wrong. There is no DDP wrapper because an outer optimizer averages
the replicas' progress after each round, which leaves their weights equal.
Kind: healthy
Ranks: none
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters


class Model(nn.Sequential):
    def forward(self, x):
        time.sleep(0.03)
        return super().forward(x)


def local_round(model, optimizer, steps=10):
    for _ in range(steps):
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x.flip(1).sin()).backward()
        optimizer.step()


@torch.no_grad()
def merge(model, anchor, optimizer):
    anchor.grad = (anchor - parameters_to_vector(model.parameters())) / dist.get_world_size()
    dist.all_reduce(anchor.grad)
    optimizer.step()
    vector_to_parameters(anchor.clone(), model.parameters())


dist.init_process_group("gloo")
torch.manual_seed(0)
model = Model(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
anchor = nn.Parameter(parameters_to_vector(model.parameters()).detach())
inner = torch.optim.AdamW(model.parameters(), lr=1e-3)
outer = torch.optim.SGD([anchor], lr=0.7, momentum=0.9, nesterov=True)
torch.manual_seed(1 + dist.get_rank())
for _ in range(40):
    local_round(model, inner)
    merge(model, anchor, outer)
print(f"rank {dist.get_rank()}: weight norm {anchor.norm().item():.6f}")
dist.destroy_process_group()
