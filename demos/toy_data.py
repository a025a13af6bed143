"""Random images for the demos that need no files."""

import time
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from toy_models import CLASSES
from training_loop import Job

BATCH = 16


class RandomImages(Dataset):
    """Each index always gives the same image, and no two give the same."""

    def __init__(self, count: int = 200_000, side: int = 32, seed: int = 0) -> None:
        self.count, self.side, self.seed = count, side, seed

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        generator = torch.Generator().manual_seed(self.seed * 1_000_000 + index)
        return torch.rand(3, self.side, self.side, generator=generator), index % CLASSES


class AugmentedImages(RandomImages):
    """Each image takes 3 ms of CPU time, however fast the machine is."""

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = super().__getitem__(index)
        done = time.thread_time() + 0.003
        while time.thread_time() < done:
            image = image.flip(2).rot90(1, (1, 2))
        return image, label


def share(job: Job, dataset: Dataset) -> DistributedSampler:
    return DistributedSampler(dataset, job.world_size, job.rank)


def shared_loader(job: Job, dataset: Dataset, num_workers: int = 1, **options: Any) -> DataLoader:
    """This rank's share of the dataset, shuffled."""
    options.setdefault("persistent_workers", num_workers > 0)
    options.setdefault("pin_memory", job.device.type == "cuda")
    return DataLoader(dataset, BATCH, sampler=share(job, dataset), num_workers=num_workers, **options)
