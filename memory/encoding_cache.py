"""Encodings by their content, so that a known prompt or picture needs no encoder.

An encoded picture decodes to a recognisable copy, so whatever has seen one is kept in memory only.
"""

import contextlib
import hashlib
import shutil
import threading
from collections.abc import Callable
from typing import Literal

import torch
from cachetools import LRUCache

from .. import files, settings
from ..engine.progress import log
from ..engine.weights import Tensors
from .disk_cache import ENCODINGS, GROUP_PATTERN, PREPARED, Store

Source = Literal["model", "prompt", "picture"]  # the most private thing that an encoding is derived from
QUOTA = 500 * 10**6


def _nbytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


class InMemory:
    """The most recently used encodings, up to the quota or a fiftieth of H3_KILN_MEMORY_GB."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The cap may change while the process runs, which the LRUCache's own bound cannot.
        self._encodings: LRUCache[str, Tensors] = LRUCache(float("inf"), _nbytes)

    @property
    def nbytes(self) -> int:
        return int(self._encodings.currsize)

    def get(self, key: str) -> Tensors | None:
        with self._lock:
            return self._encodings.get(key)

    def put(self, key: str, tensors: Tensors) -> None:
        cap = settings.memory_cap()
        quota = QUOTA if cap is None else min(QUOTA, cap // 50)
        with self._lock:
            self._encodings[key] = tensors
            while self.nbytes > quota:
                self._encodings.popitem()

    def clear(self) -> None:
        with self._lock:
            self._encodings.clear()


IN_MEMORY = InMemory()
_STORES: dict[Source, Store] = {"model": PREPARED, "prompt": ENCODINGS}


def keep_prompts_off_disk() -> None:
    """For a process that encodes other people's prompts. From now on it neither saves nor looks up any on disk."""
    _STORES.pop("prompt", None)


def remove_old_encodings() -> None:
    """Deletes the folder in which versions up to 0.2 kept encoded pictures and prompts, with no way to tell which."""
    folder = settings.cache_dir() / "encodings"
    for entry in [*folder.glob(GROUP_PATTERN), *folder.glob(f"{files.DRAFT_PREFIX}*")]:
        shutil.rmtree(entry, ignore_errors=True)
    if any(folder.glob(GROUP_PATTERN)):
        log.warning("H3 Kiln: %s may hold encoded pictures, and cannot be emptied. Delete it yourself.", folder)
    with contextlib.suppress(OSError):  # it is gone, or holds something that is not the pack's
        folder.rmdir()


def content(tensor: torch.Tensor) -> tuple[tuple[int, ...], str]:
    """What identifies a picture in a key."""
    return tuple(tensor.shape), hashlib.sha256(tensor.contiguous().numpy().data).hexdigest()


def cached_encoding(key: str, make: Callable[[], Tensors], source: Source) -> Tensors:
    """The tensors known by that key, or else those from `make`. They are on the CPU, and must not be changed."""
    tensors = IN_MEMORY.get(key)
    if tensors is None:
        store = _STORES.get(source)
        tensors = store.through(key, "encoding", torch.device("cpu"), make) if store else make()
    IN_MEMORY.put(key, tensors)
    return tensors
