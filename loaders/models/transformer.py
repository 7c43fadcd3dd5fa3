"""The transformer's units, and its folder in the Hub's layout."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from diffusers import MiniMaxH3ImageTransformer2DModel

from ...engine.formats import FORMATS, matrix_from
from ...engine.formats.base import scratch_bytes
from ...engine.sampling.schedule import RELEASED_SIGMAS, Grid
from ...engine.weights import Block, Dense, Stem, Tensors, TransformerConfig
from ...errors import KilnError
from ..component import Component, Tick, Unit, plain_unit
from ..find import INDEX, Location
from ..handles import TransformerHandle
from ..safetensors.header import Catalogue, concat
from ..safetensors.reader import read
from .adaln import Basis, adaln_component, stock_embedder
from .checkpoint import Checkpoint, blaming, check_tensors, shapes_of

NORMS = ("norm1", "norm2", "norm_q", "norm_k")
LINEARS = ("qkv", "out", "up", "down")

Markers = Mapping[str, Mapping[str, Any]]
NONE_STORED: Markers = {}


def leaves(tensors: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _block(tensors: Tensors, markers: Markers, gate_first: bool) -> Block:
    matrices: dict[str, Any] = {
        part: matrix_from(leaves(tensors, f"{part}."), dict(markers[part]))
        if part in markers
        else Dense(tensors[f"{part}.weight"])
        for part in LINEARS
    }
    parts: dict[str, Any] = {name: tensors[name] for name in NORMS} | matrices
    return Block(**parts, gate_first=gate_first)


def block_unit(
    entries: Catalogue, precision: str = "bf16", gate_first: bool = False, stored: Markers = NONE_STORED
) -> Unit:
    """`entries` has NORMS, and "qkv.weight" and so on for LINEARS. `stored` marks the linears that come quantised,
    whose other tensors ("qkv.weight_scale") are there too; otherwise `precision` quantises them as they are read."""
    if stored or precision == "bf16":
        dtypes = {name: torch.bfloat16 for name in entries if name.partition(".")[0] not in stored}
        return plain_unit(entries, dtypes, functools.partial(_block, markers=stored, gate_first=gate_first))
    linears = {part: entries[f"{part}.weight"] for part in LINEARS}
    if not gate_first:  # the order that fused kernels take
        rows = linears["up"].shape[0]
        linears["up"] = concat([linears["up"].rows(rows // 2, rows), linears["up"].rows(0, rows // 2)])
    markers = {part: FORMATS[precision].marker(entry.shape[1]) for part, entry in linears.items()}

    def prepare(device: torch.device, tick: Tick) -> Tensors:
        tensors = read({name: entries[name] for name in NORMS}, device, torch.bfloat16)
        for part, entry in linears.items():
            tick()
            small = FORMATS[precision].quantise(read({part: entry}, device, torch.bfloat16)[part])
            tensors |= {f"{part}.{leaf}": tensor for leaf, tensor in small.items()}
        return tensors

    nbytes = sum(FORMATS[precision].nbytes(entry.shape) for entry in linears.values())
    largest = max(entry.count for entry in linears.values())
    return Unit(
        nbytes + sum(2 * entries[name].count for name in NORMS),
        prepare,
        functools.partial(_block, markers=markers, gate_first=True),
        scratch=2 * largest + max(scratch_bytes(entry.shape) for entry in linears.values()),
        prepared=True,
    )


def _hub_block(tensors: Catalogue) -> Catalogue:
    return {
        "norm1": tensors["norm1.weight"],
        "norm2": tensors["norm2.weight"],
        "norm_q": tensors["attn.norm_q.weight"],
        "norm_k": tensors["attn.norm_k.weight"],
        "qkv.weight": concat([tensors[f"attn.to_{part}.weight"] for part in "qkv"]),
        "out.weight": tensors["attn.to_out.0.weight"],
        "up.weight": tensors["ff.net.0.proj.weight"],
        "down.weight": tensors["ff.net.2.weight"],
    }


def _pair(tensors: Mapping[str, Any], name: str) -> Any:
    return tensors[f"{name}.weight"], tensors[f"{name}.bias"]


def _hub_stem(tensors: Catalogue, steps: int) -> Unit:
    fp32 = ("proj_in.", "pdd_proj_out.")
    bf16 = ("context_embedder.", "token_refiner.final_norm.", "norm_out.norm.")
    entries = {name: entry for name, entry in tensors.items() if name.startswith(fp32 + bf16)}

    def assemble(t: Tensors) -> Stem:
        heads = [_pair(t, f"pdd_proj_out.{step}") for step in range(steps)]
        norms = t["token_refiner.final_norm.weight"], t["norm_out.norm.weight"]
        return Stem(_pair(t, "proj_in"), _pair(t, "context_embedder"), *norms, heads)

    return plain_unit(entries, {n: torch.float32 if n.startswith(fp32) else torch.bfloat16 for n in entries}, assemble)


def _grid(checkpoint: Checkpoint, heads: int) -> Grid:
    path = checkpoint.subfolder("scheduler", "scheduler") / "scheduler_config.json"
    config = checkpoint.json(path)
    if config.get("stochastic_sampling"):
        raise KilnError(f"{path} turns on stochastic_sampling, which this model's fixed steps do not use. Turn it off.")
    with blaming(path):
        Grid.of(RELEASED_SIGMAS, config)
    with blaming(checkpoint.root / INDEX):
        # The default is stock's own, for an index that names no sigmas.
        grid = Grid.of(checkpoint.index.get("sample_sigmas", RELEASED_SIGMAS), config)
        if grid.steps > heads:
            raise ValueError(f"it has {grid.steps} steps, and the transformer has heads for {heads}")
    return grid


def open_folder(location: Location, precision: str) -> TransformerHandle:
    precision = "bf16" if precision == "auto" else precision
    checkpoint = Checkpoint(location, "transformer")
    stated = checkpoint.config("MiniMaxH3ImageTransformer2DModel")
    tensors = checkpoint.tensors("diffusion_pytorch_model")
    with blaming(checkpoint.folder / "config.json"), torch.device("meta"):
        skeleton = MiniMaxH3ImageTransformer2DModel.from_config(stated)
    check_tensors(tensors, shapes_of(skeleton), checkpoint.folder)
    values = {field.name: skeleton.config[field.name] for field in dataclasses.fields(TransformerConfig)}
    values["patch_size"] = tuple(values["patch_size"])
    config = TransformerConfig(**values)
    grid = _grid(checkpoint, skeleton.config.num_pdd_heads)
    projections = [_pair(tensors, f"transformer_blocks.{i}.adaln_proj.linear") for i in range(config.num_layers)]
    final = _pair(tensors, "norm_out.linear")
    basis = Basis.fit(embedder := stock_embedder(tensors))
    adaln = adaln_component(location.name, checkpoint.files, grid, embedder, basis, projections, final)
    units = {"stem": _hub_stem(tensors, grid.steps)}
    for i, name in enumerate(config.refiner_units):
        units[name] = block_unit(_hub_block(leaves(tensors, f"token_refiner.refiner_blocks.{i}.")))
    for i, name in enumerate(config.block_units):
        units[name] = block_unit(_hub_block(leaves(tensors, f"transformer_blocks.{i}.")), precision)
    component = Component("transformer", location.name, precision, tuple(checkpoint.files), units)
    return TransformerHandle(location, component, config, grid, adaln, grid_only=not basis.smooth)
