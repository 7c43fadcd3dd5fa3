"""Tensors that are slow to make, kept on disk. Whatever goes wrong here costs only the time to make them again."""

import contextlib
import json
import os
import platform
import shutil
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from .. import libraries, settings
from ..engine.progress import log
from ..engine.weights import Tensors
from ..errors import KilnError
from ..loaders.component import digest
from ..loaders.safetensors.header import read_header
from ..loaders.safetensors.reader import read

FORMAT = 1
KEEP_FREE = 2 * 10**9
ABANDONED_SECONDS = 3600
_LIBRARIES = ("torch", "diffusers", "transformers", "bitsandbytes")


def key_for(device: torch.device, *parts: object) -> str:
    """Prepared bits depend on the device and the libraries as well as on the files."""
    hardware: object = platform.machine()
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        cpu = torch.cpu
        features = [getattr(cpu, f"_is_{name}_supported", bool)() for name in ("avx512_bf16", "amx_tile")]
        hardware = torch.backends.cpu.get_cpu_capability(), features, torch.get_num_threads()
    return digest(FORMAT, device.type, hardware, [libraries.version(name) for name in _LIBRARIES], *parts)


def _checksums(tensors: Tensors) -> dict[str, list[object]]:
    """Wrapping sums of 64-bit words. They run on the device at memory speed, where a hash would trail the disk."""
    sums: dict[str, list[object]] = {}
    for name, tensor in tensors.items():
        raw = tensor.reshape(-1).view(torch.uint8)
        whole = len(raw) // 8 * 8
        total = int(raw[:whole].view(torch.int64).sum()) if whole else 0
        sums[name] = [str(tensor.dtype), list(tensor.shape), total, raw[whole:].tolist()]
    return sums


@dataclass(frozen=True)
class Store:
    """A bounded folder of groups, such as one model's units. The group unused for longest goes first."""

    name: str
    percent: int  # of H3_KILN_CACHE_GB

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
            if json.loads(header.metadata.get("contents", "null")) != [group, item, _checksums(tensors)]:
                raise KilnError("its checksums do not match")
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
        draft = path.with_name(f"{uuid.uuid4().hex}.draft")
        contents = json.dumps([group, item, _checksums(tensors)])
        nbytes = sum(tensor.nbytes for tensor in tensors.values()) + 3 * len(contents)
        try:
            if not self._make_room(group, nbytes):
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(path.parent).free < nbytes + KEEP_FREE:
                raise OSError("the disk is nearly full")
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, draft, {"contents": contents})
            if nbytes > 2**20 and hasattr(os, "posix_fadvise"):
                with draft.open("rb") as file:  # only written pages can leave the page cache
                    os.fdatasync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            draft.replace(path)
        except (OSError, SafetensorError) as error:
            _warn_once(self.folder, f"cannot be written ({error}). Set H3_KILN_CACHE_DIR to a folder with room")
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def through(self, group: str, item: str, device: torch.device, make: Callable[[], Tensors]) -> Tensors:
        tensors = self.load(group, item, device)
        if tensors is None:
            tensors = make()
            self.save(group, item, tensors)
        return tensors

    def _make_room(self, group: str, nbytes: int) -> bool:
        bound = settings.cache_bound() * self.percent // 100
        groups = self.groups()
        excess = sum(groups.values()) + nbytes - bound
        # A group never evicts itself: read in a cycle, it would then lose each item just before it is wanted.
        if groups.pop(group, 0) + nbytes > bound:
            if bound:
                _warn_once(self.folder, "has reached its bound. Raise H3_KILN_CACHE_GB")
            return False
        for name, size in groups.items():
            if excess > 0:
                shutil.rmtree(self.folder / name, ignore_errors=True)
                excess -= size
        return True

    def groups(self) -> dict[str, int]:
        """Bytes by group, least recently used first. Only folders named as ours are counted, or ever deleted."""
        found = []
        for folder in self.folder.glob("[0-9a-f]" * 32):
            with contextlib.suppress(OSError):  # another process may be evicting it
                used, size = folder.stat().st_mtime_ns, 0
                for file in os.scandir(folder):
                    if file.name.endswith(".draft") and time.time() - file.stat().st_mtime > ABANDONED_SECONDS:
                        os.unlink(file)
                    else:
                        size += file.stat().st_size
                found.append((used, folder.name, size))
        return {name: size for _, name, size in sorted(found)}


_warned: set[Path] = set()


def _warn_once(folder: Path, problem: str) -> None:
    if folder not in _warned:
        _warned.add(folder)
        log.warning("H3 Kiln: the cache in %s %s for faster starts.", folder, problem)


PREPARED, ENCODINGS = Store("prepared", 97), Store("encodings", 3)
