"""A hang: rank 1's shard is shorter, so it ends the epoch while rank 0 still trains."""

import torch.distributed as dist
from torch.utils.data import DataLoader
from toy_data import BATCH, RandomImages
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


def main() -> None:
    job = join(parse_options(__doc__, fix="cut every shard to the same length"))
    batches = 60 if job.rank == 1 or job.fixed else 80
    shard = RandomImages(count=batches * BATCH, seed=job.rank)
    loader = DataLoader(shard, BATCH, shuffle=True, num_workers=1, persistent_workers=True)

    def end_epoch() -> None:
        dist.barrier()

    train(job, distribute(job, Offloaded()), loader, after_epoch=end_epoch)


if __name__ == "__main__":
    main()
