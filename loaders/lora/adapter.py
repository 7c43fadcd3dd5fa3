"""LoRAs as branches beside the blocks' layers. Merging would round part of the effect away and change base weights."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch

from ...engine.adapters import HADAMARD_RANK, Branch, Decomposed, squared_norms
from ...engine.weights import Block, Tensors, Weights
from ...errors import KilnError
from ..component import Component, Tick, Unit, digest
from ..find import Location
from ..open import QKV_ORDERS, check_choice
from ..safetensors.header import File
from .changes import SMALLEST_NORM, UNIT, Placed, branch_of
from .contents import check_fit, check_order, contents_of, is_fused_qkv
from .keys import LOHA, LORA, MAGNITUDE, Layer
from .recognition import few_step_of
from .source import Source, read_stored
from .targets import ADALN, STEM, TIME, targets_of
from .time_embedding import with_time_layers

if TYPE_CHECKING:  # it imports diffusers, and ComfyUI imports this file as it starts
    from ..handles import TransformerHandle

_GAIN = "gain"
_MERGING_COPIES = 4  # of a weight in fp32, while a layer is merged into it

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Lora:
    location: Location | None  # None if a node handed over tensors that are not a whole file's
    strength: float
    qkv_order: str  # as the user gave it
    component: Component
    layers: Mapping[str, Sequence[Placed]] = field(repr=False)  # by the transformer's unit
    few_step: str | None = None

    @property
    def all_placed(self) -> list[Placed]:
        return [placed for own in self.layers.values() for placed in own]

    @functools.cached_property
    def _on_block_linears(self) -> list[Placed]:
        return [placed for placed in self.all_placed if placed.target.is_block_linear]

    @property
    def plain(self) -> bool:
        return all(placed.layer.kind == LORA and not placed.layer.decomposed for placed in self._on_block_linears)

    @property
    def rank(self) -> int:
        # Three LoRAs on q, k and v are joined into one.
        ranks = ((placed.layer.rank or 0) * 3 // len(placed.target.parts) for placed in self._on_block_linears)
        return max(ranks, default=0)

    def branches(self, weights: Weights, unit: str, block: Block) -> Iterator[tuple[str, Branch]]:
        for placed in self.layers.get(unit, ()):
            layer = placed.layer
            if not placed.target.is_block_linear:
                continue
            if not layer.decomposed:
                yield from _branches_by_part(placed, weights, layer.scale * layer.strength).items()
                continue
            changes = _branches_by_part(placed, weights, layer.scale)
            gains = _gains(placed, weights, changes, block)
            for (part, change), gain in zip(changes.items(), gains, strict=True):
                yield part, Decomposed(change, gain, layer.by_column, layer.strength)


def _branches_by_part(placed: Placed, weights: Weights, scale: float) -> dict[str, Branch]:
    tensors = placed.tensors(weights)
    size = placed.target.shape[0] // len(placed.target.parts)
    return {
        part: branch_of(placed.layer, tensors, slice(index * size, (index + 1) * size), scale)
        for index, part in enumerate(placed.target.parts)
    }


def _gains(placed: Placed, weights: Weights, changes: Mapping[str, Branch], block: Block) -> torch.Tensor:
    """A DoRA's, for each part. They need the base weights, so they are worked out at the first use and then kept."""
    held = weights.get(UNIT)
    key = f"{placed.key}.{_GAIN}"
    if key not in held:
        by_column = placed.layer.by_column
        norms = torch.stack([squared_norms(block.weight(part), change, by_column) for part, change in changes.items()])
        if by_column:  # a column runs through all the parts
            norms = norms.sum(0, keepdim=True).expand_as(norms)
        magnitudes = held[f"{placed.key}.{MAGNITUDE}"].view(-1, norms.shape[1])
        held[key] = magnitudes / norms.sqrt().clamp(min=SMALLEST_NORM)
    return held[key]


def with_lora(
    handle: "TransformerHandle",
    location: Location,
    strength: float,
    qkv_order: str = "auto",
    warn: Callable[[str], None] = log.warning,
) -> "TransformerHandle":
    """The same transformer with one more LoRA. The file is checked at any strength, but strength 0 adds nothing."""
    _check_strength(strength)
    check_choice("qkv_order", qkv_order, QKV_ORDERS)
    source = Source.of_file(location.name, location.path)
    contents = contents_of(source, warn)
    check_fit(source.name, contents.layers, targets_of(handle))
    if strength == 0:
        return handle
    check_order(source.name, contents.layers, qkv_order)
    if contents.encoder_layers:
        warn(f"{source.name} also has {contents.encoder_layers} layers for a text encoder, which takes no LoRA.")
    layers = [replace(layer, strength=float(strength)) for layer in contents.layers]
    files = [file for file in (source.file, contents.config) if file]
    groups = handle.config.num_attention_heads if qkv_order == "interleaved" else 1
    lora = _lora(handle, source.name, layers, files, groups)
    return _added(handle, replace(lora, location=location, qkv_order=qkv_order, few_step=few_step_of(source)))


def with_layers(
    handle: "TransformerHandle", name: str, layers: Sequence[Layer], few_step: str | None = None
) -> "TransformerHandle":
    """The same transformer with layers that are in memory, each at its own scale and strength."""
    for layer in layers:
        _check_strength(layer.strength * layer.scale)
    check_fit(name, layers, targets_of(handle))
    acting = [layer for layer in layers if layer.strength != 0]
    if not acting:
        return handle
    return _added(handle, replace(_lora(handle, name, acting, files=[], groups=1), few_step=few_step))


def _check_strength(strength: object) -> None:
    if isinstance(strength, bool) or not isinstance(strength, int | float) or not math.isfinite(strength):
        raise KilnError(f"A LoRA's strength must be a finite number, not {strength!r}.")


def _added(handle: "TransformerHandle", lora: Lora) -> "TransformerHandle":
    handle = replace(handle, adapters=(*handle.adapters, lora))
    if TIME not in lora.layers:
        return handle
    loras = [adapter for adapter in handle.adapters if isinstance(adapter, Lora)]
    return with_time_layers(handle, [placed for each in loras for placed in each.layers.get(TIME, ())])


def _lora(handle: "TransformerHandle", name: str, layers: Sequence[Layer], files: Sequence[File], groups: int) -> Lora:
    """A fused qkv is stored as `groups` runs of q, k and v rows."""
    targets = targets_of(handle)
    all_placed = [Placed(layer, targets[str(layer.target)], str(index)) for index, layer in enumerate(layers)]
    by_unit: dict[str, list[Placed]] = {}
    for placed in all_placed:
        by_unit.setdefault(placed.target.unit, []).append(placed)
    options: list[object] = [groups, [layer.target for layer in layers]]
    if any(layer.decomposed for layer in layers):  # its gains are kept with its tensors
        options += [handle.component.key, [layer.scale for layer in layers]]
    if not files:
        options.append([_identity(layer) for layer in layers])
    unit = _unit(name, all_placed, groups, _working_bytes(handle, all_placed))
    component = Component("lora", name, "bf16", tuple(files), {UNIT: unit}, digest(*options))
    strength = max((layer.strength for layer in layers), key=abs)
    return Lora(None, strength, "auto", component, by_unit)


def _identity(layer: Layer) -> list[object]:
    """Of tensors in memory. A cached unit keeps them alive, so no others can get their ids.

    The sum tells a tensor that was changed in place.
    """
    tensors = [tensor for tensor in layer.matrices.values() if isinstance(tensor, torch.Tensor)]
    return [(id(tensor), float(tensor[:1].float().sum())) for tensor in tensors]


def _working_bytes(handle: "TransformerHandle", all_placed: Sequence[Placed]) -> int:
    """What a run holds, in fp32, for the layers outside the blocks."""
    in_stem = [math.prod(placed.target.shape) for placed in all_placed if placed.target.unit == STEM]
    values = sum(in_stem) + _MERGING_COPIES * max(in_stem, default=0)
    in_adaln = [placed for placed in all_placed if placed.target.unit == ADALN]
    if in_adaln:
        time = handle.time_embedding
        values += sum(entry.count for entry in time.layers.values())
        values += _MERGING_COPIES * sum(projection.bias.count for projection in time.blocks)  # an edit's modulation
        values += max(map(_widened_values, in_adaln))
    return values * torch.float32.itemsize


def _widened_values(placed: Placed) -> int:
    """Of the matrices that a branch on an AdaLN projection makes in fp32."""
    if placed.layer.kind == LOHA:
        return 2 * placed.target.shape[0] * min(HADAMARD_RANK, (placed.layer.rank or 1) ** 2)
    return max(math.prod(tensor.shape) for tensor in placed.layer.matrices.values())


def _unit(name: str, all_placed: Sequence[Placed], groups: int, working_bytes: int) -> Unit:
    stored = {}
    dtypes = {}
    gain_bytes = 0
    for placed in all_placed:
        for role, tensor in placed.layer.matrices.items():
            key = f"{placed.key}.{role}"
            stored[key] = tensor
            large = placed.target.is_block_linear or placed.target.unit == ADALN
            dtypes[key] = torch.bfloat16 if large and role != MAGNITUDE else torch.float32
            if role == MAGNITUDE:
                gain_bytes += len(placed.target.parts) * math.prod(tensor.shape) * torch.float32.itemsize

    def load(device: torch.device, tick: Tick) -> Tensors:
        tensors = read_stored(stored, device, dtypes)
        for placed in all_placed:
            if groups > 1 and is_fused_qkv(placed.layer):
                _stack_qkv(placed, tensors, groups)
        if not torch.stack([tensor.isfinite().all() for tensor in tensors.values()]).all():
            raise KilnError(f"{name} holds NaN or infinity, so its training diverged. Use an earlier save of it.")
        return tensors

    sizes = [math.prod(tensor.shape) * dtypes[key].itemsize for key, tensor in stored.items()]
    return Unit(sum(sizes) + gain_bytes + working_bytes, load, scratch=2 * max(sizes))


def _stack_qkv(placed: Placed, tensors: Tensors, groups: int) -> None:
    """Puts the rows of an interleaved qkv in the order q, k, v."""
    layer = placed.layer
    by_row = [factor[-1] for factor in layer.form.factors]
    if layer.decomposed and not layer.by_column:
        by_row.append(MAGNITUDE)
    for role in by_row:
        key = f"{placed.key}.{role}"
        tensors[key] = tensors[key].unflatten(0, (groups, 3, -1)).transpose(0, 1).flatten(0, 2)
