"""Pictures to files that say how they were made."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch
from comfy_api.latest import io

from .. import files
from ..api.lists.names import safe
from ..engine.pictures.references import to_bytes
from ..engine.size import Size
from ..errors import KilnError
from ..pipeline import record as records
from ..pipeline.pictures import outputs
from ..pipeline.pictures.photo import Photo
from ..pipeline.record import Record
from .folder import source_texts
from .host import folders
from .host.node import Node, watch
from .host.progress import NodeProgress
from .photo import PhotoType
from .sockets import CATEGORY, provenance_of

# A batch is encoded on several threads, as long as that holds no more pixels than this at once.
THREADS = min(8, os.cpu_count() or 1)
PIXELS_AT_ONCE = 100_000_000


class H3KilnSave(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        name = "In place of the prefix's last part and the counter. A name that is taken gets -2, -3 and so on."
        return io.Schema(
            node_id="H3KilnSave",
            display_name="H3 Kiln Save Image",
            category=CATEGORY,
            description="Saves faster than ComfyUI's own node, and writes each picture's seed and settings into it.",
            inputs=[
                io.Image.Input("images", tooltip="From the Sampler or Stitch. Others are saved with the graph alone."),
                io.String.Input(
                    "filename_prefix",
                    default="h3-kiln",
                    tooltip="Under the output folder. %date:yyyy-MM-dd% and %seed% are filled in.",
                ),
                io.Combo.Input(
                    "format",
                    list(outputs.FORMATS),
                    default="png",
                    optional=True,
                    tooltip="png and tiff are exact, and hold 16 bits. ComfyUI opens the graph of a png or a webp.",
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
                PhotoType.Input(
                    "photo",
                    optional=True,
                    tooltip="From Load Photo. The picture is written in that file's depth and profile, with its alpha "
                    "and credits, and a pixel that has not changed keeps its bits.",
                ),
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
        photo: Photo | None = None,
    ) -> io.NodeOutput:
        progress = NodeProgress()
        own_records = provenance_of(images)
        images = images[..., None] if images.ndim == 3 else images  # some nodes send grey without a channel axis
        size = Size.of_pixels(images)
        if format == "jpeg" and images.shape[-1] in (2, 4):
            raise KilnError("The pictures have alpha, which a JPEG cannot hold. Choose png or webp.")
        graph = {"prompt": cls.hidden.prompt, **(cls.hidden.extra_pnginfo or {})}
        source = source_texts()
        delivery = watch().delivery
        warnings: list[str] = []  # the pool's threads do not know the running node

        def encode(image: torch.Tensor, record: Record) -> bytes:
            picture = Photo.of(to_bytes(image))
            if photo is not None:
                picture = photo.holding(picture, warnings.append)
            delivered = delivery.add(picture, record) if delivery else None
            if not folders.saves_metadata():
                return outputs.write(picture, format, quality, {}, warnings.append)
            texts = records.texts(record, graph) | source
            return delivered or outputs.write(picture, format, quality, texts, warnings.append)

        # Before the work, so that a bad prefix is refused at once.
        paths = _paths(filename_prefix, safe(name), size, own_records)
        threads = 1 if delivery else min(THREADS, max(1, PIXELS_AT_ONCE // size.area))  # a reply keeps its order
        shown = []
        with ThreadPoolExecutor(threads) as pool:
            for (place, stem), file in zip(paths, pool.map(encode, images, own_records), strict=True):
                path = files.write_new(place.folder / f"{stem}{outputs.FORMATS[format]}", file)
                shown.append({"filename": path.name, "subfolder": place.subfolder, "type": "output"})
        for warning in dict.fromkeys(warnings):
            progress.warn(warning)
        return io.NodeOutput(ui=progress.ui() | {"images": shown})


def _paths(prefix: str, name: str, size: Size, batch: list[Record]) -> list[tuple[folders.Place, str]]:
    """For each picture its folder, and its name without the ending."""
    paths = []
    counts: Counter[str] = Counter()
    places: dict[str, folders.Place] = {}
    for index, record in enumerate(batch):
        own = folders.with_seed(prefix, record.get("seed"))
        if own not in places:
            places[own] = folders.output_place(own, size, numbered=not name)
        place = places[own]
        stem = place.stem.replace("%batch_num%", str(index))
        paths.append((place, name or f"{stem}_{place.counter + counts[own]:05}_"))
        counts[own] += 1
    return paths


NODES = [H3KilnSave]
