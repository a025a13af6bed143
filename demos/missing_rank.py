"""A hang: rank 1 waits for a reply that never comes, and so never reaches the next collective."""

import threading

from toy_data import RandomImages, shared_loader
from toy_models import small_cnn
from training_loop import distribute, join, parse_options, train


def main() -> None:
    job = join(parse_options(__doc__, fix="wait for the reply with a timeout"))
    reply_s = 0.05 if job.fixed else None
    server_replied = threading.Event()

    def report_progress(step: int) -> None:
        if job.rank == 1 and step == 60:
            server_replied.wait(reply_s)

    train(job, distribute(job, small_cnn()), shared_loader(job, RandomImages()), after_step=report_progress)


if __name__ == "__main__":
    main()
