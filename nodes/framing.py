"""Size, Crop, Stitch and Keep Unchanged: the nodes that frame a picture and need no model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from comfy_api.latest import io, ui

from ..engine.pictures import masks, sizes
from ..engine.pictures.changes import describe_change, keep_unchanged
from ..engine.pictures.cutouts import CutOut, cut_outs
from ..engine.pictures.references import to_floats
from ..engine.pictures.stitching import Seam, as_colour, checked_edits, stitch
from ..engine.size import Size
from ..errors import KilnError
from ..pipeline.pictures.photo import Photo
from .host.model_management import to_intermediate
from .host.node import Node, watch
from .host.progress import PREVIEW_SIDE, NodeProgress
from .sockets import CATEGORY, provenance_of, setting, with_provenance

T = TypeVar("T")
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
            shape = Size.of_pixels(as_colour(image))
        size = sizes.size_for(shape, megapixels)
        lines = [str(size)]
        if image is not None and ratio != SOURCE:
            lines.append(f"The picture is not used: choose '{SOURCE}' for that.")
        return io.NodeOutput(size.width, size.height, ui={"text": ["\n".join(lines)]})


@dataclass(frozen=True, eq=False)
class Crop:
    """Where one cut-out came from."""

    source: torch.Tensor  # [1, height, width, 3 or 4]
    cuts: list[CutOut]  # all of that picture
    index: int


def _one_mask(mask: torch.Tensor, size: Size) -> torch.Tensor:
    checked = masks.checked_masks(mask, "The mask")
    if len(checked) != 1:
        raise KilnError(f"A masked edit takes one mask, not {len(checked)}. Pick one or combine them.")
    masks.check_shape(checked, "The mask", size, "the picture")
    return masks.resized(checked, size)[0]


def _one_picture(image: torch.Tensor) -> torch.Tensor:
    image = as_colour(image)
    if len(image) != 1:
        raise KilnError(
            f"A masked edit takes one picture, not {len(image)}. Split the batch with Rebatch Images, size 1."
        )
    return image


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
                io.Mask.Input("mask", tooltip="Where the picture may change. It has the picture's proportions."),
                setting("margin"),
                io.Boolean.Input(
                    "whole_frame",
                    default=False,
                    optional=True,
                    tooltip="Show the model the whole picture. Stitch still changes only what is masked.",
                ),
                setting("grow", optional=True),
                io.Boolean.Input(
                    "separate",
                    default=True,
                    optional=True,
                    advanced=True,
                    tooltip="Spots whose margins do not meet each get a cut-out, and so a run of the model.",
                ),
            ],
            outputs=[
                io.Image.Output(
                    display_name="image", is_output_list=True, tooltip="Each cut-out, for Encode's image_1."
                ),
                CropType.Output(display_name="crop", is_output_list=True, tooltip="Where it came from, for Stitch."),
                io.Mask.Output(display_name="mask", is_output_list=True, tooltip="Its part of the mask, as grown."),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        image: torch.Tensor,
        mask: torch.Tensor,
        margin: int,
        whole_frame: bool = False,
        grow: int = 0,
        separate: bool = True,
    ) -> io.NodeOutput:
        source = _one_picture(image)
        cuts = cut_outs(_one_mask(mask, Size.of_pixels(source)), margin, grow, whole_frame, separate)
        return io.NodeOutput(
            [to_intermediate(source[0][cut.box.index][None].clone()) for cut in cuts],
            [Crop(source, cuts, index) for index in range(len(cuts))],
            [to_intermediate(cut.mask[None].clone()) for cut in cuts],
            ui={"text": ["\n".join(str(cut.box) for cut in cuts)]},
        )


def _nth(values: Sequence[T], index: int) -> T:
    """As ComfyUI pairs lists for any other node: a shorter one repeats its last value."""
    return values[min(index, len(values) - 1)]


class H3KilnStitch(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnStitch",
            display_name="H3 Kiln Stitch",
            category=CATEGORY,
            description="Pastes edited cut-outs back. Outside the mask the source keeps its exact values.",
            inputs=[
                io.Image.Input("image", tooltip="Each edited cut-out, at any scale. A batch gives a batch."),
                CropType.Input("crop", tooltip="From Crop."),
                setting("feather", optional=True),
                setting("match_colour", optional=True),
                io.Boolean.Input(
                    "blend",
                    default=True,
                    optional=True,
                    advanced=True,
                    tooltip="Cross-fade where the mask is grey. Turn it off if the Sampler has Crop's mask, since it "
                    "has made a weaker change there already.",
                ),
            ],
            outputs=[
                io.Image.Output(
                    display_name="image",
                    is_output_list=True,
                    tooltip="The source, at its own size, with the masked area edited.",
                )
            ],
            is_input_list=True,
        )

    @classmethod
    def execute(
        cls,
        image: Sequence[torch.Tensor],
        crop: Sequence[Crop],
        feather: Sequence[int] = (0,),
        match_colour: Sequence[bool] = (False,),
        blend: Sequence[bool] = (True,),
    ) -> io.NodeOutput:
        if not image or not crop:
            return io.NodeOutput([])
        if len(image) != len(crop) and any(len(each.cuts) > 1 for each in crop):
            raise KilnError(
                f"Crop made {len(crop)} cut-outs, and there are {len(image)} edits. With a list of prompts or seeds, "
                "turn off Crop's separate."
            )
        progress = NodeProgress()
        stitched = []
        for index in range(max(len(image), len(crop), len(feather), len(match_colour), len(blend))):
            own = _nth(crop, index)
            if own.index < len(own.cuts) - 1:
                continue  # the picture is put together at its last cut-out
            edits = [_nth(image, min(index, len(image) - 1) - back) for back in reversed(range(len(own.cuts)))]
            if len({provenance_of(edit)[0].get("prompt") for edit in edits}) > 1:
                progress.warn("Each spot got its own prompt. For a picture from each prompt, turn off Crop's separate.")
            seam = Seam(_nth(feather, index), _nth(match_colour, index), _nth(blend, index))
            picture = to_intermediate(stitch(own.source, own.cuts, edits, seam))
            stitched.append(with_provenance(picture, provenance_of(edits[0])))
        return io.NodeOutput(stitched, ui=progress.ui())


class H3KilnKeepUnchanged(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnKeepUnchanged",
            display_name="H3 Kiln Keep Unchanged",
            category=CATEGORY,
            description="Finds what an edit changed, and keeps the source's own pixels everywhere else.",
            inputs=[
                io.Image.Input("image", tooltip="The edit, at any scale. A batch gives a batch."),
                io.Image.Input("source", tooltip="The picture that was edited: Encode's Picture 1."),
                setting("grow", optional=True),
                setting("feather", optional=True),
                setting("match_colour", optional=True),
            ],
            outputs=[
                io.Image.Output(display_name="image", tooltip="The source, at its own size, with the change."),
                io.Mask.Output(display_name="mask", tooltip="What was found to have changed."),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls, image: torch.Tensor, source: torch.Tensor, grow: int = 0, feather: int = 0, match_colour: bool = False
    ) -> io.NodeOutput:
        edits = checked_edits(image)
        pictures = _one_picture(source).repeat(len(edits), 1, 1, 1)
        seam = Seam(feather, match_colour)
        found = [keep_unchanged(picture, edit, grow, seam) for picture, edit in zip(pictures, edits, strict=True)]
        progress = NodeProgress()
        delivery = watch().delivery
        for mask in found:
            # A route's client sees only warnings.
            report = progress.inform if mask.any() and not delivery else progress.warn
            report(describe_change(mask))
        result = with_provenance(to_intermediate(pictures), provenance_of(image))
        output_masks = to_intermediate(to_floats(torch.stack(found)))
        if delivery:
            delivery.found_masks += map(Photo.of, found)
            return io.NodeOutput(result, output_masks, ui=progress.ui())
        return io.NodeOutput(result, output_masks, ui=progress.ui() | _preview(output_masks))


def _preview(found: torch.Tensor) -> dict[str, object]:
    """Small, since ComfyUI writes it to a file."""
    step = math.ceil(max(found.shape[1:]) / PREVIEW_SIDE)
    return ui.PreviewMask(found[:, ::step, ::step]).as_dict()


NODES = [H3KilnSize, H3KilnCrop, H3KilnStitch, H3KilnKeepUnchanged]
