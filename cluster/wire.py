"""What crosses between processes: built-in types and tensors only.

ComfyUI imports the pack under a name made from its path, so a pickle of one of our classes means nothing to a worker.
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..engine.conditioning import Conditioning, EncodedReference, EncoderIdentity, Outline, Reference, Segment
from ..engine.pictures.start import Start
from ..engine.size import Size
from ..memory.stage_stats import Stage
from ..pipeline.job import Job, Result
from ..pipeline.request import Request
from . import models

Plain = dict[str, Any]


def dumps(message: Plain) -> bytes:
    buffer = io.BytesIO()
    torch.save(message, buffer)
    return buffer.getvalue()


def loads(data: bytes) -> Plain:
    """Refuses any class, so neither side imports anything on the other's word."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def from_image(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image.convert("RGB")))


def to_image(pixels: torch.Tensor) -> Image.Image:
    return Image.fromarray(pixels.numpy())


def from_job(job: Job, index: int) -> Plain:
    """One picture of the job."""
    transformer = job.transformer
    conditioning = job.conditioning
    return {
        "transformer": models.describe(transformer.location, transformer.component),
        "loras": [models.describe_lora(adapter) for adapter in transformer.adapters],
        "vae": models.describe(job.vae.location, job.vae.component),
        "upscaler": models.describe_upscaler(job.upscaler) if job.upscaler else None,
        "outline": _from_outline(job.outline),
        "conditioning": _from_conditioning(conditioning) if isinstance(conditioning, Conditioning) else None,
        "request": job.request.single(job.request.seeds[index]).given,
        "start": vars(job.start.item(index)) if job.start else None,
    }


def to_job(plain: Plain) -> Job:
    """With this host's own copies of the models."""
    outline = _to_outline(plain["outline"])
    return Job(
        models.reopen_transformer(plain["transformer"], plain["loras"]),
        models.reopen_vae(plain["vae"]),
        _to_conditioning(plain["conditioning"], outline.encoder) if plain["conditioning"] else outline,
        Request(**plain["request"]),
        start=Start(**plain["start"]) if plain["start"] else None,
        upscaler=models.reopen_upscaler(plain["upscaler"]) if plain["upscaler"] else None,
    )


def from_result(result: Result) -> Plain:
    return {
        "pixels": result.pixels,
        "latents": result.latents,
        "kernels": result.kernels,
        "stages": [vars(stage) for stage in result.stages],
        "warnings": result.job.warnings,
    }


def to_result(job: Job, pictures: Sequence[Plain], warnings: Sequence[str]) -> Result:
    """The job's, from that of each of its pictures. `warnings` are about the cluster itself."""
    theirs = [warning for picture in pictures for warning in picture["warnings"]]
    return Result(
        job.replace(warnings=(*job.warnings, *warnings, *theirs)),
        torch.cat([picture["pixels"] for picture in pictures]),
        torch.cat([picture["latents"] for picture in pictures]),
        pictures[0]["kernels"],
        [Stage(**stage) for picture in pictures for stage in picture["stages"]],
    )


def _from_outline(outline: Outline) -> Plain:
    return {
        "encoder": vars(outline.encoder),
        "tokens": outline.tokens,
        "references": [tuple(size) for size in outline.references],
        "first_picture": tuple(outline.first_picture) if outline.first_picture else None,
        "weighted": outline.weighted,
    }


def _to_outline(plain: Plain) -> Outline:
    return Outline(
        EncoderIdentity(**plain["encoder"]),
        plain["tokens"],
        tuple(Size(*size) for size in plain["references"]),
        Size(*plain["first_picture"]) if plain["first_picture"] else None,
        weighted=plain["weighted"],
    )


def _from_conditioning(conditioning: Conditioning) -> Plain:
    return {
        "segments": [vars(segment) for segment in conditioning.segments],
        "references": [(each.pixels, tuple(each.size), each.use) for each in conditioning.references],
        "encoded": [(each.values, each.moments, tuple(each.size)) for each in conditioning.encoded],
    }


def _to_conditioning(plain: Plain, encoder: EncoderIdentity) -> Conditioning:
    return Conditioning(
        tuple(Segment(**segment) for segment in plain["segments"]),
        tuple(Reference(pixels, Size(*size), use) for pixels, size, use in plain["references"]),
        encoder,
        tuple(EncodedReference(values, moments, Size(*size)) for values, moments, size in plain["encoded"]),
    )
