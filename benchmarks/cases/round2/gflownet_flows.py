"""Symptom: Memory use climbs with every iteration, until a long run is killed.
Right answer: The running averages of the two flow losses are tensors that were never detached,
so they keep every iteration's autograd graph. Averaging plain numbers fixed it.
Kind: memory
Ranks: 0 1
Source: https://github.com/alexhernandezgarcia/gflownet/pull/133
"""

import time

import torch
import torch.distributed as dist
from torch import nn


class FlowNetwork(nn.Sequential):
    def forward(self, states):
        time.sleep(0.03)
        return super().forward(states)


class Sampler:
    def __init__(self):
        net = FlowNetwork(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 96))
        self.flows = nn.parallel.DistributedDataParallel(net)
        self.optimizer = torch.optim.Adam(net.parameters())
        self.averages = {"terminal": 0.0, "inner": 0.0}

    def track(self, name, value):
        self.averages[name] = 0.9 * self.averages[name] + 0.1 * value  # culprit

    def iterate(self):
        states, done = torch.randn(512, 8), torch.rand(512) < 0.2
        inflow, outflow = self.flows(states).chunk(2, dim=1)
        reward = -states.square().mean(1)
        loss = (inflow.logsumexp(1) - torch.where(done, reward, outflow.logsumexp(1))).square()
        self.optimizer.zero_grad()
        loss.mean().backward()
        self.optimizer.step()
        terminal = (inflow.exp().sum(1).log() - reward)[done].square().mean()
        inner = (inflow.exp().sum(1) / outflow.exp().sum(1)).log()[~done].square().mean()
        self.track("terminal", terminal)  # culprit
        self.track("inner", inner)  # culprit


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
sampler = Sampler()
for iteration in range(360):
    sampler.iterate()
    if iteration % 100 == 0 and dist.get_rank() == 0:
        print(iteration, {name: round(value.item(), 3) for name, value in sampler.averages.items()})
dist.destroy_process_group()
