"""The units of a transformer's blocks and stem, whatever file they come from."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from ...engine.formats import FORMATS, Marker, matrix_from
from ...engine.formats.base import scratch_bytes
from ...engine.weights import Block, Dense, Linear, Matrix, Stem, Tensors
from ..component import Tick, Unit, plain_unit
from ..safetensors.header import Catalogue
from ..safetensors.reader import read, read_one

NORMS = ("norm1", "norm2", "norm_q", "norm_k")
LINEARS = ("qkv", "out", "up", "down")

Markers = Mapping[str, Marker]  # by layer, for those that are stored quantised
NONE_STORED: Markers = {}
T = TypeVar("T")


def leaves(named: Mapping[str, T], prefix: str) -> dict[str, T]:
    """The items under a prefix, named without it."""
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}


def assemble_block(tensors: Tensors, markers: Markers, gate_first: bool) -> Block:
    """The block that these tensors make, with no copy."""

    def matrix(part: str) -> Matrix:
        if part in markers:
            return matrix_from(leaves(tensors, f"{part}."), markers[part])
        return Dense(tensors[f"{part}.weight"])

    norm1, norm2, norm_q, norm_k = (tensors[name] for name in NORMS)
    qkv, out, up, down = (matrix(part) for part in LINEARS)
    return Block(norm1, norm2, norm_q, norm_k, qkv, out, up, down, gate_first)


def block_unit(
    entries: Catalogue, precision: str = "bf16", gate_first: bool = False, stored: Markers = NONE_STORED
) -> Unit:
    """One block. `entries` has NORMS, and "qkv.weight" and so on for LINEARS.

    The linears in `stored` come quantised, and their other tensors, such as "qkv.weight_scale", are there too. A block
    with none is quantised to `precision` as it is read.
    """
    if not stored and precision != "bf16":
        return _quantising_unit(entries, precision, gate_first)
    dtypes = {name: torch.bfloat16 for name in entries if name.partition(".")[0] not in stored}
    return plain_unit(entries, dtypes, functools.partial(assemble_block, markers=stored, gate_first=gate_first))


def _quantising_unit(entries: Catalogue, precision: str, gate_first: bool) -> Unit:
    form = FORMATS[precision]
    norms = {name: entries[name] for name in NORMS}
    linears = {part: entries[f"{part}.weight"] for part in LINEARS}
    if not gate_first:  # the order that fused kernels take
        linears["up"] = linears["up"].halves_swapped()

    def prepare(device: torch.device, tick: Tick) -> Tensors:
        tensors = read(norms, device, torch.bfloat16)
        for part, entry in linears.items():
            tick()
            quantised = form.quantise(read_one(entry, device, torch.bfloat16))
            tensors |= {f"{part}.{leaf}": tensor for leaf, tensor in quantised.items()}
        return tensors

    markers = {part: form.marker(entry.shape[1]) for part, entry in linears.items()}
    assemble = functools.partial(assemble_block, markers=markers, gate_first=True)
    nbytes = sum(form.nbytes(entry.shape) for entry in linears.values())
    nbytes += sum(2 * entry.count for entry in norms.values())
    scratch = max(2 * entry.count + max(entry.scratch, scratch_bytes(entry.shape)) for entry in linears.values())
    return Unit(nbytes, prepare, assemble, scratch, prepared=True)


class StemNames(NamedTuple):
    """What a layout calls the stem's layers."""

    proj_in: str
    context: str
    refiner_norm: str
    norm_out: str
    heads: str


def linear_in(tensors: Tensors, layer: str) -> Linear:
    return Linear(tensors[f"{layer}.weight"], tensors[f"{layer}.bias"])


def stem_unit(tensors: Catalogue, names: StemNames, heads_in: Callable[[Tensors], Sequence[Linear]]) -> Unit:
    """The input and output layers. As in diffusers, those that touch the latent are fp32."""
    dtypes: dict[str, torch.dtype] = {}
    for layer in names:
        dtype = torch.float32 if layer in (names.proj_in, names.heads) else torch.bfloat16
        dtypes |= {name: dtype for name in tensors if name.startswith(f"{layer}.")}

    def assemble(loaded: Tensors) -> Stem:
        return Stem(
            proj_in=linear_in(loaded, names.proj_in),
            context=linear_in(loaded, names.context),
            refiner_norm=loaded[f"{names.refiner_norm}.weight"],
            norm_out=loaded[f"{names.norm_out}.weight"],
            heads=heads_in(loaded),
        )

    return plain_unit({name: tensors[name] for name in dtypes}, dtypes, assemble)
