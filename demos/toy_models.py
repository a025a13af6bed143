"""Small image classifiers for the demos."""

import time

from torch import Tensor, nn

CLASSES = 10


def small_cnn() -> nn.Module:
    """About 30 ms a step on one core, for 16 images of 32 by 32."""
    return nn.Sequential(
        _block(3, 16),
        _block(16, 32),
        nn.MaxPool2d(2),
        _block(32, 32),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, CLASSES),
    )


def _block(channels_in: int, channels_out: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels_in, channels_out, 3, padding=1), nn.BatchNorm2d(channels_out), nn.ReLU())


class Offloaded(nn.Module):
    """Sleeps through its step, as a host does while its accelerator works, leaving the cores free."""

    def __init__(self, step_s: float = 0.03) -> None:
        super().__init__()
        self.step_s = step_s
        self.head = nn.Linear(3, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        time.sleep(self.step_s)
        return self.head(images.mean(dim=(2, 3)))


class BigTable(nn.Module):
    """Adds rows of a 16 MB embedding to its output: much gradient to exchange, for little arithmetic."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(3, CLASSES)
        self.table = nn.Embedding(400_000, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        rows = (images[:, 0, 0, 0] * (self.table.num_embeddings - 1)).long()
        return self.head(images.mean(dim=(2, 3))) + self.table(rows)
