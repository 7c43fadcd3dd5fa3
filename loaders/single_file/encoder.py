"""The Qwen3-VL encoder as a single file. Sizes come from its shapes; what they cannot show is the released model's."""

import functools
import math
import re
from dataclasses import replace
from typing import Any

from transformers import Qwen2VLImageProcessor, Qwen3VLConfig

from ...engine.text.depth import ENCODER_LAYERS
from ...errors import KilnError
from ..component import Component
from ..find import Location
from ..handles import EncoderHandle
from ..models.checkpoint import blaming
from ..models.encoder import EMBEDDING, TEXT, VISION, cut, encoder_units, expected_shapes, is_unused
from ..safetensors.header import Header
from . import llama_cpp
from .layers import Layers
from .parts import header_of
from .tokenizer import find_tokenizer

_QUANTISABLE = rf"{EMBEDDING}|{TEXT}layers\.\d+\.(self_attn|mlp)\.\w+_proj"
_PATCHES = f"{VISION}patch_embed.proj.weight"
_SPECIAL_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TOWER = {"depth": 27, "num_heads": 16, "deepstack_visual_indexes": list(llama_cpp.DEEPSTACK_LAYERS)}
_PIXELS = {"shortest_edge": 65536, "longest_edge": 16777216}


def hub_name(name: str) -> str | None:
    """What the Hub's checkpoint calls the tensor, or None for one that the conditioning does not need."""
    name = llama_cpp.comfy_name(name)
    name = re.sub(r"^model\.(?!language_model\.|visual\.)", TEXT, name)
    name = re.sub(r"^visual\.", VISION, name)
    return None if is_unused(name) else name


def layers_of(header: Header) -> Layers:
    """The file's tensors under the Hub's names."""
    layers = Layers.of(header, hub_name, _QUANTISABLE)
    patches = layers.tensors.get(_PATCHES)
    if patches and len(patches.shape) == 4:  # GGUF holds four axes at most, so the channels were folded into the rows
        layers.tensors[_PATCHES] = replace(patches, shape=(patches.shape[0] // 3, 3, *patches.shape[1:]))
    return layers


def open_file(location: Location, precision: str) -> EncoderHandle:
    """The encoder of a single file, with the vision tower of an mmproj file beside it if it has none itself."""
    with blaming(location.path):
        header = header_of(location, "encoder")
        layers = layers_of(header)
        precision = layers.precision(precision, "nf4")
        text = _text_config(layers)
        tokenizer, tokenizer_files = find_tokenizer(location, text["vocab_size"])
        files = [header.file, *tokenizer_files]

        no_vision = None
        if not layers.count(VISION):
            try:
                mmproj = llama_cpp.tower_beside(location.path, text["hidden_size"])
            except KilnError as error:  # text-to-image works without it
                no_vision = str(error)
            else:
                layers = replace(layers, tensors=layers.tensors | layers_of(mmproj).tensors)
                files.append(mmproj.file)
        tower = {} if no_vision else _vision_config(layers)

        token_ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _SPECIAL_TOKENS.items()}
        config = cut(Qwen3VLConfig(text_config=text, vision_config=tower, tie_word_embeddings=False, **token_ids))
        expected = expected_shapes(config)
        layers.check({name: shape for name, shape in expected.items() if tower or name.startswith(TEXT)})
        if tower and any(tower[name] != value for name, value in _TOWER.items()):
            no_vision = (
                f"{layers.path} has another vision tower than Qwen3-VL-32B's, and a single file does not say how its "
                "layers connect. Use this encoder's checkpoint folder."
            )

        units = encoder_units(config, layers.tensors, precision, layers.markers)
        component = Component("encoder", location.name, precision, tuple(files), units)
        processor = functools.partial(_processor, config)
        return EncoderHandle(location, component, config, tokenizer, processor, no_vision=no_vision)


def _text_config(layers: Layers) -> dict[str, Any]:
    first = f"{TEXT}layers.0"
    vocabulary, hidden = layers.shape(f"{EMBEDDING}.weight")
    (head_dim,) = layers.shape(f"{first}.self_attn.q_norm.weight")
    side = head_dim * 5 // 32  # 24, 20 and 20 of the released 64 frequencies go to time, height and width
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": layers.shape(f"{first}.mlp.up_proj.weight")[0],
        "num_hidden_layers": ENCODER_LAYERS,
        "num_attention_heads": layers.shape(f"{first}.self_attn.q_proj.weight")[0] // head_dim,
        "num_key_value_heads": layers.shape(f"{first}.self_attn.k_proj.weight")[0] // head_dim,
        "head_dim": head_dim,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": llama_cpp.ROPE_THETA,
            "mrope_interleaved": True,
            "mrope_section": [head_dim // 2 - 2 * side, side, side],
        },
    }


def _vision_config(layers: Layers) -> dict[str, Any]:
    hidden, channels, frames, patch, _ = layers.shape(_PATCHES)
    width, merged = layers.shape(f"{VISION}merger.linear_fc2.weight")
    taps = layers.count(f"{VISION}deepstack_merger_list.")
    return {
        "depth": layers.count(f"{VISION}blocks."),
        "hidden_size": hidden,
        "intermediate_size": layers.shape(f"{VISION}blocks.0.mlp.linear_fc1.weight")[0],
        "num_heads": math.gcd(hidden // 4, 16),
        "in_channels": channels,
        "patch_size": patch,
        "temporal_patch_size": frames,
        "spatial_merge_size": math.isqrt(merged // hidden),
        "out_hidden_size": width,
        "num_position_embeddings": layers.shape(f"{VISION}pos_embed.weight")[0],
        "deepstack_visual_indexes": [8 * (i + 1) for i in range(taps)],
    }


def _processor(config: Qwen3VLConfig) -> Qwen2VLImageProcessor:
    tower = config.vision_config
    return Qwen2VLImageProcessor(
        size=dict(_PIXELS),
        patch_size=tower.patch_size,
        temporal_patch_size=tower.temporal_patch_size,
        merge_size=tower.spatial_merge_size,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
