"""Bursts of stalls: a few of rank 1's image files lie on slow storage, and every rank waits for them."""

import time
from pathlib import Path

from image_files import read_image, temporary_images, to_tensor
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from toy_data import BATCH
from toy_models import CLASSES, small_cnn
from training_loop import distribute, join, parse_options, train


class Images(Dataset):
    def __init__(self, paths: list[Path], recall_s: dict[Path, float]) -> None:
        self.paths = paths
        self.recall_s = recall_s

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path = self.paths[index]
        if path in self.recall_s:
            time.sleep(self.recall_s[path])  # the file comes back from cold storage
        return to_tensor(read_image(path)), index % CLASSES


def main() -> None:
    job = join(parse_options(__doc__, fix="keep every file on fast storage"))
    with temporary_images(count=2400, side=48, seed=job.rank) as shard:
        cold = job.rank == 1 and not job.fixed
        recall_s = {shard[500]: 3.0, shard[1270]: 4.0, shard[2090]: 2.5} if cold else {}
        loader = DataLoader(Images(shard, recall_s), BATCH, num_workers=3, persistent_workers=True)
        train(job, distribute(job, small_cnn()), loader)


if __name__ == "__main__":
    main()
