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

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")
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
    cap: int | None  # H3_KILN_MEMORY_GB, which covers the device and RAM together
    overdrawn: int = 0  # how far others have gone into the device's reserve. `device` is then 0.

    @classmethod
    def of(
        cls,
        readings: Readings,
        on_device: int = 0,
        in_ram: int = 0,
        promised: int = 0,
        reserve: int = 0,
        cap: int | None = None,
    ) -> "Budget":
        """`on_device` and `in_ram` are what the pack holds, and `promised` is what other processes are about to use.

        `reserve` is what the user wants left free on the device. It can raise the pack's own reserve, never lower it.
        """
        ram = readings.ram_available + in_ram
        if readings.device_available is None:
            device = ram + on_device - promised - max(ram_reserve(readings), reserve)
            return cls(_within(device, cap), None, cap, max(-device, 0))
        device = readings.device_available + on_device - promised - max(DEVICE_RESERVE, reserve)
        return cls(_within(device, cap), max(ram - ram_reserve(readings), 0), cap, max(-device, 0))

    @property
    def is_capped(self) -> bool:
        """Whether the cap is what limits it, and not the machine."""
        return self.device == self.cap

    def widened(self, on_device: int, in_ram: int) -> "Budget":
        """The budget once someone else has freed that much."""
        ram = None if self.ram is None else self.ram + in_ram
        device = self.device - self.overdrawn + on_device
        return Budget(_within(device, self.cap), ram, self.cap, max(-device, 0))

    def ram_room(self, on_device: int) -> int:
        """The RAM that may be used beside a discrete GPU on which the pack takes that much."""
        room = self.ram or 0
        return room if self.cap is None else min(room, self.cap - on_device)


def _within(nbytes: int, cap: int | None) -> int:
    if cap is not None:
        nbytes = min(nbytes, cap)
    return max(nbytes, 0)


def gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{max(nbytes, 0) / 1e9:.3f} GB"


def is_unified(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.get_device_properties(device).is_integrated)
    return True


def _cgroup_reading(folder: Path, version: int) -> Readings:
    """One cgroup's limit and the room under it. Page cache counts as room."""
    if version == 1:
        limit_file, used_file, prefix = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
    else:
        limit_file, used_file, prefix = "memory.max", "memory.current", ""
    limit = int((folder / limit_file).read_text())
    used = int((folder / used_file).read_text())
    stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
    cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return Readings(limit, limit - used + cached)


def _cgroup_limits() -> Iterator[Readings]:
    """Of this process's cgroup and each one above it."""
    try:
        lines = OWN_CGROUP.read_text().splitlines()
    except OSError:  # not Linux
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers:
            root, version = CGROUP_ROOT, 2
        elif "memory" in controllers.split(","):
            root, version = CGROUP_ROOT / "memory", 1
        else:
            continue
        own = Path(name.lstrip("/"))
        for level in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such level here, or its limit is "max"
                yield _cgroup_reading(root / level, version)


def read_memory(device: torch.device) -> Readings:
    memory = psutil.virtual_memory()
    limits = [Readings(memory.total, memory.available), *_cgroup_limits()]
    total = min(limit.ram_total for limit in limits)
    available = min(limit.ram_available for limit in limits)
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


def budget(device: torch.device, capped: bool = True) -> Budget:
    """What is free now, for work that the weight cache does not hold."""
    return Budget.of(read_memory(device), cap=settings.memory_cap() if capped else None)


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
        with contextlib.suppress(RuntimeError):  # a crashed device must not hide the error that names the cause
            torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
    trim()


def trim() -> None:
    """malloc keeps freed blocks of up to 32 MB, which add up when weights are allocated between them."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # glibc only
            ctypes.CDLL(None).malloc_trim(0)
