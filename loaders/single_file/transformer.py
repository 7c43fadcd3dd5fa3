"""The transformer in ComfyUI's layout, pruned or whole.

Its qkv rows are [q; k; v], its fc1 rows [gate; value], and its heads after the first are offsets from that one.
"""

import itertools
import json
from dataclasses import replace

import torch

from ...engine.layout import MODALITIES
from ...engine.sampling.schedule import Grid
from ...engine.weights import Linear, Tensors, TransformerConfig
from ...errors import KilnError
from ..component import Component, Tick, Unit
from ..find import Location
from ..handles import TransformerHandle
from ..models.adaln import TIME_LAYERS, Projection, TimeEmbedding, stock_embedder, table_embedder
from ..models.blocks import StemNames, block_unit, leaves, linear_in, stem_unit
from ..models.checkpoint import blaming, check_heads, released_grid
from ..models.transformer import transformer_handle
from ..safetensors.header import AGAIN, Header
from ..safetensors.reader import read_one
from .identify import HEADS, TIME_TABLE
from .layers import Layers
from .parts import header_of

Shapes = dict[str, tuple[int, ...]]

_NORMS = {"norm1": "norm1", "norm2": "norm2", "norm_q": "attn.q_norm", "norm_k": "attn.k_norm"}
_LINEARS = {"qkv": "attn.qkv_proj", "out": "attn.out_proj", "up": "mlp.fc1", "down": "mlp.fc2"}
_QUANTISABLE = rf"(token_refiner\.)?blocks\.\d+\.({'|'.join(_LINEARS.values())})"
_STEM = StemNames("video_patch_proj", "condition_proj", "token_refiner.final_norm", "final_layer.norm", HEADS)
_LEFT_BY_PRUNING = ("adaln_basis", "adaln_mean")  # they say how the table was made, and sampling does not need them
_PATCH = 4  # latent pixels in a token


def open_file(location: Location, precision: str) -> TransformerHandle:
    """The transformer of a single file, with its header checked."""
    with blaming(location.path):
        header = header_of(location, "transformer")
        layers = Layers.of(header, _rename, _QUANTISABLE)
        config = _config(layers)
        heads = layers.shape(f"{HEADS}.weight")[0] // (_PATCH * config.in_channels)
        grid = _grid(header, heads)
        layers.check(_shapes(config, heads) | _adaln_shapes(config, layers))
        precision = layers.precision(precision, "bf16")

        units = {"stem": _stem(layers, heads, grid.steps)}
        for i, name in enumerate(config.refiner_units):
            units[name] = _block(layers, f"token_refiner.blocks.{i}", "bf16")
        for i, name in enumerate(config.block_units):
            # A block that a quantised file leaves in bf16 stays so.
            units[name] = _block(layers, f"blocks.{i}", "bf16" if layers.markers else precision)
        component = Component("transformer", location.name, precision, (header.file,), units)
        time_embedding = _time_embedding(location, header, layers, config, grid)
        return transformer_handle(location, component, config, time_embedding, header.metadata)


def _rename(name: str) -> str | None:
    """The time embedding takes diffusers' names, and what pruning left behind is dropped."""
    if name in _LEFT_BY_PRUNING:
        return None
    name = name.replace(f"{TIME_LAYERS}proj_in.", f"{TIME_LAYERS}linear_1.")
    return name.replace(f"{TIME_LAYERS}proj_out.", f"{TIME_LAYERS}linear_2.")


def _config(layers: Layers) -> TransformerConfig:
    hidden, patch = layers.shape("video_patch_proj.weight")
    (head_dim,) = layers.shape("blocks.0.attn.q_norm.weight")
    (frequencies,) = layers.shape("rope.inv_freq")
    return TransformerConfig(
        hidden_size=hidden,
        num_attention_heads=layers.shape("blocks.0.attn.out_proj.weight")[1] // head_dim,
        attention_head_dim=head_dim,
        ffn_dim=layers.shape("blocks.0.mlp.fc2.weight")[1],
        num_layers=layers.count("blocks."),
        num_refiner_layers=layers.count("token_refiner.blocks."),
        in_channels=patch // _PATCH,
        text_dim=layers.shape("condition_proj.weight")[1],
        rope_freq_dim=frequencies,
        rope_theta=_rope_theta(layers, frequencies),
    )


def _rope_theta(layers: Layers, count: int) -> float:
    """The roundest base that gives the stored frequencies, theta ** (-i / count)."""
    if 1 < count <= 1024:
        stored = read_one(layers.tensors["rope.inv_freq"], dtype=torch.float64)
        exponents = -torch.arange(count, dtype=torch.float64) / count
        estimate = float(stored[-1] ** (1 / exponents[-1]))
        # The looser pass is for frequencies that went through bf16.
        for tolerance, digits in itertools.product((1e-6, 1e-2), range(1, 8)):
            theta = float(f"{estimate:.{digits}g}")
            if 1 < theta < 1e12 and torch.allclose(theta**exponents, stored, rtol=tolerance, atol=0):
                return theta
    raise KilnError(f"{layers.path} is damaged: rope.inv_freq does not hold rotary frequencies. {AGAIN}")


def _grid(header: Header, heads: int) -> Grid:
    """The file's own sigmas. Requantising tools often drop the metadata, and then they are the released ones."""
    config = json.loads(header.metadata.get("config", "{}"))
    stated = config.get("transformer", {}).get("pdd_sigmas")
    if stated is None:
        return released_grid(heads, header.file.path)
    grid = Grid.of(stated)
    check_heads(grid, heads, header.file.path)
    return grid


def _biased(layer: str, rows: int, columns: int) -> Shapes:
    return {f"{layer}.weight": (rows, columns), f"{layer}.bias": (rows,)}


def _shapes(config: TransformerConfig, heads: int) -> Shapes:
    """The tensors that the file must have, but for AdaLN's."""
    hidden = config.hidden_size
    patch = _PATCH * config.in_channels
    shapes: Shapes = {
        "rope.inv_freq": (config.rope_freq_dim,),
        f"{_STEM.refiner_norm}.weight": (hidden,),
        f"{_STEM.norm_out}.weight": (hidden,),
        **_biased(_STEM.proj_in, hidden, patch),
        **_biased(_STEM.context, hidden, config.text_dim),
        **_biased(_STEM.heads, heads * patch, hidden),
    }
    block: Shapes = dict(zip(_LINEARS.values(), config.matrix_shapes, strict=True))
    for name in _NORMS.values():
        block[name] = (config.attention_head_dim if name.startswith("attn.") else hidden,)
    owners = [f"blocks.{i}" for i in range(config.num_layers)]
    owners += [f"token_refiner.blocks.{i}" for i in range(config.num_refiner_layers)]
    for owner in owners:
        shapes |= {f"{owner}.{name}.weight": shape for name, shape in block.items()}
    return shapes


def _adaln_shapes(config: TransformerConfig, layers: Layers) -> Shapes:
    """The time embedding, as a table or as layers, and the projections of it."""
    shapes: Shapes
    if TIME_TABLE in layers.tensors:
        points, width = layers.shape(TIME_TABLE)
        shapes = {TIME_TABLE: (max(points, 2), width)}
    else:
        inner, waves = layers.shape(f"{TIME_LAYERS}linear_1.weight")
        width = layers.shape(f"{TIME_LAYERS}linear_2.weight")[0]
        shapes = _biased(f"{TIME_LAYERS}linear_1", inner, waves) | _biased(f"{TIME_LAYERS}linear_2", width, inner)
    for i in range(config.num_layers):
        shapes |= _biased(f"blocks.{i}.adaln_proj.linear", MODALITIES * 6 * config.hidden_size, width)
    return shapes | _biased("final_layer.adaln_proj.linear", 2 * config.hidden_size, width)


def _time_embedding(
    location: Location, header: Header, layers: Layers, config: TransformerConfig, grid: Grid
) -> TimeEmbedding:
    tensors = layers.tensors
    return TimeEmbedding(
        model=location.name,
        files=(header.file,),
        grid=grid,
        embedder=table_embedder(tensors[TIME_TABLE]) if TIME_TABLE in tensors else stock_embedder(tensors),
        layers=leaves(tensors, TIME_LAYERS),
        blocks=[Projection.named(tensors, f"blocks.{i}.adaln_proj.linear") for i in range(config.num_layers)],
        final=Projection.named(tensors, "final_layer.adaln_proj.linear"),
    )


def _stem(layers: Layers, heads: int, steps: int) -> Unit:
    """The stem, with each head made absolute as it is read."""

    def heads_in(loaded: Tensors) -> list[Linear]:
        weight, bias = linear_in(loaded, HEADS)
        return list(map(Linear, weight.chunk(heads), bias.chunk(heads)))[:steps]

    stored = stem_unit(layers.tensors, _STEM, heads_in)

    def load(device: torch.device, tick: Tick) -> Tensors:
        loaded = stored.read(device, tick)
        for tensor in linear_in(loaded, HEADS):
            by_head = tensor.unflatten(0, (heads, -1))
            by_head[1:] += by_head[0]
        return loaded

    return replace(stored, read=load)


def _block(layers: Layers, owner: str, precision: str) -> Unit:
    tensors = leaves(layers.tensors, f"{owner}.")
    markers = leaves(layers.markers, f"{owner}.")
    entries = {ours: tensors[f"{theirs}.weight"] for ours, theirs in _NORMS.items()}
    for ours, theirs in _LINEARS.items():
        entries |= {f"{ours}.{leaf}": entry for leaf, entry in leaves(tensors, f"{theirs}.").items()}
    stored = {ours: markers[theirs] for ours, theirs in _LINEARS.items() if theirs in markers}
    return block_unit(entries, precision, gate_first=True, stored=stored)
