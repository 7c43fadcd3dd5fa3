"""Comfy-Org's pruned transformer. Its qkv rows are [q; k; v], its fc1 rows [gate; value], and its heads offsets."""

import itertools
import json
from collections.abc import Callable
from dataclasses import replace

import torch

from ...engine.layout import MODALITIES
from ...engine.sampling.schedule import RELEASED_SIGMAS, Grid
from ...engine.weights import Stem, Tensors, TransformerConfig
from ...errors import KilnError
from ..component import Component, Tick, Unit, plain_unit
from ..find import Location
from ..handles import TransformerHandle
from ..models.adaln import Basis, Embedder, adaln_component
from ..models.transformer import block_unit, leaves
from ..safetensors.header import AGAIN, Entry, Header
from ..safetensors.reader import read
from .layers import Layers

_NORMS = {"norm1": "norm1", "norm2": "norm2", "norm_q": "attn.q_norm", "norm_k": "attn.k_norm"}
_LINEARS = {"qkv": "attn.qkv_proj", "out": "attn.out_proj", "up": "mlp.fc1", "down": "mlp.fc2"}
_QUANTISABLE = rf"(token_refiner\.)?blocks\.\d+\.({'|'.join(_LINEARS.values())})"
_HEADS = "final_layer.video_out"
_PATCH = 4  # latent pixels in a token


def handle(location: Location, header: Header, precision: str) -> TransformerHandle:
    layers = Layers.of(header, str, _QUANTISABLE)
    config = _config(layers)
    grid = _grid(header, layers.shape(f"{_HEADS}.weight")[0] // (_PATCH * config.in_channels))
    layers.check(_shapes(config, grid.steps, layers.shape("adaln_t_table")))
    precision = layers.precision(precision, "bf16")

    def projection(owner: str) -> tuple[Entry, Entry]:
        return layers.tensors[f"{owner}.adaln_proj.linear.weight"], layers.tensors[f"{owner}.adaln_proj.linear.bias"]

    projections = [projection(f"blocks.{i}") for i in range(config.num_layers)]
    embedder = _embedder(layers.tensors["adaln_t_table"])
    basis, final = Basis.fit(embedder), projection("final_layer")
    adaln = adaln_component(location.name, [header.file], grid, embedder, basis, projections, final, torch.float32)
    units = {"stem": _stem(layers, grid.steps)}
    for i, name in enumerate(config.refiner_units):
        units[name] = _block(layers, f"token_refiner.blocks.{i}", "bf16")
    for i, name in enumerate(config.block_units):
        # A block that a quantised file leaves in bf16 stays so.
        units[name] = _block(layers, f"blocks.{i}", "bf16" if layers.markers else precision)
    component = Component("transformer", location.name, precision, (header.file,), units)
    return TransformerHandle(location, component, config, grid, adaln, grid_only=not basis.smooth)


def _config(layers: Layers) -> TransformerConfig:
    hidden, patch = layers.shape("video_patch_proj.weight")
    (head_dim,), (frequencies,) = layers.shape("blocks.0.attn.q_norm.weight"), layers.shape("rope.inv_freq")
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
    entry = layers.tensors["rope.inv_freq"]
    if 1 < count <= 1024:
        stored = read({"": entry}, torch.device("cpu"), torch.float64)[""]
        # The looser pass is for frequencies that went through bf16.
        for tolerance, digits in itertools.product((1e-6, 1e-2), range(1, 8)):
            theta = float(f"{float(stored[-1] ** (count / (1 - count))):.{digits}g}")
            ideal = theta ** -(torch.arange(count, dtype=torch.float64) / count)
            if 1 < theta < 1e12 and torch.allclose(ideal, stored, rtol=tolerance, atol=0):
                return theta
    raise KilnError(f"{layers.path} is damaged: rope.inv_freq does not hold rotary frequencies. {AGAIN}")


def _grid(header: Header, heads: int) -> Grid:
    # Requantising tools often drop the metadata.
    stated = json.loads(header.metadata.get("config", "{}")).get("transformer", {}).get("pdd_sigmas", RELEASED_SIGMAS)
    grid = Grid.of(stated)
    if grid.steps != heads:
        raise KilnError(
            f"{header.file.path} has output heads for {heads} steps, but its schedule has {grid.steps}. "
            "Use one of Comfy-Org's minimax_h3_image_pruned files."
        )
    return grid


def _shapes(c: TransformerConfig, steps: int, table: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    hidden, patch, (points, width) = c.hidden_size, _PATCH * c.in_channels, table
    biased = {
        "video_patch_proj": (hidden, patch),
        "condition_proj": (hidden, c.text_dim),
        "final_layer.adaln_proj.linear": (2 * hidden, width),
        _HEADS: (steps * patch, hidden),
        **{f"blocks.{i}.adaln_proj.linear": (MODALITIES * 6 * hidden, width) for i in range(c.num_layers)},
    }
    norms = (hidden,), (hidden,), (c.attention_head_dim,), (c.attention_head_dim,)

    block = dict(zip([*_NORMS.values(), *_LINEARS.values()], [*norms, *c.matrix_shapes], strict=True))
    owners = [f"blocks.{i}" for i in range(c.num_layers)]
    owners += [f"token_refiner.blocks.{i}" for i in range(c.num_refiner_layers)]
    return {
        "adaln_t_table": (max(points, 2), width),
        "rope.inv_freq": (c.rope_freq_dim,),
        "token_refiner.final_norm.weight": (hidden,),
        "final_layer.norm.weight": (hidden,),
        **{f"{name}.weight": shape for name, shape in biased.items()},
        **{f"{name}.bias": shape[:1] for name, shape in biased.items()},
        **{f"{owner}.{name}.weight": shape for owner in owners for name, shape in block.items()},
    }


def _embedder(entry: Entry) -> Embedder:
    """The table samples t from 0 to 1 evenly. No SiLU follows: the pruning folded it in."""

    def on(device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
        table = read({"": entry}, device, torch.float32)[""]

        def embed(times: torch.Tensor) -> torch.Tensor:
            position = times.float().clamp(0, 1) * (len(table) - 1)
            below = position.long().clamp(max=len(table) - 2)
            return torch.lerp(table[below], table[below + 1], (position - below)[:, None])

        return embed

    return on


def _stem(layers: Layers, steps: int) -> Unit:
    fp32 = ("video_patch_proj.", f"{_HEADS}.")
    bf16 = ("condition_proj.", "token_refiner.final_norm.", "final_layer.norm.")
    entries = {name: entry for name, entry in layers.tensors.items() if name.startswith(fp32 + bf16)}
    stored = plain_unit(entries, {n: torch.float32 if n.startswith(fp32) else torch.bfloat16 for n in entries})

    def load(device: torch.device, tick: Tick) -> Tensors:
        tensors = stored.read(device, tick)
        for leaf in ("weight", "bias"):
            heads = tensors[f"{_HEADS}.{leaf}"].unflatten(0, (steps, -1))
            heads[1:] += heads[0]
        return tensors

    def assemble(t: Tensors) -> Stem:
        proj_in, context, (weights, biases) = (
            (t[f"{name}.weight"], t[f"{name}.bias"]) for name in ("video_patch_proj", "condition_proj", _HEADS)
        )
        heads = list(zip(weights.chunk(steps), biases.chunk(steps), strict=True))
        return Stem(proj_in, context, t["token_refiner.final_norm.weight"], t["final_layer.norm.weight"], heads)

    return replace(stored, read=load, assemble=assemble)


def _block(layers: Layers, owner: str, precision: str) -> Unit:
    tensors, markers = leaves(layers.tensors, f"{owner}."), leaves(layers.markers, f"{owner}.")
    entries = {ours: tensors[f"{theirs}.weight"] for ours, theirs in _NORMS.items()}
    for ours, theirs in _LINEARS.items():
        entries |= {f"{ours}.{leaf}": entry for leaf, entry in leaves(tensors, f"{theirs}.").items()}
    stored = {ours: markers[theirs] for ours, theirs in _LINEARS.items() if theirs in markers}
    return block_unit(entries, precision, gate_first=True, stored=stored)
