"""The model keeps a memory of all that it has seen, and looks through it in every step."""

import time

from torch import Tensor
from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


class Remembering(Offloaded):
    remembered = 0

    def forward(self, images: Tensor) -> Tensor:
        self.remembered += 1
        time.sleep(0.0004 * self.remembered)  # stands for attention over that memory
        return super().forward(images)


def main() -> None:
    job = join(parse_options(__doc__, fix="keep no such memory"))
    train(job, distribute(job, Offloaded() if job.fixed else Remembering()), shared_loader(job, RandomImages()))


if __name__ == "__main__":
    main()
