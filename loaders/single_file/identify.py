"""What a model file is, told from its tensors' names and shapes, never from its own name."""

import re
from dataclasses import dataclass

from ...engine.text.depth import ENCODER_LAYERS
from ..safetensors.header import Catalogue

HEADS = "final_layer.video_out"
TIME_TABLE = "adaln_t_table"  # a pruned transformer's
_DIT = "Use one of Comfy-Org's minimax_h3_image_pruned files, or the official checkpoint's folder."
_VAE = "Use minimax_h3_image_vae_fp16.safetensors, or the official checkpoint's folder."
_FOLDER = "Put the whole checkpoint under models/diffusers and choose that folder."
# What stands before each component's names in an all-in-one file.
PREFIXES = {
    "transformer": re.compile(r"(model\.)?diffusion_model\."),
    "encoder": re.compile(
        r"(text_encoders\.|cond_stage_model\.)?qwen\w+\.transformer\.|text_encoders\.\w+\.transformer\."
    ),
    "vae": re.compile(r"vae\.|first_stage_model\."),
}


@dataclass(frozen=True)
class Known:
    """A kind of file, and what to do with it."""

    name: str
    remedy: str
    kind: str | None = None  # the loader that runs it, if any does


def what_is(tensors: Catalogue) -> Known | None:
    """The kind of file that has these tensors, if it is one that users of this model meet."""
    tensors = {name.removeprefix("model.diffusion_model."): entry for name, entry in tensors.items()}
    if _has(tensors, r"\.(lora[._](A|down)\.|lokr_|hada_)"):
        return Known("a LoRA", "Put it in models/loras and use the LoRA node.", "lora")
    if "v.patch_embd.weight" in tensors and "token_embd.weight" not in tensors:
        remedy = "Leave it beside the language model's file, and choose that one in the encoder loader."
        return Known("llama.cpp's mmproj, a vision tower alone", remedy)
    return _transformer(tensors) or _encoder(tensors) or _vae(tensors) or _piece(tensors)


def _has(tensors: Catalogue, pattern: str) -> bool:
    return any(map(re.compile(pattern).search, tensors))


def _transformer(tensors: Catalogue) -> Known | None:
    if "audio_patch_proj.weight" in tensors or "audio_proj_in.weight" in tensors:
        return Known("the MiniMax-H3 video model, or P-H3-Image, which is built on it: it has audio layers", _DIT)
    if not {"video_patch_proj.weight", "condition_proj.weight"} <= tensors.keys():
        return None
    if TIME_TABLE not in tensors and not _has_stacked_heads(tensors):
        # Its qkv rows may be in either order, and its six heads are in a file of their own.
        return Known("MiniMax-H3-Image's transformer in the original layout, as in the Hub's transformer/", _DIT)
    return Known("MiniMax-H3-Image's transformer", "Choose it in the transformer loader.", "transformer")


def _has_stacked_heads(tensors: Catalogue) -> bool:
    """ComfyUI's layout has a head for each step in one matrix, where the original has a single one."""
    heads = tensors.get(f"{HEADS}.bias")
    patch = tensors["video_patch_proj.weight"].shape[-1:]
    return heads is not None and all(heads.count >= 2 * side for side in patch)


def _encoder(tensors: Catalogue) -> Known | None:
    numbered = re.compile(r"(?:model\.(?:language_model\.)?layers|blk)\.(\d{1,4})\.")
    layers = {int(match[1]) for name in tensors if (match := numbered.match(name))}
    if not layers or not _has(tensors, r"\.(self_attn\.|attn_)q_norm\.weight$"):
        return None
    if 0 not in layers or not _has(tensors, r"(embed_tokens|token_embd)\.weight$"):
        return Known("one shard of a text encoder", _FOLDER)
    if len(layers) < ENCODER_LAYERS:
        return Known(
            f"a Qwen3 encoder of {len(layers)} layers, such as P-H3-Image's, or a first shard, and "
            f"{ENCODER_LAYERS} are needed",
            "Use one of Comfy-Org's qwen3vl_32b_minimax_h3 files, or the official checkpoint's folder.",
        )
    return Known("a Qwen3-VL text encoder", "Choose it in the encoder loader.", "encoder")


def _vae(tensors: Catalogue) -> Known | None:
    if "decoder.register_tokens" not in tensors:
        return None
    # The video VAE's decoder makes several frames, and its post_quant_conv is three-dimensional.
    if "post_quant_conv.weight" in tensors and len(tensors["post_quant_conv.weight"].shape) != 4:
        return Known("the MiniMax-H3 video model's VAE", _VAE)
    return Known("MiniMax-H3-Image's VAE", "Choose it in the VAE loader.", "vae")


def _piece(tensors: Catalogue) -> Known | None:
    """A file that is only part of a transformer."""
    if tensors.keys() == {"video_out.weight", "video_out.bias"}:
        return Known("the output heads of the original layout, as in the Hub's transformer/", _DIT)
    if _has(tensors, r"^blocks\.\d+\.adaln_proj\.linear\.weight$"):
        return Known("one shard of a MiniMax-H3 transformer in the original layout, as in the Hub's transformer/", _DIT)
    if _has(tensors, r"^transformer_blocks\.\d+\.adaln_proj\.linear\.weight$"):
        return Known("a MiniMax-H3 transformer, or one shard of it, in diffusers' layout", _FOLDER)
    return None
