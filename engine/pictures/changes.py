"""Finds where an edit by instruction changed its picture, for `keep_unchanged`."""

import dataclasses

import numpy as np
import torch
from PIL import Image

from ..size import Size
from .cutouts import boxes_around, cut_outs
from .drift import correction_for
from .references import resize, to_bytes, to_floats
from .stitching import Seam, at_size, paste

WORKING_SIDE = 1024  # the pictures are compared at this long side at most, and the lengths below are pixels there
BLUR = 1.2
SPREAD = 4  # the mask goes this far beyond the change, and fades over as much again
FAINT_CHANGE = 0.02  # beyond the noise. It counts where it touches a clear change
CLEAR_CHANGE = 0.05
LOUDEST_NOISE = 0.03


def keep_unchanged(picture: torch.Tensor, edit: torch.Tensor, grow: int, seam: Seam) -> torch.Tensor:
    """Pastes into `picture` what `edit` changed of it, and returns that mask as [height, width] uint8.

    Both are as `paste` takes them.
    """
    edit = at_size(edit[..., :3], Size.of_pixels(picture))
    mask = find_change(to_bytes(picture[..., :3]), to_bytes(edit))
    if not mask.any():
        return mask
    # A wide margin, for match_colour to measure on.
    for cut in cut_outs(mask, max(mask.shape) // 8, grow):
        # Where all has changed, no drift can be measured.
        own_seam = dataclasses.replace(seam, match_colour=False) if cut.mask.all() else seam
        paste(picture[cut.box.index], edit[cut.box.index], cut, own_seam)
        mask[cut.box.index] = to_bytes(cut.mask)
    return mask


def find_change(before: torch.Tensor, edit: torch.Tensor) -> torch.Tensor:
    """A soft mask, [height, width] uint8. Both pictures are [height, width, 3] uint8."""
    from scipy import ndimage

    size = Size.of_pixels(before)
    scale = min(1, WORKING_SIDE / max(size))
    working = Size(max(1, round(size.width * scale)), max(1, round(size.height * scale)))
    old = to_floats(resize(before, working))
    new = to_floats(resize(edit, working))
    # Blurred, since the VAE redraws the finest detail everywhere.
    old, new = (torch.from_numpy(ndimage.gaussian_filter(each.numpy(), (BLUR, BLUR, 0))) for each in (old, new))
    corrected = correction_for(new, old)(new)
    if (corrected - new).abs().amax(-1).mean() <= CLEAR_CHANGE:  # a larger shift of all colours was asked for
        new = corrected
    difference = np.maximum(_beyond(new.numpy(), old.numpy()), _beyond(old.numpy(), new.numpy()))
    difference = ndimage.gaussian_filter(difference, BLUR)
    noise = min(2 * float(np.median(difference)), LOUDEST_NOISE)
    changed = ndimage.binary_propagation(difference > noise + CLEAR_CHANGE, mask=difference > noise + FAINT_CHANGE)
    if not changed.any():
        return torch.zeros(size.shape, dtype=torch.uint8)
    distance = ndimage.distance_transform_edt(~changed)
    mask = np.clip(2 - distance / SPREAD, 0, 1)
    small = Image.fromarray((mask * 255).round().astype(np.uint8))
    return torch.from_numpy(np.array(small.resize(size, Image.Resampling.BILINEAR)))


def _beyond(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """How far each pixel of `one` lies outside the colours near it in `other`. The model moves edges by a pixel."""
    from scipy import ndimage

    highest = ndimage.maximum_filter(other, size=(3, 3, 1))
    lowest = ndimage.minimum_filter(other, size=(3, 3, 1))
    return np.abs(one - one.clip(lowest, highest)).max(axis=-1)


def describe_change(mask: torch.Tensor) -> str:
    """For the user, who cannot always be shown the mask."""
    if not mask.any():
        return "keep_unchanged found no change, so the picture is the source. For a faint change, turn it off."
    share = int(mask.count_nonzero()) / mask.numel()
    (box,) = boxes_around(mask, 0, most=1)
    return f"keep_unchanged took {share:.1%} of the pixels from the edit, within {box}."
