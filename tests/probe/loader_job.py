"""One process that goes through kinds of loader. Worker 1 of each holds its second batch until told to go on."""

import os
import time

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

KINDS = ("fork", "spawn", "forkserver", "persistent", "iterable")


def sample(kind, turn):
    if torch.utils.data.get_worker_info().id == 1 and turn == 1:
        for _ in iter(lambda: os.path.exists(kind), True):
            time.sleep(0.2)  # held
    return torch.rand(4)


class Indexed(Dataset):
    def __init__(self, kind):
        self.kind = kind

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return sample(self.kind, index // 2)


class Streamed(IterableDataset):
    def __iter__(self):
        return (sample("iterable", turn) for turn in range(10))


if __name__ == "__main__":
    for kind in KINDS:
        method = kind if kind in ("spawn", "forkserver") else "fork"
        dataset = Streamed() if kind == "iterable" else Indexed(kind)
        loader = DataLoader(
            dataset, num_workers=2, multiprocessing_context=method, persistent_workers=kind == "persistent"
        )
        for _ in range(1 + (kind == "persistent")):
            for batch in loader:
                torch.nn.ReLU()(batch)
        print(kind, flush=True)
