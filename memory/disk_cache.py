"""Tensors that are slow to make, kept on disk. Whatever goes wrong here costs only the time to make them again."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from .. import files, libraries, settings
from ..engine.progress import log
from ..engine.weights import Tensors
from ..errors import KilnError
from ..loaders.component import digest
from ..loaders.safetensors.header import read_header
from ..loaders.safetensors.reader import read

FORMAT = 2  # entries of format 1 may come from a race between CUDA streams, or from a replaced attention function
KEEP_FREE = 2 * 10**9
CHECKSUM_WIDTH = 1021  # a prime, so that moved blocks do not keep their columns
GROUP_PATTERN = "[0-9a-f]" * 32  # a digest
_LIBRARIES = ("torch", "diffusers", "transformers", "bitsandbytes")


def _cpu_has(feature: str) -> bool:
    test = getattr(torch.cpu, f"_is_{feature}_supported", None)  # private to torch, so it may go
    return test is not None and test()


def key_for(device: torch.device, *parts: object) -> str:
    """Prepared bits depend on the device and the libraries as well as on the files."""
    hardware: object = platform.machine()
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        features = [_cpu_has("avx512_bf16"), _cpu_has("amx_tile")]
        hardware = torch.backends.cpu.get_cpu_capability(), features, torch.get_num_threads()
    return digest(FORMAT, device.type, hardware, [libraries.version(name) for name in _LIBRARIES], *parts)


def _checksum(tensors: Tensors) -> str:
    """A hash of each tensor's row and column sums as a matrix of 64-bit words, which depend on every word's position.

    The sums run on the device at memory speed, where hashing every byte would be slower than the disk.
    """
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        raw = tensor.reshape(-1).view(torch.uint8)
        whole = len(raw) // (8 * CHECKSUM_WIDTH) * 8 * CHECKSUM_WIDTH
        parts = [raw[whole:]]
        if whole:
            words = raw[:whole].view(torch.int64).view(-1, CHECKSUM_WIDTH)
            parts += [words.sum(axis).view(torch.uint8) for axis in (0, 1)]
        total.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        total.update(torch.cat(parts).cpu().numpy().tobytes())
    return total.hexdigest()


@dataclass(frozen=True)
class Store:
    """A bounded folder of groups, such as one model's units. The group unused for longest goes first."""

    name: str
    percent: int  # of H3_KILN_CACHE_GB
    # By folder and bound: the bytes that may be saved before the folder is measured again.
    _allowance: dict[tuple[Path, int], int] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return settings.cache_dir() / self.name

    def path(self, group: str, item: str) -> Path:
        return self.folder / group / f"{item}.safetensors"

    def load(self, group: str, item: str, device: torch.device) -> Tensors | None:
        path = self.path(group, item)
        if not os.path.exists(path):
            return None
        try:
            header = read_header(path)
            tensors = read(header.tensors, device)
            if json.loads(header.metadata.get("contents", "null")) != [group, item, _checksum(tensors)]:
                raise KilnError("its checksum does not match")
        except ValueError as error:
            log.warning("H3 Kiln: making the damaged cache entry %s again (%s)", path, error)
            with contextlib.suppress(OSError):
                path.unlink()
            return None
        with contextlib.suppress(OSError):
            os.utime(path.parent)
        return tensors

    def save(self, group: str, item: str, tensors: Tensors) -> None:
        path = self.path(group, item)
        nbytes = sum(tensor.nbytes for tensor in tensors.values()) + 300 * len(tensors)
        try:
            if not self._make_room(group, nbytes):
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(path.parent).free < nbytes + KEEP_FREE:
                raise OSError("the disk is nearly full")
            contents = json.dumps([group, item, _checksum(tensors)])
            with files.atomic_write(path, self.folder) as draft:
                save_file(
                    {name: tensor.contiguous() for name, tensor in tensors.items()}, draft, {"contents": contents}
                )
                if nbytes > 2**20 and hasattr(os, "posix_fadvise"):
                    with draft.open("rb") as file:  # only written pages can leave the page cache
                        os.fdatasync(file.fileno())
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except (OSError, SafetensorError) as error:
            why = getattr(error, "strerror", None) or error
            _warn_once(self.folder, f"cannot be written ({why}). Set H3_KILN_CACHE_DIR to a folder with room")

    def through(self, group: str, item: str, device: torch.device, make: Callable[[], Tensors]) -> Tensors:
        """The saved tensors, or else those from `make`, which are then saved."""
        files.remove_abandoned(self.folder)
        tensors = self.load(group, item, device)
        if tensors is None:
            tensors = make()
            self.save(group, item, tensors)
        return tensors

    def _make_room(self, group: str, nbytes: int) -> bool:
        """Evicts other groups until that much more fits under the bound. False if it never can."""
        bound = settings.cache_bound() * self.percent // 100
        if nbytes <= self._allowance.get((self.folder, bound), 0):
            self._allowance[self.folder, bound] -= nbytes
            return True
        groups = self.groups()
        # A twentieth is kept free, so that a full cache is not measured for every entry. Measuring again after that
        # much also notices what other processes have saved.
        spare = bound // 20
        free = bound - sum(groups.values()) - nbytes
        # A group never evicts itself: read in a cycle, it would then lose each item just before it is wanted.
        if groups.pop(group, 0) + nbytes > bound:
            if bound:
                _warn_once(self.folder, "has reached its bound. Raise H3_KILN_CACHE_GB")
            return False
        for name, size in groups.items():
            if free < spare:
                shutil.rmtree(self.folder / name, ignore_errors=True)
                free += size
        self._allowance[self.folder, bound] = min(free, spare)
        return True

    def groups(self) -> dict[str, int]:
        """Bytes by group, least recently used first. Only folders named as ours are counted, or ever deleted."""
        found = []
        for folder in self.folder.glob(GROUP_PATTERN):
            with contextlib.suppress(OSError):  # another process may be evicting it
                size = sum(file.stat().st_size for file in os.scandir(folder))
                found.append((folder.stat().st_mtime_ns, folder.name, size))
        return {name: size for _, name, size in sorted(found)}


@functools.cache
def _warn_once(folder: Path, problem: str) -> None:
    log.warning("H3 Kiln: the cache in %s %s for faster starts.", folder, problem)


PREPARED = Store("prepared", 97)  # derived from the models alone
ENCODINGS = Store("prompts", 3)  # of prompts that came without pictures
