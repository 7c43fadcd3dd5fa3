"""How much memory the pack may use now. `read_memory` is the one place that asks the hardware."""

import contextlib
import ctypes
import gc
import mmap
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from .. import settings

CGROUP_ROOT, OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
DEVICE_RESERVE = 600 * 10**6


@dataclass(frozen=True)
class Readings:
    ram_total: int
    ram_available: int
    device_available: int | None = None  # None where the device shares the host's memory


@dataclass(frozen=True)
class Budget:
    """Bytes for everything that the pack holds and works in, what it already holds included."""

    device: int
    ram: int | None  # None on unified memory, where `device` is all there is
    cap: int | None

    def ram_room(self, on_device: int) -> int:
        room = self.ram or 0
        return room if self.cap is None else min(room, self.cap - on_device)


def gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{max(nbytes, 0) / 1e9:.3f} GB"


def is_unified(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.get_device_properties(device).is_integrated)
    return True


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """(limit, room) for this process's cgroup and each one above it. Page cache counts as room."""
    with contextlib.suppress(OSError):
        for line in OWN_CGROUP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers:
                root, files, prefix = CGROUP_ROOT, ("memory.max", "memory.current"), ""
            elif "memory" in controllers.split(","):
                root, files, prefix = (
                    CGROUP_ROOT / "memory",
                    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
                    "total_",
                )
            else:
                continue
            inner = Path(name.lstrip("/"))
            for folder in (root / part for part in (inner, *inner.parents)):
                with contextlib.suppress(OSError, ValueError):  # no such level here, or its limit is "max"
                    limit, used = (int((folder / file).read_text()) for file in files)
                    stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                    yield limit, limit - used + cached


def read_memory(device: torch.device) -> Readings:
    memory = psutil.virtual_memory()
    total, available = map(min, zip((memory.total, memory.available), *_cgroup_limits(), strict=True))
    if device.type != "cuda":
        return Readings(total, available)
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if is_unified(device):
        # CUDA's own figure counts page cache as used.
        return Readings(total, available + idle)
    return Readings(total, available, torch.cuda.mem_get_info(device)[0] + idle)


def ram_reserve(readings: Readings) -> int:
    """Running out of unified memory freezes the machine, so some is always left: 5 GB of a GB10's."""
    return max(readings.ram_total // 25, 300 * 10**6)


def budget(device: torch.device, on_device: int = 0, in_ram: int = 0, promised: int = 0, capped: bool = True) -> Budget:
    """`on_device` and `in_ram` are what the pack holds; `promised` is what other processes are about to use."""
    readings, cap = read_memory(device), settings.memory_cap() if capped else None
    ram = readings.ram_available + in_ram - ram_reserve(readings)
    if readings.device_available is None:
        room, apart = ram + on_device - promised, None
    else:
        room, apart = readings.device_available + on_device - promised - DEVICE_RESERVE, max(ram, 0)
    return Budget(max(room if cap is None else min(room, cap), 0), apart, cap)


def reclaim_page_cache(nbytes: int, device: torch.device) -> None:
    """CUDA can fail to allocate unified memory that page cache fills. Touching that much makes Linux drop the cache."""
    readings = read_memory(device)
    nbytes = min(nbytes, readings.ram_available - ram_reserve(readings))
    if device.type == "cuda" and is_unified(device) and nbytes > psutil.virtual_memory().free:
        with contextlib.suppress(OSError):
            mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE).close()


def pool_name(device: torch.device) -> str:
    """The same in every process that draws on this device's memory."""
    return "host" if is_unified(device) else str(torch.cuda.get_device_properties(device).uuid)


def release_unused(device: torch.device, collect: bool = False) -> None:
    """Return freed memory to the system, where the next reading and other programs can see it."""
    if collect:
        gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
    trim()


def trim() -> None:
    """malloc keeps freed blocks of up to 32 MB, which add up when weights are allocated between them."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # glibc only
            ctypes.CDLL(None).malloc_trim(0)
