"""Folding the AdaLN projections, 26 of the transformer's 66 GB, into tables for the grid and a basis for the rest."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import Timesteps

from ...engine.chunks import quantising_chunks
from ...engine.layout import MODALITIES
from ...engine.sampling.schedule import REFERENCE_TIME, Grid
from ...engine.weights import EDIT, REFERENCE, TEXT_TO_IMAGE, USES, Linear, Tables, Tensors
from ..component import Component, Tick, Unit
from ..safetensors.header import Catalogue, Entry, File
from ..safetensors.reader import CPU, allocate, read, read_one
from .blocks import leaves

Embed = Callable[[torch.Tensor], torch.Tensor]  # from timesteps [n] to the projections' input, [n, width] in fp32
Embedder = Callable[[torch.device], Embed]  # reads its weights onto that device
TIME_LAYERS = "time_embedder."
CURVE_POINTS = 1025
FITTED_POINTS = 65
MAX_RANK = 32
RESIDUAL = 1e-4  # what the basis may miss of the curve
WORST_RESIDUAL = 2e-3  # accepted at MAX_RANK. It is about bf16's own rounding.
JUMP = 0.25  # a bend of this much of the curve's size between neighbouring points makes it a table of steps


class Projection(NamedTuple):
    """An AdaLN projection in its file."""

    weight: Entry
    bias: Entry

    @classmethod
    def named(cls, tensors: Catalogue, layer: str) -> Self:
        return cls(tensors[f"{layer}.weight"], tensors[f"{layer}.bias"])


def embedding_of(weights: Tensors) -> Embed:
    """The model's own time embedding, from the fp32 tensors of its linear_1 and linear_2."""
    waves = Timesteps(weights["linear_1.weight"].shape[1], flip_sin_to_cos=True, downscale_freq_shift=0)

    def embed(times: torch.Tensor) -> torch.Tensor:
        hidden = F.silu(F.linear(waves(times), weights["linear_1.weight"], weights["linear_1.bias"]))
        return F.silu(F.linear(hidden, weights["linear_2.weight"], weights["linear_2.bias"]))

    return embed


def stock_embedder(tensors: Catalogue) -> Embedder:
    """The same from a file's tensors, which have diffusers' names."""
    layers = leaves(tensors, TIME_LAYERS)
    return lambda device: embedding_of(read(layers, device, torch.float32))


def table_embedder(entry: Entry) -> Embedder:
    """A pruned file's time embedding: a table that samples t evenly from 0 to 1, with the SiLU folded in."""

    def on(device: torch.device) -> Embed:
        table = read_one(entry, device, torch.float32)

        def embed(times: torch.Tensor) -> torch.Tensor:
            position = times.float().clamp(0, 1) * (len(table) - 1)
            below = position.long().clamp(max=len(table) - 2)
            return torch.lerp(table[below], table[below + 1], (position - below)[:, None])

        return embed

    return on


@dataclass(frozen=True, eq=False)
class Basis:
    """A few directions that hold the time embedding's curve."""

    directions: torch.Tensor  # [width, rank], orthonormal
    smooth: bool  # whether it serves the timesteps between the grid's

    @classmethod
    def fit(cls, embedder: Embedder) -> Self:
        """The fewest directions that hold the curve, judged also between the points that they were fitted to."""
        times = torch.linspace(0, 1, 2 * FITTED_POINTS - 1)
        curve = embedder(CPU)(times).double().nan_to_num(nan=0, posinf=0, neginf=0)
        directions = torch.linalg.svd(curve[::2], full_matrices=False).Vh[:MAX_RANK].T

        energy = curve.square().sum(1, keepdim=True)
        held = (curve @ directions).square().cumsum(1)
        missed = (energy - held).clamp(min=0) / energy.clamp(min=1e-30)
        residuals = missed.sqrt().amax(0).tolist()  # the worst point's, for each rank
        enough = [rank for rank, residual in enumerate(residuals, 1) if residual < RESIDUAL]
        rank = min(enough, default=len(residuals))

        sharpest_bend = curve.diff(2, dim=0).norm(dim=1).max()
        jumps = sharpest_bend > JUMP * curve.norm(dim=1).max()
        return cls(directions[:, :rank].float(), residuals[rank - 1] < WORST_RESIDUAL and not jumps)


@dataclass(frozen=True)
class _StepInputs:
    """A step's embeddings in the rows that diffusers gives them, since a matmul's rounding depends on its rows."""

    alone: torch.Tensor  # text-to-image has one timestep
    pair: torch.Tensor  # an edit has the references' too, and the two are sorted
    order: torch.Tensor  # which of them are the generated rows' and the references'

    @classmethod
    def at(cls, time: torch.Tensor, embed: Embed, device: torch.device, dtype: torch.dtype) -> Self:
        times, order = torch.tensor([time, REFERENCE_TIME]).unique(sorted=True, return_inverse=True)
        alone = embed(time[None].to(device)).to(dtype)
        pair = embed(times.to(device)).to(dtype)
        return cls(alone, pair, order.to(device))

    def project(self, layer: Linear, out: torch.Tensor) -> None:
        """Fill one step of a table, [use, ...]."""
        rows = out.view(USES, -1)
        rows[TEXT_TO_IMAGE] = F.linear(self.alone, *layer)[0]
        rows[EDIT : REFERENCE + 1] = F.linear(self.pair, *layer)[self.order]


def _project_basis(layer: Linear, directions: torch.Tensor, out: torch.Tensor) -> None:
    """Fill `out` with what the layer makes of each direction, and its bias as the last column."""
    for rows in quantising_chunks(layer.weight.shape, out.device.type):
        out[rows, :-1] = layer.weight[rows].float() @ directions
    out[:, -1] = layer.bias


@dataclass(frozen=True, eq=False)
class TimeEmbedding:
    """All that the tables are folded from."""

    model: str
    files: tuple[File, ...]
    grid: Grid
    embedder: Embedder
    layers: Catalogue  # the embedder's "linear_1.weight" and so on. A pruned file has none.
    blocks: Sequence[Projection]
    final: Projection

    @property
    def width(self) -> int:
        """Of the projections' input."""
        return self.final.weight.shape[1]

    @functools.cached_property
    def basis(self) -> Basis:
        return Basis.fit(self.embedder)

    def fold(self, embedder: Embedder | None = None, options: str = "") -> Component:
        """The component whose one unit is the `Tables`. With another embedder, `options` must tell it apart."""
        source = self if embedder is None else replace(self, embedder=embedder)
        return Component("adaln", self.model, "bf16", self.files, {"tables": _tables_unit(source)}, options)


def _tables_unit(source: TimeEmbedding) -> Unit:
    grid, blocks, final, basis = source.grid, source.blocks, source.final, source.basis
    # Whole projections compute in bf16, as in diffusers. A pruned file's compute in fp32, as in ComfyUI.
    dtype = torch.bfloat16 if source.layers else torch.float32
    hidden = final.weight.shape[0] // 2
    columns = basis.directions.shape[1] + 1
    projections = [*blocks, final]
    layout = {
        "blocks": ((len(blocks), grid.steps, USES, MODALITIES, 6, hidden), torch.bfloat16),
        "final": ((grid.steps, USES, 2, hidden), torch.bfloat16),
        "curve": ((CURVE_POINTS, columns), torch.float32),
        "blocks_basis": ((len(blocks), MODALITIES * 6 * hidden, columns), torch.float32),
        "final_basis": ((2 * hidden, columns), torch.float32),
    }

    def fold(device: torch.device, tick: Tick) -> Tensors:
        made = {name: allocate(shape, kind, device) for name, (shape, kind) in layout.items()}
        directions = basis.directions.to(device)
        embed = source.embedder(device)
        curve = embed(torch.linspace(0, 1, CURVE_POINTS, device=device)) @ directions
        made["curve"].copy_(F.pad(curve, (0, 1), value=1))
        steps = [_StepInputs.at(time, embed, device, dtype) for time in grid.timesteps]
        del embed

        tables = [*made["blocks"], made["final"]]
        bases = [*made["blocks_basis"], made["final_basis"]]
        for projection, table, projected in zip(projections, tables, bases, strict=True):
            tick()
            layer = Linear(**read(projection._asdict(), device, dtype))
            for inputs, row in zip(steps, table, strict=True):
                inputs.project(layer, row)
            _project_basis(layer, directions, projected)
            del layer
        return made

    nbytes = sum(math.prod(shape) * kind.itemsize for shape, kind in layout.values())
    scratch = max(_scratch(projection, dtype) for projection in projections)
    return Unit(nbytes, fold, lambda tensors: Tables(**tensors), scratch, prepared=True)


def _scratch(projection: Projection, dtype: torch.dtype) -> int:
    """The projection itself, and the larger of what reading it takes and one chunk of it in fp32."""
    weight, bias = projection
    chunk = next(quantising_chunks(weight.shape, "cuda")).stop * weight.shape[1]
    return (weight.count + bias.count) * dtype.itemsize + max(weight.scratch, 4 * chunk)
