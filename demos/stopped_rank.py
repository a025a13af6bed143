"""A hang: rank 1 is stopped by a signal, as by a forgotten debugger. `kill -CONT` lets the job go on."""

import os
import signal
import subprocess

from toy_data import RandomImages, shared_loader
from toy_models import small_cnn
from training_loop import distribute, join, parse_options, train


def main() -> None:
    job = join(parse_options(__doc__))

    def stop(step: int) -> None:
        if job.rank == 1 and step == 60:
            print(f"rank 1 (pid {os.getpid()}) stops", flush=True)
            # A stopped process ignores torchrun's SIGTERM, so wake it once the others have timed out.
            wake = f"sleep {job.timeout_s + 1}; kill -CONT {os.getpid()}"
            subprocess.Popen(wake, shell=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            os.kill(os.getpid(), signal.SIGSTOP)

    train(job, distribute(job, small_cnn()), shared_loader(job, RandomImages()), after_step=stop)


if __name__ == "__main__":
    main()
