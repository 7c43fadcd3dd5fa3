"""What the work needs to know about a device that runs ahead of Python."""

from collections.abc import Callable

import torch

from ..errors import NotFiniteError


class Pacer:
    """Keeps Python one block ahead of a GPU, no more and no less.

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
