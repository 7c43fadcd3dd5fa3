"""Folding the AdaLN projections, 26 of the transformer's 66 GB, into tables for the grid and a basis for the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import Timesteps

from ...engine.chunks import quantising_chunks
from ...engine.layout import MODALITIES
from ...engine.sampling.schedule import REFERENCE_TIME, Grid
from ...engine.weights import Tables, Tensors
from ..component import Component, Tick, Unit
from ..safetensors.header import Catalogue, Entry, File
from ..safetensors.reader import allocate, read

Projection = tuple[Entry, Entry]  # weight and bias
# Given the device, a function from timesteps [n] to the projections' input, [n, width] in fp32.
Embedder = Callable[[torch.device], Callable[[torch.Tensor], torch.Tensor]]
USES = 3
CURVE_POINTS, FITTED_POINTS = 1025, 65
MAX_RANK = 32
RESIDUAL, WORST_RESIDUAL = 1e-4, 2e-3  # sought, and accepted at MAX_RANK. bf16's own rounding is about 2e-3.


def stock_embedder(tensors: Catalogue) -> Embedder:
    entries = {name.removeprefix("time_embedder."): e for name, e in tensors.items() if "time_embedder" in name}

    def on(device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
        w = read(entries, device, torch.float32)
        waves = Timesteps(w["linear_1.weight"].shape[1], flip_sin_to_cos=True, downscale_freq_shift=0)

        def embed(times: torch.Tensor) -> torch.Tensor:
            hidden = F.silu(F.linear(waves(times), w["linear_1.weight"], w["linear_1.bias"]))
            return F.silu(F.linear(hidden, w["linear_2.weight"], w["linear_2.bias"]))

        return embed

    return on


@dataclass(frozen=True, eq=False)
class Basis:
    directions: torch.Tensor  # [width, rank], orthonormal
    smooth: bool  # whether it serves the timesteps between the grid's

    @classmethod
    def fit(cls, embedder: Embedder) -> "Basis":
        """The fewest directions that hold the curve, judged also between the points that they were fitted to."""
        curve = embedder(torch.device("cpu"))(torch.linspace(0, 1, 2 * FITTED_POINTS - 1)).double().nan_to_num(0, 0, 0)
        directions = torch.linalg.svd(curve[::2], full_matrices=False).Vh[:MAX_RANK].T
        energy = curve.square().sum(1, keepdim=True)
        left = (energy - (curve @ directions).square().cumsum(1)).clamp(min=0) / energy.clamp(min=1e-30)
        residuals = left.sqrt().amax(0).tolist()
        rank = next((rank for rank, residual in enumerate(residuals, 1) if residual < RESIDUAL), len(residuals))
        jumps = curve.diff(2, dim=0).norm(dim=1).max() > 0.25 * curve.norm(dim=1).max()
        return cls(directions[:, :rank].float(), residuals[rank - 1] < WORST_RESIDUAL and not jumps)


def adaln_component(
    model: str,
    files: Sequence[File],
    grid: Grid,
    embedder: Embedder,
    basis: Basis,
    blocks: Sequence[Projection],
    final: Projection,
    dtype: torch.dtype = torch.bfloat16,
) -> Component:
    """`dtype` is the one in which the projections compute."""
    steps, hidden, columns = grid.steps, final[0].shape[0] // 2, basis.directions.shape[1] + 1
    shapes = {
        "blocks": ((len(blocks), steps, USES, MODALITIES, 6, hidden), torch.bfloat16),
        "final": ((steps, USES, 2, hidden), torch.bfloat16),
        "curve": ((CURVE_POINTS, columns), torch.float32),
        "blocks_basis": ((len(blocks), MODALITIES * 6 * hidden, columns), torch.float32),
        "final_basis": ((2 * hidden, columns), torch.float32),
    }

    def fold(device: torch.device, tick: Tick) -> Tensors:
        made = {name: allocate(*spec, device) for name, spec in shapes.items()}
        embed, directions, inputs = embedder(device), basis.directions.to(device), []
        made["curve"].copy_(
            F.pad(embed(torch.linspace(0, 1, CURVE_POINTS, device=device)) @ directions, (0, 1), value=1)
        )
        for time in grid.timesteps:
            # Stock's own calls, row for row: one timestep for text-to-image, and the sorted pair for an edit.
            pair, order = torch.tensor([time, REFERENCE_TIME]).unique(sorted=True, return_inverse=True)
            inputs.append((embed(time[None].to(device)).to(dtype), embed(pair.to(device)).to(dtype), order.to(device)))
        del embed
        tables, projected = ([*made[f"blocks{kind}"], made[f"final{kind}"]] for kind in ("", "_basis"))
        for table, projection, (weight, bias) in zip(tables, projected, [*blocks, final], strict=True):
            tick()
            w = read({"weight": weight, "bias": bias}, device, dtype)
            for row, (alone, both, order) in zip(table, inputs, strict=True):
                row.view(USES, -1).copy_(torch.cat([F.linear(alone, **w), F.linear(both, **w)[order]]))
            for rows in quantising_chunks(weight.shape, device.type):
                projection[rows, :-1] = w["weight"][rows].float() @ directions
            projection[:, -1] = w["bias"]
            del w
        return made

    nbytes = sum(torch.Size(shape).numel() * kind.itemsize for shape, kind in shapes.values())
    largest = max(weight.count + bias.count for weight, bias in (*blocks, final))
    scratch = largest * dtype.itemsize + 4 * min(largest, 1 << 24)
    unit = Unit(nbytes, fold, lambda tensors: Tables(**tensors), scratch, prepared=True)
    return Component("adaln", model, "bf16", tuple(files), {"tables": unit})
