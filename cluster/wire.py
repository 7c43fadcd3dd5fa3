"""What crosses between processes: built-in types and tensors only.

ComfyUI imports the pack under a name made from its path, so a pickle of one of our classes means nothing to a worker.
"""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..engine.conditioning import Conditioning, EncodedReference, EncoderIdentity, Outline, Reference, Segment
from ..engine.pictures.start import Start
from ..engine.size import Size
from ..pipeline.job import Job
from ..pipeline.request import Request
from . import consistency
from .consistency import Plain


def dumps(message: Plain) -> bytes:
    buffer = io.BytesIO()
    torch.save(message, buffer)
    return buffer.getvalue()


def loads(data: bytes) -> Plain:
    """Refuses any class, so neither side imports anything on the other's word."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def from_image(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image if image.mode == "RGB" else image.convert("RGB")))


def to_image(pixels: torch.Tensor) -> Image.Image:
    return Image.fromarray(pixels.numpy())


def _plain(value: Any) -> Any:
    """With each `Size` as a plain tuple."""
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def from_job(job: Job, index: int) -> Plain:
    """One picture of the job."""
    models = {"transformer": consistency.describe(job.transformer), "vae": consistency.describe(job.vae)}
    conditioning = dict(vars(job.conditioning), encoder=vars(job.outline.encoder))
    if isinstance(job.conditioning, Conditioning):
        conditioning |= {name: [*map(vars, conditioning[name])] for name in ("segments", "references", "encoded")}
    conditioning = _plain(conditioning)
    request = job.request.single(job.request.seeds[index]).given
    start, upscaler = (
        job.start and vars(job.start.item(index)),
        job.upscaler and consistency.describe_upscaler(job.upscaler),
    )
    return models | {"conditioning": conditioning, "request": request, "start": start, "upscaler": upscaler}


def to_job(plain: Plain) -> Job:
    """With this host's own copies of the models."""
    given, encoder = plain["conditioning"], EncoderIdentity(**plain["conditioning"]["encoder"])
    conditioning: Conditioning | Outline
    if "segments" in given:
        segments = tuple(Segment(**segment) for segment in given["segments"])
        references = tuple(Reference(**each | {"size": Size(*each["size"])}) for each in given["references"])
        conditioning = Conditioning(
            segments,
            references,
            encoder,
            tuple(EncodedReference(**each | {"size": Size(*each["size"])}) for each in given["encoded"]),
        )
    else:
        sizes, first = tuple(Size(*each) for each in given["references"]), given["first_picture"]
        conditioning = Outline(encoder, given["tokens"], sizes, first and Size(*first))
    transformer, vae = consistency.reopen(plain["transformer"]), consistency.reopen(plain["vae"])
    start, upscaler = (
        plain["start"] and Start(**plain["start"]),
        plain["upscaler"] and consistency.reopen(plain["upscaler"]),
    )
    return Job(transformer, vae, conditioning, Request(**plain["request"]), start=start, upscaler=upscaler)
