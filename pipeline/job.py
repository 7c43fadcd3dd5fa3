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
from ..engine.kernels.attention import SPARSE_ROWS
from ..engine.pictures.masks import Crop
from ..engine.pictures.start import Start
from ..engine.sampling.schedule import Schedule
from ..errors import KilnError
from ..loaders.component import Component
from ..loaders.find import MINIATURE, MINIATURE_SIDE
from ..memory.stage_stats import Stage
from ..settings import VERSION
from .request import Request, Size, check_size
from .scheduling import plan_schedule

if TYPE_CHECKING:  # they import diffusers, and ComfyUI imports this file as it starts
    from ..loaders.handles import TransformerHandle, VaeHandle
    from .encoding import Encoding


def check_width(encoder: EncoderIdentity, transformer: "TransformerHandle") -> None:
    if encoder.width != transformer.config.text_dim:
        raise KilnError(
            f"The encoder {encoder.model} gives embeddings of width {encoder.width}, but the transformer "
            f"{transformer.component.model} takes width {transformer.config.text_dim}. Choose the same model in both "
            "loaders."
        )


@dataclass(frozen=True, eq=False)
class Job:
    """Making one refuses all that any machine would refuse."""

    transformer: "TransformerHandle"
    vae: "VaeHandle"
    conditioning: "Conditioning | Encoding | Outline"  # a job with only an outline can be checked, but not run
    request: Request
    crop: Crop | None = None  # where the picture is pasted back
    warnings: tuple[str, ...] = ()
    start: Start | None = None
    upscaler: Component | None = None

    def __post_init__(self) -> None:
        self.request.check_start(self.start is not None)
        _ = self.size, self.schedule
        config, name = self.transformer.config, self.transformer.component.model
        check_width(self.outline.encoder, self.transformer)
        if self.vae.config["latent_channels"] != config.in_channels:
            raise KilnError(
                f"The VAE {self.vae.component.model} has {self.vae.config['latent_channels']} latent channels, but the "
                f"transformer {name} has {config.in_channels}. Choose the same model in both loaders."
            )

        if self.upscaler and self.upscaler.options != f"{config.in_channels} channels":
            raise KilnError(
                f"The upscaler {self.upscaler.model} has {self.upscaler.options}, and {name} has "
                f"{config.in_channels}. Leave it out."
            )
        if self.start:
            self._check_start(self.start)

    def _check_start(self, start: Start) -> None:
        if len(start) not in (1, self.request.batch_size):
            raise KilnError(
                f"start has {len(start)} pictures, and batch_size is {self.request.batch_size}. Set it to 1."
            )
        if start.latents is None:
            return
        (width, height), channels = self.canvas, self.transformer.config.in_channels
        if start.latents.shape[1] != channels:
            raise KilnError(
                f"start is a latent of another model: it has {start.latents.shape[1]} channels, not {channels}. Use a "
                "picture, or a latent from this VAE."
            )
        if width % self.multiple or height % self.multiple:
            raise KilnError(
                f"start is a latent of {width}x{height} pixels, and each side must be a multiple of {self.multiple}. "
                "Resize it, or use a picture."
            )
        check_size(width, height, followed=True)
        if not self.request.follows_picture and self.canvas not in (
            self.size,
            self.request.canvas(self.size, self.multiple),
        ):
            raise KilnError(
                f"start is a latent of {width}x{height} pixels, and width and height are "
                f"{self.size[0]}x{self.size[1]}. "
                "Set them to 0, or resize the latent."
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
        return self.request.size(self.start.size(self.vae.ratio) if self.start else self.outline.first_picture)

    @cached_property
    def canvas(self) -> Size:
        if self.start and self.start.latents is not None:
            return self.start.size(self.vae.ratio)
        return self.request.canvas(self.size, self.multiple)

    @property
    def latent(self) -> Size:
        return self.canvas.divided(self.vae.ratio)

    @property
    def draft_latent(self) -> Size:
        _, high, wide = self.transformer.config.patch_size
        return Size(math.ceil(self.latent.width / (2 * wide)) * wide, math.ceil(self.latent.height / (2 * high)) * high)

    @cached_property
    def schedule(self) -> Schedule:
        return plan_schedule(self.request, self.transformer)[0]

    @property
    def notes(self) -> list[str]:
        """Warnings that follow from the job itself."""
        notes = plan_schedule(self.request, self.transformer)[1]
        if self.transformer.location.name == MINIATURE and max(self.canvas) > 2 * MINIATURE_SIDE:
            notes.append(
                f"The miniature draws at {MINIATURE_SIDE}x{MINIATURE_SIDE}, and gives a blur on this canvas. Set width "
                f"and height to {MINIATURE_SIDE}, and min_canvas to 32."
            )
        if last := self.schedule.sigmas[-1]:
            notes.append(f"sigmas end at {last:.3g}, so the picture still holds noise. End them at 0 to finish it.")
        width, height = self.start.size(self.vae.ratio) if self.start else self.canvas
        if abs(math.log(width * self.canvas[1] / (height * self.canvas[0]))) > self.multiple / min(self.canvas):
            notes.append(
                f"start is {width}x{height}, and was stretched to {self.size[0]}x{self.size[1]}. A width and height "
                "of 0 follow it."
            )
        if self.request.attention == "sol" and self.tokens < SPARSE_ROWS:
            notes.append(f"attention=sol starts at {SPARSE_ROWS:,} tokens. This has {self.tokens:,}, so it was exact.")
        if self.start and self.start.mask is None and self.schedule.sigmas[0] == 1:
            notes.append("At denoise 1 with no mask, start gives only its size. Lower denoise to keep some of it.")
        return notes

    @property
    def tokens(self) -> int:
        sizes = (*self.outline.references, self.canvas)
        return self.outline.tokens + sum((w // self.multiple) * (h // self.multiple) for w, h in sizes)

    @property
    def operations(self) -> float:
        """Floating-point operations in the blocks' matmuls and attention."""
        c, drafts = self.transformer.config, self.schedule.draft_steps
        saved = (math.prod(self.latent) - math.prod(self.draft_latent)) // math.prod(c.patch_size)
        lengths = [self.tokens - saved] * drafts + [self.tokens] * (len(self.schedule.steps) - drafts)
        blocks = sum(
            rows * (c.hidden_size * (8 * c.inner_dim + 6 * c.ffn_dim) + 4 * rows * c.inner_dim) for rows in lengths
        )
        return float(blocks * c.num_layers * self.request.batch_size)

    @property
    def nbytes(self) -> int:
        """What it holds in RAM once it is encoded."""
        outline, crop = self.outline, self.crop
        conditioning = 2 * outline.tokens * outline.encoder.width + 3 * sum(map(math.prod, outline.references))
        held = [*([crop.source, crop.mask] if crop else ()), *(vars(self.start).values() if self.start else ())]
        return conditioning + sum(tensor.nbytes for tensor in held if tensor is not None)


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
    def provenance(self) -> list[dict[str, Any]]:
        """For each picture, what it takes to make it again."""
        job, model, encoder = self.job, self.job.transformer.component, self.job.outline.encoder
        record = {"prompt": getattr(job.conditioning, "prompt", None), **job.request.settings}
        record["soft_start"] = any(each.stop for each in getattr(job.conditioning, "segments", ()))
        record |= {"model": model.model, "encoder": encoder.model, "vae": job.vae.component.model}
        record |= {"precision": model.precision, "encoder_precision": encoder.precision}
        record["loras"] = [[each.component.model, each.strength] for each in job.transformer.adapters]
        record |= {"upscaler": job.upscaler.model} if job.upscaler and job.schedule.draft_steps else {}
        del record["batch_size"]
        used: dict[str, Any] = {
            "precision": model.precision,
            "encoder_precision": encoder.precision,
            "canvas": job.canvas,
        }
        used |= {"sigmas": job.schedule.sigmas, "kernels": self.kernels}
        return [record | {"seed": seed, "version": VERSION, "used": used} for seed in self.seeds]

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys([*self.job.warnings, *self.job.notes]))

    @property
    def seconds(self) -> dict[str, float]:
        """By stage."""
        seconds: dict[str, float] = defaultdict(float)
        for stage in self.stages:
            seconds[stage.name] += stage.seconds
        return dict(seconds)
