"""Rank 0 writes a checkpoint to slow storage, for longer than rank 1 may wait for it."""

import tempfile
import time
from dataclasses import replace

import torch
from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import SHORTEST_TIMEOUT_S, distribute, join, parse_options, train


def main() -> None:
    job = join(replace(parse_options(__doc__), seconds=SHORTEST_TIMEOUT_S))

    def save_checkpoint(step: int) -> None:
        if job.rank == 0 and step == 80:
            with tempfile.TemporaryFile() as file:
                for _ in range(100 * SHORTEST_TIMEOUT_S):
                    torch.save(torch.zeros(10_000), file)
                    time.sleep(0.1)  # stands for the storage

    train(job, distribute(job, Offloaded()), shared_loader(job, RandomImages()), after_step=save_checkpoint)


if __name__ == "__main__":
    main()
