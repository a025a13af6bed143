"""A hang: rank 0 alone calls a barrier, while the others go on to exchange gradients."""

import torch.distributed as dist
from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


def main() -> None:
    job = join(parse_options(__doc__, fix="call the barrier on every rank"))

    def checkpoint(step: int) -> None:
        if step % 60 == 0 and (job.rank == 0 or job.fixed):
            dist.barrier()

    train(job, distribute(job, Offloaded()), shared_loader(job, RandomImages()), after_step=checkpoint)


if __name__ == "__main__":
    main()
