"""A hang: rank 1 forks its workers while it holds a lock, and one of them later needs that lock."""

import threading

from torch import Tensor
from torch.utils.data import get_worker_info
from toy_data import BATCH, RandomImages, shared_loader
from toy_models import small_cnn
from training_loop import distribute, join, parse_options, train

cache_lock = threading.Lock()


class CachedImages(RandomImages):
    served = 0

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        self.served += 1
        if self.served == 30 * BATCH and get_worker_info().id == 1:
            with cache_lock:  # the copy that the fork made is held, and nobody is left to release it
                self.served = 0
        return super().__getitem__(index)


def main() -> None:
    job = join(parse_options(__doc__, fix="do not hold the lock while the workers are forked"))
    if job.rank == 1 and not job.fixed:
        cache_lock.acquire()
        threading.Timer(10, cache_lock.release).start()  # too late for the workers
    train(job, distribute(job, small_cnn()), shared_loader(job, CachedImages(), num_workers=2))


if __name__ == "__main__":
    main()
