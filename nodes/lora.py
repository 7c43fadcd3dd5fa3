from typing import Any

from comfy_api.latest import io

from ..loaders.lora.adapter import with_lora
from ..loaders.open import QKV_ORDERS
from .host import folders
from .host.node import Node
from .host.progress import NodeProgress
from .sockets import CATEGORY, TransformerType


class H3KilnLoRA(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnLoRA",
            display_name="H3 Kiln LoRA",
            category=CATEGORY,
            description="Runs a LoRA beside the transformer's layers, at any precision. Chain the node for several.",
            inputs=[
                TransformerType.Input("transformer", tooltip="From the H3 Kiln Transformer Loader, or another LoRA."),
                io.Combo.Input(
                    "lora",
                    folders.model_folders().names("lora"),
                    tooltip="A file in models/loras, with diffusers, ComfyUI, kohya or DiffSynth keys. A few-step "
                    "LoRA such as pDMD also needs H3 Kiln Schedule.",
                ),
                io.Float.Input(
                    "strength",
                    default=1.0,
                    min=-100.0,
                    max=100.0,
                    step=0.01,
                    tooltip="1 is as trained, and 0 is the same as no LoRA. Changing it reloads no weights.",
                ),
                io.Combo.Input(
                    "qkv_order",
                    list(QKV_ORDERS),
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip="The row order of a fused qkv. auto is stacked, but interleaved for DiffSynth files. "
                    "Choose stacked for a DiffSynth LoRA that was trained on Comfy-Org's files.",
                ),
            ],
            outputs=[TransformerType.Output(display_name="transformer", tooltip="For the Sampler, or another LoRA.")],
            has_intermediate_output=True,
        )

    @classmethod
    def validate_inputs(cls, lora: str | None = "") -> bool | str:
        return folders.validate_name("lora", lora)

    @classmethod
    def fingerprint_inputs(cls, lora: str | None = None, **_: Any) -> object:
        return folders.files_of("lora", lora)

    @classmethod
    def execute(cls, transformer: Any, lora: str = "", strength: float = 1.0, qkv_order: str = "auto") -> io.NodeOutput:
        progress = NodeProgress()
        changed = with_lora(transformer, folders.model_folders().find("lora", lora), strength, qkv_order, progress.warn)
        return io.NodeOutput(changed, ui=progress.ui())


NODES = [H3KilnLoRA]
