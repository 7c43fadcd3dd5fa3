"""Encodings by their content, in memory and on disk, so that a known prompt or picture needs no encoder."""

import hashlib
from collections.abc import Callable

import torch
from cachetools import LRUCache

from .. import settings
from ..engine.weights import Tensors
from .disk_cache import ENCODINGS

IN_MEMORY: LRUCache[str, Tensors] = LRUCache(10**12, lambda tensors: sum(t.nbytes for t in tensors.values()))
QUOTA = 500 * 10**6


def content(tensor: torch.Tensor) -> tuple[tuple[int, ...], str]:
    return tuple(tensor.shape), hashlib.sha256(tensor.contiguous().numpy().data).hexdigest()


def cached_encoding(key: str, make: Callable[[], Tensors]) -> Tensors:
    """`make` gives tensors on the CPU. Callers hold the weight cache's lock, and must not change the tensors."""
    tensors = IN_MEMORY[key] = IN_MEMORY.get(key) or ENCODINGS.through(key, "encoding", torch.device("cpu"), make)
    cap = settings.memory_cap()  # it may change while the process runs, which the cache's own bound cannot
    while IN_MEMORY.currsize > (QUOTA if cap is None else min(QUOTA, cap // 50)):
        IN_MEMORY.popitem()
    return tensors
