"""Encode, and the Reference that sizes one of its pictures."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from comfy_api.latest import io

from ..engine.conditioning import BOTH, USES, Conditioning
from ..engine.pictures.references import MAX_PICTURES, MAX_SHORT_EDGE, Picture, to_images
from ..engine.pictures.sizes import MULTIPLE
from ..engine.size import Size
from ..engine.text.prompt import MAX_TOKENS
from ..engine.text.weights import Phrase
from ..errors import KilnError
from .host.node import Node
from .host.progress import NodeProgress
from .host.workers import Cluster, executor_for
from .sockets import CATEGORY, ClusterType, ConditioningType, EncoderType, ReferenceType, setting

if TYPE_CHECKING:  # it imports diffusers
    from ..loaders.handles import EncoderHandle

SOCKETS = [f"image_{number}" for number in range(1, MAX_PICTURES + 1)]
SHOWN_PHRASES = 20
Socket = torch.Tensor | tuple[Picture, ...]  # an IMAGE, or what Reference gives


def _pictures(sockets: Mapping[str, Socket | None]) -> list[Sequence[Picture]]:
    """For each wired socket in turn, its pictures in batch order."""
    wired = {name: value for name in SOCKETS if (value := sockets.get(name)) is not None}
    if list(wired) != SOCKETS[: len(wired)]:
        gap = next(name for name in SOCKETS if name not in wired)
        raise KilnError(
            f"{list(wired)[-1]} has a picture but {gap} is empty or bypassed, which would renumber the pictures. "
            "Close the gap, and check the prompt's <Picture N>."
        )
    groups: list[Sequence[Picture]] = []
    for name, value in wired.items():
        groups.append(_pictures_of(value, name, before=sum(map(len, groups))))
    return groups


def _pictures_of(value: Socket, name: str, before: int = 0) -> Sequence[Picture]:
    """`before` counts the pictures on earlier sockets. A batch that is too large is refused before it is converted."""
    if isinstance(value, tuple):
        return value
    if getattr(value, "ndim", 0) == 4 and before + len(value) > MAX_PICTURES:
        raise KilnError(
            f"With {name} there are {before + len(value)} pictures, and the model takes {MAX_PICTURES}. Remove some."
        )
    return [Picture(image) for image in to_images(value, name)]


def summary(conditioning: Conditioning) -> list[str]:
    """What it holds and costs, for a node to show."""
    lines = [f"{conditioning.tokens} encoder tokens ({conditioning.encoder.precision})"]
    for number, reference in enumerate(conditioning.references, 1):
        size = Size.of_pixels(reference.pixels)
        cost = f"{size}, {size.divided(MULTIPLE).area} more tokens"
        lines.append(f"Picture {number}: {cost if reference.use == BOTH else reference.use}")
    return lines


def _weights_read(phrases: Sequence[Phrase]) -> list[str]:
    lines = [f"Weight {phrase.weight:g}: {phrase.text:.60}" for phrase in phrases[:SHOWN_PHRASES]]
    if len(phrases) > SHOWN_PHRASES:
        lines.append(f"and {len(phrases) - SHOWN_PHRASES} more weights")
    return lines


class H3KilnEncode(Node):
    ABOUT_INPUTS = f" It takes {MAX_PICTURES} pictures at most, as images.{SOCKETS[0]} to images.{SOCKETS[-1]}."

    @classmethod
    def define_schema(cls) -> io.Schema:
        picture = io.MultiType.Input(
            "image",
            [io.Image, ReferenceType],
            tooltip="The prompt calls these <Picture 1> and so on: socket by socket, and a batch in its own order.",
        )
        return io.Schema(
            node_id="H3KilnEncode",
            display_name="H3 Kiln Encode",
            category=CATEGORY,
            description="Reads the prompt, and up to 16 pictures to edit or draw from.",
            search_aliases=["H3 prompt", "H3 text encode"],
            inputs=[
                EncoderType.Input("encoder", tooltip="From the H3 Kiln Encoder Loader."),
                io.String.Input(
                    "prompt",
                    multiline=True,
                    dynamic_prompts=False,
                    default="",
                    tooltip=f"Up to {MAX_TOKENS} tokens. Long, complete descriptions work best.",
                ),
                io.Autogrow.Input("images", io.Autogrow.TemplateNames(picture, SOCKETS, min=0), optional=True),
                setting("soft_start", optional=True),
                ClusterType.Input(
                    "cluster", optional=True, tooltip="From H3 Kiln Cluster, to keep the encoder on its first worker."
                ),
                setting("prompt_weights", optional=True),
            ],
            outputs=[ConditioningType.Output(display_name="conditioning", tooltip="For the H3 Kiln Sampler.")],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        encoder: "EncoderHandle",
        prompt: str,
        images: Mapping[str, Socket | None] | None = None,
        soft_start: bool = False,
        cluster: Cluster | None = None,
        prompt_weights: bool = False,
    ) -> io.NodeOutput:
        progress = NodeProgress()
        from ..pipeline.encoding import Encoding

        groups = _pictures(images or {})
        pictures = [picture for group in groups for picture in group]
        encoding = Encoding(encoder, prompt, pictures, soft_start, prompt_weights)
        for warning in encoding.warnings:
            progress.warn(warning)
        conditioning = executor_for(cluster).encode(encoding, progress)
        ui = progress.ui(*summary(conditioning), *_weights_read(encoding.phrases))
        return io.NodeOutput(conditioning, ui=ui | {"pictures": [len(group) for group in groups]})


class H3KilnReference(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnReference",
            display_name="H3 Kiln Reference",
            category=CATEGORY,
            description="Makes one of Encode's pictures cheaper. At 2048 px it costs as many tokens as the result.",
            inputs=[
                # With its own output's type too, or the frontend would drop the picture when the node is bypassed.
                io.MultiType.Input("image", [io.Image, ReferenceType], tooltip="A picture, or a batch of them."),
                io.Int.Input(
                    "short_edge",
                    default=0,
                    min=0,
                    max=MAX_SHORT_EDGE,
                    step=32,
                    tooltip="Pixels along the shorter side; half of it costs a quarter of the tokens. 0 is the "
                    "model's own rule, which keeps it between 1024 and 2048.",
                ),
                io.Combo.Input(
                    "use",
                    list(USES),
                    default=BOTH,
                    tooltip="both: the transformer gets its pixels too. encoder only: much cheaper, and passes on "
                    "what it shows but not its details.",
                ),
            ],
            outputs=[ReferenceType.Output(display_name="reference", tooltip="For one of Encode's image sockets.")],
        )

    @classmethod
    def execute(cls, image: Socket, short_edge: int, use: str) -> io.NodeOutput:
        return io.NodeOutput(tuple(Picture(each.image, short_edge, use) for each in _pictures_of(image, "image")))


NODES = [H3KilnEncode, H3KilnReference]
