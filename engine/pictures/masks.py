"""Masks, which are 1 where a picture may change."""

import torch
import torch.nn.functional as F

from ...errors import KilnError
from ..size import Size
from .sizes import same_shape

FAINTEST = 3.5 / 255  # editors and compression leave such values where a mask is meant to be empty
FAINTEST_LEVEL = round(255 * FAINTEST)
UNPAINTED = Size(64, 64)  # of the blank mask that ComfyUI gives for a picture with none


def checked_masks(mask: object, name: str) -> torch.Tensor:
    """ComfyUI's MASK as [count, height, width] float32 on the CPU. It must mask something."""
    if not isinstance(mask, torch.Tensor) or mask.ndim < 2 or not mask.numel():
        raise KilnError(f"{name} is not a MASK. Check the node that made it.")
    if not mask.isfinite().all():
        raise KilnError(f"{name} holds NaN or infinite values. Check the node that made it.")
    masks = mask.reshape(-1, *mask.shape[-2:]).cpu().float().clamp(0, 1)
    masks.masked_fill_(masks < FAINTEST, 0)
    if masks.any():
        return masks
    cause = f"{name} is empty, so nothing could change"
    if Size.of(masks) == UNPAINTED:
        cause += f" (a blank {UNPAINTED} mask that Load Image or Load Photo gives when none is painted)"
    raise KilnError(f"{cause}. Paint the area to change: right-click the picture, then Open in Mask Editor.")


def check_shape(masks: torch.Tensor, name: str, size: Size, picture: str) -> None:
    """Refuses masks that are not of the proportions of `size`. Their scale is free."""
    if not same_shape(Size.of(masks), size):
        raise KilnError(f"{name} is {Size.of(masks)} and {picture} is {size}. Resize the mask along with the picture.")


def resized(masks: torch.Tensor, size: Size) -> torch.Tensor:
    """Each new pixel is the mean of those that it covers, so the masked area does not spread."""
    if Size.of(masks) == size:
        return masks
    return F.interpolate(masks[None], size.shape, mode="area")[0]
