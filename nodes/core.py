"""The pack's models and conditioning in ComfyUI's socket types, for KSampler and the nodes around it."""

from typing import TYPE_CHECKING, Any

import torch
from comfy_api.latest import io

from ..engine.conditioning import Conditioning
from ..engine.pictures.sizes import MULTIPLE
from ..engine.size import Size
from ..engine.weights import RELEASED
from ..errors import KilnError
from ..pipeline.request import Request
from .host import model_management
from .host.clip import KilnClip
from .host.conditioning import PIXELS_PER_LATENT, to_core
from .host.node import Node
from .host.progress import NodeProgress
from .host.vae import KilnVae, checked_vae
from .sockets import CATEGORY, ConditioningType, EncoderType, TransformerType, setting

if TYPE_CHECKING:  # they import diffusers, and ComfyUI imports this file as it starts
    from ..engine.vae.autoencoder import Posterior
    from ..loaders.handles import EncoderHandle, TransformerHandle


class H3KilnToModel(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnToModel",
            display_name="H3 Kiln To Model",
            category=CATEGORY,
            description="The transformer as ComfyUI's MODEL. For its own picture: 6 steps, euler, simple and cfg 1.",
            inputs=[
                TransformerType.Input("transformer", tooltip="From the H3 Kiln Transformer Loader, or a LoRA."),
                setting("kernels"),
                setting("attention", optional=True, advanced=True),
                setting("spacing", optional=True, advanced=True),
            ],
            outputs=[
                io.Model.Output(display_name="model", tooltip="For KSampler, LoRA loaders and other model patches.")
            ],
        )

    @classmethod
    def execute(cls, transformer: "TransformerHandle", **settings: Any) -> io.NodeOutput:
        NodeProgress()  # it names a broken library
        request = Request(**settings)
        try:
            from .host.model import to_model

            return io.NodeOutput(to_model(transformer, request))
        except (ImportError, AttributeError, TypeError) as error:
            raise KilnError(
                f"To Model does not work with this release of ComfyUI ({error}). Use the H3 Kiln Sampler, which does "
                "not depend on it, and update H3 Kiln."
            ) from error


class H3KilnToClip(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnToClip",
            display_name="H3 Kiln To CLIP",
            category=CATEGORY,
            description="The text encoder as ComfyUI's CLIP.",
            inputs=[
                EncoderType.Input("encoder", tooltip="From the H3 Kiln Encoder Loader."),
                setting("prompt_weights", optional=True),
            ],
            outputs=[io.Clip.Output(display_name="clip", tooltip="For CLIP Text Encode.")],
        )

    @classmethod
    def execute(cls, encoder: "EncoderHandle", prompt_weights: bool = False) -> io.NodeOutput:
        return io.NodeOutput(KilnClip(encoder, prompt_weights))


class H3KilnToConditioning(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "From the H3 Kiln VAE Loader. Without it, only the text encoder sees the pictures."
        size = {
            "optional": True,
            "min": 0,
            "max": 16384,
            "default": 2048,
            "tooltip": "Of the latent, in pixels. 0 follows Picture 1.",
        }
        return io.Schema(
            node_id="H3KilnToConditioning",
            display_name="H3 Kiln To Conditioning",
            category=CATEGORY,
            description="A prompt with its pictures or soft start as a CONDITIONING, and an empty latent for it.",
            inputs=[
                ConditioningType.Input("conditioning", tooltip="From H3 Kiln Encode or Load Conditioning."),
                io.Vae.Input("vae", optional=True, tooltip=tooltip),
                io.Int.Input("width", **size),
                io.Int.Input("height", **size),
            ],
            outputs=[
                io.Conditioning.Output(display_name="conditioning", tooltip="For KSampler's positive."),
                io.Latent.Output(display_name="latent", tooltip="Empty, with each side rounded to 32 pixels."),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, conditioning: Conditioning, vae: KilnVae | None = None, **size: Any) -> io.NodeOutput:
        progress = NodeProgress()
        request = Request(**size, min_canvas=MULTIPLE)
        wanted = request.size(conditioning.outline.first_picture)
        canvas = request.canvas(wanted, MULTIPLE)
        posteriors: list[Posterior] = []
        channels = RELEASED.in_channels  # KSampler fits an empty latent to its model anyway
        if vae is not None:
            framed = canvas if _has_first_pictures_shape(conditioning, wanted) else None
            posteriors = _references(checked_vae(vae), conditioning, framed, progress)
            channels = vae.latent_channels
        elif conditioning.latent_references:
            progress.warn("There is no vae, so only the text encoder sees the pictures.")
        latent = model_management.to_intermediate(torch.zeros(1, channels, 1, *canvas.divided(PIXELS_PER_LATENT).shape))
        return io.NodeOutput(to_core(conditioning, posteriors, latent.device), {"samples": latent}, ui=progress.ui())


def _has_first_pictures_shape(conditioning: Conditioning, size: Size) -> bool:
    """To within the rounding of a side."""
    first = conditioning.outline.first_picture
    return first is not None and abs(first.width * size.height - first.height * size.width) <= max(first)


def _references(
    vae: KilnVae, conditioning: Conditioning, framed: Size | None, progress: NodeProgress
) -> list["Posterior"]:
    from ..pipeline.vae_stages import encode_references

    return encode_references(vae.handle, conditioning, framed, True, vae.device, progress)


NODES = [H3KilnToModel, H3KilnToClip, H3KilnToConditioning]
