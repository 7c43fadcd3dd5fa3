"""Other schedules than the checkpoint's six steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from comfy_api.latest import io

from ..loaders.component import Component
from ..loaders.models.upscaler import open_upscaler
from ..pipeline.number_lists import MAX_SIGMAS
from ..pipeline.request import Request
from .host import folders
from .host.node import Node
from .sockets import CATEGORY, ScheduleType, UpscalerType, setting


@dataclass(frozen=True)
class ScheduleChoice:
    """What Schedule hands to a Sampler."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    upscaler: Component | None = None


class H3KilnSchedule(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        sigmas = f"In place of steps: up to {MAX_SIGMAS}, falling from 1 to 0."
        return io.Schema(
            node_id="H3KilnSchedule",
            display_name="H3 Kiln Schedule",
            category=CATEGORY,
            description="Fewer steps, drafts at half the side, tiles, LCM or your own sigmas.",
            inputs=[
                # A graph that leaves out steps gets a few-step LoRA's own count.
                setting("steps", optional=True),
                setting("draft_steps", optional=True),
                setting("method", optional=True),
                io.Sigmas.Input("sigmas", optional=True, tooltip=sigmas),
                setting("spacing", optional=True, advanced=True),
                UpscalerType.Input("upscaler", optional=True, tooltip="Enlarges the draft, in place of interpolation."),
                setting("nvfp4_steps", optional=True, advanced=True),
                setting("tile_size", optional=True, step=32),
            ],
            outputs=[ScheduleType.Output(display_name="schedule", tooltip="For the Sampler.")],
        )

    @classmethod
    def execute(cls, upscaler: Component | None = None, **settings: Any) -> io.NodeOutput:
        checked = Request(**settings)  # so that a mistake is shown on this node
        return io.NodeOutput(ScheduleChoice(checked.given, upscaler))


class H3KilnUpscalerLoader(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "LBH-123-AI's 3D latent upscaler for MiniMax-H3, in models/latent_upscale_models."
        return io.Schema(
            node_id="H3KilnUpscalerLoader",
            display_name="H3 Kiln Upscaler Loader",
            category=CATEGORY,
            description="A learned upscaler for drafts, which is reported to leave fewer specks than interpolation.",
            inputs=[io.Combo.Input("model", folders.model_folders().names("upscaler"), tooltip=tooltip)],
            outputs=[UpscalerType.Output(display_name="upscaler", tooltip="For H3 Kiln Schedule.")],
        )

    @classmethod
    def validate_inputs(cls, model: str | None = "") -> bool | str:
        return folders.validate_name("upscaler", model)

    @classmethod
    def fingerprint_inputs(cls, model: str | None = None) -> object:
        return folders.files_of("upscaler", model)

    @classmethod
    def execute(cls, model: str = "") -> io.NodeOutput:
        return io.NodeOutput(open_upscaler(folders.model_folders().find("upscaler", model)))


NODES = [H3KilnSchedule, H3KilnUpscalerLoader]
