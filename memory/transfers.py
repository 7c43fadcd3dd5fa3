"""Moving weights to a CUDA GPU beside the computation: streams and pinned memory."""

import contextlib
import functools
import weakref
from collections.abc import Iterator

import torch

from ..engine.progress import log
from ..loaders.safetensors.reader import allocate


@functools.cache
def copy_stream(device: torch.device) -> "torch.cuda.Stream":
    """Always the same one, since torch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def on_default_stream(device: torch.device) -> Iterator[None]:
    """For code that calls other libraries. Some, such as bitsandbytes' quantiser, ignore torch's current stream."""
    if device.type != "cuda":
        yield
        return
    default = torch.cuda.default_stream(device)
    with torch.cuda.stream(default):
        yield
    default.synchronize()


def _unpin(storage: torch.UntypedStorage) -> None:
    torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())


def to_ram(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in pinned RAM, from which a GPU reads at the bus's speed. Keep this object for as long as its data.

    torch's own pinned allocator rounds sizes up to a power of two and keeps what is freed, which no budget would see.
    """
    if not tensor.is_cuda or tensor.nbytes < 2**20:
        return tensor.cpu()
    copy = allocate(tuple(tensor.shape), tensor.dtype, torch.device("cpu"))
    error = int(torch.cuda.cudart().cudaHostRegister(copy.data_ptr(), copy.nbytes, 0))
    if error:
        log.info("H3 Kiln: RAM cannot be pinned (CUDA error %d), so streaming is slower.", error)
        with contextlib.suppress(RuntimeError):  # CUDA reports the error once more, at the next launch
            tensor.new_ones(1)
    else:
        weakref.finalize(copy, _unpin, copy.untyped_storage()).atexit = False  # type: ignore[misc]
    return copy.copy_(tensor)
