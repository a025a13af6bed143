"""The ranks arrive together, but exchanging the gradients takes longer than computing them."""

import dataclasses

from toy_data import RandomImages, shared_loader
from toy_models import BigTable
from training_loop import distribute, join, parse_options, train


def main() -> None:
    job = join(parse_options(__doc__, fix="exchange gradients once in 4 batches, in a quarter of the steps"))
    accumulate = 4 if job.fixed else 1
    if job.steps:
        job = dataclasses.replace(job, steps=max(1, job.steps // accumulate))
    train(job, distribute(job, BigTable(job.device)), shared_loader(job, RandomImages()), accumulate=accumulate)


if __name__ == "__main__":
    main()
