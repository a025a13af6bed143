"""The little that the probe reads from a batch. It runs no torch operator and none of the job's code."""

from __future__ import annotations

import ctypes
import hashlib
import sys
from collections import UserDict
from typing import Any

import torch

_PIECES = 16
_PIECE_BYTES = 16384
_MAX_LEAVES = 2048


def first_tensor_size(batch: Any, depth: int = 2) -> int:
    kind = type(batch)
    first: Any
    if kind is list or kind is tuple:
        first = batch[0] if batch else None
    elif isinstance(batch, (dict, UserDict)):
        first = next(iter(dict.values(batch if isinstance(batch, dict) else batch.data)), None)
    else:
        first, depth = batch, 0
    size: int = first.numel() if type(first) is torch.Tensor else depth and first_tensor_size(first, depth - 1)
    return size


def fingerprint(batch: Any) -> str | None:
    """A hash of the batch's content. None if a part is unreadable: the rest being equal proves nothing."""
    digest = hashlib.blake2b(digest_size=8)
    numpy = sys.modules.get("numpy")
    leaves = [batch]
    for _ in range(_MAX_LEAVES):
        if not leaves:
            return digest.hexdigest()
        leaf = leaves.pop()
        if isinstance(leaf, torch.Tensor):
            if not _is_plain(leaf):
                return None
            digest.update(f"{tuple(leaf.shape)}{leaf.dtype}".encode())
            _add_memory(digest, leaf.data_ptr(), leaf.numel() * leaf.element_size())
        elif numpy and type(leaf) is numpy.ndarray and leaf.flags.c_contiguous and not leaf.dtype.hasobject:
            _add_memory(digest, leaf.ctypes.data, leaf.nbytes)
        elif isinstance(leaf, (list, tuple)):
            leaves += leaf
        elif isinstance(leaf, (dict, UserDict)):
            leaves += dict.values(leaf.data if isinstance(leaf, UserDict) else leaf)
        elif leaf is None or type(leaf) in (str, bytes, int, float, bool):
            digest.update(ascii(leaf).encode())
        else:
            return None
    return None


def _is_plain(tensor: Any) -> bool:
    """Whether its elements fill one block of this process's memory, in whatever order."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return False
    expected = 1
    for stride, size in sorted((tensor.stride(axis), size) for axis, size in enumerate(tensor.shape)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return bool(tensor.data_ptr()) or not tensor.numel()


def _add_memory(digest: Any, address: int, size: int) -> None:
    if size <= _PIECES * _PIECE_BYTES:
        digest.update(ctypes.string_at(address, size) if size else b"")
        return
    for piece in range(_PIECES):
        digest.update(ctypes.string_at(address + (size - _PIECE_BYTES) * piece // (_PIECES - 1), _PIECE_BYTES))
