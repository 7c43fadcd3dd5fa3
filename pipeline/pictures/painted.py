"""What was painted on a photo in ComfyUI's mask editor, which saves an 8-bit copy with the mask as its alpha."""

from dataclasses import dataclass

import numpy as np
import torch

from ...engine.size import Size
from ...errors import KilnError
from .colour import eight_bits
from .images import upright
from .photo import Photo

COMPARED_SIDE = 64  # points along each side at which the copy is compared with the photo
# By how many levels they may differ on average. The browser converts colours in its own way, or not at all.
LIKENESS = 40


@dataclass(frozen=True, eq=False)
class Painting:
    """The editor's files, for a photo that keeps its own depth, profile and alpha."""

    photo: Photo
    copy: Photo  # with the mask, and without the strokes of the colour brush
    name: str  # of the photo

    def _orientation(self) -> int:
        """What turns the copy upright. Some versions of ComfyUI show the editor a photo as its file stores it."""
        stored = self.photo.metadata.orientation if self.photo.metadata else 1
        expected = _sample(self.photo.pixels, self.photo)
        distances = {}
        for orientation in (1, stored):
            turned = upright(self.copy.pixels, orientation)
            if turned.shape[:2] == self.photo.size.shape:
                distances[orientation] = np.abs(_sample(turned, self.copy) - expected).mean()
        if not distances or min(distances.values()) > LIKENESS:
            raise KilnError(
                f"The mask was painted on another picture than {self.name}. Choose the photo again and paint on it, or "
                "empty original to use the editor's 8-bit copy."
            )
        return min(distances, key=distances.__getitem__)

    def mask(self) -> torch.Tensor:
        """[height, width] uint8. The editor begins with the photo's transparency as its mask, which is left out."""
        if self.copy.alpha is None:
            return torch.zeros(self.photo.size.shape, dtype=torch.uint8)
        left = upright(eight_bits(self.copy.alpha), self._orientation())
        if self.photo.alpha is None:
            return torch.from_numpy(255 - left)
        own = eight_bits(self.photo.alpha)
        # A stroke leaves a share of the alpha beneath it. One level less is the browser's rounding.
        taken = np.where(own > left.astype(np.uint16) + 1, own - left, 0).astype(np.uint16)
        return torch.from_numpy((taken * 255 // own.clip(min=1)).astype(np.uint8))

    def draw(self, pixels: np.ndarray, strokes: Photo) -> None:
        """Lays the colour brush's layer over `pixels`, the photo in sRGB."""
        if strokes.alpha is None or strokes.size != self.copy.size:
            return
        layer = upright(strokes.in_eight_bits().pixels, self._orientation())
        drawn = layer[..., -1] > 0
        share = layer[drawn][:, -1:] / 255
        pixels[drawn] = (layer[drawn][:, :-1] * share + pixels[drawn] * (1 - share)).round()


def _sample(pixels: np.ndarray, photo: Photo) -> np.ndarray:
    """A grid of `pixels`, which are in that photo's colours, in sRGB."""
    size = Size(pixels.shape[1], pixels.shape[0])
    grid = pixels[:: max(1, size.height // COMPARED_SIDE), :: max(1, size.width // COMPARED_SIDE)]
    return Photo(grid, photo.colours).srgb().astype(np.float32)
