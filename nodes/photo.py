"""Load Photo: a picture for the graph, and its file's own pixels for Save Image."""

from pathlib import Path

import torch
from comfy_api.latest import io

from ..engine.pictures.masks import UNPAINTED
from ..engine.pictures.references import to_floats
from ..errors import KilnError
from ..loaders.safetensors.header import File
from ..pipeline.pictures import images
from ..pipeline.pictures.inputs import MAX_TILED_PIXELS, read_mask
from ..pipeline.pictures.painted import Painting
from ..pipeline.pictures.photo import Photo, Warn
from .host import folders
from .host.model_management import to_intermediate
from .host.node import Node, watch
from .host.progress import NodeProgress
from .sockets import CATEGORY

PhotoType = io.Custom("H3KILN_PHOTO")
# The mask editor's files for one painting begin with these, and end alike.
EDITORS_RESULT = "clipspace-painted-masked-"
EDITORS_MASK = "clipspace-mask-"
EDITORS_STROKES = "clipspace-paint-"


def image_of(photo: Photo) -> torch.Tensor:
    """ComfyUI's IMAGE, in sRGB."""
    return _as_batch(torch.from_numpy(photo.srgb()))


def _as_batch(pixels: torch.Tensor) -> torch.Tensor:
    return to_intermediate(to_floats(pixels)[None])


def _painted(copy: Path, original: Path, warn: Warn) -> tuple[Photo, torch.Tensor, torch.Tensor]:
    """The photo, its pixels with any strokes of the colour brush, and the mask that was painted on it."""
    photo = images.read(original, original.name, warn)
    masked, strokes = (
        copy.with_name(copy.name.replace(EDITORS_RESULT, own)) for own in (EDITORS_MASK, EDITORS_STROKES)
    )
    painting = Painting(photo, images.read(masked if masked.is_file() else copy, copy.name, warn), original.name)
    pixels = photo.srgb()
    if strokes != copy and strokes.is_file():
        painting.draw(pixels, images.read(strokes, strokes.name, warn))
    return photo, torch.from_numpy(pixels), painting.mask()


class H3KilnLoadPhoto(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnLoadPhoto",
            display_name="H3 Kiln Load Photo",
            category=CATEGORY,
            description="Loads a photo so that Save Image can give it back with its depth, profile, alpha and credits.",
            inputs=[
                io.Combo.Input(
                    "image",
                    folders.input_pictures(),
                    upload=io.UploadType.image,
                    tooltip="A file in ComfyUI's input. To paint a mask, right-click the node: Open in Mask Editor.",
                ),
                io.String.Input(
                    "original",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="Filled in when the mask editor puts its 8-bit copy into image: the photo that it is of.",
                ),
                io.String.Input(
                    "mask_file",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="A file in input, in place of a painted mask: transparent, or else white, where the photo "
                    "may change.",
                ),
            ],
            outputs=[
                io.Image.Output(display_name="image", tooltip="Upright, and in sRGB."),
                io.Mask.Output(display_name="mask", tooltip="What was painted. The photo's transparency is no mask."),
                PhotoType.Output(display_name="photo", tooltip="The file's own pixels, for H3 Kiln Save Image."),
                io.String.Output(display_name="name", tooltip="The file's name without its ending."),
            ],
        )

    @classmethod
    def validate_inputs(cls, image: str | None = None) -> bool | str:
        """In place of ComfyUI's own check, which knows only the files that lie in input itself."""
        try:
            if image is not None:  # None is a linked input
                folders.input_file(image)
        except KilnError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, **names: str | None) -> object:
        try:
            return repr([File.at(folders.input_file(name)) for name in names.values() if name])
        except KilnError:
            return float("nan")

    @classmethod
    def execute(cls, image: str, original: str = "", mask_file: str = "") -> io.NodeOutput:
        progress = NodeProgress()
        # A route has read its uploads already, and has warned of them under the names that its client knows.
        warn = (lambda _: None) if watch().delivery else progress.warn
        path = folders.input_file(image)
        is_copy = path.name.startswith("clipspace-")
        if is_copy and original:
            copy = path
            path = folders.input_file(original)
            photo, pixels, mask = _painted(copy, path, warn)
        elif is_copy:
            warn("This is the mask editor's 8-bit copy. Name the photo in original, to keep its own pixels.")
            masked = images.read(path, path.name, warn)
            photo = masked.without_alpha()
            pixels = torch.from_numpy(photo.srgb())
            mask = Painting(photo, masked, path.name).mask()
        else:
            # This node cannot know whether the graph works in tiles, so it has the higher limit.
            photo = images.read(path, path.name, warn, MAX_TILED_PIXELS)
            pixels = torch.from_numpy(photo.srgb())
            mask = torch.zeros(UNPAINTED.shape, dtype=torch.uint8)
        if mask_file:
            mask = read_mask(folders.input_file(mask_file), warn, MAX_TILED_PIXELS)
            photo = photo.to_be_filled(mask.numpy())
        return io.NodeOutput(_as_batch(pixels), _as_batch(mask), photo, path.stem, ui=progress.ui())


NODES = [H3KilnLoadPhoto]
