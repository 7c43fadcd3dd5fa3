"""The size of a picture or a latent."""

from typing import NamedTuple, Self

import torch


class Size(NamedTuple):
    """Always width first, as people write it. `shape` is for torch, which wants the height first."""

    width: int
    height: int

    @classmethod
    def of(cls, planes: torch.Tensor) -> Self:
        """Of a latent or a mask, [..., height, width]."""
        return cls(planes.shape[-1], planes.shape[-2])

    @classmethod
    def of_pixels(cls, pixels: torch.Tensor) -> Self:
        """Of a picture, [..., height, width, channels]."""
        return cls(pixels.shape[-2], pixels.shape[-3])

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def area(self) -> int:
        return self.width * self.height

    def times(self, factor: int) -> "Size":
        return Size(self.width * factor, self.height * factor)

    def divided(self, factor: int) -> "Size":
        """Rounded down."""
        return Size(self.width // factor, self.height // factor)

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"
