"""Symptom: The loss falls, but each rank ends with a different action head.
Right answer: The head is called through .module, which bypasses its DDP wrapper, so only the
backbone's gradients are averaged. Calling the wrapper's forward keeps the heads equal.
Kind: unsynced
Ranks: 0 1
Source: https://github.com/moojink/openvla-oft/issues/160
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.GELU())

    def forward(self, frames):
        time.sleep(0.03)
        return self.layers(frames)


class ActionHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(32, 7)

    def predict(self, hidden):
        return self.out(hidden).tanh()

    forward = predict


def imitation_loss(backbone, head, frames):
    actions = head.module.predict(backbone(frames))  # culprit
    return (actions - frames[:, 0, 0, :7]).abs().mean()


def finetune():
    torch.manual_seed(dist.get_rank())
    backbone, head = DDP(Vision()), DDP(ActionHead())  # culprit
    opt = torch.optim.AdamW([*backbone.parameters(), *head.parameters()])
    for _ in range(380):
        imitation_loss(backbone, head, torch.rand(8, 3, 8, 8)).backward()
        opt.step()
        opt.zero_grad()
    return backbone, head


dist.init_process_group("gloo")
backbone, head = finetune()
dist.destroy_process_group()
