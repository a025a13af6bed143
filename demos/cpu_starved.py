"""Four workers are pinned to the same core, so they mostly wait for their turn on it."""

import os

from toy_data import AugmentedImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


def pin_to_one_core(worker: int) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def main() -> None:
    job = join(parse_options(__doc__, fix="let the workers use every core"))
    pin = None if job.fixed else pin_to_one_core
    loader = shared_loader(job, AugmentedImages(), num_workers=4, worker_init_fn=pin)
    train(job, distribute(job, Offloaded()), loader)


if __name__ == "__main__":
    main()
