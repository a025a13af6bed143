"""Real JPEG files for the demos that read and decode them."""

import atexit
import contextlib
import random
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

try:
    from PIL import Image
except ImportError:
    sys.exit("This demo reads image files and needs Pillow: pip install pillow")


@contextlib.contextmanager
def temporary_images(count: int, side: int, seed: int) -> Iterator[list[Path]]:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the folder goes too
    colours = random.Random(seed)
    folder = tempfile.mkdtemp(prefix="demo-images-")
    atexit.register(_remove, folder)  # a second try, should a signal cut the first one short
    try:
        paths = [Path(folder, f"{index:05}.jpg") for index in range(count)]
        for path in paths:
            patches = Image.frombytes("RGB", (8, 8), colours.randbytes(8 * 8 * 3))
            patches.resize((side, side), Image.NEAREST).save(path)
        yield paths
    finally:
        _remove(folder)


def _remove(folder: str) -> None:
    # The launcher's signal, and the DataLoader's report of its dying workers, would each raise in here.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    shutil.rmtree(folder, ignore_errors=True)


def to_tensor(image: Image.Image, side: int = 32) -> Tensor:
    pixels = bytearray(image.resize((side, side)).tobytes())
    return torch.frombuffer(pixels, dtype=torch.uint8).view(side, side, 3).permute(2, 0, 1) / 255


def read_image(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")
