"""Encodings by their content, in memory and on disk, so that a known prompt or picture needs no encoder."""

import hashlib
from collections.abc import Callable

import torch

from .. import settings
from ..engine.weights import Tensors
from .disk_cache import ENCODINGS

MEMORY_QUOTA = 500 * 10**6


def content(tensor: torch.Tensor) -> tuple[tuple[int, ...], str]:
    return tuple(tensor.shape), hashlib.sha256(tensor.contiguous().numpy().data).hexdigest()


def _size(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


class EncodingCache:
    def __init__(self) -> None:
        self._items: dict[str, Tensors] = {}  # least recently used first

    @property
    def nbytes(self) -> int:
        return sum(map(_size, tuple(self._items.values())))

    def clear(self) -> None:
        self._items.clear()

    def through(self, key: str, make: Callable[[], Tensors]) -> Tensors:
        """`make` gives tensors on the CPU. Callers must not change them."""
        tensors = self._items.pop(key, None) or ENCODINGS.through(key, "encoding", torch.device("cpu"), make)
        self._items[key] = tensors
        cap = settings.memory_cap()
        excess = self.nbytes - (MEMORY_QUOTA if cap is None else min(MEMORY_QUOTA, cap // 50))
        for old in list(self._items):
            if excess > 0:
                excess -= _size(self._items.pop(old, {}))
        return tensors


ENCODING_CACHE = EncodingCache()
