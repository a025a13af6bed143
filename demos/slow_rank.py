"""Rank 1 has a slower forward pass, which lengthens the step on every rank alike."""

import time

from torch import Tensor
from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


class Throttled(Offloaded):
    def forward(self, images: Tensor) -> Tensor:
        time.sleep(0.04)  # stands for a device that runs at less than half speed
        return super().forward(images)


def main() -> None:
    job = join(parse_options(__doc__, fix="give rank 1 a device as fast as the others"))
    model = Throttled() if job.rank == 1 and not job.fixed else Offloaded()
    train(job, distribute(job, model), shared_loader(job, RandomImages()))


if __name__ == "__main__":
    main()
