"""Symptom: None; each rank owns the embeddings of its own users and shares only the dense layers.
Right answer: Nothing is wrong. The user tables differ across ranks by design, and the dense
gradients are averaged by hand in every step.
Kind: healthy
Ranks: none
"""

import time

import torch
import torch.distributed as dist
from torch import nn


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, user, item):
        time.sleep(0.03)
        return self.mlp(torch.cat([user, item], 1)).squeeze(1)


def average_gradients(params):
    flat = torch.cat([p.grad.flatten() for p in params])
    dist.all_reduce(flat)
    flat /= dist.get_world_size()
    for p, part in zip(params, flat.split([p.numel() for p in params]), strict=True):
        p.grad.copy_(part.view_as(p))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    scorer = Scorer()
    torch.manual_seed(1 + dist.get_rank())
    my_users = nn.Embedding(1000, 8, sparse=True)
    dense = list(scorer.parameters())
    optimizers = [torch.optim.Adam(dense), torch.optim.SparseAdam(my_users.parameters())]
    for _ in range(390):
        users, items = torch.randint(1000, (32,)), torch.randn(32, 8)
        loss = (scorer(my_users(users), items) - items[:, 0]).square().mean()
        loss.backward()
        average_gradients(dense)
        for opt in optimizers:
            opt.step()
            opt.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
