"""H3 Kiln LoRA."""

from typing import TYPE_CHECKING

from comfy_api.latest import io

from ..loaders.lora.adapter import with_lora
from ..loaders.lora.settings import own_config
from ..loaders.open import QKV_ORDERS
from .host import folders
from .host.node import Node
from .host.progress import NodeProgress
from .sockets import CATEGORY, TransformerType

if TYPE_CHECKING:  # it imports diffusers, and ComfyUI imports this file as it starts
    from ..loaders.handles import TransformerHandle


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
                    tooltip="A file in models/loras, with diffusers, ComfyUI, kohya or DiffSynth keys. The "
                    "published pDMD LoRAs bring their own schedule.",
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
                    tooltip="The row order of a fused qkv. auto is stacked, but a DiffSynth file does not show its "
                    "order: choose interleaved if it was trained on MiniMax's own weights, stacked if on Comfy-Org's.",
                ),
            ],
            outputs=[TransformerType.Output(display_name="transformer", tooltip="For the Sampler, or another LoRA.")],
            has_intermediate_output=True,
        )

    @classmethod
    def validate_inputs(cls, lora: str | None = "") -> bool | str:
        return folders.validate_name("lora", lora)

    @classmethod
    def fingerprint_inputs(cls, lora: str | None = None, **_: object) -> object:
        files = folders.files_of("lora", lora)
        if not isinstance(files, str):
            return files
        # Another file in its folder changes whose the adapter_config.json is.
        config = own_config(folders.model_folders().find("lora", lora or "").path)
        return f"{files} {config}"

    @classmethod
    def execute(
        cls, transformer: "TransformerHandle", lora: str = "", strength: float = 1.0, qkv_order: str = "auto"
    ) -> io.NodeOutput:
        progress = NodeProgress()
        changed = with_lora(transformer, folders.model_folders().find("lora", lora), strength, qkv_order, progress.warn)
        return io.NodeOutput(changed, ui=progress.ui())


NODES = [H3KilnLoRA]
