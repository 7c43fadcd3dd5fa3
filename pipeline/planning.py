"""Request to Job: the pictures are decoded, the prompt tokenised and the sizes checked. No weight is read."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from ..engine.pictures import masks
from ..engine.pictures.references import Picture, to_images
from ..engine.pictures.start import Start
from ..loaders.handles import Handles
from .encoding import Encoding
from .job import Job
from .pictures.inputs import decode_pictures
from .request import MASK_MARGIN, Request


def _floats(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image))[None].float().div_(255)


@dataclass(frozen=True)
class _Inputs:
    pictures: list[Picture]
    crop: masks.Crop | None
    start: Start | None
    width: int
    height: int
    warnings: list[str]

    @classmethod
    def of(cls, request: Request) -> "_Inputs":
        warnings: list[str] = []
        request, crop, start = decode_pictures(request, warnings.append), None, None
        pictures = list(request.images)
        mask = None if request.mask is None else masks.cleaned(1 - _floats(request.mask.getchannel("A")))
        if request.start is not None:
            start = Start(torch.from_numpy(np.array(request.start))[None], mask=mask)
        elif mask is not None:
            crop = masks.crop(_floats(pictures[0]), mask, MASK_MARGIN)
            pictures[0] = to_images(crop.image, "Picture 1")[0]
        return cls([*map(Picture, pictures)], crop, start, request.width, request.height, warnings)


class Planner:
    """For one run. Consecutive requests with the same pictures share their decoding."""

    def __init__(self) -> None:
        self._last: tuple[object, _Inputs] | None = None

    def __call__(self, models: Handles, request: Request) -> Job:
        key = request.sources, request.width, request.height
        if self._last is None or self._last[0] != key:
            self._last = key, _Inputs.of(request)
        inputs = self._last[1]
        encoding = Encoding(models.encoder, request.prompt, inputs.pictures, request.soft_start)
        settings = Request(**request.settings, sigmas=request.sigmas).replace(width=inputs.width, height=inputs.height)
        warnings = *models.warnings, *inputs.warnings, *encoding.warnings
        return Job(
            models.transformer, models.vae, encoding, settings, inputs.crop, warnings, inputs.start, models.upscaler
        )
