"""A denoiser that sees one tile of the latent at a time."""

import math
from dataclasses import dataclass

import torch

from ..size import Size
from .solvers import Denoise

OVERLAP = 4  # neighbours share at least one part in this many of a tile's side


@dataclass(frozen=True)
class Tiling:
    """Tiles of one size that cover a latent. Where the latent is the smaller, a tile is cut to it."""

    canvas: Size
    side: int  # in latent pixels; 0 is one tile

    @property
    def tile(self) -> Size:
        if not self.side:
            return self.canvas
        return Size(min(self.side, self.canvas.width), min(self.side, self.canvas.height))

    @property
    def windows(self) -> list[tuple[slice, slice]]:
        """Each tile's rows and columns."""
        across = _spans(self.canvas.width, self.tile.width)
        return [(rows, columns) for rows in _spans(self.canvas.height, self.tile.height) for columns in across]

    def __len__(self) -> int:
        return _count(self.canvas.width, self.tile.width) * _count(self.canvas.height, self.tile.height)


def tiled(denoise: Denoise, side: int) -> Denoise:
    """The same on tiles of that side. Their velocities are blended at each step, so neighbours never drift apart."""

    def denoise_tiles(x: torch.Tensor, sigma: float, next_sigma: float) -> torch.Tensor:
        tiling = Tiling(Size.of(x), side)
        if len(tiling) == 1:
            return denoise(x, sigma, next_sigma)
        weight = _ramp(tiling.tile.height, x.device)[:, None] * _ramp(tiling.tile.width, x.device)
        velocity = torch.zeros_like(x)
        total = x.new_zeros(x.shape[-2:])
        for rows, columns in tiling.windows:
            velocity[..., rows, columns].addcmul_(denoise(x[..., rows, columns], sigma, next_sigma), weight)
            total[rows, columns].add_(weight)
        return velocity.div_(total)

    return denoise_tiles


def _count(length: int, tile: int) -> int:
    stride = tile - tile // OVERLAP
    return 1 + math.ceil((length - tile) / stride)


def _spans(length: int, tile: int) -> list[slice]:
    """Evenly spread, from edge to edge."""
    count = _count(length, tile)
    starts = [(length - tile) * index // max(count - 1, 1) for index in range(count)]
    return [slice(start, start + tile) for start in starts]


def _ramp(tile: int, device: torch.device) -> torch.Tensor:
    """A tile's weight along one side. It falls to nearly 0 at the edges, where the model sees the least."""
    centres = torch.arange(tile, device=device) + 0.5
    from_edge = torch.minimum(centres, tile - centres)
    return (from_edge * OVERLAP / tile).clamp_(max=1)
