"""Comfy-Org's Qwen3-VL encoder. Sizes come from its shapes; what they cannot show is the released model's."""

import math
import re
from dataclasses import replace
from typing import Any

from transformers import Qwen2VLImageProcessor, Qwen3VLConfig

from ...engine.text.encoder import LAYERS
from ..component import Component
from ..find import Location
from ..handles import EncoderHandle
from ..models.encoder import TEXT, VISION, cut, encoder_units, expected_shapes
from ..safetensors.header import Header
from .layers import Layers
from .tokenizer import find_tokenizer

_EMBEDDING = f"{TEXT}embed_tokens"
_QUANTISABLE = rf"{_EMBEDDING}|{TEXT}layers\.\d+\.(self_attn|mlp)\.\w+_proj"
_MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TOWER = {"depth": 27, "num_heads": 16, "deepstack_visual_indexes": [8, 16, 24]}
_PIXELS = {"shortest_edge": 65536, "longest_edge": 16777216}


# llama.cpp's names for the language model.
_LLAMA = {"token_embd": "embed_tokens", "output_norm": "norm", "attn_norm": "input_layernorm"}
_LLAMA |= {"ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"}
_LLAMA |= {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_LLAMA |= {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}
_LLAMA |= {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}


def hub_name(name: str) -> str | None:
    if (llama := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.weight", name)) and llama[2] in _LLAMA:
        name = f"model.{f'layers.{llama[1]}.' if llama[1] else ''}{_LLAMA[llama[2]]}.weight"
    name = re.sub(r"^visual\.", VISION, re.sub(r"^model\.(?!language_model\.|visual\.)", TEXT, name))
    layer = re.match(rf"{TEXT}layers\.(\d+)\.", name)
    unused = name.startswith(("lm_head.", "output.", f"{TEXT}norm.")) or (layer and int(layer[1]) >= LAYERS)
    return None if unused else name


def layers_of(header: Header) -> Layers:
    layers, patches = Layers.of(header, hub_name, _QUANTISABLE), f"{VISION}patch_embed.proj.weight"
    if (entry := layers.tensors.get(patches)) and len(entry.shape) == 4:  # GGUF holds four axes at most
        layers.tensors[patches] = replace(entry, shape=(entry.shape[0] // 3, 3, *entry.shape[1:]))
    return layers


def handle(location: Location, header: Header, precision: str) -> EncoderHandle:
    layers = layers_of(header)
    precision = layers.precision(precision, "nf4")
    text, has_tower = _text_config(layers), bool(layers.count(VISION))
    tokenizer, files = find_tokenizer(location, text["vocab_size"])
    markers = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _MARKERS.items()}
    tower = _vision_config(layers) if has_tower else {}
    config = cut(Qwen3VLConfig(text_config=text, vision_config=tower, tie_word_embeddings=False, **markers))
    layers.check({n: s for n, s in expected_shapes(config).items() if has_tower or n.startswith(TEXT)})

    no_vision = None
    if not has_tower:
        no_vision = (
            f"{layers.path} has no vision tower, and a separate mmproj file is not read. Use one of Comfy-Org's "
            "qwen3vl_32b_minimax_h3 files, or leejet's GGUF."
        )
    elif any(tower[name] != value for name, value in _TOWER.items()):
        no_vision = (
            f"{layers.path} has another vision tower than Qwen3-VL-32B's, and a single file does not say how its "
            "layers connect. Use this encoder's checkpoint folder."
        )
    units = encoder_units(config, layers.tensors, precision, layers.markers)
    component = Component("encoder", location.name, precision, (header.file, *files), units)
    return EncoderHandle(location, component, config, tokenizer, lambda: _processor(tower), no_vision=no_vision)


def _text_config(layers: Layers) -> dict[str, Any]:
    first = f"{TEXT}layers.0"
    vocabulary, hidden = layers.shape(f"{_EMBEDDING}.weight")
    (head_dim,) = layers.shape(f"{first}.self_attn.q_norm.weight")
    side = head_dim * 5 // 32  # 24, 20 and 20 of the released 64 frequencies go to time, height and width
    rope = {"mrope_interleaved": True, "mrope_section": [head_dim // 2 - 2 * side, side, side]}
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": layers.shape(f"{first}.mlp.up_proj.weight")[0],
        "num_hidden_layers": LAYERS,
        "num_attention_heads": layers.shape(f"{first}.self_attn.q_proj.weight")[0] // head_dim,
        "num_key_value_heads": layers.shape(f"{first}.self_attn.k_proj.weight")[0] // head_dim,
        "head_dim": head_dim,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, **rope},
    }


def _vision_config(layers: Layers) -> dict[str, Any]:
    hidden, channels, frames, patch, _ = layers.shape(f"{VISION}patch_embed.proj.weight")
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


def _processor(tower: dict[str, Any]) -> Any:
    return Qwen2VLImageProcessor(
        size=dict(_PIXELS),
        patch_size=tower["patch_size"],
        temporal_patch_size=tower["temporal_patch_size"],
        merge_size=tower["spatial_merge_size"],
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
