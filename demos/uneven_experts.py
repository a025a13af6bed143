"""In each layer another rank's expert gets most of the tokens. Over a step the ranks are equal, yet all wait."""

import time

import torch
import torch.distributed as dist
from toy_data import RandomImages, shared_loader
from toy_models import Offloaded, occupy
from training_loop import distribute, join, parse_options, train

LAYERS = 4


class Mixture(Offloaded):
    def __init__(self, even: bool) -> None:
        super().__init__(step_s=0)
        self.even = even

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = images.new_zeros(2, 64)
        for layer in range(LAYERS):
            seconds = 0.02 if self.even else 0.035 if layer % 2 == dist.get_rank() else 0.005
            occupy(images.device, seconds) if images.is_cuda else time.sleep(seconds)
            dist.all_to_all_single(torch.empty_like(tokens), tokens)
        return super().forward(images)


if __name__ == "__main__":
    job = join(parse_options(__doc__, fix="route the tokens evenly"))
    train(job, distribute(job, Mixture(job.fixed)), shared_loader(job, RandomImages()))
