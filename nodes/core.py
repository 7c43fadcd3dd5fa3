"""The pack's models and conditioning in core's socket types, for KSampler and the nodes around it."""

from typing import Any

import torch
from comfy_api.latest import io

from ..errors import KilnError
from ..pipeline.request import Request
from .host import model_management
from .host.clip import KilnClip
from .host.conditioning import to_core
from .host.node import Node
from .host.progress import NodeProgress
from .host.vae import handle_of
from .sockets import CATEGORY, ConditioningType, EncoderType, TransformerType, setting


class H3KilnToModel(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnToModel",
            display_name="H3 Kiln To Model",
            category=CATEGORY,
            description="The transformer as core's MODEL. For its own picture, use 6 steps, euler, simple and cfg 1.",
            inputs=[
                TransformerType.Input("transformer", tooltip="From the H3 Kiln Transformer Loader, or a LoRA."),
                setting("kernels"),
                setting("attention", optional=True, advanced=True),
            ],
            outputs=[io.Model.Output(display_name="model", tooltip="For KSampler, guiders, schedulers and Load LoRA.")],
        )

    @classmethod
    def execute(cls, transformer: Any, **settings: Any) -> io.NodeOutput:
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
            description="The text encoder as core's CLIP. Prompts are taken as written, with no weights.",
            inputs=[EncoderType.Input("encoder", tooltip="From the H3 Kiln Encoder Loader.")],
            outputs=[io.Clip.Output(display_name="clip", tooltip="For CLIP Text Encode.")],
        )

    @classmethod
    def execute(cls, encoder: Any) -> io.NodeOutput:
        return io.NodeOutput(KilnClip(encoder))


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
            description="A prompt with its pictures or soft start as core's CONDITIONING, and an empty latent for it.",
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
    def execute(cls, conditioning: Any, vae: Any = None, **size: int) -> io.NodeOutput:
        progress, request = NodeProgress(), Request(**size, min_canvas=32)  # type: ignore[arg-type]
        from ..pipeline.vae_stages import encode_references

        canvas = request.canvas(request.size(conditioning.outline.first_picture), 32)
        followed = canvas if request.follows_picture else None
        posteriors = []
        if vae is not None:
            posteriors = encode_references(
                handle_of(vae), conditioning, followed, True, model_management.device(), progress
            )
        elif conditioning.latent_references:
            progress.warn("There is no vae, so only the text encoder sees the pictures.")
        latent = torch.zeros(1, getattr(vae, "latent_channels", 24), 1, canvas[1] // 16, canvas[0] // 16)
        return io.NodeOutput(to_core(conditioning, posteriors), {"samples": latent}, ui=progress.ui())


NODES = [H3KilnToModel, H3KilnToClip, H3KilnToConditioning]
