"""Encode, and the Reference that sizes one of its pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

from comfy_api.latest import io

from ..engine.conditioning import BOTH, USES, Conditioning
from ..engine.pictures.references import MAX_PICTURES, MAX_SHORT_EDGE, Picture, to_images
from ..engine.text.prompt import MAX_TOKENS
from ..errors import KilnError
from .host import preflight
from .host.node import Node
from .host.progress import NodeProgress
from .host.workers import executor_for
from .sockets import CATEGORY, ClusterType, ConditioningType, EncoderType, ReferenceType, setting

SOCKETS = [f"image_{number}" for number in range(1, MAX_PICTURES + 1)]


def _pictures(sockets: Mapping[str, Any]) -> list[Picture]:
    """Socket by socket, and within a socket in batch order."""
    wired = [name for name in SOCKETS if sockets.get(name) is not None]
    if wired != SOCKETS[: len(wired)]:
        gap = next(name for name in SOCKETS if name not in wired)
        raise KilnError(
            f"{wired[-1]} has a picture but {gap} is empty or bypassed, which would renumber the pictures. "
            "Close the gap, and check the prompt's <Picture N>."
        )
    pictures: list[Picture] = []
    for name in wired:
        pictures += _pictures_of(sockets[name], name, len(pictures))
    return pictures


def _pictures_of(value: Any, name: str, before: int) -> Sequence[Picture]:
    if isinstance(value, tuple) and all(isinstance(item, Picture) for item in value):
        return value
    if getattr(value, "ndim", 0) == 4 and (count := before + len(value)) > MAX_PICTURES:
        raise KilnError(f"With {name} there are {count} pictures, and the model takes {MAX_PICTURES}. Remove some.")
    return [*map(Picture, to_images(value, name))]


def summary(conditioning: Conditioning) -> list[str]:
    lines = [f"{conditioning.tokens} encoder tokens ({conditioning.encoder.precision})"]
    for number, reference in enumerate(conditioning.references, 1):
        height, width = reference.pixels.shape[:2]
        cost = f"{width}x{height}, {(width // 32) * (height // 32)} more tokens"
        lines.append(f"Picture {number}: {cost if reference.use == BOTH else reference.use}")
    return lines


def encoded(conditioning: Any, progress: NodeProgress) -> Conditioning:
    """Encode may have left its work undone."""
    return conditioning if isinstance(conditioning, Conditioning) else executor_for(None).encode(conditioning, progress)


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
            inputs=[
                EncoderType.Input("encoder", tooltip="From the H3 Kiln Encoder Loader."),
                io.String.Input(
                    "prompt",
                    multiline=True,
                    dynamic_prompts=False,
                    default="",
                    tooltip=f"Taken as written, up to {MAX_TOKENS} tokens. Long, complete descriptions work best.",
                ),
                io.Autogrow.Input("images", io.Autogrow.TemplateNames(picture, SOCKETS, min=0), optional=True),
                setting("soft_start", optional=True),
                ClusterType.Input(
                    "cluster", optional=True, tooltip="From H3 Kiln Cluster, to keep the encoder on its first worker."
                ),
            ],
            outputs=[ConditioningType.Output(display_name="conditioning", tooltip="For the H3 Kiln Sampler.")],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        encoder: Any,
        prompt: str,
        images: Mapping[str, Any] | None = None,
        soft_start: bool = False,
        cluster: Any = None,
    ) -> io.NodeOutput:
        progress = NodeProgress()
        from ..pipeline.encoding import Encoding

        encoding = Encoding(encoder, prompt, _pictures(images or {}), soft_start)
        for warning in encoding.warnings:
            progress.warn(warning)
        if (jobs := preflight.check(encoding.outline)) is None:
            return io.NodeOutput(encoding, ui=progress.ui("Left for the Sampler, which has an error to show."))
        conditioning = executor_for(cluster).encode(encoding, progress, next(iter(jobs), None))
        return io.NodeOutput(conditioning, ui=progress.ui(*summary(conditioning)))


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
    def execute(cls, image: Any, short_edge: int, use: str) -> io.NodeOutput:
        return io.NodeOutput(tuple(Picture(each.image, short_edge, use) for each in _pictures_of(image, "image", 0)))


NODES = [H3KilnEncode, H3KilnReference]
