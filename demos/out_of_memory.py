"""Each step leaves a tensor behind on the GPU, until it is full. Without a GPU, one request is too large."""

import torch
from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train

STEPS = 150


def main() -> None:
    job = join(parse_options(__doc__))
    on_gpu, kept = job.device.type == "cuda", []
    each = torch.cuda.get_device_properties(job.device).total_memory // STEPS if on_gpu else 0

    def after_step(step: int) -> None:
        if job.rank == 1:
            kept.append(torch.empty(each if step <= STEPS else 1 << 60, dtype=torch.uint8, device=job.device))

    train(job, distribute(job, Offloaded()), shared_loader(job, RandomImages()), after_step=after_step)


if __name__ == "__main__":
    main()
