"""Rank 0 uploads its metrics every ten steps, and the other ranks wait for it."""

import threading
import time

from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


def upload_metrics() -> None:
    time.sleep(0.25)  # a blocking request to the tracking server


def main() -> None:
    job = join(parse_options(__doc__, fix="upload from a background thread"))

    def log(step: int) -> None:
        if job.rank != 0 or step % 10:
            return
        if job.fixed:
            threading.Thread(target=upload_metrics).start()
        else:
            upload_metrics()

    train(job, distribute(job, Offloaded()), shared_loader(job, RandomImages()), after_step=log)


if __name__ == "__main__":
    main()
