"""The transformer's layers that an adapter can change. They go by ComfyUI's names, whatever a file calls them."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it imports diffusers, and ComfyUI imports this file as it starts
    from ..handles import TransformerHandle

STEM, ADALN, TIME = "stem", "adaln", "time"  # the units beside the blocks
QKV = "attn.qkv_proj"
GATE_FIRST, VALUE_FIRST = "mlp.fc1", "mlp.fc1_value_first"
HEADS = "final_layer.video_out"
FINAL_PROJECTION = "final"

# Each linear layer of a block, with its parts in the order of its rows. ComfyUI's model has the first four. The
# others are diffusers' views of the same weights.
BLOCK_LINEARS = {
    QKV: ("q", "k", "v"),
    "attn.out_proj": ("out",),
    GATE_FIRST: ("gate", "value"),
    "mlp.fc2": ("down",),
    "attn.to_q": ("q",),
    "attn.to_k": ("k",),
    "attn.to_v": ("v",),
    VALUE_FIRST: ("value", "gate"),
}
_BLOCK_NORMS = {"norm1": "norm1", "norm2": "norm2", "attn.q_norm": "norm_q", "attn.k_norm": "norm_k"}
_PROJECTION = "adaln_proj.linear"

# From diffusers' names to ComfyUI's.
_RENAMED_IN_BLOCKS = {
    "attn.to_out.0": "attn.out_proj",
    "ff.net.0.proj": VALUE_FIRST,
    "ff.net.2": "mlp.fc2",
    "attn.norm_q": "attn.q_norm",
    "attn.norm_k": "attn.k_norm",
}
_RENAMED_OUTSIDE = {
    "proj_in": "video_patch_proj",
    "context_embedder": "condition_proj",
    "token_refiner.final_norm": "token_refiner.final_norm",
    "norm_out.norm": "final_layer.norm",
    "norm_out.linear": f"final_layer.{_PROJECTION}",
    "proj_out": HEADS,
    "time_embedder.linear_1": "time_embedder.proj_in",
    "time_embedder.linear_2": "time_embedder.proj_out",
}

_PREFIX = re.compile(
    r"^(base_model\.model\.|(model\.)?diffusion_model\.|transformer\.|lora_(unet|transformer)_|lycoris_)+"
)
_IN_BLOCK = re.compile(r"(?P<refiner>token_refiner_)?(?:transformer_|refiner_)?blocks_(?P<index>\d{1,4})_(?P<name>.+)")
_ONE_HEAD = re.compile(r"(?:final_layer_)?pdd_proj_out_(?P<index>\d{1,2})")


def _flat(name: str) -> str:
    """kohya writes "_" for ".", so every dialect is matched in that form."""
    return name.replace(".", "_")


_BLOCK_NAMES = {_flat(name): name for name in (*BLOCK_LINEARS, *_BLOCK_NORMS, _PROJECTION)}
_BLOCK_NAMES |= {_flat(theirs): name for theirs, name in _RENAMED_IN_BLOCKS.items()}
_OUTER_NAMES = {_flat(name): name for name in _RENAMED_OUTSIDE.values()}
_OUTER_NAMES |= {_flat(theirs): name for theirs, name in _RENAMED_OUTSIDE.items()}


@dataclass(frozen=True)
class Target:
    unit: str  # "block.N", "refiner.N", STEM, ADALN or TIME
    parts: tuple[str, ...]  # its equal shares of rows. In ADALN, a block's number or FINAL_PROJECTION
    shape: tuple[int, ...]  # of its weight; a norm's has one side
    has_bias: bool = False

    @property
    def is_block_linear(self) -> bool:
        return self.unit not in (STEM, ADALN, TIME) and len(self.shape) == 2


def without_prefix(layer: str) -> str:
    """A layer's name without what its trainer puts in front."""
    return _PREFIX.sub("", layer)


def target_name(layer: str) -> str | None:
    """ComfyUI's name for a layer that is named in any dialect, or None if no H3 transformer has such a layer."""
    flat = _flat(without_prefix(layer))
    if head := _ONE_HEAD.fullmatch(flat):
        return f"final_layer.pdd_proj_out.{int(head['index'])}"
    match = _IN_BLOCK.fullmatch(flat)
    if not match or match["name"] not in _BLOCK_NAMES:
        return _OUTER_NAMES.get(flat)
    owner = "token_refiner.blocks" if match["refiner"] else "blocks"
    return f"{owner}.{int(match['index'])}.{_BLOCK_NAMES[match['name']]}"


def targets_of(handle: "TransformerHandle") -> dict[str, Target]:
    """By ComfyUI's names."""
    from ...engine.layout import MODALITIES

    config = handle.config
    hidden = config.hidden_size
    time = handle.time_embedding
    patch = config.in_channels * config.patch_size[1] * config.patch_size[2]
    targets = {
        "video_patch_proj": Target(STEM, ("proj_in",), (hidden, patch), has_bias=True),
        "condition_proj": Target(STEM, ("context",), (hidden, config.text_dim), has_bias=True),
        "token_refiner.final_norm": Target(STEM, ("refiner_norm",), (hidden,)),
        "final_layer.norm": Target(STEM, ("norm_out",), (hidden,)),
        f"final_layer.{_PROJECTION}": Target(ADALN, (FINAL_PROJECTION,), (2 * hidden, time.width), has_bias=True),
        HEADS: Target(STEM, ("heads",), (handle.grid.steps * patch, hidden), has_bias=True),
    }
    for step in range(handle.grid.steps):
        targets[f"final_layer.pdd_proj_out.{step}"] = Target(STEM, (f"head.{step}",), (patch, hidden), has_bias=True)
    for part in ("linear_1", "linear_2"):
        if weight := time.layers.get(f"{part}.weight"):
            targets[_RENAMED_OUTSIDE[f"time_embedder.{part}"]] = Target(TIME, (part,), weight.shape, has_bias=True)
    projection_shape = (MODALITIES * 6 * hidden, time.width)
    for index, unit in enumerate(config.block_units):
        targets |= _block_targets(handle, f"blocks.{index}", unit)
        targets[f"blocks.{index}.{_PROJECTION}"] = Target(ADALN, (str(index),), projection_shape, has_bias=True)
    for index, unit in enumerate(config.refiner_units):
        targets |= _block_targets(handle, f"token_refiner.blocks.{index}", unit)
    return targets


def _block_targets(handle: "TransformerHandle", owner: str, unit: str) -> dict[str, Target]:
    config = handle.config
    part_shapes = config.part_shapes
    targets = {}
    for name, parts in BLOCK_LINEARS.items():
        rows, columns = part_shapes[parts[0]]
        targets[f"{owner}.{name}"] = Target(unit, parts, (rows * len(parts), columns))
    for name, part in _BLOCK_NORMS.items():
        width = config.attention_head_dim if name.startswith("attn.") else config.hidden_size
        targets[f"{owner}.{name}"] = Target(unit, (part,), (width,))
    return targets
