"""The parts of a picture that a masked edit shows the model: one for each group of masked spots."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch

from ...errors import KilnError
from ..size import Size
from .references import to_floats
from .sizes import MULTIPLE

# Well inside the canvas limit, so that a stroke-shaped mask still shows the model what lies beside it.
THINNEST_CUT = 4
MAX_CUT_OUTS = 16  # each costs a whole picture's time, so more spots than this share them
CELL = 16  # spots are grouped on a grid of this many pixels
DISC_RECTANGLES = 9  # whose union stands for a disc, to a tenth of its radius


@dataclass(frozen=True)
class Box:
    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def whole(cls, size: Size) -> "Box":
        return cls(0, 0, size.width, size.height)

    @property
    def size(self) -> Size:
        return Size(self.right - self.left, self.bottom - self.top)

    @property
    def index(self) -> tuple[slice, slice]:
        """Its rows and columns."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def overlaps(self, other: "Box") -> bool:
        across = self.left < other.right and other.left < self.right
        down = self.top < other.bottom and other.top < self.bottom
        return across and down

    def joined(self, other: "Box") -> "Box":
        return Box(
            min(self.left, other.left),
            min(self.top, other.top),
            max(self.right, other.right),
            max(self.bottom, other.bottom),
        )

    def padded(self, pixels: int, frame: Size) -> "Box":
        """With that many more pixels on each side, as far as the frame goes."""
        return Box(
            max(0, self.left - pixels),
            max(0, self.top - pixels),
            min(frame.width, self.right + pixels),
            min(frame.height, self.bottom + pixels),
        )

    def __str__(self) -> str:
        return f"{self.size} from x={self.left}, y={self.top}"


@dataclass(frozen=True, eq=False)
class CutOut:
    box: Box
    mask: torch.Tensor  # the box's part of it, [height, width] float32
    frame: Size  # of the whole picture

    @classmethod
    def whole(cls, mask: torch.Tensor) -> "CutOut":
        frame = Size.of(mask)
        return cls(Box.whole(frame), mask, frame)


def cut_outs(
    mask: torch.Tensor, margin: int, grow: int = 0, whole_frame: bool = False, separate: bool = True
) -> list[CutOut]:
    """For a mask of [height, width] floats or uint8 on the CPU, in which 0 is unmasked. No two overlap."""
    for name, pixels in (("margin", margin), ("grow", grow)):
        if pixels < 0:
            raise KilnError(f"{name} is {pixels}. Choose 0 or more pixels.")
    frame = Size.of(mask)
    most = MAX_CUT_OUTS if separate else 1
    boxes = [Box.whole(frame)] if whole_frame else boxes_around(mask, margin + grow, most)
    return [CutOut(box, _grown(to_floats(mask[box.index]), grow), frame) for box in boxes]


def boxes_around(mask: torch.Tensor, margin: int, most: int = MAX_CUT_OUTS) -> list[Box]:
    """Boxes that a canvas can follow, which hold all that is masked with `margin` pixels around it."""
    frame = Size.of(mask)
    spots = _spots(mask.numpy(), margin, most)
    while True:
        boxes = [_editable(spot.padded(margin, frame), frame) for spot in spots]
        pairs = itertools.combinations(range(len(boxes)), 2)
        overlapping = [(first, second) for first, second in pairs if boxes[first].overlaps(boxes[second])]
        if not overlapping:
            return boxes
        first, second = overlapping[0]
        spots[first] = spots[first].joined(spots.pop(second))


def _spots(mask: np.ndarray, margin: int, most: int) -> list[Box]:
    """The bounds of each group of masked pixels that lie within two margins of each other."""
    from scipy import ndimage

    bands = np.stack([mask[top : top + CELL].max(axis=0) for top in range(0, len(mask), CELL)])
    used = np.maximum.reduceat(bands, np.arange(0, mask.shape[1], CELL), axis=1) > 0
    reach = max(1, margin // CELL)
    while True:
        groups, count = ndimage.label(ndimage.maximum_filter(used, size=2 * reach + 1))
        if count <= most:
            break
        reach += max(1, reach // 4)
    return [_bounds(mask, rows, columns) for rows, columns in ndimage.find_objects(groups * used)]


def _bounds(mask: np.ndarray, cell_rows: slice, cell_columns: slice) -> Box:
    """Of what is masked in those cells, to the pixel."""
    top = cell_rows.start * CELL
    left = cell_columns.start * CELL
    part = mask[top : cell_rows.stop * CELL, left : cell_columns.stop * CELL]
    rows = np.flatnonzero(part.max(axis=1)).tolist()
    columns = np.flatnonzero(part.max(axis=0)).tolist()
    return Box(left + columns[0], top + rows[0], left + columns[-1] + 1, top + rows[-1] + 1)


def _editable(box: Box, frame: Size) -> Box:
    """Widened, if it is too small or too thin to edit."""
    shortest = max(MULTIPLE, math.ceil(max(box.size) / THINNEST_CUT))
    left, right = _widened(box.left, box.right, shortest, frame.width)
    top, bottom = _widened(box.top, box.bottom, shortest, frame.height)
    return Box(left, top, right, bottom)


def _widened(start: int, stop: int, shortest: int, limit: int) -> tuple[int, int]:
    length = min(max(shortest, stop - start), limit)
    centred = (start + stop - length) // 2
    start = min(max(0, centred), limit - length)
    return start, start + length


def _grown(mask: torch.Tensor, pixels: int) -> torch.Tensor:
    """With its edge, hard or soft, moved outwards. Rectangles cost the same at any size, and a true disc does not."""
    if not pixels:
        return mask
    from scipy import ndimage

    values = mask.numpy()
    grown = values.copy()
    for angle in np.linspace(0, math.pi / 2, DISC_RECTANGLES):
        half_height = round(pixels * math.sin(angle))
        half_width = round(pixels * math.cos(angle))
        np.maximum(grown, ndimage.maximum_filter(values, (2 * half_height + 1, 2 * half_width + 1)), out=grown)
    return torch.from_numpy(grown)
