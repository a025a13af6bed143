"""Symptom: With two loader workers, each batch of the mixed corpus is trained on twice in a row.
Right answer: The dataset seeds its generator by rank but not by worker, so a rank's workers
draw the same samples. The fix is to include the worker's id in the seed.
Kind: wrong-data
Ranks: 0 1
Source: https://github.com/NVIDIA-NeMo/Speech/issues/5117
"""

import itertools
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class Mixture(IterableDataset):
    def __init__(self, corpora, weights, seed):
        self.corpora, self.weights = corpora, weights
        self.rng = np.random.default_rng(seed)  # culprit

    def __iter__(self):
        while True:
            corpus = self.corpora[self.rng.choice(len(self.corpora), p=self.weights)]  # culprit
            start = self.rng.integers(len(corpus) - 17)  # culprit
            yield corpus[start : start + 16], corpus[start + 1 : start + 17]


class Bigram(nn.Embedding):
    def forward(self, tokens):
        time.sleep(0.03)
        return super().forward(tokens).transpose(1, 2)


def build_loader(rank):
    corpora = [torch.randint(64, (size,)) for size in (200_000, 50_000, 20_000)]
    mixture = Mixture(corpora, [0.6, 0.3, 0.1], seed=42 + rank)  # culprit
    return DataLoader(mixture, batch_size=8, num_workers=2)  # culprit


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(42)
    model = nn.parallel.DistributedDataParallel(Bigram(64, 64))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for tokens, targets in itertools.islice(build_loader(dist.get_rank()), 360):  # culprit
        nn.functional.cross_entropy(model(tokens), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
