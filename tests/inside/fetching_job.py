"""One rank with a slow loader. Usage: fetching_job.py stages WORKERS, or files map|iterable. It runs until it is ended.

Each stage adds its time to an array that all processes share, and the rank writes that to watch.json.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

STAGES = ["read", "decode", "Blur", "Sharpen", "collate"]
watch = torch.zeros(3, len(STAGES), dtype=torch.float64).share_memory_()


@contextlib.contextmanager
def stopwatch(stage):
    began = time.monotonic()
    yield
    worker = get_worker_info()
    watch[worker.id if worker else -1, STAGES.index(stage)] += time.monotonic() - began


class Filter:
    """Its subclasses share one `__call__`, as torchvision's transforms share `forward`."""

    def __call__(self, sample):
        with stopwatch(type(self).__name__):
            return self.apply(sample)


class Blur(Filter):
    def apply(self, sample):
        time.sleep(0.020)  # the blur
        return sample


class Sharpen(Filter):
    def apply(self, sample):
        time.sleep(0.004)
        return sample


def read_sample(index):
    with stopwatch("read"):
        time.sleep(0.008)


def decode_sample(data):
    with stopwatch("decode"):
        time.sleep(0.004)
    return torch.ones(8)


def stack(samples):
    with stopwatch("collate"):
        time.sleep(0.016)
    return torch.stack(samples)


class Images(Dataset):
    def __init__(self):
        self.transforms = [Blur(), Sharpen()]

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        sample = decode_sample(read_sample(index))
        for each in self.transforms:
            sample = each(sample)
        return sample


def from_shard(index):
    with open(f"shard-{index % 24}.bin", "rb"):
        time.sleep(1.5 if index % 24 == 7 else 0.002)
    return torch.ones(8)


class Shards(Images):
    def __getitem__(self, index):
        return from_shard(index)


class Streamed(IterableDataset):
    def __iter__(self):
        return map(from_shard, range(100_000))


if sys.argv[1] == "stages":
    loader = DataLoader(Images(), 4, num_workers=int(sys.argv[2]), collate_fn=stack)
else:
    for number in range(24):
        Path(f"shard-{number}.bin").touch()
    loader = DataLoader(Shards() if sys.argv[2] == "map" else Streamed(), 1, num_workers=1)
model = torch.nn.Linear(8, 1)
model.register_forward_hook(lambda *_: time.sleep(0.02))
with open(__file__) as open_all_along:
    for batch in loader:
        model(batch).sum().backward()
        Path("watch.tmp").write_text(json.dumps(dict(zip(STAGES, watch.sum(0).tolist(), strict=True))))
        os.replace("watch.tmp", "watch.json")
