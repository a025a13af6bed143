"""Native code of rank 1's reads a null pointer."""

import ctypes

from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


def main() -> None:
    job = join(parse_options(__doc__))

    def after_step(step: int) -> None:
        if job.rank == 1 and step == 80:
            ctypes.string_at(0)

    train(job, distribute(job, Offloaded()), shared_loader(job, RandomImages()), after_step=after_step)


if __name__ == "__main__":
    main()
