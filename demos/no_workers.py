"""With num_workers=0, each rank stops training to load its own batches."""

import time

from torch import Tensor
from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


class RemoteImages(RandomImages):
    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        time.sleep(0.002)  # a round trip to the file server
        return super().__getitem__(index)


def main() -> None:
    job = join(parse_options(__doc__, fix="load in 3 workers per rank"))
    loader = shared_loader(job, RemoteImages(), num_workers=3 if job.fixed else 0)
    train(job, distribute(job, Offloaded()), loader)


if __name__ == "__main__":
    main()
