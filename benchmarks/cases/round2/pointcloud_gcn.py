"""Symptom: A small graph network over point clouds trains far slower than its size suggests.
Right answer: The collate function builds each cloud's graph from all pairwise distances, again
in every epoch. Building the graphs once, before training, made it faster.
Kind: input
Ranks: 0 1
Source: https://github.com/chendaichao/GCN-pointcloud-classification/issues/2
"""

import math
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

POINTS, NEIGHBOURS = 128, 6


def build_graph(cloud):
    points = cloud.tolist()
    adjacency = torch.zeros(POINTS, POINTS)
    for i, p in enumerate(points):
        ranked = sorted((math.dist(p, q), j) for j, q in enumerate(points))  # culprit
        for distance, j in ranked[:NEIGHBOURS]:  # culprit
            adjacency[i, j] = math.exp(-distance)  # culprit
    return adjacency / adjacency.sum(1, keepdim=True)


def collate_clouds(items):
    clouds, labels = zip(*items, strict=True)
    graphs = [build_graph(cloud) for cloud in clouds]  # culprit
    return torch.stack(clouds), torch.stack(graphs), torch.stack(labels)


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.head = nn.Linear(3, 16), nn.Linear(16, 10)

    def forward(self, clouds, graphs):
        time.sleep(0.03)
        return self.head((graphs @ self.lift(clouds)).relu().amax(1))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    shapes = TensorDataset(torch.randn(350, POINTS, 3), torch.randint(10, (350,)))
    sampler = DistributedSampler(shapes)
    loader = DataLoader(shapes, batch_size=5, sampler=sampler, collate_fn=collate_clouds)
    model = nn.parallel.DistributedDataParallel(GCN())
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for clouds, graphs, labels in loader:  # culprit
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(clouds, graphs), labels).backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
