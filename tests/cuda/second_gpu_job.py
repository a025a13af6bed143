"""Trains on GPU 1 and, like many jobs, never makes it current. At the end it tells which GPUs have a context."""

import os

import torch

model = torch.nn.Linear(4096, 4096, device="cuda:1")
optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0), torch.zeros(4096, 4096, device="cuda:1")
while not os.path.exists("check"):
    loss = model(inputs).sum()
    loss.backward()
    optimizer.step()
    loss.item()
print("checked: contexts on", [gpu for gpu in range(2) if torch._C._cuda_hasPrimaryContext(gpu)], flush=True)
