"""Reading tensors at the disk's speed: in parallel, past the page cache, with no mapping of the file.

On unified memory a mapped file and its device copy need twice the size, and page cache left behind makes device
allocations fail. So each thread reads through one small aligned buffer, with O_DIRECT where the file system has it.
"""

import contextlib
import ctypes
import errno
import io
import math
import mmap
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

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

CPU = torch.device("cpu")

Dtypes = torch.dtype | Mapping[str, torch.dtype] | None  # for all entries, or by name. Others keep their stored one.

_pool = ThreadPoolExecutor(THREADS, thread_name_prefix="h3-kiln-read")
_local = threading.local()


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An empty tensor for weights."""
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    if device.type != "cpu" or nbytes < 2**20 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device=device)
    # Pages of its own go back to the system when the tensor goes, which malloc does not promise.
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def dtypes_of(entries: Mapping[str, Entry], dtypes: Dtypes) -> dict[str, torch.dtype]:
    """The type that each entry is read as."""
    if isinstance(dtypes, torch.dtype):
        return dict.fromkeys(entries, dtypes)
    chosen = dtypes or {}
    return {name: chosen.get(name, entry.dtype) for name, entry in entries.items()}


def read(entries: Mapping[str, Entry], device: torch.device, dtypes: Dtypes = None) -> Tensors:
    """Read the entries onto the device, converted on the way."""
    wanted = dtypes_of(entries, dtypes)
    tensors = {name: allocate(entry.shape, wanted[name], device) for name, entry in entries.items()}
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    jobs = []
    to_decode: dict[Packed, list[tuple[Piece, torch.Tensor]]] = {}
    for name, entry in entries.items():
        flat = tensors[name].view(-1)
        filled = 0
        for piece in _chunks(entry):
            target = flat[filled : filled + piece.count]
            filled += piece.count
            if piece.packed:
                to_decode.setdefault(piece.packed, []).append((piece, target))
            else:
                # In a list that the thread empties: the pool must not keep a tensor alive after we return.
                jobs.append(_pool.submit(_copy, piece, [target], stream))
    wait(jobs)
    for job in jobs:
        job.result()
    for packed, targets in to_decode.items():
        values = packed.decode(read(packed.stored, device)).view(-1)
        for piece, target in targets:
            first = piece.offset // piece.dtype.itemsize
            target.copy_(values[first : first + piece.count])
        del values
    return tensors


def read_one(entry: Entry, device: torch.device = CPU, dtype: torch.dtype | None = None) -> torch.Tensor:
    return read({"only": entry}, device, dtype)["only"]


def _chunks(entry: Entry) -> Iterator[Piece]:
    """The entry's pieces, cut to fit a thread's buffer. Those that must be decoded stay whole."""
    for piece in entry.pieces:
        if piece.packed:
            yield piece
            continue
        step = CHUNK // piece.dtype.itemsize
        for first in range(0, piece.count, step):
            offset = piece.offset + first * piece.dtype.itemsize
            yield replace(piece, offset=offset, count=min(step, piece.count - first))


def _buffer(pinned: bool) -> torch.Tensor:
    """This thread's aligned buffer. A pinned one serves the CPU too."""
    if not hasattr(_local, "buffer") or (pinned and not _local.pinned):
        spare = torch.empty(CHUNK + 3 * ALIGN, dtype=torch.uint8, pin_memory=pinned)
        _local.buffer = spare[-spare.data_ptr() % ALIGN :]
        _local.pinned = pinned
    return _local.buffer


_device_copy = threading.Lock()


@torch.inference_mode()
def _copy(piece: Piece, slot: list[torch.Tensor], stream: "torch.cuda.Stream | None") -> None:
    """Read one chunk into the tensor that `slot` holds."""
    target = slot.pop()
    nbytes = piece.nbytes
    lead = piece.offset % ALIGN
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
    """Read `needed` bytes from an aligned `start`."""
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
        rounded = math.ceil(needed / ALIGN) * ALIGN
        done = 0
        while done < needed:
            got = source.readinto(view[done:rounded])
            if not got:
                break
            done += got
        if advise:
            os.posix_fadvise(source.fileno(), start, rounded, os.POSIX_FADV_DONTNEED)
    if done < needed or File.at(file.path) != file:
        raise WeightsError(f"{file.path} changed after it was opened. Let it finish copying, then run again.")
