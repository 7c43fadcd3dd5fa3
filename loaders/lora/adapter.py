"""LoRAs as branches beside the base layers. Merging would round part of the effect away and change the base weights."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch

from ...engine.adapters import Branch, Decomposed, Hadamard, Kronecker, LowRank, squared_norms
from ...engine.weights import Block, Tensors, TransformerConfig, Weights
from ...errors import KilnError
from ..component import Component, Tick, Unit, digest
from ..find import Location
from ..open import QKV_ORDERS, check_choice
from ..safetensors.header import Header, read_header
from ..safetensors.reader import read
from ..single_file.identify import what_is
from .keys import FUSED, Layer, changes_a_linear, layers_in
from .settings import Settings

if TYPE_CHECKING:  # it imports diffusers, and ComfyUI imports this file as it starts
    from ..handles import TransformerHandle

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
    layers: Mapping[str, Sequence[Layer]] = field(repr=False)  # by unit
    scales: Mapping[str, float] = field(repr=False)  # by layer
    few_step: str | None = None

    @property
    def plain(self) -> bool:
        return all(
            each.kind == "LoRA" and "magnitude" not in each.tensors for own in self.layers.values() for each in own
        )

    @property
    def rank(self) -> int:
        return max((each.rank or 0) * 3 // len(each.parts) for own in self.layers.values() for each in own)

    def branches(self, weights: Weights, unit: str, block: Block) -> Iterator[tuple[str, Branch]]:
        tensors = weights.get(_UNIT)
        for layer in self.layers.get(unit, ()):
            scale, key = self.scales[layer.name], f"{layer.name}.gain"
            if "magnitude" not in layer.tensors:
                yield from _changes(layer, tensors, scale * self.strength).items()
                continue
            changes, by_column = _changes(layer, tensors, scale), _by_column(layer)
            if key not in tensors:  # it needs the base weights, so it is worked out at the first use and then kept
                norms = torch.stack([squared_norms(block.weight(part), changes[part], by_column) for part in changes])
                norms = norms.sum(0, keepdim=True).expand_as(norms) if by_column else norms
                tensors[key] = tensors[f"{layer.name}.magnitude"].view(-1, norms.shape[1]) / norms.sqrt().clamp(
                    min=1e-12
                )
            for (part, change), gain in zip(changes.items(), tensors[key], strict=True):
                yield part, Decomposed(change, gain, by_column, self.strength)


def _by_column(layer: Layer) -> bool:
    return layer.tensors["magnitude"].shape[:-1] == (1,)


def _changes(layer: Layer, tensors: Tensors, scale: float) -> dict[str, Branch]:
    """By part."""
    first, *second = ([tensors[f"{layer.name}.{role}"] for role in factor] for factor in layer.factors)
    size, changes = _shape(layer)[0] // len(layer.parts), dict[str, Branch]()
    for index, part in enumerate(layer.parts):
        rows = slice(index * size, (index + 1) * size)
        if layer.kind == "LoRA":
            changes[part] = LowRank(first[0], first[1][rows], scale)
        elif layer.kind == "LoHa":
            changes[part] = Hadamard((first[0], second[0][0]), (first[1][rows], second[0][1][rows]), scale)
        else:
            changes[part] = Kronecker(first, second[0], range(rows.start, rows.stop), scale)
    return changes


def _shape(layer: Layer) -> tuple[int, ...]:
    """Of the change that it makes. Empty if its matrices do not fit each other."""
    shapes = []
    for factor in layer.factors:
        first, last = (layer.tensors[role].shape for role in (factor[0], factor[-1]))
        if len(first) != 2 or len(last) != 2 or not all(first) or (len(factor) == 2 and first[0] != last[1]):
            return ()
        shapes.append((last[0], first[1]))
    if layer.kind == "LoKr":
        return tuple(map(math.prod, zip(*shapes, strict=True)))
    return shapes[0] if shapes[0] == shapes[-1] else ()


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
    (layers, strays), units = layers_in(header), {*config.block_units, *config.refiner_units}
    if not layers and (known := what_is(header.tensors)):
        raise KilnError(f"{name} is not a LoRA. It is {known.name}. {known.remedy}")
    for key in filter(changes_a_linear, strays):
        if not key.endswith(".alpha"):
            raise KilnError(f"{name} has {key:.160}, which H3 Kiln cannot apply. Use a LoRA, DoRA, LoKr or LoHa.")
    if not (matched := [layer for layer in layers if layer.unit in units]):
        example = f", such as {next(iter(header.tensors))[:120]}," if header.tensors else ""
        raise KilnError(
            f"None of the {len(header.tensors)} keys of {name}{example} matches a layer that a LoRA can change. "
            "Use a LoRA that was trained on MiniMax-H3-Image."
        )
    for layer in matched:
        _check_shape(layer, config, name)
    settings = Settings.of(header, matched, warn)
    if strength == 0:
        return handle
    if left := [layer.name for layer in layers if layer.unit not in units] + strays:
        warn(
            f"{name}: {len(matched)} of {len(matched) + len(left)} layers and other keys were applied. Left out: "
            f"{', '.join(left[:3])}{f' and {len(left) - 3} more' if len(left) > 3 else ''}. Only the attention and "
            "feed-forward layers of the blocks and the token refiner take LoRAs, so the effect will differ."
        )
    groups = config.num_attention_heads if _interleaved(matched, qkv_order, name, warn) else 1
    by_unit: dict[str, list[Layer]] = {}
    for layer in matched:
        swapped = settings.gate_first and layer.parts == ("value", "gate")
        by_unit.setdefault(str(layer.unit), []).append(replace(layer, parts=layer.parts[::-1]) if swapped else layer)
    # A DoRA's gains are kept with its tensors, and depend on the base weights.
    base = handle.component.key if any("magnitude" in layer.tensors for layer in matched) else None
    options = digest(groups, [layer.name for layer in matched], base)
    component = Component(
        "lora", name, "bf16", (header.file, *settings.files), {_UNIT: _unit(matched, groups, name)}, options
    )
    lora = Lora(
        location, float(strength), qkv_order, component, by_unit, settings.scales, _few_step(name, header, matched)
    )
    return replace(handle, adapters=(*handle.adapters, lora))


def _interleaved(layers: Sequence[Layer], qkv_order: str, name: str, warn: Callable[[str], None]) -> bool:
    fused = [layer for layer in layers if layer.parts == FUSED]
    if qkv_order == "interleaved" and any(layer.kind == "LoKr" for layer in fused):
        raise KilnError(f"{name} is a LoKr, whose qkv rows cannot be reordered. Set qkv_order to auto.")
    if qkv_order == "auto" and any(layer.peft and layer.kind == "LoRA" for layer in fused):
        warn(
            f"{name} is a DiffSynth LoRA, whose qkv order cannot be told from the file. It was read as interleaved, "
            "which fits training on the official weights. If it was trained on Comfy-Org's, set qkv_order to stacked."
        )
        return True
    return qkv_order == "interleaved"


def _check_shape(layer: Layer, config: TransformerConfig, name: str) -> None:
    rows, columns = config.part_shapes[layer.parts[0]]
    rows, matrices = rows * len(layer.parts), {role: e for role, e in layer.tensors.items() if role != "alpha"}
    magnitude = matrices["magnitude"].shape if "magnitude" in matrices else (rows,)
    if _shape(layer) != (rows, columns) or magnitude not in ((rows,), (rows, 1), (1, columns)):
        found = " and ".join(str(list(entry.shape)) for entry in matrices.values())
        raise KilnError(
            f"{name} was made for another model: {layer.name} has matrices of {found}, and this transformer's layer "
            f"is {[rows, columns]}. Use a LoRA trained on it."
        )
    if not all(entry.dtype.is_floating_point for entry in matrices.values()):
        raise KilnError(f"{name} is quantised to integers, which H3 Kiln does not read in a LoRA. Use its 16-bit form.")


def _few_step(name: str, header: Header, layers: Sequence[Layer]) -> str | None:
    if known := _PDMD_SIZES.get(header.file.size):
        return known
    title = " ".join([name, *(header.metadata.get(key, "") for key in ("name", "ss_output_name", "modelspec.title"))])
    # The video one's ComfyUI file joins three LoRAs of rank 128 in each qkv, and its diffusers file has a generic name.
    ranks = {(layer.parts == FUSED, layer.rank) for layer in layers}
    if ranks == {(True, 384), (False, 128)} or (ranks == {(False, 128)} and header.file.path.stem == "lora_model_0"):
        return "pdmd_video"
    if "pdmd" in title.lower():
        return "pdmd_image" if "image" in title.lower() and "nfe" not in title.lower() else "pdmd_video"
    return "unknown" if _FEW_STEPS.search(title) else None


def _unit(layers: Sequence[Layer], groups: int, name: str) -> Unit:
    """A fused qkv is stored as `groups` runs of q, k and v rows."""
    entries = {f"{each.name}.{role}": e for each in layers for role, e in each.tensors.items() if role != "alpha"}
    dtypes = {key: torch.float32 if key.endswith(".magnitude") else torch.bfloat16 for key in entries}

    def load(device: torch.device, tick: Tick) -> Tensors:
        tensors = read(entries, device, dtypes)
        for layer in (layer for layer in layers if layer.parts == FUSED and groups > 1):
            by_row = ["magnitude"] if "magnitude" in layer.tensors and not _by_column(layer) else []
            for key in (f"{layer.name}.{role}" for role in (*(factor[-1] for factor in layer.factors), *by_row)):
                tensors[key] = tensors[key].unflatten(0, (groups, 3, -1)).transpose(0, 1).flatten(0, 2)
        if not torch.stack([tensor.isfinite().all() for tensor in tensors.values()]).all():
            raise KilnError(f"{name} holds NaN or infinity, so its training diverged. Use an earlier save of it.")
        return tensors

    sizes = [entry.count * (2 if dtypes[key] == torch.bfloat16 else 16) for key, entry in entries.items()]  # with gains
    return Unit(sum(sizes), load, scratch=2 * max(sizes))
