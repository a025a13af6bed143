"""Three ranks, eager and then compiled. Each writes what it would take only a small disturbance to change."""

import copy
import hashlib
import json
import pickle
import random
import threading
import warnings
from pathlib import Path

import forked
import numpy
import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Noisy(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.randn(16) + random.random() + index


def train(rank):
    warnings.simplefilter("ignore", UserWarning)
    random.seed(rank)
    numpy.random.seed(rank)
    net = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 1))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters())
    sampler, graphs = DistributedSampler(Noisy()), []
    loader = DataLoader(Noisy(), 4, sampler=sampler, num_workers=2, multiprocessing_context="fork")

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    @torch.compile(backend=backend)
    def whole_step(batch):
        loss = net(batch).square().mean()
        loss.backward()
        optimizer.step()

    for epoch, forward in enumerate((model, torch.compile(model, backend=backend))):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss = forward(batch).square().mean()
            loss.backward()
            optimizer.step()
            dist.all_reduce(loss.detach())
    for batch in loader:
        whole_step(batch)

    tensors = [*pickle.loads(pickle.dumps(copy.deepcopy(net))).state_dict().values(), torch.get_rng_state()]
    counters = torch._dynamo.utils.counters
    outcome = {
        "tensors": hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest(),
        "draws": [random.random(), numpy.random.random()],
        "graphs": graphs,
        "breaks": sum(counters["graph_break"].values()),
        "collectives": dist.group.WORLD._get_sequence_number_for_group(),
        "threads": [each.name for each in threading.enumerate() if "Feeder" not in each.name],
    }
    Path(f"{rank}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    forked.run(train, 3)
