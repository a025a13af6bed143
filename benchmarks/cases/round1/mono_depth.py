"""Symptom: Each rank's memory grows with every step of the epoch.
Right answer: Step outputs are kept for the epoch summary with their autograd graphs attached.
Detaching them before appending them to the list fixed it.
Kind: memory
Ranks: 0 1
Source: https://github.com/TRI-ML/packnet-sfm/pull/51
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class DepthNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 1, 3, padding=1)

    def forward(self, image):
        time.sleep(0.03)
        return nn.functional.interpolate(self.conv(image).sigmoid(), scale_factor=8)


class Runner:
    def __init__(self):
        self.net = DDP(DepthNet())
        self.opt = torch.optim.Adam(self.net.parameters())

    def step(self, image):
        truth = nn.functional.interpolate(image.mean(1, keepdim=True), scale_factor=8)
        error = self.net(image) - truth
        return {"loss": error.abs().mean(), "rmse": error.square().mean().sqrt()}  # culprit

    def epoch(self, steps):
        outputs = []
        for _ in range(steps):
            output = self.step(torch.rand(2, 3, 16, 24))
            self.opt.zero_grad()
            output["loss"].backward()
            self.opt.step()
            outputs.append(output)  # culprit
        return {k: sum(o[k].item() for o in outputs) / steps for k in outputs[0]}


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
print(Runner().epoch(350))
dist.destroy_process_group()
