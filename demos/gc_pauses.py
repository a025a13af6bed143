"""Rank 1 collects garbage every five steps, and each collection walks a million long-lived objects."""

import gc

from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


def main() -> None:
    job = join(parse_options(__doc__, fix="call gc.freeze() once the long-lived objects exist"))
    images = RandomImages()
    images.annotations = [[index] for index in range(1_000_000)]
    model = distribute(job, Offloaded())
    if job.fixed:
        gc.freeze()

    def tidy(step: int) -> None:
        if job.rank == 1 and step % 5 == 0:
            gc.collect()

    train(job, model, shared_loader(job, images), after_step=tidy)


if __name__ == "__main__":
    main()
