"""The twin of ComfyUI's MiniMaxH3ImageConditioning, which Convert puts in its place."""

from collections.abc import Mapping

import torch
from comfy_api.latest import io
from PIL import Image

from ..engine.pictures.references import MAX_PICTURES, EdgeLimits, Picture, to_images
from ..engine.pictures.sizes import MULTIPLE
from ..engine.size import Size
from ..engine.weights import RELEASED
from ..errors import KilnError
from ..pipeline.request import MAX_SIDE, Request
from .encode import summary
from .host import model_management
from .host.clip import KilnClip
from .host.conditioning import PIXELS_PER_LATENT, to_core
from .host.node import Node
from .host.progress import NodeProgress
from .host.vae import KilnVae, checked_vae
from .sockets import CATEGORY

SOCKETS = 100  # as the built-in node has, so that any of its links finds its socket


class H3KilnImageConditioning(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        picture = io.Image.Input(
            "image",
            tooltip="The prompt calls these <Picture 1> and so on. Only the first picture of a batch counts, and "
            "later pictures move up into an empty or bypassed socket's place.",
        )
        sides = [
            io.Int.Input(
                side,
                default=0,
                min=0,
                max=MAX_SIDE,
                step=MULTIPLE,
                tooltip=f"Of the latent, in pixels. 0 is Picture 1's {side} once its short edge is brought into 1024 "
                "to 2048, or 2048 if there is no picture.",
            )
            for side in ("width", "height")
        ]
        return io.Schema(
            node_id="H3KilnImageConditioning",
            display_name="H3 Kiln Image Conditioning",
            category=CATEGORY,
            description="ComfyUI's MiniMax H3 Image Conditioning, with the same meaning, for the pack's models.",
            inputs=[
                io.Clip.Input("clip", tooltip="From H3 Kiln To CLIP."),
                io.Vae.Input(
                    "vae",
                    optional=True,
                    tooltip="From the H3 Kiln VAE Loader. Without it, only the text encoder sees the pictures.",
                ),
                io.String.Input(
                    "prompt",
                    multiline=True,
                    dynamic_prompts=True,
                    tooltip="The canvas picks one of each {a|b} and drops // comments. It may be blank.",
                ),
                *sides,
                io.Autogrow.Input(
                    "images", io.Autogrow.TemplatePrefix(picture, "image_", min=0, max=SOCKETS), optional=True
                ),
            ],
            outputs=[
                io.Conditioning.Output(display_name="positive", tooltip="For KSampler's positive."),
                io.Latent.Output(tooltip="Empty, of the size that the built-in node gives."),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        clip: object,
        prompt: str,
        width: int,
        height: int,
        vae: KilnVae | None = None,
        images: Mapping[str, torch.Tensor | None] | None = None,
    ) -> io.NodeOutput:
        progress = NodeProgress()
        from ..pipeline.encoding import Encoding
        from ..pipeline.executor import LocalExecutor
        from ..pipeline.vae_stages import encode_references

        if not isinstance(clip, KilnClip):
            raise KilnError("clip is not from H3 Kiln To CLIP. Connect that, or use ComfyUI's own conditioning node.")
        pictures = _pictures(images or {}, clip.handle.limits, progress)
        encoding = Encoding(clip.handle, prompt, pictures, soft_start=False, prompt_weights=clip.prompt_weights)
        for warning in encoding.warnings:
            progress.warn(warning)
        conditioning = LocalExecutor(clip.patcher.load_device).encode(encoding, progress)
        posteriors = []
        if vae is not None:
            posteriors = encode_references(checked_vae(vae).handle, conditioning, None, True, vae.device, progress)

        default = pictures[0].size if pictures else Request().size(None)
        latent = Size(width or default.width, height or default.height).divided(PIXELS_PER_LATENT)
        samples = model_management.to_intermediate(torch.zeros(1, RELEASED.in_channels, 1, *latent.shape))
        ui = progress.ui(*summary(conditioning))
        return io.NodeOutput(to_core(conditioning, posteriors, samples.device), {"samples": samples}, ui=ui)


def _pictures(sockets: Mapping[str, torch.Tensor | None], limits: EdgeLimits, progress: NodeProgress) -> list[Picture]:
    """The first picture of each socket that has any, in the sockets' order, at the built-in node's size."""
    batches = {name: batch for name, batch in sockets.items() if batch is not None}
    if len(batches) > MAX_PICTURES:
        raise KilnError(f"There are {len(batches)} pictures, and the model takes {MAX_PICTURES}. Remove some.")
    pictures = []
    for name in sorted(batches, key=lambda name: int(name.rpartition("_")[2])):
        if len(batches[name]) > 1:
            progress.warn(f"{name} has {len(batches[name])} pictures. As on the built-in node, only the first counts.")
        picture = Picture(to_images(batches[name][:1], name)[0])
        picture.sizes(limits, name)  # refuses one that is too small or too thin
        pixels = picture.resized(reference_size(picture.size, limits))
        pictures.append(Picture(Image.fromarray(pixels.numpy())))
    return pictures


def reference_size(size: Size, limits: EdgeLimits) -> Size:
    """With its short edge brought within the limits, and each side then rounded to whole tokens."""
    short_edge = min(size)
    wanted = min(max(short_edge, limits.reference_min_short_edge), limits.reference_max_short_edge)
    scale = wanted / short_edge
    return Size(*(max(round(side * scale / MULTIPLE), 1) * MULTIPLE for side in size))


NODES = [H3KilnImageConditioning]
