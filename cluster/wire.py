"""What crosses between processes: built-in types and tensors only.

ComfyUI imports the pack under a name made from its path, so a pickle of one of our classes means nothing to a worker.
"""

import io

import numpy as np
import torch
from PIL import Image

from ..engine.conditioning import Conditioning, EncoderIdentity, Outline, Reference, Segment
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


def from_job(job: Job, seed: int) -> Plain:
    """One picture of the job."""
    models = {"transformer": consistency.describe(job.transformer), "vae": consistency.describe(job.vae)}
    conditioning = dict(vars(job.conditioning), encoder=vars(job.outline.encoder))
    if isinstance(job.conditioning, Conditioning):
        conditioning |= {name: [*map(vars, conditioning[name])] for name in ("segments", "references")}
    return models | {"conditioning": conditioning, "request": job.request.single(seed).settings}


def to_job(plain: Plain) -> Job:
    """With this host's own copies of the models."""
    given, encoder = plain["conditioning"], EncoderIdentity(**plain["conditioning"]["encoder"])
    conditioning: Conditioning | Outline
    if "segments" in given:
        segments = tuple(Segment(**segment) for segment in given["segments"])
        conditioning = Conditioning(segments, tuple(Reference(**each) for each in given["references"]), encoder)
    else:
        conditioning = Outline(**given | {"encoder": encoder})
    transformer, vae = consistency.reopen(plain["transformer"]), consistency.reopen(plain["vae"])
    return Job(transformer, vae, conditioning, Request(**plain["request"]))
