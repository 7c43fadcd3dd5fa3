"""The one paste-back: an edit goes through its mask into the picture that it was made from."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from ...errors import KilnError
from ..size import Size
from .cutouts import CutOut
from .drift import correction_for
from .references import STRIP_ROWS, to_bytes, to_floats
from .sizes import MULTIPLE

FEATHER_PIXELS = 16_000_000  # distances take 40 bytes a pixel, so in a larger cut-out they are found on a coarser grid
UNSAMPLED = 1 / 6  # where a mask is fainter than this, none of the six steps runs, and only the VAE changes the picture


@dataclass(frozen=True)
class Seam:
    """How an edit meets the pixels around it."""

    feather: int = 0
    match_colour: bool = False
    # Whether a grey mask cross-fades. Not if the Sampler had the mask: it made a weaker change there already.
    blend: bool = True

    def check(self, cut: CutOut) -> None:
        if self.feather < 0:
            raise KilnError(f"feather is {self.feather}. Choose 0 or more pixels.")
        if self.match_colour and cut.mask.all():
            raise KilnError("match_colour needs some unmasked pixels in the cut-out. Raise the margin, or turn it off.")


def paste(picture: torch.Tensor, edit: torch.Tensor, cut: CutOut, seam: Seam) -> None:
    """Changes `picture`, the cut-out's own pixels, in place. Where the mask is 0, and in alpha, it keeps its values.

    Both are [height, width, channels] on the CPU, as uint8 or as floats from 0 to 1. `edit` may be at any scale.
    """
    seam.check(cut)
    picture = picture[..., :3]
    edit = at_size(edit[..., :3], cut.box.size)
    weight = cut.mask if seam.blend else (cut.mask / UNSAMPLED).clamp_(max=1)
    if seam.feather:
        weight = weight * _fade(cut, seam.feather)
    correct = correction_for(edit, picture, cut.mask == 0) if seam.match_colour else None
    for top in range(0, len(picture), STRIP_ROWS):
        rows = slice(top, top + STRIP_ROWS)
        share = weight[rows, :, None]
        new = to_floats(edit[rows])
        mixed = torch.lerp(to_floats(picture[rows]), correct(new) if correct else new, share)
        mixed = to_bytes(mixed) if picture.dtype == torch.uint8 else mixed.to(picture.dtype)
        picture[rows] = torch.where(share > 0, mixed, picture[rows])


def at_size(edit: torch.Tensor, size: Size) -> torch.Tensor:
    """An edit at the size of what it replaces."""
    own = Size.of_pixels(edit)
    if own == size:
        return edit
    # On a canvas of another shape the model composes afresh, and nothing would line up with the source. Each side of
    # the edit may have been rounded to whole tokens.
    skew = abs(own.width * size.height - own.height * size.width)
    if skew > MULTIPLE / 2 * sum(size):
        raise KilnError(
            f"The edited picture is {own}, another shape than the {size} that it replaces. "
            "Set the Sampler's width and height to 0, with that as Picture 1."
        )
    planes = F.interpolate(to_floats(edit).permute(2, 0, 1)[None], size.shape, mode="bicubic", antialias=True)
    return planes[0].permute(1, 2, 0).clamp(0, 1)


def _fade(cut: CutOut, feather: int) -> torch.Tensor:
    """From 0 at the mask's edge to 1 at `feather` pixels inside it. The picture's border is no edge."""
    from scipy import ndimage

    box = cut.box
    step = math.ceil(math.sqrt(box.size.area / FEATHER_PIXELS))
    # One more pixel all round, since a margin of 0 leaves the mask's edge just outside the cut-out.
    outer = box.padded(1, cut.frame)
    top = box.top - outer.top
    left = box.left - outer.left
    sampled = cut.mask.numpy()[::step, ::step] > 0
    inside = np.pad(sampled, ((top, outer.bottom - box.bottom), (left, outer.right - box.right)))
    if inside.all():
        return torch.ones(())
    depth = torch.from_numpy(ndimage.distance_transform_edt(inside)).float() * step
    # A patch too narrow for the feather fades faster, so that its middle still shows the whole edit.
    labels, count = ndimage.label(inside)
    patches = torch.from_numpy(labels).long()
    deepest = torch.ones(count + 1).scatter_reduce(0, patches.flatten(), depth.flatten(), "amax")
    ramp = (depth / deepest.clamp(max=feather + 1)[patches]).clamp(max=1)
    smooth = ramp * ramp * (3 - 2 * ramp)
    rows = torch.arange(box.size.height) // step + top
    columns = torch.arange(box.size.width) // step + left
    return smooth[rows][:, columns]


def as_colour(image: torch.Tensor) -> torch.Tensor:
    """ComfyUI's IMAGE as [batch, height, width, 3 or 4] on the CPU."""
    if image.ndim == 3:  # some nodes send grey pictures without a channel axis
        image = image[..., None]
    if image.ndim != 4 or image.shape[-1] not in (1, 3, 4) or not image.numel() or not image.is_floating_point():
        raise KilnError(
            f"Expected a grey, RGB or RGBA picture as floats [batch, height, width, channels], "
            f"but got {image.dtype} {list(image.shape)}. Check the node that made it."
        )
    image = image.cpu()
    return image.expand(-1, -1, -1, 3) if image.shape[-1] == 1 else image


def checked_edits(image: torch.Tensor) -> torch.Tensor:
    """An IMAGE that is to be pasted."""
    image = as_colour(image)
    if not image.isfinite().all():
        raise KilnError("The edited picture holds NaN or infinite values. Check the node that made it.")
    return image


def stitch(source: torch.Tensor, cuts: list[CutOut], edits: list[torch.Tensor], seam: Seam) -> torch.Tensor:
    """The IMAGE `source` with an edit in each cut-out. Batches of edits give a batch."""
    edits = [checked_edits(batch) for batch in edits]
    counts = sorted({len(batch) for batch in edits})
    if len(counts) > 1:
        raise KilnError(f"The cut-outs have batches of {counts[0]} and {counts[-1]} edits. Use one batch_size for all.")
    stitched = source.repeat(counts[0], 1, 1, 1)
    for cut, batch in zip(cuts, edits, strict=True):
        for picture, edit in zip(stitched, batch, strict=True):
            paste(picture[cut.box.index], edit, cut, seam)
    return stitched
