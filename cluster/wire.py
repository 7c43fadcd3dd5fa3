"""What crosses between processes: built-in types and tensors only.

ComfyUI imports the pack under a name made from its path, so a pickle of one of our classes means nothing to a worker.
"""

import dataclasses
import io
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..engine.conditioning import Conditioning, EncoderIdentity, Reference, Segment
from ..engine.pictures.references import Picture
from ..pipeline.job import Outline

Plain = dict[str, Any]


def dumps(message: Plain) -> bytes:
    buffer = io.BytesIO()
    torch.save(message, buffer)
    return buffer.getvalue()


def loads(data: bytes) -> Plain:
    """Refuses any class, so neither side imports anything on the other's word."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _fields(value: Any) -> Plain:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def from_image(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image if image.mode == "RGB" else image.convert("RGB")))


def to_image(pixels: torch.Tensor) -> Image.Image:
    return Image.fromarray(pixels.numpy())


def from_picture(picture: Picture) -> Plain:
    return _fields(picture) | {"image": from_image(picture.image)}


def to_picture(plain: Plain) -> Picture:
    return dataclasses.replace(Picture(**plain), image=to_image(plain["image"]))


def from_conditioning(conditioning: Conditioning) -> Plain:
    return {
        "segments": [_fields(segment) for segment in conditioning.segments],
        "references": [_fields(reference) for reference in conditioning.references],
        "encoder": _fields(conditioning.encoder),
    }


def to_conditioning(plain: Plain) -> Conditioning:
    segments = tuple(Segment(**segment) for segment in plain["segments"])
    references = tuple(Reference(**reference) for reference in plain["references"])
    return Conditioning(segments, references, EncoderIdentity(**plain["encoder"]))


def to_outline(plain: Plain) -> Outline:
    return dataclasses.replace(Outline(**plain), encoder=EncoderIdentity(**plain["encoder"]))
