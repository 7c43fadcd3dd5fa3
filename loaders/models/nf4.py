"""bitsandbytes nf4, as stock loads it: blocks of 64, bf16 compute, no double quantisation."""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch

from ... import libraries
from ...engine.weights import Tensors
from ...errors import KilnError
from ..component import Tick
from ..safetensors.header import Catalogue, Entry, Packed
from ..safetensors.reader import allocate, read

BLOCK = 64
# Values quantised at a time. Blocks are independent, so the bits do not depend on it. On a CPU, bitsandbytes makes
# several float32 copies of what it is given.
_CPU_CHUNK, _GPU_CHUNK = 2**20, 2**24


STATE = ".quant_state.bitsandbytes__"
_LEAVES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def unpacked(tensors: Catalogue) -> Catalogue:
    """With one plain entry in place of the tensors of each weight that is stored in nf4."""
    tensors, states = dict(tensors), {name: e for name, e in tensors.items() if STATE in name and e.nbytes < 4096}
    for key, text in read(states, torch.device("cpu")).items():
        name, state = key.partition(STATE)[0], json.loads(text.numpy().tobytes())
        if (state["quant_type"], state["blocksize"]) != ("nf4", BLOCK):
            raise KilnError(
                f"{states[key].file.path} is in bitsandbytes' {state['quant_type']} with blocks of "
                f"{state['blocksize']}. Use one in nf4 with blocks of {BLOCK}, which is transformers' own."
            )
        leaves = {"weight": name} | {leaf: f"{name}.{leaf}" for leaf in _LEAVES if f"{name}.{leaf}" in tensors}
        stored = {leaf: tensors.pop(full) for leaf, full in leaves.items()}
        del tensors[key]
        tensors[name] = Packed(stored, _Decoder(state), math.prod(state["shape"])).entry(tuple(state["shape"]))
    return tensors


def count(tensors: Catalogue) -> int:
    return sum(
        isinstance(piece.packed.decode, _Decoder) for e in tensors.values() for piece in e.pieces if piece.packed
    )


@dataclass(frozen=True)
class _Decoder:
    state: dict[str, Any]

    def plain(self, stored: Tensors) -> Tensors:
        """As `quantise` gives them. Double quantisation is undone, which changes no value."""
        absmax, state = stored["absmax"], self.state
        if "nested_absmax" in stored:
            outer = {"absmax": stored["nested_absmax"], "code": stored["nested_quant_map"]}
            absmax = libraries.bitsandbytes().functional.dequantize_blockwise(
                absmax, **outer, blocksize=state["nested_blocksize"]
            )
            absmax = absmax.float() + state["nested_offset"]
        return {"weight": stored["weight"].view(torch.uint8).view(-1, 1), "absmax": absmax, "code": stored["quant_map"]}

    def __call__(self, stored: Tensors) -> torch.Tensor:
        tensors = self.plain(stored)
        known = state(tensors, tuple(self.state["shape"]))
        return libraries.bitsandbytes().functional.dequantize_4bit(tensors["weight"], known)


def state(tensors: Tensors, shape: tuple[int, ...]) -> Any:
    kind = libraries.bitsandbytes().functional.QuantState
    return kind(tensors["absmax"], torch.Size(shape), tensors["code"], BLOCK, "nf4", torch.bfloat16)


def nbytes(entry: Entry) -> int:
    return -(-entry.count // 2) + 4 * -(-entry.count // BLOCK) + 4 * 16


def scratch(entry: Entry) -> int:
    return min(56 * entry.count, 4 * _GPU_CHUNK)


def quantise(entry: Entry, device: torch.device, tick: Tick) -> Tensors:
    if source := entry.pieces[0].packed:
        assert isinstance(source.decode, _Decoder)
        return source.decode.plain(read(source.stored, device))
    functional = libraries.bitsandbytes().functional
    packed = allocate((-(-entry.count // 2), 1), torch.uint8, device)
    absmax = allocate((-(-entry.count // BLOCK),), torch.float32, device)
    flat, chunk = Entry((entry.count,), entry.pieces), _GPU_CHUNK if device.type == "cuda" else _CPU_CHUNK
    tick()
    for start in range(0, entry.count, chunk):
        values = read({"": flat.rows(start, min(start + chunk, entry.count))}, device, torch.bfloat16)[""]
        codes, made = functional.quantize_4bit(values, blocksize=BLOCK, quant_type="nf4")
        packed[start // 2 :][: len(codes)] = codes
        absmax[start // BLOCK :][: len(made.absmax)] = made.absmax
    return {"weight": packed, "absmax": absmax, "code": made.code.clone()}


def linear(tensors: Tensors, shape: tuple[int, ...]) -> torch.nn.Module:
    bnb = libraries.bitsandbytes()
    options = {"compress_statistics": False, "quant_type": "nf4"}
    module = bnb.nn.Linear4bit(shape[1], shape[0], False, torch.bfloat16, device="meta", **options)
    module.weight = bnb.nn.Params4bit(
        tensors["weight"], quant_state=state(tensors, shape), bnb_quantized=True, **options
    )
    if "bias" in tensors:
        module.bias = torch.nn.Parameter(tensors["bias"], requires_grad=False)
    if shape[0] % 32 or shape[1] % BLOCK:
        module.support_avx512bf16_for_cpu = False  # that kernel cannot take this shape
    return module
