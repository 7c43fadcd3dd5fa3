"""Our encoder in the shape of ComfyUI's CLIP."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import comfy.model_management
import torch

from ...engine.conditioning import ENCODER_ONLY
from ...engine.pictures.references import MAX_SHORT_EDGE, MIN_SIDE, Picture, to_images
from .conditioning import to_core
from .lora_dialects import ENCODER_PATCH, PREFIX
from .progress import CoreNodeProgress
from .stand_ins import DeviceChoice, missing_part, refuse

if TYPE_CHECKING:  # they import transformers, and ComfyUI imports this file as it starts
    from ...loaders.handles import EncoderHandle
    from ...pipeline.encoding import Encoding

ENCODER_NAME = "qwen3vl_32b"  # as ComfyUI's own tokenizer calls it


class Tokens(dict[str, list[list[tuple[int, float]]]]):
    """The ids in ComfyUI's form, for nodes that count or search them, and the encoding that they belong to."""

    def __init__(self, encoding: "Encoding") -> None:
        super().__init__({ENCODER_NAME: [[(token, 1.0) for token in encoding.passages[-1].ids]]})
        self.encoding = encoding

    @property
    def changed(self) -> bool:
        return self != Tokens(self.encoding)


class KilnClip:
    def __init__(self, handle: "EncoderHandle", prompt_weights: bool = False) -> None:
        self.handle = handle
        self.prompt_weights = prompt_weights
        self.patcher = DeviceChoice.default()
        self.cond_stage_model = torch.nn.Module()  # LoRA loaders look here for layers, and find none

    def __getattr__(self, name: str) -> NoReturn:
        raise missing_part(name, "CLIP", "Load CLIP")

    def clone(self, **_: object) -> "KilnClip":
        clone = copy.copy(self)
        clone.patcher = self.patcher.clone()
        return clone

    def add_patches(self, patches: Mapping, strength_patch: float = 1.0, strength_model: float = 1.0) -> list[str]:
        """LoRA loaders offer it the model's patches too."""
        if ENCODER_PATCH in patches and strength_patch != 0:
            refuse(
                "loads a LoRA that also changes the text encoder, and H3 Kiln's takes none",
                "Set strength_clip to 0 to use the rest of it.",
            )
        names = (key if isinstance(key, str) else key[0] for key in patches)
        if strength_model != 1 or not all(name == ENCODER_PATCH or name.startswith(PREFIX) for name in names):
            self.get_key_patches()
        return []

    def get_key_patches(self) -> NoReturn:
        refuse("merges the text encoder's weights, which H3 Kiln does not hand out", "Give it one from Load CLIP.")

    def clip_layer(self, layer: int) -> NoReturn:
        refuse("chooses the encoder's last layer, but this model is conditioned on layer 50 alone", "Remove that node.")

    def generate(self, *args: object, **kwargs: object) -> NoReturn:
        refuse(
            "writes text, and H3 Kiln's encoder has only the layers that the picture needs",
            "Give it a language model from Load CLIP.",
        )

    def tokenize(
        self,
        text: str,
        return_word_ids: bool = False,
        images: Sequence[torch.Tensor] = (),
        minimax_ref_items: Sequence[Mapping[str, Any]] | None = None,
        **others: object,
    ) -> Tokens:
        from ...pipeline.encoding import Encoding

        if "thinking" in others:  # only text generators ask, and their prompts need not pass our checks
            self.generate()
        if return_word_ids:
            _refuse_own_weights()
        if any(item["type"] != "image" for item in minimax_ref_items or ()):
            refuse("gives audio or video as a reference", "MiniMax-H3-Image takes only pictures: remove the others.")
        batches = [*images, *(item["data"] for item in minimax_ref_items or ())]
        given = [image for batch in batches for image in to_images(batch, "A picture")]
        # The node has sized them, so none is enlarged.
        edges = [min(max(min(image.size), MIN_SIDE), MAX_SHORT_EDGE) for image in given]
        pictures = [Picture(image, edge, ENCODER_ONLY) for image, edge in zip(given, edges, strict=True)]
        return Tokens(Encoding(self.handle, text, pictures, False, self.prompt_weights))

    def encode_from_tokens_scheduled(
        self, tokens: object, unprojected: bool = False, add_dict: Mapping[str, Any] | None = None, **_: object
    ) -> list[list[Any]]:
        from ...pipeline.executor import LocalExecutor

        if not isinstance(tokens, Tokens) or tokens.changed:
            _refuse_own_weights()
        progress = CoreNodeProgress()
        for warning in tokens.encoding.warnings:
            progress.warn(warning)
        conditioning = LocalExecutor(self.patcher.load_device).encode(tokens.encoding, progress)
        ((embeddings, extras),) = to_core(conditioning, [], comfy.model_management.intermediate_device())
        return [[embeddings, {**extras, **(add_dict or {})}]]

    def encode_from_tokens(self, tokens: object, return_pooled: bool = False, return_dict: bool = False) -> Any:
        """The older form, which many packs still call."""
        ((embeddings, extras),) = self.encode_from_tokens_scheduled(tokens)
        if return_dict:
            return {"cond": embeddings, **extras}
        return (embeddings, None) if return_pooled else embeddings

    def encode(self, text: str) -> torch.Tensor:
        return self.encode_from_tokens(self.tokenize(text))


def _refuse_own_weights() -> NoReturn:
    refuse(
        "weights or rewrites the prompt's tokens in a way that H3 Kiln's encoder cannot follow",
        "Use CLIP Text Encode, and turn on prompt_weights in H3 Kiln To CLIP.",
    )
