"""Masked edits: cut out a mask's surroundings, and paste the edited cut-out back.

Pictures are [B, H, W, C] in 0..1. Masks are [H, W] or [1, H, W], with 1 where the picture may change.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ...errors import KilnError
from ..size import Size
from .sizes import MULTIPLE, same_shape

# Well inside the canvas limit, so that a stroke-shaped mask still shows the model what lies beside it.
THINNEST_CUT = 4
# A colour gain is trusted only where the surroundings vary by clearly more than this; flat ones give just an offset.
FLAT_VARIANCE = 0.002
FAINTEST = 3.5 / 255  # editors and compression leave such values where a mask is meant to be empty
UNPAINTED = Size(64, 64)  # of the blank mask that ComfyUI gives for a picture with none


def cleaned(mask: torch.Tensor) -> torch.Tensor:
    return mask.clamp(0, 1).masked_fill_(mask < FAINTEST, 0)


def checked_masks(mask: object, name: str) -> torch.Tensor:
    """ComfyUI's MASK as [count, height, width] float32 on the CPU. It must mask something."""
    if not isinstance(mask, torch.Tensor) or mask.ndim < 2 or not mask.numel():
        raise KilnError(f"{name} is not a MASK. Check the node that made it.")
    if not mask.isfinite().all():
        raise KilnError(f"{name} holds NaN or infinite values. Check the node that made it.")
    masks = cleaned(mask.reshape(-1, *mask.shape[-2:]).cpu().float())
    if masks.any():
        return masks
    cause = f"{name} is empty, so nothing could change"
    if Size.of(masks) == UNPAINTED:
        cause += f" (a blank {UNPAINTED} mask that Load Image or Load Photo gives when none is painted)"
    raise KilnError(f"{cause}. Paint the area to change: right-click the picture, then Open in Mask Editor.")


def check_shape(masks: torch.Tensor, name: str, size: Size, picture: str) -> None:
    """Refuses masks that are not of the proportions of `size`. Their scale is free."""
    if not same_shape(Size.of(masks), size):
        raise KilnError(f"{name} is {Size.of(masks)} but {picture} is {size}. Resize the mask along with the picture.")


def resized(masks: torch.Tensor, size: Size) -> torch.Tensor:
    """Each new pixel is the mean of those that it covers, so the masked area does not spread."""
    if Size.of(masks) == size:
        return masks
    return F.interpolate(masks[None], size.shape, mode="area")[0]


@dataclass(frozen=True)
class Crop:
    """Where a cut-out came from."""

    source: torch.Tensor  # [1, H, W, 3 or 4]
    mask: torch.Tensor  # [H, W], float32, on the CPU
    rows: slice
    columns: slice

    @property
    def image(self) -> torch.Tensor:
        return self.source[:, self.rows, self.columns]

    @property
    def size(self) -> tuple[int, int]:
        return self.columns.stop - self.columns.start, self.rows.stop - self.rows.start


def crop(image: torch.Tensor, mask: torch.Tensor, margin: int, whole_frame: bool = False) -> Crop:
    """The mask's bounding box with `margin` pixels around it, widened if too small or too thin to edit."""
    image = _coloured(image)
    count, height, width, _ = image.shape
    if count != 1:
        raise KilnError(f"A masked edit takes one picture, not {count}. Split the batch with Rebatch Images, size 1.")
    if margin < 0:
        raise KilnError(f"margin is {margin}. Choose 0 or more pixels.")
    mask = _checked_mask(mask, width, height)
    if whole_frame:
        return Crop(image, mask, slice(0, height), slice(0, width))
    rows, columns = _extent(mask.any(1), margin), _extent(mask.any(0), margin)
    longest = max(rows.stop - rows.start, columns.stop - columns.start)
    shortest = max(MULTIPLE, math.ceil(longest / THINNEST_CUT))
    return Crop(image, mask, _widened(rows, shortest, height), _widened(columns, shortest, width))


def stitch(image: torch.Tensor, crop: Crop, feather: int = 0, match_colour: bool = False) -> torch.Tensor:
    """The source once for each edited cut-out in `image`. Where the mask is 0, and in alpha, it keeps its values."""
    if feather < 0:
        raise KilnError(f"feather is {feather}. Choose 0 or more pixels.")
    edits = _coloured(image)[..., :3]
    _check_proportions(edits, crop)
    weight = _weight(crop, feather)[..., None]
    before = crop.image[0, ..., :3].cpu()
    stitched = crop.source.repeat(len(edits), 1, 1, 1)
    for edit, output in zip(edits, stitched, strict=True):
        if not edit.isfinite().all():
            raise KilnError("The edited picture holds NaN or infinite values. Check the node that made it.")
        edit = _resized(edit.cpu().float(), *crop.size)
        if match_colour:
            edit = _matched(edit, before.float(), crop.mask[crop.rows, crop.columns] == 0)
        blend = torch.lerp(before.float(), edit, weight).to(before.dtype)
        output[crop.rows, crop.columns, :3] = torch.where(weight > 0, blend, before)
    return stitched


def _coloured(image: torch.Tensor) -> torch.Tensor:
    if image.ndim == 3:  # some nodes send grey pictures without a channel axis
        image = image[..., None]
    if image.ndim != 4 or image.shape[-1] not in (1, 3, 4) or not image.numel() or not image.is_floating_point():
        raise KilnError(
            f"Expected a grey, RGB or RGBA picture as floats [batch, height, width, channels], "
            f"but got {image.dtype} {list(image.shape)}. Check the node that made it."
        )
    return image.expand(-1, -1, -1, 3) if image.shape[-1] == 1 else image


def _checked_mask(mask: torch.Tensor, width: int, height: int) -> torch.Tensor:
    if mask.ndim < 2 or math.prod(mask.shape[:-2]) != 1:
        raise KilnError(f"A masked edit takes one mask, but got shape {list(mask.shape)}. Pick one or combine them.")
    mask = mask.reshape(mask.shape[-2:]).cpu().float()
    if not mask.isfinite().all():
        raise KilnError("The mask holds NaN or infinite values. Check the node that made it.")
    mask = cleaned(mask)
    if not mask.any():
        blank = mask.shape == (64, 64) != (height, width)
        cause = (
            "This is the blank 64x64 mask that Load Image gives when none is painted" if blank else "The mask is empty"
        )
        raise KilnError(f"{cause}. Paint the area to change: right-click Load Image, then Open in Mask Editor.")
    if mask.shape != (height, width):
        raise KilnError(
            f"The mask is {mask.shape[1]}x{mask.shape[0]} but the picture is {width}x{height}. "
            "Resize the mask along with the picture."
        )
    return mask


def _extent(used: torch.Tensor, margin: int) -> slice:
    places = used.nonzero()
    return slice(max(0, int(places[0]) - margin), min(len(used), int(places[-1]) + 1 + margin))


def _widened(span: slice, length: int, limit: int) -> slice:
    length = min(max(length, span.stop - span.start), limit)
    start = min(max(0, (span.start + span.stop - length) // 2), limit - length)
    return slice(start, start + length)


def _check_proportions(edits: torch.Tensor, crop: Crop) -> None:
    """On a canvas of another shape the model composes afresh, and nothing would line up with the source."""
    (width, height), (edit_height, edit_width) = crop.size, edits.shape[1:3]
    # Each side may have been rounded to a multiple, by half of one at most.
    if abs(edit_width * height - edit_height * width) > MULTIPLE / 2 * (width + height):
        raise KilnError(
            f"The edited picture is {edit_width}x{edit_height}, another shape than the {width}x{height} cut-out. "
            "Set the Sampler's width and height to 0, with the cut-out as Picture 1."
        )


def _resized(picture: torch.Tensor, width: int, height: int) -> torch.Tensor:
    if picture.shape[:2] == (height, width):
        return picture
    planes = F.interpolate(picture.permute(2, 0, 1)[None], (height, width), mode="bicubic", antialias=True)
    return planes[0].permute(1, 2, 0).clamp(0, 1)


def _weight(crop: Crop, feather: int) -> torch.Tensor:
    """The cut-out's mask, fading over `feather` pixels inwards from its edge. The picture's border is no edge."""
    mask = crop.mask[crop.rows, crop.columns]
    if not feather:
        return mask
    from scipy import ndimage

    # One more pixel all round, since a margin of 0 leaves the mask's edge just outside the cut-out.
    top, left = min(crop.rows.start, 1), min(crop.columns.start, 1)
    inside = (
        crop.mask[crop.rows.start - top : crop.rows.stop + 1, crop.columns.start - left : crop.columns.stop + 1] > 0
    )
    if inside.all():
        return mask
    depth = torch.from_numpy(ndimage.distance_transform_edt(inside.numpy())).float()
    # A patch too narrow for the feather fades faster, so that its middle still shows the whole edit.
    labels, count = ndimage.label(inside.numpy())
    patch = torch.from_numpy(labels).long()
    deepest = torch.ones(count + 1).scatter_reduce(0, patch.flatten(), depth.flatten(), "amax")
    ramp = (depth / deepest.clamp(max=feather + 1)[patch]).clamp(max=1)
    ramp = ramp[top : top + mask.shape[0], left : left + mask.shape[1]]
    return mask * ramp * ramp * (3 - 2 * ramp)


def _matched(edit: torch.Tensor, before: torch.Tensor, outside: torch.Tensor) -> torch.Tensor:
    """Undoes the drift in each channel, measured outside the mask: a colour change asked for inside it stays."""
    if not outside.any():
        raise KilnError("match_colour needs some unmasked pixels in the cut-out. Raise the margin, or turn it off.")
    drifted, true = edit[outside], before[outside]
    # The edit often spills past the mask. Leave out the pixels that changed least like the rest.
    change = drifted - true
    oddness = (change - change.median(0).values).abs().sum(1)
    usual = oddness <= oddness.kthvalue(math.ceil(0.7 * len(oddness))).values
    drifted_variance, drifted_mean = torch.var_mean(drifted[usual], 0, correction=0)
    true_variance, true_mean = torch.var_mean(true[usual], 0, correction=0)
    gain = ((true_variance + FLAT_VARIANCE) / (drifted_variance + FLAT_VARIANCE)).sqrt()
    return ((edit - drifted_mean) * gain + true_mean).clamp(0, 1)
