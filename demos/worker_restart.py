"""Epochs are short, and each begins by starting new workers that are slow to get going."""

import time

from torch.utils.data import DataLoader
from toy_data import BATCH, RandomImages, share
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


def connect(worker: int) -> None:
    time.sleep(0.5)  # opening the database


def main() -> None:
    job = join(parse_options(__doc__, fix="set persistent_workers=True"))
    images = RandomImages(count=20 * BATCH * job.world_size)
    loader = DataLoader(
        images,
        BATCH,
        sampler=share(job, images),
        num_workers=1,
        worker_init_fn=connect,
        persistent_workers=job.fixed,
    )
    train(job, distribute(job, Offloaded()), loader)


if __name__ == "__main__":
    main()
