"""Reading tensors at the disk's speed: in parallel, past the page cache, with no mapping of the file.

On unified memory a mapped file and its device copy need twice the size, and page cache left behind makes device
allocations fail. So each thread reads through one small aligned buffer, with O_DIRECT where the file system has it.
"""

import contextlib
import ctypes
import errno
import io
import mmap
import os
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from ...engine.devices import selected
from ...engine.weights import Tensors
from ...errors import WeightsError
from .header import Entry, File, Packed, Piece

THREADS = min(12, 2 * (os.cpu_count() or 1))
CHUNK = 4 * 2**20
ALIGN = 4096
SERIAL = 32768  # torch copies this many values on the calling thread
BUFFER_BYTES = THREADS * (CHUNK + 2 * ALIGN)

_pool = ThreadPoolExecutor(THREADS, thread_name_prefix="h3-kiln-read")
_local = threading.local()


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    if device.type != "cpu" or nbytes < 2**20 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device=device)
    # Pages of its own go back to the system when the tensor goes, which malloc does not promise.
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def read(
    entries: Mapping[str, Entry],
    device: torch.device,
    dtypes: torch.dtype | Mapping[str, torch.dtype] | None = None,
) -> Tensors:
    """Read the entries onto the device, converted on the way. An entry with no dtype given keeps the stored one."""
    wanted = dict.fromkeys(entries, dtypes) if isinstance(dtypes, torch.dtype) else dtypes or {}
    tensors = {name: allocate(e.shape, wanted.get(name, e.dtype), device) for name, e in entries.items()}
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    jobs = []
    packed: dict[Packed, list[tuple[torch.Tensor, int]]] = {}
    for name, entry in entries.items():
        flat, at = tensors[name].view(-1), 0
        for piece in entry.pieces:
            if piece.packed:
                packed.setdefault(piece.packed, []).append((flat[at : at + piece.count], piece.offset // 2))
                at += piece.count
                continue
            step = CHUNK // piece.dtype.itemsize
            for first in range(0, piece.count, step):
                count = min(step, piece.count - first)
                part = Piece(piece.file, piece.offset + first * piece.dtype.itemsize, count, piece.dtype)
                # In a list that the thread empties: the pool must not keep a tensor alive after we return.
                jobs.append(_pool.submit(_copy, part, [flat[at : at + count]], stream))
                at += count
    wait(jobs)
    for job in jobs:
        job.result()
    for source, targets in packed.items():
        values = source.decode(read(source.stored, device)).view(-1)
        for target, start in targets:
            target.copy_(values[start : start + len(target)])
        del values
    return tensors


def _buffer(pinned: bool) -> torch.Tensor:
    if getattr(_local, "pinned", None) not in (pinned, True):
        spare = torch.empty(CHUNK + 3 * ALIGN, dtype=torch.uint8, pin_memory=pinned)
        _local.buffer, _local.pinned = spare[-spare.data_ptr() % ALIGN :], pinned
    return _local.buffer


_device_copy = threading.Lock()


@torch.inference_mode()
def _copy(piece: Piece, slot: list[torch.Tensor], stream: "torch.cuda.Stream | None") -> None:
    target = slot.pop()
    nbytes, lead = piece.count * piece.dtype.itemsize, piece.offset % ALIGN
    with selected(target.device):  # or pinning would make a context on the first GPU
        buffer = _buffer(stream is not None)
    _fill(piece.file, piece.offset - lead, memoryview(buffer.numpy()), lead + nbytes)  # type: ignore[arg-type]
    # No large CPU operation may run here. It would leave an OpenMP team under each of our threads, and with more
    # of those than cores, OpenMP sleeps between operations, which slows all of torch in this process.
    if target.dtype == piece.dtype and target.device.type == "cpu":
        ctypes.memmove(target.data_ptr(), buffer.data_ptr() + lead, nbytes)
        return
    if lead % piece.dtype.itemsize:
        ctypes.memmove(buffer.data_ptr(), buffer.data_ptr() + lead, nbytes)
        lead = 0
    source = buffer[lead : lead + nbytes].view(piece.dtype)
    if target.device.type == "cpu":
        _convert(source, target)
        return
    if target.dtype != piece.dtype:
        source = _convert(source, torch.empty(piece.count, dtype=target.dtype))
    with _device_copy if stream is None else torch.cuda.stream(stream):  # MPS is not safe across threads
        target.copy_(source)


def _convert(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    for part, values in zip(target.split(SERIAL), source.split(SERIAL), strict=True):
        part.copy_(values)
    return target


def _fill(file: File, start: int, view: memoryview, needed: int) -> None:
    try:
        try:
            _fill_from(file, start, view, needed, getattr(os, "O_DIRECT", 0))
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EFAULT):
                raise
            _fill_from(file, start, view, needed, 0)  # this file system has no direct reads
    except OSError as error:
        raise WeightsError(f"{file.path} could not be read ({error.strerror}). Check the file and its disk.") from error


def _fill_from(file: File, start: int, view: memoryview, needed: int, direct: int) -> None:
    with io.FileIO(file.path, opener=lambda path, flags: os.open(path, flags | direct)) as source:
        advise = not direct and hasattr(os, "posix_fadvise")
        if advise:
            os.posix_fadvise(source.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # read-ahead would stay cached
        source.seek(start)
        done, rounded = 0, -(-needed // ALIGN) * ALIGN
        while done < needed:
            got = source.readinto(view[done:rounded])
            if not got:
                break
            done += got
        if advise:
            os.posix_fadvise(source.fileno(), start, rounded, os.POSIX_FADV_DONTNEED)
    if done < needed or File.at(file.path) != file:
        raise WeightsError(f"{file.path} changed after it was opened. Let it finish copying, then run again.")
