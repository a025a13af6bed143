"""Image sizes vary by batch, so at each step the ranks wait for whichever drew the largest."""

import random

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from toy_data import BATCH
from toy_models import CLASSES, Offloaded
from training_loop import distribute, join, parse_options, train


class MixedSizes(Dataset):
    """Whole batches, of which one in four has large images."""

    def __init__(self, size_seed: int) -> None:
        self.sides = random.Random(size_seed).choices([16, 16, 16, 64], k=100_000)

    def __len__(self) -> int:
        return len(self.sides)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        side = self.sides[index]
        return torch.rand(BATCH, 3, side, side), torch.randint(CLASSES, (BATCH,))


class PerPixel(Offloaded):
    def forward(self, images: Tensor) -> Tensor:
        self.step_s = 25e-6 * images.shape[2] * images.shape[3]
        return super().forward(images)


def main() -> None:
    job = join(parse_options(__doc__, fix="group by size, so that all ranks get large images together"))
    batches = MixedSizes(size_seed=0 if job.fixed else job.rank)
    train(job, distribute(job, PerPixel()), DataLoader(batches, batch_size=None, num_workers=1))


if __name__ == "__main__":
    main()
