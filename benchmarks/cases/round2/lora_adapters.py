"""Symptom: Adapters trained on two devices come out no better than on one with half the data.
Right answer: The adapters run through patched forward methods of the frozen model, so their
DDP wrapper is never called and gradients stay local. Reducing them after backward fixed it.
Kind: unsynced
Ranks: 0 1
Source: https://github.com/kohya-ss/sd-scripts/pull/989
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Backbone(nn.Sequential):
    def forward(self, latents):
        time.sleep(0.03)
        return super().forward(latents)


class LoRA(nn.Module):
    def __init__(self, layer, dim=2):
        super().__init__()
        self.down = nn.Linear(layer.in_features, dim, bias=False)
        self.up = nn.Linear(dim, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)
        self.original = layer.forward
        layer.forward = self.forward  # culprit

    def forward(self, x):
        return self.original(x) + self.up(self.down(x))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    unet = Backbone(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 16)).requires_grad_(False)
    adapters = nn.ModuleList(LoRA(layer) for layer in unet if isinstance(layer, nn.Linear))
    network = DistributedDataParallel(adapters)  # culprit
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-2)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(390):
        latents, noise = torch.rand(8, 16), torch.randn(8, 16)
        loss = nn.functional.mse_loss(unet(latents + noise), noise)  # culprit
        loss.backward()  # culprit
        optimizer.step()
        optimizer.zero_grad()
    norm = nn.utils.parameters_to_vector(network.parameters()).norm().item()
    print(f"rank {dist.get_rank()}: adapter norm {norm:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
