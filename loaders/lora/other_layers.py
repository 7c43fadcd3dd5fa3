"""What LoRAs change beside the blocks' linear layers: the input and output layers, norms and AdaLN.

Each run sees the base weights through these classes, so the resident ones stay as they are.
"""

import contextlib
import functools
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from ...engine.adapters import cast_linear
from ...engine.sampling.schedule import REFERENCE_TIME
from ...engine.weights import Block, Linear, Modulation, Stem, Tables, Tensors, Weights
from ..handles import Adapter, TransformerHandle
from .adapter import Lora
from .changes import Placed, branch_of, merged
from .keys import BIAS, Layer
from .targets import ADALN, FINAL_PROJECTION, STEM

HeldAdapters = Sequence[tuple[Adapter, Weights]]
WithNorms = TypeVar("WithNorms", Block, Stem)


@dataclass(frozen=True)
class _Change:
    layer: Layer
    part: str
    tensors: Tensors  # by role

    def applied(self, weight: torch.Tensor) -> torch.Tensor:
        return merged(self.layer, self.tensors, weight)

    def applied_to_linear(self, linear: Linear) -> Linear:
        """The weight comes back in fp32, where rounding loses none of the change. The bias follows it."""
        if self.layer.kind == BIAS:
            return Linear(linear.weight.float(), self.applied(linear.bias))
        return Linear(self.applied(linear.weight), linear.bias.float())


def _changes_by_unit(adapters: HeldAdapters) -> dict[str, list[_Change]]:
    changes: dict[str, list[_Change]] = {}
    for adapter, weights in adapters:
        all_placed: Sequence[Placed] = adapter.all_placed if isinstance(adapter, Lora) else ()
        for placed in all_placed:
            if not placed.target.is_block_linear:
                change = _Change(placed.layer, placed.target.parts[0], placed.tensors(weights))
                changes.setdefault(placed.target.unit, []).append(change)
    return changes


def adapted_weights(weights: Weights, adapters: HeldAdapters) -> Weights:
    """The transformer's units with the adapters' changes to the stem and to the blocks' norms."""
    changes = _changes_by_unit(adapters)
    return _AdaptedWeights(weights, changes) if changes else weights


def adapted_tables(tables: Tables, adapters: HeldAdapters, handle: TransformerHandle) -> Tables:
    """The AdaLN tables with the adapters' changes to the projections."""
    changes = _changes_by_unit(adapters).get(ADALN)
    return _AdaptedTables(tables, changes, handle) if changes else tables


class _AdaptedWeights:
    def __init__(self, base: Weights, changes: dict[str, list[_Change]]) -> None:
        self._base = base
        self._changes = changes

    @functools.cached_property
    def _stem(self) -> Stem:
        return functools.reduce(_changed_stem, self._changes.get(STEM, ()), self._base.get(STEM))

    def _block(self, name: str, block: Block) -> Block:
        return functools.reduce(_changed_norm, self._changes.get(name, ()), block)

    def get(self, name: str) -> Stem | Block:
        return self._stem if name == STEM else self._block(name, self._base.get(name))

    def stream(self, names: Sequence[str]) -> Generator[Block, None, None]:
        with contextlib.closing(self._base.stream(names)) as units:
            for name in names:
                yield self._block(name, next(units))  # no local holds a block, which may be a streamed one


def _changed_norm(unit: WithNorms, change: _Change) -> WithNorms:
    norm = getattr(unit, change.part)
    changed = change.applied(norm).to(norm.dtype)
    return replace(unit, **{change.part: changed})  # type: ignore[arg-type]  # the field goes by its name


def _changed_stem(stem: Stem, change: _Change) -> Stem:
    if change.part == "proj_in":
        return replace(stem, proj_in=change.applied_to_linear(stem.proj_in))
    if change.part == "context":
        return replace(stem, context=change.applied_to_linear(stem.context))
    if change.part == "heads":
        return replace(stem, heads=_changed_heads(stem.heads, change))
    if change.part.startswith("head."):
        heads = list(stem.heads)
        index = int(change.part.removeprefix("head."))
        heads[index] = change.applied_to_linear(heads[index])
        return replace(stem, heads=heads)
    return _changed_norm(stem, change)


def _changed_heads(heads: Sequence[Linear], change: _Change) -> list[Linear]:
    """ComfyUI stacks the first head and the others' offsets from it, so a change to the first reaches them all."""
    first, *others = heads
    stacked = [first, *(Linear(head.weight - first.weight, head.bias - first.bias) for head in others)]
    count = change.layer.shape[0] // len(first.weight)
    weight = torch.cat([head.weight for head in stacked[:count]])
    bias = torch.cat([head.bias for head in stacked[:count]])
    changed = change.applied_to_linear(Linear(weight, bias))
    stacked[:count] = map(Linear, changed.weight.chunk(count), changed.bias.chunk(count))
    first, *offsets = stacked
    return [first, *(Linear(first.weight + offset.weight, first.bias + offset.bias) for offset in offsets)]


class _AdaptedTables(Tables):
    """A projection is linear, so a LoRA's share of its output is added to the folded value at each step."""

    def __init__(self, base: Tables, changes: Sequence[_Change], handle: TransformerHandle) -> None:
        super().__init__(**vars(base))
        self._changes = changes
        self._grid = handle.grid
        self._embed = handle.time_embedding.embedder(base.blocks.device)

    def at(self, step: int, edit: bool) -> Modulation:
        return self._changed(super().at(step, edit), 1 - self._grid.sigmas[step], edit)

    def between(self, time: float, edit: bool) -> Modulation:
        return self._changed(super().between(time, edit), time, edit)

    def _changed(self, base: Modulation, time: float, edit: bool) -> Modulation:
        times = [time, REFERENCE_TIME] if edit else [time]
        embeddings = self._embed(torch.tensor(times, device=base.blocks.device))
        blocks = base.blocks.float()
        final = base.final.float()
        for change in self._changes:
            outputs = _projected(change, embeddings)
            if change.part == FINAL_PROJECTION:
                final += outputs[0].view_as(final)
            else:
                blocks[int(change.part)] += outputs.reshape_as(blocks[0])
        return Modulation(blocks.bfloat16(), final.bfloat16())


def _projected(change: _Change, embeddings: torch.Tensor) -> torch.Tensor:
    """What that change adds to a projection's output, for each embedding."""
    layer = change.layer
    scale = layer.scale * layer.strength
    if layer.kind == BIAS:
        return scale * change.tensors["diff_b"].float().expand(len(embeddings), -1)
    branch = branch_of(layer, change.tensors, slice(0, layer.shape[0]), scale)
    return scale * branch(embeddings, cast_linear)
