"""Under mp.spawn, each rank's one worker opens and transforms large images, and cannot keep up."""

from pathlib import Path

import torch.multiprocessing as mp
from image_files import read_image, temporary_images, to_tensor
from torch import Tensor
from torch.utils.data import Dataset
from toy_data import shared_loader
from toy_models import CLASSES, small_cnn
from training_loop import Options, distribute, join, parse_options, train

RANKS = 2


class Photos(Dataset):
    def __init__(self, paths: list[Path], preload: bool) -> None:
        self.paths = paths
        self.preloaded = [self.load(path) for path in paths] if preload else None

    def __len__(self) -> int:
        return 100 * len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        photo = index % len(self.paths)
        image = self.preloaded[photo] if self.preloaded else self.load(self.paths[photo])
        return image, photo % CLASSES

    def load(self, path: Path) -> Tensor:
        return to_tensor(read_image(path).rotate(10))


def run_rank(rank: int, options: Options, paths: list[Path]) -> None:
    job = join(options, f"file://{paths[0].parent}/rendezvous", rank, RANKS)
    train(job, distribute(job, small_cnn()), shared_loader(job, Photos(paths, preload=job.fixed)))


def main() -> None:
    options = parse_options(__doc__, fix="transform every image once, before training")
    with temporary_images(count=128, side=448, seed=0) as paths:
        ranks = mp.spawn(run_rank, (options, paths), nprocs=RANKS, join=False)
        try:
            while not ranks.join():
                pass
        finally:
            for process in ranks.processes:
                process.terminate()


if __name__ == "__main__":
    main()
