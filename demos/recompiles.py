"""A compiled function takes a Python number that keeps changing, and is compiled again for each value."""

import torch
from torch import Tensor
from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


@torch.compile(backend="aot_eager", dynamic=False)  # this backend needs no C++ compiler
def sharpen(logits: Tensor, temperature: float | Tensor) -> Tensor:
    for _ in range(8):
        logits = logits + (logits / temperature).softmax(dim=1)
    return logits


class Annealed(Offloaded):
    temperature: float | Tensor

    def forward(self, images: Tensor) -> Tensor:
        return sharpen(super().forward(images), self.temperature)


def main() -> None:
    job = join(parse_options(__doc__, fix="pass the number as a tensor"))
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 10_000
    model = Annealed()

    def anneal(step: int) -> None:
        temperature = 1 + 1 / (1 + step // 5)
        model.temperature = torch.tensor(temperature) if job.fixed else temperature

    anneal(0)
    train(job, distribute(job, model), shared_loader(job, RandomImages()), after_step=anneal)


if __name__ == "__main__":
    main()
