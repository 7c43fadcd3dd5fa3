"""A request as a ComfyUI graph: to queue, and to keep in the PNG that it gave."""

import json
from typing import Any

from ..pipeline.images import with_text
from ..pipeline.request import MASK_MARGIN, Request
from .models import Models

SETTINGS_KEY = "h3-kiln"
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
    add("save", "SaveImage", images=image, filename_prefix=prefix)
    return nodes


def by_file_name(request: Request) -> Request:
    """For a request whose pictures are paths."""
    return request.with_sources({name: path.name for name, path in request.sources.items()})


def labelled(png: bytes, models: Models, request: Request) -> bytes:
    """With the settings and the graph of a request for this one picture."""
    pictures = {"images": request.images, "start": request.start, "mask": request.mask}
    settings = {"prompt": request.prompt, **request.settings, **pictures, **models.described()}
    del settings["batch_size"]
    return with_text(png, {"prompt": json.dumps(graph(models, request)), SETTINGS_KEY: json.dumps(settings)})
