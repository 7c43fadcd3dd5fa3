"""Running on a device: selecting it, pacing it, and recognising its failures."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ..errors import KilnError, NotFiniteError
from .progress import Progress


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def find_device(name: str | torch.device | None) -> torch.device:
    """The named device, checked, or the best that there is."""
    name = name or _best_device()
    try:
        if torch.device(name).type not in ("cuda", "mps", "cpu"):
            raise RuntimeError("it is not supported")
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise KilnError(f"The device {name!r} cannot be used ({reason}). Choose cuda, cuda:N, mps or cpu.") from error


def selected(device: torch.device) -> contextlib.AbstractContextManager:
    """Makes a GPU the current one. Extensions such as comfy-kitchen launch there, wherever their tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def _torch_attention() -> Iterator[None]:
    """Gives this thread torch's own attention function, which some node packs replace. Other threads keep theirs."""
    theirs = F.scaled_dot_product_attention
    own = torch._C._nn.scaled_dot_product_attention
    thread = threading.get_ident()

    def by_thread(*args: Any, **kwargs: Any) -> torch.Tensor:
        attend = own if threading.get_ident() == thread else theirs
        return attend(*args, **kwargs)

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
    """Whether an allocation failed. Only torch's allocator has a class for that; the others say so in words."""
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
        """Ends a block: waits for the one before it, and runs the actions that waited for that one."""
        if self._device.type != "cuda":
            self.finish()
            return
        before = self._event
        self._event = torch.cuda.current_stream(self._device).record_event()
        if before is not None:
            before.synchronize()
        ready = self._waiting
        self._waiting = self._next
        self._next = []
        for action in ready:
            action()

    def finish(self) -> None:
        """Waits for the device, and runs all the actions that are left."""
        synchronize(self._device)
        ready = self._waiting + self._next
        self._waiting = []
        self._next = []
        for action in ready:
            action()


class Ticker:
    """Counts a stage's blocks or tiles. At each it paces the device and reports, which lets a Cancel through."""

    def __init__(self, stage: str, total: int, device: torch.device, progress: Progress) -> None:
        self.pacer = Pacer(device)
        self._stage = stage
        self._total = total
        self._progress = progress
        self._done = 0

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
