"""A job is a request planned against particular models' headers, and a result is what it gave."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image

from ..engine.conditioning import Conditioning, Outline
from ..engine.pictures.masks import Crop
from ..errors import KilnError
from ..memory.stage_stats import Stage
from .request import Request, Size

if TYPE_CHECKING:  # they import diffusers, and ComfyUI imports this file as it starts
    from ..loaders.handles import TransformerHandle, VaeHandle
    from .encoding import Encoding


@dataclass(frozen=True, eq=False)
class Job:
    """Making one refuses all that any machine would refuse."""

    transformer: "TransformerHandle"
    vae: "VaeHandle"
    conditioning: "Conditioning | Encoding | Outline"  # a job with only an outline can be checked, but not run
    request: Request
    crop: Crop | None = None  # where the picture is pasted back
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.request.size(self.outline.first_picture)
        config, encoder, name = self.transformer.config, self.outline.encoder, self.transformer.component.model
        if encoder.width != config.text_dim:
            raise KilnError(
                f"The encoder {encoder.model} gives embeddings of width {encoder.width}, but the transformer {name} "
                f"takes width {config.text_dim}. Choose the same model in both loaders."
            )
        if self.vae.config["latent_channels"] != config.in_channels:
            raise KilnError(
                f"The VAE {self.vae.component.model} has {self.vae.config['latent_channels']} latent channels, but the "
                f"transformer {name} has {config.in_channels}. Choose the same model in both loaders."
            )

    def replace(self, **changes: Any) -> "Job":
        return dataclasses.replace(self, **changes)

    @cached_property
    def outline(self) -> Outline:
        return self.conditioning.outline

    @property
    def fast(self) -> bool:
        return self.request.kernels == "fast"

    @property
    def multiple(self) -> int:
        """A token's side in pixels."""
        return self.vae.ratio * self.transformer.config.patch_size[2]

    @cached_property
    def size(self) -> Size:
        return self.request.size(self.outline.first_picture)

    @cached_property
    def canvas(self) -> Size:
        return self.request.canvas(self.size, self.multiple)

    @property
    def latent(self) -> tuple[int, int]:
        """(height, width)"""
        return self.canvas[1] // self.vae.ratio, self.canvas[0] // self.vae.ratio

    @property
    def tokens(self) -> int:
        sizes = (*self.outline.references, self.canvas)
        return self.outline.tokens + sum((w // self.multiple) * (h // self.multiple) for w, h in sizes)

    @property
    def operations(self) -> float:
        """Floating-point operations in the blocks' matmuls and attention."""
        c = self.transformer.config
        block = self.tokens * (c.hidden_size * (8 * c.inner_dim + 6 * c.ffn_dim) + 4 * self.tokens * c.inner_dim)
        return float(block * c.num_layers * self.transformer.grid.steps * self.request.batch_size)

    @property
    def nbytes(self) -> int:
        """What it holds in RAM once it is encoded."""
        outline, crop = self.outline, self.crop
        conditioning = 2 * outline.tokens * outline.encoder.width + 3 * sum(map(math.prod, outline.references))
        return conditioning + (crop.source.nbytes + crop.mask.nbytes if crop else 0)


@dataclass(frozen=True, eq=False)
class Result:
    job: Job
    pixels: torch.Tensor  # [batch, height, width, 3] uint8
    latents: torch.Tensor  # [batch, channels, 1, height, width], normalised, at the canvas size
    kernels: dict[str, str]
    stages: Sequence[Stage]

    @property
    def images(self) -> list[Image.Image]:
        return [Image.fromarray(picture.numpy()) for picture in self.pixels]

    @property
    def seeds(self) -> list[int]:
        return self.job.request.seeds

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self.job.warnings))

    @property
    def seconds(self) -> dict[str, float]:
        """By stage."""
        seconds: dict[str, float] = defaultdict(float)
        for stage in self.stages:
            seconds[stage.name] += stage.seconds
        return dict(seconds)
