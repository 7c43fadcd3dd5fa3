"""bitsandbytes nf4, as stock loads it: blocks of 64, bf16 compute, no double quantisation."""

import torch

from ... import libraries
from ...engine.weights import Tensors
from ..component import Tick
from ..safetensors.header import Entry
from ..safetensors.reader import allocate, read

BLOCK = 64
# Values quantised at a time. Blocks are independent, so the bits do not depend on it. On a CPU, bitsandbytes makes
# several float32 copies of what it is given.
_CPU_CHUNK, _GPU_CHUNK = 2**20, 2**24


def nbytes(entry: Entry) -> int:
    return -(-entry.count // 2) + 4 * -(-entry.count // BLOCK) + 4 * 16


def scratch(entry: Entry) -> int:
    return min(56 * entry.count, 4 * _GPU_CHUNK)


def quantise(entry: Entry, device: torch.device, tick: Tick) -> Tensors:
    functional = libraries.bitsandbytes().functional
    packed = allocate((-(-entry.count // 2), 1), torch.uint8, device)
    absmax = allocate((-(-entry.count // BLOCK),), torch.float32, device)
    flat, chunk = Entry((entry.count,), entry.pieces), _GPU_CHUNK if device.type == "cuda" else _CPU_CHUNK
    tick()
    for start in range(0, entry.count, chunk):
        values = read({"": flat.rows(start, min(start + chunk, entry.count))}, device, torch.bfloat16)[""]
        codes, state = functional.quantize_4bit(values, blocksize=BLOCK, quant_type="nf4")
        packed[start // 2 :][: len(codes)] = codes
        absmax[start // BLOCK :][: len(state.absmax)] = state.absmax
    return {"weight": packed, "absmax": absmax, "code": state.code.clone()}


def linear(tensors: Tensors, shape: tuple[int, ...]) -> torch.nn.Module:
    bnb = libraries.bitsandbytes()
    options = {"compress_statistics": False, "quant_type": "nf4"}
    module = bnb.nn.Linear4bit(shape[1], shape[0], False, torch.bfloat16, device="meta", **options)
    state = bnb.functional.QuantState(
        tensors["absmax"], torch.Size(shape), tensors["code"], BLOCK, "nf4", torch.bfloat16
    )
    module.weight = bnb.nn.Params4bit(tensors["weight"], quant_state=state, bnb_quantized=True, **options)
    if "bias" in tensors:
        module.bias = torch.nn.Parameter(tensors["bias"], requires_grad=False)
    if shape[0] % 32 or shape[1] % BLOCK:
        module.support_avx512bf16_for_cpu = False  # that kernel cannot take this shape
    return module
