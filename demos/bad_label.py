"""One of rank 1's labels is out of range. Rank 0 then fails too, with an error that says nothing of it."""

from torch import Tensor
from toy_data import BATCH, RandomImages, shared_loader
from toy_models import CLASSES, Offloaded
from training_loop import distribute, join, parse_options, train


class Mislabelled(RandomImages):
    served = 0

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        self.served += 1
        if self.served == 80 * BATCH:
            raise ValueError(f"image {index} has the label {CLASSES}, and there are only {CLASSES} classes")
        return super().__getitem__(index)


def main() -> None:
    job = join(parse_options(__doc__))
    images = Mislabelled() if job.rank == 1 else RandomImages()
    train(job, distribute(job, Offloaded()), shared_loader(job, images))


if __name__ == "__main__":
    main()
