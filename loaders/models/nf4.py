"""bitsandbytes' nf4, as transformers loads it: blocks of 64, bf16 compute, no double quantisation."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ... import libraries
from ...engine.weights import Tensors
from ...errors import KilnError
from ..component import Tick
from ..safetensors.header import Catalogue, Entry, Packed
from ..safetensors.reader import CPU, allocate, read, read_one

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

BLOCK = 64
LEVELS = 16
STATE = ".quant_state.bitsandbytes__"  # in the name of the tensor that holds a weight's settings as JSON
MAX_STATE_BYTES = 4096
_LEAVES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
# Values quantised at a time. Blocks are independent, so the bits do not depend on it. On a CPU, bitsandbytes makes
# several float32 copies of what it is given.
_CPU_CHUNK = 2**20
_GPU_CHUNK = 2**24


@dataclass(frozen=True)
class _Decoder:
    """Decodes a weight that a file holds in nf4."""

    settings: Mapping[str, Any]

    def plain(self, stored: Tensors) -> Tensors:
        """Its tensors as `quantise` gives them. Double quantisation is undone, which changes no value."""
        absmax = stored["absmax"]
        if "nested_absmax" in stored:
            absmax = libraries.bitsandbytes().functional.dequantize_blockwise(
                absmax,
                absmax=stored["nested_absmax"],
                code=stored["nested_quant_map"],
                blocksize=self.settings["nested_blocksize"],
            )
            absmax = absmax.float() + self.settings["nested_offset"]
        return {"weight": stored["weight"].view(torch.uint8).view(-1, 1), "absmax": absmax, "code": stored["quant_map"]}

    def __call__(self, stored: Tensors) -> torch.Tensor:
        tensors = self.plain(stored)
        known = state(tensors, tuple(self.settings["shape"]))
        return libraries.bitsandbytes().functional.dequantize_4bit(tensors["weight"], known)


def unpacked(tensors: Catalogue) -> Catalogue:
    """The catalogue with one plain entry in place of the tensors of each weight that is stored in nf4."""
    tensors = dict(tensors)
    states = {name: entry for name, entry in tensors.items() if STATE in name and entry.nbytes < MAX_STATE_BYTES}
    for key, text in read(states, CPU).items():
        settings = json.loads(text.numpy().tobytes())
        if settings["quant_type"] != "nf4" or settings["blocksize"] != BLOCK:
            raise KilnError(
                f"{states[key].file.path} is in bitsandbytes' {settings['quant_type']} with blocks of "
                f"{settings['blocksize']}. Use one in nf4 with blocks of {BLOCK}, which is transformers' own."
            )
        name = key.partition(STATE)[0]
        stored = {"weight": tensors.pop(name)}
        for leaf in _LEAVES:
            if f"{name}.{leaf}" in tensors:
                stored[leaf] = tensors.pop(f"{name}.{leaf}")
        del tensors[key]
        shape = tuple(settings["shape"])
        tensors[name] = Packed(stored, _Decoder(settings), math.prod(shape)).entry(shape)
    return tensors


def is_stored(entry: Entry) -> bool:
    """Whether the file holds this weight in nf4."""
    return any(piece.packed and isinstance(piece.packed.decode, _Decoder) for piece in entry.pieces)


def is_ready(entry: Entry) -> bool:
    """Whether the file holds it just as `quantise` gives it, so that reading is all there is to do."""
    packed = entry.pieces[0].packed
    return packed is not None and is_stored(entry) and "nested_absmax" not in packed.stored


def count(tensors: Catalogue) -> int:
    """How many of the weights are stored in nf4."""
    return sum(map(is_stored, tensors.values()))


def state(tensors: Tensors, shape: tuple[int, ...]) -> "QuantState":
    """What bitsandbytes needs beside the codes."""
    functional = libraries.bitsandbytes().functional
    return functional.QuantState(tensors["absmax"], torch.Size(shape), tensors["code"], BLOCK, "nf4", torch.bfloat16)


def _code_bytes(entry: Entry) -> int:
    return math.ceil(entry.count / 2)


def _blocks(entry: Entry) -> int:
    return math.ceil(entry.count / BLOCK)


def nbytes(entry: Entry) -> int:
    """The size of what `quantise` gives."""
    return _code_bytes(entry) + 4 * _blocks(entry) + 4 * LEVELS


def scratch(entry: Entry) -> int:
    """The most that `quantise` needs beyond its result."""
    return min(56 * entry.count, 4 * _GPU_CHUNK)


def quantise(entry: Entry, device: torch.device, tick: Tick) -> Tensors:
    """A weight in nf4: read as it is stored, or quantised a chunk at a time."""
    source = entry.pieces[0].packed
    if source and isinstance(source.decode, _Decoder):
        return source.decode.plain(read(source.stored, device))
    functional = libraries.bitsandbytes().functional
    packed = allocate((_code_bytes(entry), 1), torch.uint8, device)
    absmax = allocate((_blocks(entry),), torch.float32, device)
    flat = Entry((entry.count,), entry.pieces)
    chunk = _GPU_CHUNK if device.type == "cuda" else _CPU_CHUNK
    tick()
    for start in range(0, entry.count, chunk):
        values = read_one(flat.rows(start, min(start + chunk, entry.count)), device, torch.bfloat16)
        codes, made = functional.quantize_4bit(values, blocksize=BLOCK, quant_type="nf4")
        packed[start // 2 :][: len(codes)] = codes
        absmax[start // BLOCK :][: len(made.absmax)] = made.absmax
    return {"weight": packed, "absmax": absmax, "code": made.code.clone()}


def linear(tensors: Tensors, shape: tuple[int, ...]) -> torch.nn.Module:
    """bitsandbytes' own layer over those tensors, with no copy."""
    layers = libraries.bitsandbytes().nn
    rows, columns = shape
    options = {"compress_statistics": False, "quant_type": "nf4"}
    module = layers.Linear4bit(columns, rows, bias=False, compute_dtype=torch.bfloat16, device="meta", **options)
    known = state(tensors, shape)
    module.weight = layers.Params4bit(tensors["weight"], quant_state=known, bnb_quantized=True, **options)
    if "bias" in tensors:
        module.bias = torch.nn.Parameter(tensors["bias"], requires_grad=False)
    if rows % 32 or columns % BLOCK:
        module.support_avx512bf16_for_cpu = False  # that kernel cannot take this shape
    return module
