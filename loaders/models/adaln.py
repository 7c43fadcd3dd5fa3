"""Folding the AdaLN projections, 26 of the transformer's 66 GB, into tables of 175 MB."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import Timesteps

from ...engine.layout import MODALITIES
from ...engine.schedule import REFERENCE_TIME, Grid
from ...engine.weights import Tables, Tensors
from ..component import Component, Tick, Unit
from ..safetensors.header import Catalogue, Entry, File
from ..safetensors.reader import allocate, read

Projection = tuple[Entry, Entry]  # weight and bias
# Given the device, a function from timesteps [n] to the projections' input [n, width].
Embedder = Callable[[torch.device], Callable[[torch.Tensor], torch.Tensor]]
USES = 3


def stock_embedder(tensors: Catalogue) -> Embedder:
    entries = {name.removeprefix("time_embedder."): e for name, e in tensors.items() if "time_embedder" in name}

    def on(device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
        w = read(entries, device, torch.float32)
        waves = Timesteps(w["linear_1.weight"].shape[1], flip_sin_to_cos=True, downscale_freq_shift=0)

        def embed(times: torch.Tensor) -> torch.Tensor:
            hidden = F.silu(F.linear(waves(times), w["linear_1.weight"], w["linear_1.bias"]))
            return F.silu(F.linear(hidden, w["linear_2.weight"], w["linear_2.bias"])).bfloat16()

        return embed

    return on


def adaln_component(
    model: str,
    files: Sequence[File],
    grid: Grid,
    embedder: Embedder,
    blocks: Sequence[Projection],
    final: Projection,
    dtype: torch.dtype = torch.bfloat16,
) -> Component:
    """`dtype` is the one in which the projections compute, and which the embedder gives."""
    steps, hidden = grid.steps, final[0].shape[0] // 2
    shapes = {"blocks": (len(blocks), steps, USES, MODALITIES, 6, hidden), "final": (steps, USES, 2, hidden)}

    def fold(device: torch.device, tick: Tick) -> Tensors:
        embed, inputs = embedder(device), []
        for time in grid.timesteps:
            # Stock's own calls, row for row: one timestep for text-to-image, and the sorted pair for an edit.
            pair, order = torch.tensor([time, REFERENCE_TIME]).unique(sorted=True, return_inverse=True)
            inputs.append((embed(time[None].to(device)), embed(pair.to(device)), order.to(device)))
        del embed
        tables = {name: allocate(shape, torch.bfloat16, device) for name, shape in shapes.items()}
        for table, (weight, bias) in zip([*tables["blocks"], tables["final"]], [*blocks, final], strict=True):
            tick()
            w = read({"weight": weight, "bias": bias}, device, dtype)
            for row, (alone, both, order) in zip(table, inputs, strict=True):
                row.view(USES, -1).copy_(torch.cat([F.linear(alone, **w), F.linear(both, **w)[order]]))
            del w
        return tables

    nbytes = sum(2 * torch.Size(shape).numel() for shape in shapes.values())
    largest = max(weight.count + bias.count for weight, bias in (*blocks, final)) * dtype.itemsize
    unit = Unit(nbytes, fold, lambda tensors: Tables(**tensors), scratch=largest, prepared=True)
    return Component("adaln", model, "bf16", tuple(files), {"tables": unit})
