"""What the probe reads from a batch."""

import warnings
from collections import UserDict

import numpy as np
import pytest
import torch

from ddptop.probe import batches


class Hostile(list):
    def __iter__(self):
        raise AssertionError("the job's own code ran")


def test_a_batchs_size_is_that_of_all_its_tensors():
    labels, tokens = torch.ones(4), torch.ones(4, 100)
    assert batches.elements([labels, tokens]) == batches.elements({"y": labels, "x": Hostile([tokens, "a"])}) == 404


@pytest.mark.parametrize(
    ("batch", "volume"),
    [
        ([torch.ones(4), torch.ones(4, 3, 8, 8)], (4, 0)),
        ({"mask": torch.ones(4, 9), "input_ids": torch.ones(4, 9, dtype=torch.long)}, (4, 36)),
        (((torch.ones(2, 5, dtype=torch.long),), {}), (2, 10)),
        (torch.ones(7, dtype=torch.long), (7, 0)),
        (torch.ones(()), (0, 0)),
        ([], (0, 0)),
        ({"input_ids": ["text"]}, (0, 0)),
    ],
)
def test_samples_and_tokens_are_those_that_a_batch_shows(batch, volume):
    assert batches.volume(batch) == volume


def shrunk():
    tensor = torch.ones(1 << 24)
    tensor.untyped_storage().resize_(8)
    return tensor


def quantised():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.quantize_per_tensor(torch.ones(1 << 22), 1, 0, torch.quint4x2)


@pytest.mark.parametrize(
    "make", [shrunk, quantised, lambda: torch.ones(4, device="meta"), lambda: [0] * 10**6, lambda: 1 << 10**6, object]
)
def test_what_cannot_be_read_safely_and_quickly_has_no_fingerprint(make):
    assert batches.fingerprint([make()]) is None


@pytest.mark.parametrize(
    "make",
    [
        lambda fill: bytes([fill]) * (64 << 20),
        lambda fill: chr(0xDC80 + fill) * (16 << 20),
        lambda fill: [torch.full((1 << 16,), fill)] * 2000,
        lambda fill: UserDict(ids=np.full(1 << 22, fill)),
        lambda fill: Hostile([fill]),
    ],
    ids=["bytes", "text", "many tensors", "an array", "a subclass"],
)
def test_any_batch_is_told_from_another_by_a_bounded_part_of_it(monkeypatch, make):
    sizes, content = [], batches._content

    def counted(leaf):
        label, size, read = content(leaf)
        return label, size, lambda at, size: (sizes.append(size), read(at, size))[1]

    assert batches.fingerprint(make(1)) == batches.fingerprint(make(1)) != batches.fingerprint(make(2))
    monkeypatch.setattr(batches, "_content", counted)
    assert batches.fingerprint(make(1)) is not None
    assert sum(sizes) < 2 << 20
