"""Gradients accumulate over four batches, yet the ranks exchange them after every one."""

from toy_data import RandomImages, shared_loader
from toy_models import BigTable
from training_loop import distribute, join, parse_options, train


def main() -> None:
    job = join(parse_options(__doc__, fix="run all but the last batch of a step under no_sync()"))
    loader = shared_loader(job, RandomImages())
    train(job, distribute(job, BigTable(job.device)), loader, accumulate=4, no_sync=job.fixed)


if __name__ == "__main__":
    main()
