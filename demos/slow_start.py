"""Rank 0 builds an index of the data at each launch, while rank 1 waits."""

import time

from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


def build_index() -> None:
    time.sleep(12)  # stands for a walk over the dataset's files


def main() -> None:
    job = join(parse_options(__doc__, fix="load an index that was built before"))
    if job.rank == 0 and not job.fixed:
        build_index()
    train(job, distribute(job, Offloaded()), shared_loader(job, RandomImages()))


if __name__ == "__main__":
    main()
