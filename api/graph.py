"""A request as a ComfyUI graph: to queue, and to keep in the PNG that it gave."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..pipeline.pictures.outputs import RECORD
from ..pipeline.request import MASK_MARGIN, Request
from .models import Models

SCHEDULE = ("steps", "draft_steps", "method", "spacing")


def graph(models: Models, request: Request, prefix: str = "h3-kiln") -> dict[str, Any]:
    """The request's pictures are the names that Load Image knows them by."""
    # Words for ids, so that a queued graph's progress is not drawn on the open canvas's numbered nodes.
    nodes: dict[str, Any] = {}

    def add(node_id: str, kind: str, **inputs: Any) -> list[Any]:
        nodes[node_id] = {"class_type": kind, "inputs": inputs}
        return [node_id, 0]

    encoder = add("encoder", "H3KilnEncoderLoader", model=models.encoder, precision=models.encoder_precision)
    transformer = add("transformer", "H3KilnTransformerLoader", model=models.model, precision=models.precision)
    vae = add("vae", "H3KilnVAELoader", model=models.vae)
    for n, lora in enumerate(models.loras, 1):
        inputs = dict(zip(("lora", "strength", "qkv_order"), lora, strict=False))
        transformer = add(f"lora{n}", "H3KilnLoRA", transformer=transformer, **inputs)
    pictures = [add(f"picture{n}", "LoadImage", image=name) for n, name in enumerate(request.images, 1)]
    settings = request.settings
    changed = {name: settings.pop(name) for name in (*SCHEDULE, "denoise")}.keys() & request.changed.keys()
    mask = request.mask and add("mask", "LoadImageMask", image=request.mask, channel="alpha")
    cropped = mask and request.start is None
    if cropped:
        pictures[0] = add("crop", "H3KilnCrop", image=pictures[0], mask=mask, margin=MASK_MARGIN)
        settings |= {"width": 0, "height": 0}
    if request.start is not None:
        settings |= {"start": add("start", "LoadImage", image=request.start), "denoise": request.denoise}
        settings |= {"mask": mask} if mask else {}
    if changed - {"denoise"}:
        schedule = {name: getattr(request, name) for name in SCHEDULE}
        if models.upscaler and request.draft_steps:
            schedule["upscaler"] = add("upscaler", "H3KilnUpscalerLoader", model=models.upscaler)
        settings["schedule"] = add("schedule", "H3KilnSchedule", **schedule)
    sockets = {f"images.image_{n}": picture for n, picture in enumerate(pictures, 1)}
    soft_start = settings.pop("soft_start")
    encoded = add("encode", "H3KilnEncode", encoder=encoder, prompt=request.prompt, soft_start=soft_start, **sockets)
    image = add("sampler", "H3KilnSampler", transformer=transformer, vae=vae, conditioning=encoded, **settings)
    if cropped:
        image = add("stitch", "H3KilnStitch", image=image, crop=["crop", 1])
    add("save", "H3KilnSave", images=image, filename_prefix=prefix)
    return nodes


def by_file_name(request: Request) -> Request:
    """Pictures that are not paths are called Picture 1 and so on."""
    named = {
        name: Path(each).name if isinstance(each, str | os.PathLike) else name for name, each in request.sources.items()
    }
    return request.with_sources(named)


def texts(models: Models, request: Request, provenance: Mapping[str, Any]) -> dict[str, str]:
    """For one picture's file: its graph, and its record with the settings as they were asked for."""
    pictures = {"images": request.images, "start": request.start, "mask": request.mask}
    record = {**provenance, "prompt": request.prompt, **request.settings, **pictures, **models.described()}
    del record["batch_size"]
    return {"prompt": json.dumps(graph(models, request)), RECORD: json.dumps(record)}
