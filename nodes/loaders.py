"""The three loaders. They check the files' headers; weights are read when a node first needs them."""

from comfy_api.latest import io

from ..loaders.find import MINIATURE, OFFICIAL
from ..loaders.open import ENCODER_PRECISIONS, TRANSFORMER_PRECISIONS, open_encoder, open_transformer, open_vae
from .host import folders
from .host.node import Node
from .host.vae import KilnVae
from .sockets import CATEGORY, EncoderType, TransformerType


class _Loader(Node):
    """What the three share: a list of models, checked before the run and watched for changes."""

    KIND = ""

    @classmethod
    def _schema(cls, title: str, description: str, output: io.Output, *inputs: io.Input) -> io.Schema:
        tooltip = (
            f"{OFFICIAL} finds the official checkpoint in a model folder or the Hugging Face cache. {MINIATURE} is a "
            "small stand-in that draws shapes, for trying the pipeline."
        )
        return io.Schema(
            node_id=cls.__name__,
            display_name=f"H3 Kiln {title} Loader",
            category=CATEGORY,
            description=description,
            inputs=[
                io.Combo.Input("model", folders.model_folders().names(cls.KIND), default=OFFICIAL, tooltip=tooltip),
                *inputs,
            ],
            outputs=[output],
        )

    @classmethod
    def validate_inputs(cls, model: str | None) -> bool | str:
        return folders.validate_name(cls.KIND, model)

    @classmethod
    def fingerprint_inputs(cls, model: str | None = None, **_: object) -> object:
        return folders.files_of(cls.KIND, model)


class H3KilnEncoderLoader(_Loader):
    KIND = "encoder"

    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "auto is nf4 (15 GB), or a quantised file as it is stored. bf16 is exact and takes 50 GB."
        return cls._schema(
            "Encoder",
            "Qwen3-VL, cut to the 50 layers that the conditioning needs.",
            EncoderType.Output(display_name="encoder", tooltip="For H3 Kiln Encode."),
            io.Combo.Input("precision", list(ENCODER_PRECISIONS), default="auto", tooltip=tooltip),
        )

    @classmethod
    def execute(cls, model: str, precision: str) -> io.NodeOutput:
        return io.NodeOutput(open_encoder(folders.model_folders().find(cls.KIND, model), precision))


class H3KilnTransformerLoader(_Loader):
    KIND = "transformer"

    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = (
            "auto is bf16 (40 GB, exact), or a quantised file as it is stored. int8 (21 GB) costs the least quality, "
            "about 1 % error a layer. fp8 (21 GB) costs about 4 %. nvfp4 (13 GB) costs about 13 %, which is large."
        )
        return cls._schema(
            "Transformer",
            "The diffusion transformer, with its AdaLN projections folded into tables.",
            TransformerType.Output(display_name="transformer", tooltip="For the Sampler, or for a LoRA first."),
            io.Combo.Input("precision", list(TRANSFORMER_PRECISIONS), default="auto", tooltip=tooltip),
        )

    @classmethod
    def execute(cls, model: str, precision: str) -> io.NodeOutput:
        return io.NodeOutput(open_transformer(folders.model_folders().find(cls.KIND, model), precision))


class H3KilnVAELoader(_Loader):
    KIND = "vae"

    @classmethod
    def define_schema(cls) -> io.Schema:
        output = io.Vae.Output(display_name="vae", tooltip="For the Sampler, and for ComfyUI's VAE Encode and Decode.")
        return cls._schema("VAE", "The image VAE, in bf16 with its encoder in fp32.", output)

    @classmethod
    def execute(cls, model: str) -> io.NodeOutput:
        return io.NodeOutput(KilnVae(open_vae(folders.model_folders().find(cls.KIND, model))))


NODES = [H3KilnEncoderLoader, H3KilnTransformerLoader, H3KilnVAELoader]
