"""The transformer's folder in the Hub's layout."""

import dataclasses
from collections.abc import Mapping

import torch
from diffusers import MiniMaxH3ImageTransformer2DModel

from ...engine.sampling.schedule import RELEASED_SIGMAS, Grid
from ...engine.weights import Linear, Tensors, TransformerConfig
from ...errors import KilnError
from ..component import Component
from ..few_step import merged_into
from ..find import CLASSES, CONFIG, INDEX, Location
from ..handles import TransformerHandle
from ..safetensors.header import Catalogue, concat
from .adaln import TIME_LAYERS, Projection, TimeEmbedding, stock_embedder
from .blocks import StemNames, block_unit, leaves, linear_in, stem_unit
from .checkpoint import Checkpoint, blaming, check_heads, check_tensors, released_grid, shapes_of

_STEM = StemNames("proj_in", "context_embedder", "token_refiner.final_norm", "norm_out.norm", "pdd_proj_out")


def open_folder(location: Location, precision: str) -> TransformerHandle:
    """The transformer of a checkpoint folder, with its configs and headers checked."""
    if precision == "auto":
        precision = "bf16"
    checkpoint = Checkpoint(location, "transformer")
    stated = checkpoint.config(CLASSES["transformer"])
    tensors = checkpoint.tensors("diffusion_pytorch_model")
    with blaming(checkpoint.folder / CONFIG), torch.device("meta"):
        skeleton = MiniMaxH3ImageTransformer2DModel.from_config(stated)
    check_tensors(tensors, shapes_of(skeleton), checkpoint.folder)
    values = {field.name: skeleton.config[field.name] for field in dataclasses.fields(TransformerConfig)}
    values["patch_size"] = tuple(values["patch_size"])
    config = TransformerConfig(**values)
    heads = skeleton.config.num_pdd_heads
    grid = released_grid(heads, checkpoint.folder) if checkpoint.bare else _grid(checkpoint)
    check_heads(grid, heads, checkpoint.root)

    layers = range(config.num_layers)
    time_embedding = TimeEmbedding(
        model=location.name,
        files=tuple(checkpoint.files),
        grid=grid,
        embedder=stock_embedder(tensors),
        layers=leaves(tensors, TIME_LAYERS),
        blocks=[Projection.named(tensors, f"transformer_blocks.{i}.adaln_proj.linear") for i in layers],
        final=Projection.named(tensors, "norm_out.linear"),
    )

    def heads_in(loaded: Tensors) -> list[Linear]:
        return [linear_in(loaded, f"{_STEM.heads}.{step}") for step in range(grid.steps)]

    units = {"stem": stem_unit(tensors, _STEM, heads_in)}
    for i, name in enumerate(config.refiner_units):
        units[name] = block_unit(_block_entries(tensors, f"token_refiner.refiner_blocks.{i}"))
    for i, name in enumerate(config.block_units):
        units[name] = block_unit(_block_entries(tensors, f"transformer_blocks.{i}"), precision)
    component = Component("transformer", location.name, precision, tuple(checkpoint.files), units)
    return transformer_handle(location, component, config, time_embedding, metadata={})


def transformer_handle(
    location: Location,
    component: Component,
    config: TransformerConfig,
    time_embedding: TimeEmbedding,
    metadata: Mapping[str, str],
) -> TransformerHandle:
    """The handle of a transformer in any layout."""
    return TransformerHandle(
        location,
        component,
        config,
        time_embedding.grid,
        time_embedding.fold(),
        time_embedding,
        grid_only=not time_embedding.basis.smooth,
        few_step=merged_into(location, time_embedding.grid, metadata),
    )


def _block_entries(tensors: Catalogue, owner: str) -> Catalogue:
    """A block's tensors under the names that `block_unit` takes."""
    own = leaves(tensors, f"{owner}.")
    return {
        "norm1": own["norm1.weight"],
        "norm2": own["norm2.weight"],
        "norm_q": own["attn.norm_q.weight"],
        "norm_k": own["attn.norm_k.weight"],
        "qkv.weight": concat([own[f"attn.to_{part}.weight"] for part in "qkv"]),
        "out.weight": own["attn.to_out.0.weight"],
        "up.weight": own["ff.net.0.proj.weight"],
        "down.weight": own["ff.net.2.weight"],
    }


def _grid(checkpoint: Checkpoint) -> Grid:
    """The sigmas of the checkpoint's index, as its scheduler rounds them."""
    path = checkpoint.subfolder("scheduler", "scheduler") / "scheduler_config.json"
    config = checkpoint.json(path)
    if config.get("stochastic_sampling"):
        raise KilnError(f"{path} turns on stochastic_sampling, which this model's fixed steps do not use. Turn it off.")
    with blaming(path):  # first with sound sigmas, so that a fault here is the scheduler's
        Grid.of(RELEASED_SIGMAS, config)
    with blaming(checkpoint.root / INDEX):
        # diffusers has the same default.
        return Grid.of(checkpoint.index.get("sample_sigmas", RELEASED_SIGMAS), config)
