"""LoRAs as branches beside the base layers. Merging would round part of the effect away and change the base weights."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch

from ...engine.weights import Branch, Branches, Tensors, TransformerConfig, Weights
from ...errors import KilnError
from ..component import Component, Tick, Unit, digest
from ..find import Location
from ..open import QKV_ORDERS, check_choice
from ..safetensors.header import Header, read_header
from ..safetensors.reader import read
from ..single_file.identify import what_is
from .keys import Pair, other_kind, pairs_in

if TYPE_CHECKING:  # it imports diffusers, and ComfyUI imports this file as it starts
    from ..handles import TransformerHandle

_FUSED = ("q", "k", "v")
_UNIT = "matrices"
_PDMD_SIZES = {1_383_680_256: "pdmd_image", 1_383_680_648: "pdmd_video", 1_956_194_168: "pdmd_video"}
_FEW_STEPS = re.compile(r"dmd|turbo|lightning|lightx2v|(?<![a-z0-9])[1-8][-_ ]?(steps?|nfe)(?![a-z])", re.IGNORECASE)

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Lora:
    location: Location
    strength: float
    qkv_order: str  # as the user gave it
    component: Component
    pairs: Sequence[Pair] = field(repr=False)
    few_step: str | None = None

    @property
    def label(self) -> str:
        return f"{self.location.name} at {self.strength:g}"

    def branches(self, weights: Weights) -> Mapping[str, Branches]:
        tensors = weights.get(_UNIT)
        found: dict[str, dict[str, list[Branch]]] = defaultdict(dict)
        for pair in self.pairs:
            down, up = tensors[f"{pair.layer}.down"], tensors[f"{pair.layer}.up"]
            for part, rows in zip(pair.parts, up.chunk(len(pair.parts)), strict=True):
                found[str(pair.unit)].setdefault(part, []).append(Branch(down, rows, pair.scale * self.strength))
        return dict(found)


def with_lora(
    handle: "TransformerHandle",
    location: Location,
    strength: float,
    qkv_order: str = "auto",
    warn: Callable[[str], None] = log.warning,
) -> "TransformerHandle":
    """The same transformer with one more LoRA. The file is checked at any strength, but strength 0 adds nothing."""
    if isinstance(strength, bool) or not isinstance(strength, int | float) or not math.isfinite(strength):
        raise KilnError(f"A LoRA's strength must be a finite number, not {strength!r}.")
    check_choice("qkv_order", qkv_order, QKV_ORDERS)
    header, config, name = read_header(location.path), handle.config, location.name
    if kind := other_kind(header):
        raise KilnError(f"{name} is a {kind} adapter, which H3 Kiln cannot apply. Use a plain LoRA.")
    pairs, strays = pairs_in(header)
    units = {*config.block_units, *config.refiner_units}
    matched = [pair for pair in pairs if pair.unit in units]
    if not matched:
        if not pairs and (known := what_is(header.tensors)):
            raise KilnError(f"{name} is not a LoRA. It is {known.name}. {known.remedy}")
        example = f", such as {next(iter(header.tensors))[:120]}," if header.tensors else ""
        raise KilnError(
            f"None of the {len(header.tensors)} keys of {name}{example} matches a layer that a LoRA can change. "
            "Use a LoRA that was trained on MiniMax-H3-Image."
        )
    for pair in matched:
        _check_shape(pair, config, name)
    if strength == 0:
        return handle

    if left := [pair.layer for pair in pairs if pair.unit not in units] + strays:
        warn(
            f"{name}: {len(matched)} of {len(matched) + len(left)} layers and other keys were applied. Left out: "
            f"{', '.join(left[:3])}{f' and {len(left) - 3} more' if len(left) > 3 else ''}. Only the attention and "
            "feed-forward layers of the blocks and the token refiner take LoRAs, so the effect will differ."
        )
    interleaved = qkv_order == "interleaved"
    if qkv_order == "auto" and any(pair.peft and pair.parts == _FUSED for pair in matched):
        interleaved = True
        warn(
            f"{name} is a DiffSynth LoRA, whose qkv order cannot be told from the file. It was read as interleaved, "
            "which fits training on the official weights. If it was trained on Comfy-Org's, set qkv_order to stacked."
        )
    unit = _unit(matched, config.num_attention_heads if interleaved else 1, name)
    options = digest(interleaved and config.num_attention_heads, [pair.layer for pair in matched])
    component = Component("lora", name, "bf16", (header.file,), {_UNIT: unit}, options)
    lora = Lora(location, float(strength), qkv_order, component, matched, _few_step(name, header, matched))
    return replace(handle, adapters=(*handle.adapters, lora))


def _check_shape(pair: Pair, config: TransformerConfig, name: str) -> None:
    rows, columns = config.part_shapes[pair.parts[0]]
    rows, rank = rows * len(pair.parts), max(pair.down.shape[:1] + (1,))
    if (pair.up.shape, pair.down.shape) != ((rows, rank), (rank, columns)):
        raise KilnError(
            f"{name} was made for another model: {pair.layer} has matrices of {list(pair.up.shape)} and "
            f"{list(pair.down.shape)}, and this transformer's layer is {[rows, columns]}. Use a LoRA trained on it."
        )
    if not (pair.up.dtype.is_floating_point and pair.down.dtype.is_floating_point):
        raise KilnError(f"{name} is quantised to integers, which H3 Kiln does not read in a LoRA. Use its 16-bit form.")


def _few_step(name: str, header: Header, pairs: Sequence[Pair]) -> str | None:
    if known := _PDMD_SIZES.get(header.file.size):
        return known
    title = " ".join([name, *(header.metadata.get(key, "") for key in ("name", "ss_output_name", "modelspec.title"))])
    # The video one's ComfyUI file joins three LoRAs of rank 128 in each qkv, and its diffusers file has a generic name.
    ranks = {(pair.parts == _FUSED, pair.down.shape[0]) for pair in pairs}
    if ranks == {(True, 384), (False, 128)} or (ranks == {(False, 128)} and header.file.path.stem == "lora_model_0"):
        return "pdmd_video"
    if "pdmd" in title.lower():
        return "pdmd_image" if "image" in title.lower() and "nfe" not in title.lower() else "pdmd_video"
    return "unknown" if _FEW_STEPS.search(title) else None


def _unit(pairs: Sequence[Pair], groups: int, name: str) -> Unit:
    """A fused qkv is stored as `groups` runs of q, k and v rows."""
    entries = {f"{pair.layer}.{side}": getattr(pair, side) for pair in pairs for side in ("down", "up")}

    def load(device: torch.device, tick: Tick) -> Tensors:
        tensors = read(entries, device, torch.bfloat16)
        for key in (f"{pair.layer}.up" for pair in pairs if pair.parts == _FUSED and groups > 1):
            tensors[key] = tensors[key].unflatten(0, (groups, 3, -1)).transpose(0, 1).flatten(0, 2)
        if not torch.stack([tensor.isfinite().all() for tensor in tensors.values()]).all():
            raise KilnError(f"{name} holds NaN or infinity, so its training diverged. Use an earlier save of it.")
        return tensors

    counts = [entry.count for entry in entries.values()]
    return Unit(2 * sum(counts), load, scratch=4 * max(counts))
