"""Areas and masks of a conditioning. Nodes state them for a flat latent of 8 px cells; ours has 16 px and frames."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...engine.size import Size
from ...errors import KilnError
from .conditioning import PIXELS_PER_LATENT

CELL = 8  # pixels to a unit of Set Area's
_FITTED = "h3_kiln_area"  # marks an entry, as some samplers pass theirs to the next run


def fit_areas(entries: Sequence[dict[str, Any]], latent: Size) -> None:
    """Restates each entry's area and mask for that latent, in place. The entries are the run's own copies."""
    for entry in entries:
        if entry.get(_FITTED) == latent:
            continue
        entry[_FITTED] = latent
        if entry.get("area") is not None:
            entry["area"] = _fitted(entry["area"], latent)
        if entry.get("mask") is not None:
            _fit_mask(entry, latent)


def _fitted(area: Sequence[Any], latent: Size) -> tuple[int, ...]:
    """As (frames, height, width, first frame, top, left), in latent pixels."""
    in_shares = area[0] == "percentage"
    numbers = area[1:] if in_shares else area
    half = len(numbers) // 2
    height, width = numbers[half - 2 : half]
    top, left = numbers[-2:]
    unit_high, unit_wide = latent.shape if in_shares else (CELL / PIXELS_PER_LATENT,) * 2
    rows = _span(top * unit_high, height * unit_high, latent.height)
    columns = _span(left * unit_wide, width * unit_wide, latent.width)
    if not rows or not columns:
        raise KilnError(
            f"An area of the conditioning lies outside the picture, which is {latent.times(PIXELS_PER_LATENT)}. "
            "Move it in Conditioning (Set Area)."
        )
    return 1, len(rows), len(columns), 0, rows.start, columns.start


def _span(start: float, length: float, limit: int) -> range:
    """Both ends are rounded alike, so areas that touch leave no gap."""
    first = round(start)
    return range(first, min(max(round(start + length), first + 1), limit))


def _fit_mask(entry: dict[str, Any], latent: Size) -> None:
    """ComfyUI would take a batch of masks for frames, and cannot find their bounds on a time axis."""
    mask = entry["mask"]
    mask = F.interpolate(mask.reshape(-1, 1, *mask.shape[-2:]).float(), latent.shape, mode="bilinear")
    entry["mask"] = mask
    if not entry.get("set_area_to_bounds"):
        return
    entry["set_area_to_bounds"] = False
    inside = torch.nonzero(mask.abs().amax(dim=(0, 1)))
    if len(inside):
        top, left = inside.amin(0).tolist()
        bottom, right = inside.amax(0).tolist()
        entry["area"] = 1, bottom - top + 1, right - left + 1, 0, top, left
