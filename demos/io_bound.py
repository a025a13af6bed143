"""Workers spend their time asleep, waiting for a distant object store."""

import time

from torch import Tensor
from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


class BucketImages(RandomImages):
    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        time.sleep(0.004)  # one request for each object
        return super().__getitem__(index)


def main() -> None:
    job = join(parse_options(__doc__, fix="keep more requests in flight, with 4 workers per rank"))
    loader = shared_loader(job, BucketImages(), num_workers=4 if job.fixed else 1)
    train(job, distribute(job, Offloaded()), loader)


if __name__ == "__main__":
    main()
