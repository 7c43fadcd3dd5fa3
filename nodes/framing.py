"""Size, Crop and Stitch: the nodes that frame a picture and need no model."""

import torch
from comfy_api.latest import io

from ..engine.pictures import masks, sizes
from ..errors import KilnError
from .host.node import Node
from .sockets import CATEGORY, provenance_of, with_provenance

SOURCE = "source"
CropType = io.Custom("H3KILN_CROP")


class H3KilnSize(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnSize",
            display_name="H3 Kiln Size",
            category=CATEGORY,
            description="A width and height for the Sampler, from an aspect ratio and an area.",
            inputs=[
                io.Combo.Input(
                    "ratio", [*sizes.RATIOS, SOURCE], default="1:1", tooltip="Width to height. 'source' follows image."
                ),
                io.Float.Input(
                    "megapixels",
                    default=4.0,
                    min=0.01,
                    max=sizes.MAX_MEGAPIXELS,
                    step=0.01,
                    tooltip="In units of 1024x1024 pixels. The model is made for about 4 to 20, and is best near 16.",
                ),
                io.Image.Input("image", optional=True, tooltip="The picture whose ratio 'source' follows."),
            ],
            outputs=[io.Int.Output(display_name=side, tooltip="A multiple of 32.") for side in ("width", "height")],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, ratio: str, megapixels: float, image: torch.Tensor | None = None) -> io.NodeOutput:
        if ratio != SOURCE:
            shape = sizes.RATIOS[ratio]
        elif image is None:
            raise KilnError("The ratio 'source' needs a picture. Connect one to image, or choose a ratio.")
        else:
            shape = image.shape[2], image.shape[1]
        width, height = sizes.size_for(shape, megapixels)
        unused = (
            f"\nThe picture is not used: choose '{SOURCE}' for that." if image is not None and ratio != SOURCE else ""
        )
        return io.NodeOutput(width, height, ui={"text": [f"{width}x{height}{unused}"]})


class H3KilnCrop(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnCrop",
            display_name="H3 Kiln Crop",
            category=CATEGORY,
            description="Cuts out a mask's surroundings for Encode, so that a small region gets the whole canvas.",
            inputs=[
                io.Image.Input("image", tooltip="The picture to edit."),
                io.Mask.Input("mask", tooltip="Where the picture may change. It has the picture's size."),
                io.Int.Input(
                    "margin", default=128, min=0, max=16384, tooltip="Pixels around the mask that the model also sees."
                ),
                io.Boolean.Input(
                    "whole_frame",
                    default=False,
                    optional=True,
                    tooltip="Show the model the whole picture. Stitch still changes only what is masked.",
                ),
            ],
            outputs=[
                io.Image.Output(display_name="image", tooltip="The cut-out, for Encode's image_1."),
                CropType.Output(display_name="crop", tooltip="Where it came from, for Stitch."),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, image: torch.Tensor, mask: torch.Tensor, margin: int, whole_frame: bool = False) -> io.NodeOutput:
        crop = masks.crop(image, mask, margin, whole_frame)
        text = f"{crop.size[0]}x{crop.size[1]} from x={crop.columns.start}, y={crop.rows.start}"
        return io.NodeOutput(crop.image.clone(), crop, ui={"text": [text]})


class H3KilnStitch(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnStitch",
            display_name="H3 Kiln Stitch",
            category=CATEGORY,
            description="Pastes an edited cut-out back. Outside the mask the source keeps its exact values.",
            inputs=[
                io.Image.Input("image", tooltip="The edited cut-out, at any scale. A batch gives a batch."),
                CropType.Input("crop", tooltip="From Crop."),
                io.Int.Input(
                    "feather",
                    default=0,
                    min=0,
                    max=1024,
                    optional=True,
                    tooltip="Pixels over which the edit fades in, inwards from the mask's edge.",
                ),
                io.Boolean.Input(
                    "match_colour",
                    default=False,
                    optional=True,
                    tooltip="Undo the edit's colour drift, as measured on the unmasked part of the cut-out.",
                ),
            ],
            outputs=[
                io.Image.Output(
                    display_name="image", tooltip="The source, at its own size, with the masked area edited."
                )
            ],
        )

    @classmethod
    def execute(
        cls, image: torch.Tensor, crop: masks.Crop, feather: int = 0, match_colour: bool = False
    ) -> io.NodeOutput:
        return io.NodeOutput(with_provenance(masks.stitch(image, crop, feather, match_colour), provenance_of(image)))


NODES = [H3KilnSize, H3KilnCrop, H3KilnStitch]
