"""Qwen3-VL as llama.cpp's converter writes it: its own names, and the vision tower in a separate mmproj file."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from ...errors import KilnError
from ..find import mmproj_files
from ..safetensors.header import Catalogue, Entry, File, Header, Packed
from .gguf import read_gguf

ROPE_THETA = 5e6  # Qwen3-VL's. The text-only Qwen3-32B has the same tensors, and another base.
DEEPSTACK_LAYERS = (8, 16, 24)  # the tower's layers whose outputs go into the first language layers

_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_TOWER_BLOCK = {
    "ln1": "norm1",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln2": "norm2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_MERGER = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
_OTHERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "v.patch_embd": "visual.patch_embed.proj",
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
    # These are numbered by the layer that they read.
    **{
        f"v.deepstack.{layer}.{theirs}": f"visual.deepstack_merger_list.{place}.{ours}"
        for place, layer in enumerate(DEEPSTACK_LAYERS)
        for theirs, ours in _MERGER.items()
    },
}
_FIRST_FRAME = "v.patch_embd.weight"
_SECOND_FRAME = "v.patch_embd.weight.1"
# Words of a file's name that say how it is stored, and not which model it is.
_STORAGE_WORD = re.compile(r"mmproj|model|ud|i1|b?fp?(16|32)|i?q\d|[01]|k|s|m|l|xl|xs|xxs|nl")


def comfy_name(name: str) -> str:
    """What Comfy-Org's file calls the tensor. A name that is not llama.cpp's stays as it is."""
    owner, _, leaf = name.rpartition(".")
    match owner.split("."):
        case ["blk", number, part] if part in _LAYER:
            return f"model.layers.{number}.{_LAYER[part]}.{leaf}"
        case ["v", "blk", number, part] if part in _TOWER_BLOCK:
            return f"visual.blocks.{number}.{_TOWER_BLOCK[part]}.{leaf}"
    return f"{_OTHERS[owner]}.{leaf}" if owner in _OTHERS else name


def other_model(header: Header) -> str | None:
    """The architecture of a language model that has the encoder's tensors, where its metadata shows that it is not."""
    architecture = header.metadata.get("general.architecture")
    theta = header.metadata.get(f"{architecture}.rope.freq_base")
    return None if theta in (None, str(ROPE_THETA)) else architecture


def check_model(header: Header) -> None:
    if architecture := other_model(header):
        raise KilnError(
            f"{header.file.path} is another language model ({architecture:.40}), with other rotary settings than "
            "Qwen3-VL-32B. Use a GGUF of Qwen3-VL-32B-Instruct, or one of Comfy-Org's qwen3vl_32b_minimax_h3 files."
        )


def tower_beside(encoder: Path, width: int) -> Header:
    """The mmproj file that belongs to that encoder, with its two frames of patch weights joined.

    It must fit the encoder's width. If several models' do, the one that is named like the encoder counts.
    """
    by_model: dict[str, list[Header]] = {}
    unfit = []
    for path in mmproj_files(encoder):
        try:
            header = _fitting_tower(path, width)
        except KilnError as error:
            unfit.append(str(error))
        else:
            by_model.setdefault(_model_in(path), []).append(header)
    if not by_model:
        remedy = (
            "Use a file that holds its own, or a GGUF with its mmproj file beside it and mmproj in that one's name."
        )
        raise KilnError(" ".join([f"{encoder} has no vision tower.", *unfit[:3], remedy]))

    if _model_in(encoder) in by_model:
        forms = by_model[_model_in(encoder)]
    elif len(by_model) == 1:
        (forms,) = by_model.values()
    else:
        names = " and ".join(headers[0].file.path.name for headers in by_model.values())
        raise KilnError(
            f"{encoder} has no vision tower, and {names} could each be its own. Name the right one "
            f"mmproj-{encoder.name}."
        )
    finest = max(forms, key=lambda header: header.file.size)
    return replace(finest, tensors=_frames_joined(finest.tensors))


def _fitting_tower(path: Path, width: int) -> Header:
    header = read_gguf(File.at(path))
    needed = [_FIRST_FRAME, _SECOND_FRAME, *(f"v.deepstack.{layer}.fc2.weight" for layer in DEEPSTACK_LAYERS)]
    output = header.tensors.get("mm.2.bias")
    if output is None or output.shape != (width,) or not header.tensors.keys() >= set(needed):
        raise KilnError(f"{path.name} is another model's.")
    return header


def _model_in(path: Path) -> str:
    """The file's name without what it says about storage: Qwen3-VL-32B-Q4_K_M and mmproj-Qwen3VL-32B-F16 agree."""
    words = re.split(r"[-_. ]", path.stem.casefold())
    return "".join(word for word in words if not _STORAGE_WORD.fullmatch(word))


def _frames_joined(tensors: Catalogue) -> Catalogue:
    """The converter splits the patch convolution, [out, channels, frames, height, width], by frame."""
    tensors = dict(tensors)
    frames = {"weight": tensors.pop(_FIRST_FRAME), "second": tensors.pop(_SECOND_FRAME)}
    first: Entry = frames["weight"]
    joined = Packed(frames, lambda read: torch.stack([read["weight"], read["second"]], dim=2), 2 * first.count)
    return tensors | {_FIRST_FRAME: joined.entry((*first.shape[:2], 2, *first.shape[2:]))}
