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

from ..engine.conditioning import Conditioning, EncoderIdentity, Outline
from ..engine.pictures.start import Start
from ..engine.sampling.schedule import Schedule
from ..engine.sampling.tiles import Tiling
from ..engine.size import Size
from ..engine.text.prompt import BLANK
from ..errors import KilnError
from ..loaders.component import Component
from ..memory.stage_stats import Stage
from . import canvases
from .notes import notes_on
from .request import Request
from .scheduling import Plan, plan_schedule
from .workload import Workload, tokens_of

if TYPE_CHECKING:  # they import diffusers, and ComfyUI imports this file as it starts
    from ..loaders.handles import TransformerHandle, VaeHandle
    from .encoding import Encoding


def check_width(encoder: EncoderIdentity, transformer: "TransformerHandle") -> None:
    """Refuses embeddings that the transformer cannot read."""
    if encoder.width != transformer.config.text_dim:
        raise KilnError(
            f"The encoder {encoder.model} gives embeddings of width {encoder.width}, but the transformer "
            f"{transformer.component.model} takes width {transformer.config.text_dim}. Choose the same model in both "
            "loaders."
        )


@dataclass(frozen=True, eq=False)
class Job:
    """One run of the models. Making one refuses all that any machine would refuse."""

    transformer: "TransformerHandle"
    vae: "VaeHandle"
    conditioning: "Conditioning | Encoding | Outline"  # a job with only an outline can be checked, but not run
    request: Request
    warnings: tuple[str, ...] = ()
    start: Start | None = None
    upscaler: Component | None = None

    def __post_init__(self) -> None:
        self.request.check_start(self.start is not None)
        if self.outline.blank:
            raise KilnError(BLANK, "prompt")
        # Working these out refuses a bad size or schedule.
        _ = self.size, self.plan
        self._check_models()
        if self.start:
            self._check_start(self.start)

    def _check_models(self) -> None:
        check_width(self.outline.encoder, self.transformer)
        name = self.transformer.component.model
        channels = self.transformer.config.in_channels
        if self.vae.config["latent_channels"] != channels:
            raise KilnError(
                f"The VAE {self.vae.component.model} has {self.vae.config['latent_channels']} latent channels, but the "
                f"transformer {name} has {channels}. Choose the same model in both loaders."
            )
        if self.upscaler and self.upscaler.options != f"{channels} channels":
            raise KilnError(
                f"The upscaler {self.upscaler.model} has {self.upscaler.options}, and {name} has {channels}. Leave "
                "it out.",
                "upscaler",
            )

    def _check_start(self, start: Start) -> None:
        request = self.request
        if len(start) not in (1, request.batch_size):
            raise KilnError(f"start has {len(start)} pictures, and batch_size is {request.batch_size}. Set it to 1.")
        if request.tile_size and start.mask is None and self.schedule.sigmas[0] == 1:
            raise KilnError(
                "tile_size refines a start, and at denoise 1 nothing is left of it: each tile would be a picture of "
                "its own. Lower denoise, to 0.3 for example.",
                "denoise",
            )
        if start.latents is None:
            return
        channels = self.transformer.config.in_channels
        if start.latents.shape[1] != channels:
            raise KilnError(
                f"start is a latent of another model: it has {start.latents.shape[1]} channels, not {channels}. Use a "
                "picture, or a latent from this VAE."
            )
        canvases.check_typed(self.canvas, tiled=bool(request.tile_size))
        if request.follows_picture:
            return
        # Empty Latent Image and VAE Encode drop a rim that is narrower than a latent pixel.
        cropped = self.size.divided(self.vae.ratio).times(self.vae.ratio)
        if self.canvas not in (cropped, request.canvas(self.size, self.multiple)):
            raise KilnError(
                f"start is a latent of {self.canvas} pixels, and width and height are {self.size}. Set them to 0, or "
                "resize the latent."
            )

    def replace(self, **changes: Any) -> "Job":
        return dataclasses.replace(self, **changes)

    def with_references(self, sizes: Sequence[Size]) -> "Job":
        """An outline of the same job with references of those sizes, to compare costs."""
        return self.replace(conditioning=dataclasses.replace(self.outline, references=tuple(sizes)))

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
        """Of the result."""
        if not self.start:
            return self.request.size(self.outline.first_picture)
        own = self.start.size(self.vae.ratio)
        if self.start.mask is not None and not (self.request.width or self.request.height):
            return own  # at any size and shape, since only the mask's surroundings need a canvas
        return self.request.size(own)

    @cached_property
    def canvas(self) -> Size:
        """What is generated, in pixels."""
        if self.start and self.start.latents is not None:
            return self.start.size(self.vae.ratio)
        return self.request.canvas(self.size, self.multiple)

    @property
    def latent(self) -> Size:
        return self.canvas.divided(self.vae.ratio)

    @property
    def draft_latent(self) -> Size:
        """Half the latent's sides, rounded up to whole patches."""
        _, high, wide = self.transformer.config.patch_size
        return Size(math.ceil(self.latent.width / (2 * wide)) * wide, math.ceil(self.latent.height / (2 * high)) * high)

    @cached_property
    def plan(self) -> Plan:
        return plan_schedule(self.request, self.transformer)

    @property
    def schedule(self) -> Schedule:
        return self.plan.schedule

    @property
    def tiling(self) -> Tiling:
        """Of a step at full size."""
        return Tiling(self.latent, self.request.tile_size // self.vae.ratio)

    @property
    def tilings(self) -> list[Tiling]:
        """For each step."""
        drafts = self.schedule.draft_steps
        draft = Tiling(self.draft_latent, self.tiling.side)
        return [draft] * drafts + [self.tiling] * (len(self.schedule.steps) - drafts)

    @property
    def passes(self) -> int:
        """Through the transformer, for each picture."""
        return sum(map(len, self.tilings))

    @property
    def reference_tokens(self) -> int:
        return sum(size.divided(self.multiple).area for size in self.outline.references)

    @property
    def workload(self) -> Workload:
        return Workload(
            self.transformer,
            self.request,
            self.outline.tokens + self.reference_tokens,
            self.canvas,
            self.latent,
            pictures=self.request.batch_size,
            tile=self.tiling.tile if len(self.tiling) > 1 else None,
            off_grid=not set(self.schedule.sigmas) <= set(self.transformer.grid.sigmas),
            weighted=self.outline.weighted,
            upscaler=self.upscaler if self.schedule.draft_steps else None,
            vae=self.vae,
        )

    @property
    def tokens(self) -> int:
        return self.workload.tokens

    @property
    def operations(self) -> float:
        """Floating-point operations in the blocks' matmuls and attention."""
        config = self.transformer.config
        weights = sum(outputs * inputs for outputs, inputs in config.matrix_shapes)
        per_block = 0
        for tiling in self.tilings:
            rows = self.outline.tokens + self.reference_tokens + tokens_of(tiling.tile, config)
            per_block += len(tiling) * (2 * weights * rows + 4 * config.inner_dim * rows**2)
        return float(per_block * config.num_layers * self.request.batch_size)

    @property
    def components(self) -> list[Component]:
        """The weights that it is sampled and decoded with."""
        from ..loaders.models.nvfp4_weights import nvfp4_weights  # it imports diffusers

        handle = self.transformer
        found = [handle.component, handle.adaln, self.vae.component, self.upscaler]
        found += [adapter.component for adapter in handle.adapters]
        if self.request.nvfp4_steps:
            found.append(nvfp4_weights(handle))
        return [component for component in found if component]

    @property
    def nbytes(self) -> int:
        """What it holds in RAM once it is encoded."""
        embeddings = 2 * self.outline.tokens * self.outline.encoder.width
        references = 3 * sum(size.area for size in self.outline.references)
        tensors = [self.start.pixels, self.start.latents, self.start.mask] if self.start else []
        return embeddings + references + sum(tensor.nbytes for tensor in tensors if tensor is not None)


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
        return list(dict.fromkeys([*self.job.warnings, *notes_on(self.job)]))

    @property
    def seconds(self) -> dict[str, float]:
        """By stage."""
        seconds: dict[str, float] = defaultdict(float)
        for stage in self.stages:
            seconds[stage.name] += stage.seconds
        return dict(seconds)
