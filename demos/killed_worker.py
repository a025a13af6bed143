"""One of rank 1's workers dies by SIGKILL, as it would at the hands of the out-of-memory killer."""

import os
import signal

from torch import Tensor
from torch.utils.data import get_worker_info
from toy_data import BATCH, RandomImages, shared_loader
from toy_models import small_cnn
from training_loop import distribute, join, parse_options, train


class DoomedImages(RandomImages):
    served = 0

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        self.served += 1
        if self.served == 80 * BATCH and get_worker_info().id == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


def main() -> None:
    job = join(parse_options(__doc__))
    images = DoomedImages() if job.rank == 1 else RandomImages()
    train(job, distribute(job, small_cnn()), shared_loader(job, images, num_workers=2))


if __name__ == "__main__":
    main()
