"""An order as a ComfyUI graph: to queue, and to keep in the PNG that it gave."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from .images import with_text
from .models import Models
from .order import Order

MASK_MARGIN = 128
SETTINGS_KEY = "h3-kiln"


def graph(models: Models, order: Order, files: Sequence[str], prefix: str = "h3-kiln") -> dict[str, Any]:
    """`files` are the names that Load Image knows the pictures by, and then the mask."""
    # Words for ids, so that a queued graph's progress is not drawn on the open canvas's numbered nodes.
    nodes: dict[str, Any] = {}

    def add(node_id: str, kind: str, **inputs: Any) -> list[Any]:
        nodes[node_id] = {"class_type": kind, "inputs": inputs}
        return [node_id, 0]

    encoder = add("encoder", "H3KilnEncoderLoader", model=models.encoder, precision=models.encoder_precision)
    transformer = add("transformer", "H3KilnTransformerLoader", model=models.model, precision=models.precision)
    vae = add("vae", "H3KilnVAELoader", model=models.vae)
    for n, (name, strength) in enumerate(models.loras, 1):
        transformer = add(f"lora{n}", "H3KilnLoRA", transformer=transformer, lora=name, strength=strength)
    pictures = [add(f"picture{n + 1}", "LoadImage", image=files[n]) for n in range(len(order.images))]
    request = order.request
    if order.mask is not None:
        mask = add("mask", "LoadImageMask", image=files[-1], channel="alpha")
        pictures[0] = add("crop", "H3KilnCrop", image=pictures[0], mask=mask, margin=MASK_MARGIN)
        request = dataclasses.replace(request, width=0, height=0)
    sockets = {f"images.image_{n}": picture for n, picture in enumerate(pictures, 1)}
    encoded = add(
        "encode", "H3KilnEncode", encoder=encoder, prompt=order.prompt, soft_start=order.soft_start, **sockets
    )
    links = {"transformer": transformer, "vae": vae, "conditioning": encoded}
    image = add("sampler", "H3KilnSampler", **links, **dataclasses.asdict(request))
    if order.mask is not None:
        image = add("stitch", "H3KilnStitch", image=image, crop=["crop", 1])
    add("save", "SaveImage", images=image, filename_prefix=prefix)
    return nodes


def labelled(png: bytes, models: Models, order: Order, files: Sequence[str], seed: int) -> bytes:
    """With its settings, and the graph that makes this one picture."""
    order = dataclasses.replace(order, request=dataclasses.replace(order.request, seed=seed, batch_size=1))
    settings = {
        "prompt": order.prompt,
        **dataclasses.asdict(order.request),
        "soft_start": order.soft_start,
        "images": list(files[: len(order.images)]),
        "mask": None if order.mask is None else files[-1],
        **dataclasses.asdict(models),
    }
    del settings["batch_size"]
    return with_text(png, {"prompt": json.dumps(graph(models, order, files)), SETTINGS_KEY: json.dumps(settings)})
