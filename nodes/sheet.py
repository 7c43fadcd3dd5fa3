"""Pictures side by side, labelled by what differs between them."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from comfy_api.latest import io
from PIL import Image

from ..api import sheet
from ..errors import KilnError
from ..pipeline.record import Record
from .host.model_management import to_intermediate
from .host.node import Node
from .sockets import CATEGORY, provenance_of


def _as_rgb(picture: torch.Tensor) -> Image.Image:
    pixels = picture.float().mul(255).round_().clamp_(0, 255).byte().cpu()
    return Image.fromarray(pixels.squeeze(-1).numpy()).convert("RGB")


def _settings(record: Record) -> Record:
    settings = record | {"references": record.get("used", {}).get("references")}
    return {name: value for name, value in settings.items() if name != "used" and value is not None}


class H3KilnSheet(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnSheet",
            display_name="H3 Kiln Sheet",
            category=CATEGORY,
            description="Lays out a list or a batch as one sheet, labelled by the settings that differ.",
            inputs=[
                io.Image.Input(
                    "images",
                    tooltip="From the Sampler or Stitch, also through Create List. Other pictures are only numbered.",
                ),
                io.Int.Input(
                    "columns",
                    default=0,
                    min=0,
                    max=32,
                    optional=True,
                    tooltip="Pictures in a row. 0 gives each prompt and seed a row, where that fits.",
                ),
            ],
            outputs=[io.Image.Output(display_name="sheet", tooltip="One picture, to save or to preview.")],
            is_input_list=True,
        )

    @classmethod
    def execute(cls, images: Sequence[torch.Tensor], columns: Sequence[int] = (0,)) -> io.NodeOutput:
        entries = [
            sheet.Entry(_settings(record), functools.partial(_as_rgb, picture))
            for batch in images
            for picture, record in zip(batch, provenance_of(batch), strict=True)
        ]
        if not 1 <= len(entries) <= sheet.MAX_PICTURES:
            raise KilnError(f"images has {len(entries)} pictures. A sheet takes 1 to {sheet.MAX_PICTURES}.")
        pixels = torch.from_numpy(np.array(sheet.draw(entries, columns[0]).image))
        return io.NodeOutput(to_intermediate(pixels[None].float().div_(255)))


NODES = [H3KilnSheet]
