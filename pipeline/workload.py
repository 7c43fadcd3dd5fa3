"""What one run asks of the transformer, whether a job or one of ComfyUI's samplers makes it."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..engine.size import Size
from ..engine.weights import TransformerConfig
from ..loaders.component import Component
from .request import Request

if TYPE_CHECKING:  # they import diffusers, and ComfyUI imports this file as it starts
    from ..loaders.handles import TransformerHandle, VaeHandle


def tokens_of(latent: Size, config: TransformerConfig) -> int:
    """A latent's rows in the sequence. An odd side is padded."""
    _, high, wide = config.patch_size
    return math.ceil(latent.width / wide) * math.ceil(latent.height / high)


@dataclass(frozen=True)
class Workload:
    transformer: "TransformerHandle"
    request: Request  # for its choice of kernels
    context_tokens: int  # the text's and the references', in the longest prompt
    canvas: Size  # in pixels
    latent: Size
    pictures: int = 1
    tile: Size | None = None  # the part of the latent that the transformer sees at once, if not all of it
    off_grid: bool = True  # whether a step may lie off the checkpoint's sigmas
    weighted: bool = True  # whether a prompt may have weights
    together: bool = False  # whether the solver holds all pictures at once, as ComfyUI's do
    extra_bytes: int = 0  # working memory of a runner that does more than run the blocks
    upscaler: Component | None = None
    vae: "VaeHandle | None" = None  # if it will decode the result, its kernels are chosen with the transformer's

    @property
    def tokens(self) -> int:
        """The length of the longest sequence."""
        return self.context_tokens + tokens_of(self.tile or self.latent, self.transformer.config)

    @property
    def sampler_values(self) -> int:
        """Of the latents that the solver works on, where these are more than the transformer's input."""
        values = self.transformer.config.in_channels * self.latent.area
        if self.together:
            return values * self.pictures
        return values if self.tile else 0
