"""Pictures from a folder."""

from pathlib import Path

import numpy as np
import torch
from comfy_api.latest import io

from ..api.lists.folders import pictures_in
from ..errors import KilnError
from ..loaders.safetensors.header import File
from ..pipeline.pictures import images
from ..pipeline.pictures.inputs import opaque
from .host import folders
from .host.node import Node
from .host.progress import NodeProgress, to_image
from .sockets import CATEGORY


def _picture(folder: str, number: int, warn: images.Warn) -> tuple[Path, int]:
    found = pictures_in(folders.input_folder(folder), warn)
    if number > len(found):
        raise KilnError(f"{folder} has {len(found)} pictures, and number is {number}: the folder is done. Set it to 1.")
    return found[number - 1], len(found)


class H3KilnLoadFromFolder(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        counting = "Which picture, by name. It counts up, so set Run's count to the number of pictures."
        return io.Schema(
            node_id="H3KilnLoadFromFolder",
            display_name="H3 Kiln Load From Folder",
            category=CATEGORY,
            description="One picture of a folder for each run, with its name. Only that one is held in memory.",
            inputs=[
                io.String.Input("folder", default="photos", tooltip="Inside ComfyUI's input folder."),
                io.Int.Input(
                    "number",
                    default=1,
                    min=1,
                    max=10**6,
                    control_after_generate=io.ControlAfterGenerate.increment,
                    tooltip=counting,
                ),
            ],
            outputs=[
                io.Image.Output(display_name="image", tooltip="Upright, and in sRGB."),
                io.String.Output(display_name="name", tooltip="The file's name without its ending, for Save Image."),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(cls, folder: str | None = None, number: int | None = None) -> object:
        try:
            return repr(File.at(_picture(folder or "", number or 10**7, lambda _: None)[0]))
        except KilnError:
            return float("nan")

    @classmethod
    def execute(cls, folder: str, number: int) -> io.NodeOutput:
        path, count = _picture(folder, number, (progress := NodeProgress()).warn)
        image = opaque(images.decode(path, path.name, progress.warn), path.name, progress.warn)
        pixels = to_image(torch.from_numpy(np.array(image)))[None]
        return io.NodeOutput(pixels, path.stem, ui=progress.ui(f"{path.name}, {number} of {count}"))


NODES = [H3KilnLoadFromFolder]
