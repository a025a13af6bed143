"""One process that waits long for a loader's worker, and less for a loader that has none."""

import time

import torch
from torch.utils.data import DataLoader, get_worker_info


class Samples:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        if get_worker_info():
            time.sleep(0.06)  # in a worker
        else:
            time.sleep(0.03)  # in the rank
        return torch.tensor(index)


loaders = [
    DataLoader(Samples(), num_workers=1, persistent_workers=True, multiprocessing_context="fork"),
    DataLoader(Samples()),
]
while True:
    for loader in loaders:
        for batch in loader:
            torch.nn.ReLU()(batch)
