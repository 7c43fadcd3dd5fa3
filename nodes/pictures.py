"""Pictures to files that say how they were made."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from comfy_api.latest import io
from PIL import Image

from .. import files
from ..api.lists.names import safe
from ..errors import KilnError
from ..pipeline.pictures import outputs
from .host import folders
from .host.node import Node, watch
from .sockets import CATEGORY, provenance_of


def _encoded(pictures: torch.Tensor, format: str, quality: int, texts: list[dict[str, str]]) -> list[bytes]:
    def encode(picture: torch.Tensor, own: dict[str, str]) -> bytes:
        image = Image.fromarray(
            picture.cpu().float().mul(255).clamp_(0, 255).byte().squeeze(-1).numpy()
        )  # as core rounds
        return outputs.encode(image, format, quality, own)

    if format == "jpeg" and pictures.shape[-1] in (2, 4):
        raise KilnError("The pictures have alpha, which a JPEG cannot hold. Choose png or webp.")
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(encode, pictures, texts))


class H3KilnSave(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        name = "In place of the prefix's last part and the counter. A name that is taken gets -2, -3 and so on."
        return io.Schema(
            node_id="H3KilnSave",
            display_name="H3 Kiln Save Image",
            category=CATEGORY,
            description="Saves faster than core's node, and writes each picture's own seed and settings into it.",
            inputs=[
                io.Image.Input("images", tooltip="From the Sampler or Stitch. Others are saved with the graph alone."),
                io.String.Input(
                    "filename_prefix",
                    default="h3-kiln",
                    tooltip="Under the output folder. %date:yyyy-MM-dd% is filled in.",
                ),
                io.Combo.Input(
                    "format",
                    list(outputs.FORMATS),
                    default="png",
                    optional=True,
                    tooltip="png is exact. ComfyUI opens the graph of a png or a webp.",
                ),
                io.Int.Input(
                    "quality",
                    default=outputs.QUALITY,
                    min=0,
                    max=100,
                    optional=True,
                    advanced=True,
                    tooltip="Of a jpeg or a webp.",
                ),
                io.String.Input("name", default="", optional=True, force_input=True, tooltip=name),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.extra_pnginfo],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        images: torch.Tensor,
        filename_prefix: str,
        format: str = "png",
        quality: int = outputs.QUALITY,
        name: str = "",
    ) -> io.NodeOutput:
        folder, stem, counter, subfolder = folders.output_place(filename_prefix, images.shape[2], images.shape[1])
        records, graph = provenance_of(images), {"prompt": cls.hidden.prompt, **(cls.hidden.extra_pnginfo or {})}
        labels = [
            graph | ({outputs.RECORD: record} if record else {}) if folders.saves_metadata() else {}
            for record in records
        ]
        texts = [{key: json.dumps(value) for key, value in each.items()} for each in labels]
        shown: list[dict[str, Any]] = []
        for index, (file, record) in enumerate(zip(_encoded(images, format, quality, texts), records, strict=True)):
            own = safe(name) or f"{stem.replace('%batch_num%', str(index))}_{counter + index:05}_"
            path = files.write_new(folder / f"{own}{outputs.FORMATS[format]}", file)
            shown.append({"filename": path.name, "subfolder": subfolder, "type": "output"})
            watch().saved.append((file, record))
        return io.NodeOutput(ui={"images": shown})


NODES = [H3KilnSave]
