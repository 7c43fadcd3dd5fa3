"""Our encoder in the shape of core's CLIP."""

import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...engine.conditioning import ENCODER_ONLY, TEXT_TAG, Conditioning, Segment
from ...engine.pictures.references import Picture, to_images
from ...errors import KilnError
from .conditioning import to_core
from .progress import CoreNodeProgress
from .workers import executor_for


class KilnClip:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        # For Load LoRA. It finds no layers here, and the model's half reports the file's text encoder keys.
        self.cond_stage_model = torch.nn.Module()
        self.patcher = types.SimpleNamespace(set_attachments=lambda *_: None)

    def clone(self) -> "KilnClip":
        return self

    def add_patches(self, *_: Any) -> list[str]:
        return []

    def clip_layer(self, layer: int) -> None:
        raise KilnError("This model is conditioned on its encoder's layer 50 alone. Remove CLIP Set Last Layer.")

    def tokenize(
        self, text: str, images: Sequence[Any] = (), minimax_ref_items: Any = None, **_: Any
    ) -> dict[str, Any]:
        from ...pipeline.encoding import Encoding

        if any(item["type"] != "image" for item in minimax_ref_items or ()):
            raise KilnError("MiniMax-H3-Image takes pictures as references, and no audio or video. Remove those.")
        batches = [*images, *(item["data"] for item in minimax_ref_items or ())]
        pictures = [Picture(image, use=ENCODER_ONLY) for batch in batches for image in to_images(batch, "A picture")]
        return {"h3_kiln": Encoding(self.handle, text, pictures, False) if text.strip() or pictures else None}

    def encode_from_tokens_scheduled(
        self, tokens: Mapping[str, Any], add_dict: Any = None, **_: Any
    ) -> list[list[Any]]:
        progress, encoding, identity = CoreNodeProgress(), tokens["h3_kiln"], self.handle.identity
        if encoding is None:  # KSampler needs a negative prompt, which is usually blank
            blank = Segment(torch.zeros(1, identity.width), torch.tensor([TEXT_TAG]))
            return to_core(Conditioning((blank,), (), identity))
        for warning in encoding.warnings:
            progress.warn(warning)
        ((embeddings, extras),) = to_core(executor_for(None).encode(encoding, progress))
        return [[embeddings, extras | (add_dict or {})]]
