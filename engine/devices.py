"""Running on a device: selecting it, pacing it, and recognising its failures."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ..errors import KilnError, NotFiniteError
from .progress import Progress


def find_device(name: str | torch.device | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")
    try:
        if torch.device(name).type not in ("cuda", "mps", "cpu"):
            raise RuntimeError("it is not supported")
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise KilnError(f"The device {name!r} cannot be used ({reason}). Choose cuda, cuda:N, mps or cpu.") from error


def selected(device: torch.device) -> contextlib.AbstractContextManager:
    """Extensions such as comfy-kitchen launch on the thread's current GPU, wherever their tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def _torch_attention() -> Iterator[None]:
    """Some node packs replace torch's attention function. This thread gets torch's own, and other threads theirs."""
    theirs, own, thread = (
        F.scaled_dot_product_attention,
        torch._C._nn.scaled_dot_product_attention,
        threading.get_ident(),
    )

    def by_thread(*args: Any, **kwargs: Any) -> torch.Tensor:
        return (own if threading.get_ident() == thread else theirs)(*args, **kwargs)

    if theirs is not own:
        F.scaled_dot_product_attention = by_thread
    try:
        yield
    finally:
        if F.scaled_dot_product_attention is by_thread:
            F.scaled_dot_product_attention = theirs


@contextlib.contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """All of the pack's computation happens inside this."""
    with torch.inference_mode(), selected(device), _torch_attention():
        yield


def out_of_memory(error: BaseException) -> bool:
    """Only torch's allocator has an error class for it. The driver, cuBLAS, cuDNN and MPS say so in words."""
    words = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


class Pacer:
    """Keeps Python exactly one block ahead of a GPU.

    Left alone it would queue dozens of blocks, and Cancel would wait for them all. Waiting for the block before the
    one just queued never leaves the GPU idle.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event: torch.cuda.Event | None = None
        self._waiting: list[Callable[[], None]] = []
        self._next: list[Callable[[], None]] = []

    def then(self, action: Callable[[], None]) -> None:
        """Run `action` once all that is queued now has finished."""
        self._next.append(action)

    def mark(self) -> None:
        if self._device.type != "cuda":
            self.finish()
            return
        before, self._event = self._event, torch.cuda.current_stream(self._device).record_event()
        if before is not None:
            before.synchronize()
        ready, self._waiting, self._next = self._waiting, self._next, []
        for action in ready:
            action()

    def finish(self) -> None:
        synchronize(self._device)
        ready, self._waiting, self._next = self._waiting + self._next, [], []
        for action in ready:
            action()


class Ticker:
    """Counts a stage's blocks or tiles. At each it paces the device and reports, which lets a Cancel through."""

    def __init__(self, stage: str, total: int, device: torch.device, progress: Progress) -> None:
        self.pacer, self._stage, self._total, self._progress, self._done = Pacer(device), stage, total, progress, 0

    def __call__(self, count: int = 1) -> None:
        self._done += count
        self.pacer.mark()
        self._progress.update(self._stage, self._done, self._total)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def check_finite(tensor: torch.Tensor, stage: str) -> torch.Tensor:
    # The extremes carry any NaN or infinity, and need no mask as large as the tensor.
    if not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise NotFiniteError(
            f"The {stage} gave NaN or infinite values. Its weights may be damaged: download them again. If they are "
            "whole, try precision bf16 and kernels reference, without LoRAs."
        )
    return tensor
