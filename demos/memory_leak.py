"""The job keeps 1 MB from every step, about 30 MB a second. The demo stops keeping more at 1.5 GB."""

import torch
from torch import Tensor
from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train

MOST_KEPT = 1500


def main() -> None:
    job = join(parse_options(__doc__, fix="keep a number from each step instead of a tensor"))
    history: list[Tensor | float] = []

    def record(step: int) -> None:
        activations = torch.rand(250_000)
        if len(history) < MOST_KEPT:
            history.append(activations.mean().item() if job.fixed else activations)

    train(job, distribute(job, Offloaded()), shared_loader(job, RandomImages()), after_step=record)


if __name__ == "__main__":
    main()
