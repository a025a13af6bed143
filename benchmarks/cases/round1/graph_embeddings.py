"""Symptom: A tiny embedding model leaves the device idle, and more so on a larger graph.
Right answer: Negative sampling walks the whole edge list again for every edge of a batch.
Drawing negatives from neighbour sets built once removes the wait.
Kind: input
Ranks: 0 1
Source: https://github.com/maxvanspengler/hyperbolic_learning_library/issues/59
"""

import random
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

NODES = 3000


class Graph:
    def __init__(self, seed):
        build = random.Random(0)
        self.edges = [(build.randrange(NODES), build.randrange(NODES)) for _ in range(60000)]
        self.rng = random.Random(seed)

    def negatives(self, node, k=10):
        linked = {b for a, b in self.edges if a == node}  # culprit
        return self.rng.sample([n for n in range(NODES) if n not in linked], k)  # culprit

    def draw(self, size):
        picked = self.rng.sample(self.edges, size)
        return torch.tensor([[a, b, *self.negatives(a)] for a, b in picked])  # culprit


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(NODES, 4)

    def forward(self, rows):
        time.sleep(0.03)
        points = self.table(rows)
        return -(points[:, :1] - points[:, 1:]).square().sum(-1)


def main():
    dist.init_process_group("gloo")
    graph = Graph(dist.get_rank() + 1)
    model = DDP(Embedder())
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(190):
        rows = graph.draw(16)  # culprit
        loss = -model(rows).log_softmax(-1)[:, 0].mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
