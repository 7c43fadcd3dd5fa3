"""Weights in 8 and 4 bits, with the tensor names and layouts of ComfyUI's files.

Decoding is plain torch without float8 arithmetic, so it needs no comfy-kitchen and runs on any device.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ..errors import KilnError
from .weights import Matrix, Tensors

FP8 = torch.float8_e4m3fn
FP8_MAX, FP4_MAX, INT8_MAX = 448.0, 6.0, 127.0
FP4_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4_BLOCK = 16
SCALE_TILE = (128, 4)  # cuBLAS keeps nvfp4's block scales in tiles of this shape
ROTATION_GROUP = 256
TINY = 1e-30  # the scale of an all-zero row

_CHUNK = 1 << 20
# The most that `quantise` or `dense` needs beyond input and result, for rows of up to 32768 columns.
QUANTISE_SCRATCH = 16 * SCALE_TILE[0] * 32768


def scratch_bytes(shape: tuple[int, ...]) -> int:
    """QUANTISE_SCRATCH for one shape, which is far less for a small matrix."""
    return 16 * min(shape[0], _chunk_rows(shape[1], _CHUNK)) * shape[1] + (1 << 19)


def _chunk_rows(columns: int, elements: int) -> int:
    return max(1, elements // columns // SCALE_TILE[0]) * SCALE_TILE[0]


def row_chunks(shape: tuple[int, ...], elements: int = _CHUNK) -> Iterator[slice]:
    """Whole scale tiles of rows, about `elements` values at a time."""
    step = _chunk_rows(shape[1], elements)
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


@functools.cache
def hadamard(size: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """ConvRot's regular Hadamard matrix: symmetric and its own inverse. `size` is a power of 4."""
    seed, matrix = 0.5 - torch.eye(4, device="cpu").flip(0), torch.ones(1, 1, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix, seed)
    return matrix.to(device, dtype)


def rotate(x: torch.Tensor, group: int) -> torch.Tensor:
    return x if group == 1 else (x.reshape(-1, group) @ hadamard(group, x.device, x.dtype)).view(x.shape)


def _widen_fp8(codes: torch.Tensor) -> torch.Tensor:
    """e4m3's bits, moved into a float16, are the value / 256. torch's own cast is slow on a CPU and absent on MPS."""
    return codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16)


def _pairs(levels: torch.Tensor, high_first: bool) -> torch.Tensor:
    """For each byte, the levels of its two nibbles in one int64."""
    high, low = levels.float().repeat_interleave(16), levels.float().repeat(16)
    return torch.stack((high, low) if high_first else (low, high), dim=1).view(torch.int64).view(256)


@functools.cache
def _fp4_pairs(device: torch.device) -> torch.Tensor:
    return _pairs(torch.tensor(FP4_LEVELS + tuple(-level for level in FP4_LEVELS), device="cpu"), True).to(device)


def _unpack(packed: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
    return pairs.index_select(0, packed.view(torch.uint8).int().view(-1)).view(torch.float32)


def padded(rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // SCALE_TILE[0]) * SCALE_TILE[0], -(-columns // SCALE_TILE[1]) * SCALE_TILE[1]


@dataclass(frozen=True, kw_only=True)
class Quantised:
    """The layer computes rotate(x * input_scale, group) @ decode().T."""

    weight: torch.Tensor
    scale: torch.Tensor  # fp32: [out, 1], or a scalar for the whole matrix
    group: int = 1
    input_scale: torch.Tensor | None = None
    weights_only: bool = False  # the file asks that activations stay unquantised

    name: ClassVar[str]
    per_byte: ClassVar[int] = 1

    @property
    def format(self) -> str:
        return self.name

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1] * self.per_byte

    def decode(self, rows: slice) -> torch.Tensor:
        """Rows from `row_chunks` in fp32, still rotated."""
        raise NotImplementedError

    def dense(self) -> torch.Tensor:
        result = self.weight.new_empty(self.shape, dtype=torch.bfloat16)
        for rows in row_chunks(self.shape):
            part = rotate(self.decode(rows), self.group)
            result[rows] = part if self.input_scale is None else part.mul_(self.input_scale)
            del part
        return result

    def _scale(self, rows: slice) -> torch.Tensor:
        return self.scale[rows] if self.scale.ndim else self.scale


@dataclass(frozen=True, kw_only=True)
class Int8(Quantised):
    name = "int8"

    def codes(self, rows: slice) -> torch.Tensor:
        return self.weight[rows]

    def decode(self, rows: slice) -> torch.Tensor:
        return self.codes(rows).float().mul_(self._scale(rows))


@dataclass(frozen=True, kw_only=True)
class W4A8(Int8):
    """Nibbles that a codebook and a scale for each few columns turn into int8."""

    codebook: torch.Tensor
    block_scale: torch.Tensor

    name = "w4a8"
    per_byte = 2

    @functools.cached_property
    def _table(self) -> torch.Tensor:
        return _pairs(self.codebook, high_first=False)

    def codes(self, rows: slice) -> torch.Tensor:
        scales = self.block_scale[rows]
        scales = _widen_fp8(scales).float().mul_(256) if scales.element_size() == 1 else scales.float()
        values = _unpack(self.weight[rows], self._table).view(*scales.shape, -1).mul_(scales[..., None])
        return values.round_().clamp_(-INT8_MAX, INT8_MAX).to(torch.int8).flatten(1)


@dataclass(frozen=True, kw_only=True)
class Fp8(Quantised):
    name = "fp8"

    def decode(self, rows: slice) -> torch.Tensor:
        return _widen_fp8(self.weight[rows]).float().mul_(self._scale(rows) * 256)


@dataclass(frozen=True, kw_only=True)
class Nvfp4(Quantised):
    block_scale: torch.Tensor  # e4m3, padded and tiled

    name = "nvfp4"
    per_byte = 2

    def decode(self, rows: slice) -> torch.Tensor:
        packed, blocks = self.weight[rows], self.shape[1] // FP4_BLOCK
        height, width = padded(len(packed), blocks)
        tiles = self.block_scale.view(torch.uint8)[rows.start : rows.start + height]
        scales = tiles.view(-1, width // 4, 32, 4, 4).transpose(1, 3).reshape(height, width)[: len(packed), :blocks]
        scales = _widen_fp8(scales).float().mul_(self.scale * 256)
        values = _unpack(packed, _fp4_pairs(packed.device)).view(len(packed), blocks, FP4_BLOCK)
        return values.mul_(scales[..., None]).flatten(1)


def matrix_from(tensors: Mapping[str, torch.Tensor], marker: Mapping[str, Any]) -> Matrix:
    """One layer from its tensors, by leaf name, and its parsed `comfy_quant`. float8 may come viewed as uint8."""
    kind = marker.get("format")

    def refuse(fault: str) -> KilnError:
        return KilnError(f"A layer quantised as {kind!r} {fault}. Use another file, or download this one again.")

    def take(name: str, *counts: int) -> torch.Tensor:
        if name not in tensors:
            raise refuse(f"has no {name}")
        if counts and tensors[name].numel() not in counts:
            raise refuse(f"has {tensors[name].numel()} values in {name} where {counts[0]} belong")
        return tensors[name]

    def scale(name: str, rows: int) -> torch.Tensor:
        values = take(name, rows, 1).float()
        return values.reshape(()) if values.numel() == 1 else values.reshape(-1, 1)

    def group() -> int:
        size = marker.get("convrot_groupsize", ROTATION_GROUP)
        if type(size) is not int or size not in (1, 4, 16, 64, 256, 1024) or columns % size:
            raise refuse(f"is rotated in groups of {size!r}, which is no power of 4 that divides its {columns} columns")
        return size

    forms: dict[str, type[Quantised]] = {
        "int8_tensorwise": Int8,
        "float8_e4m3fn": Fp8,
        "nvfp4": Nvfp4,
        "asym_w4a8_int8": W4A8,
    }
    if not isinstance(kind, str) or kind not in forms:
        raise KilnError(f"The quantised format {kind!r} is not supported. Use a file in bf16, {', '.join(forms)}.")
    form, weight = forms[kind], take("weight")
    dtypes = {Int8: (torch.int8,), Fp8: (FP8, torch.uint8)}.get(form, (torch.uint8, torch.int8))
    if weight.ndim != 2 or not weight.numel() or weight.dtype not in dtypes:
        raise refuse(f"has a weight of {weight.dtype} {list(weight.shape)} where a matrix of {dtypes[0]} belongs")
    rows, columns = weight.shape[0], weight.shape[1] * form.per_byte
    common: dict[str, Any] = {"weight": weight, "weights_only": bool(marker.get("full_precision_matrix_mult"))}
    if "pre_quant_scale" in tensors:
        common["input_scale"] = take("pre_quant_scale", columns).reshape(-1)
    if form is Int8:
        return Int8(scale=scale("weight_scale", rows), group=group() if marker.get("convrot") else 1, **common)
    if form is Fp8:
        return Fp8(scale=scale("weight_scale", rows), **common)
    if columns % FP4_BLOCK:
        raise refuse(f"has {columns} columns, which is no multiple of {FP4_BLOCK}")
    if form is Nvfp4:
        tiled = padded(rows, columns // FP4_BLOCK)
        blocks = take("weight_scale", math.prod(tiled)).reshape(tiled)
        if blocks.dtype not in (FP8, torch.uint8):
            raise refuse(f"has block scales of {blocks.dtype} where {FP8} belongs")
        return Nvfp4(scale=scale("weight_scale_2", 1), block_scale=blocks, **common)
    if "weight_correction" in tensors:
        raise refuse("has a weight_correction, which is not supported")
    blocks = take("weight_s_rel", rows * columns // FP4_BLOCK).reshape(rows, -1)
    codebook = take("weight_codebook", 16).reshape(-1)
    return W4A8(scale=scale("weight_s_channel", rows), group=group(), codebook=codebook, block_scale=blocks, **common)


def rotation_group(in_features: int) -> int:
    return next(size for size in (ROTATION_GROUP, 64, 16, 4, 1) if in_features % size == 0)


def marker_for(precision: str, in_features: int) -> dict[str, Any]:
    if precision == "int8":
        group = rotation_group(in_features)
        return {"format": "int8_tensorwise", "convrot": group > 1, "convrot_groupsize": group}
    return {"format": {"fp8": "float8_e4m3fn", "nvfp4": "nvfp4"}[precision]}


def _storage(shape: tuple[int, ...], precision: str) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    rows, columns = shape
    if precision == "int8":
        return {"weight": (shape, torch.int8), "weight_scale": ((rows, 1), torch.float32)}
    if precision == "fp8":
        return {"weight": (shape, FP8), "weight_scale": ((), torch.float32)}
    if precision != "nvfp4":
        raise KilnError(f"Weights cannot be quantised to {precision!r}. Choose int8, fp8 or nvfp4.")
    if columns % FP4_BLOCK:
        raise KilnError(f"nvfp4 needs widths that {FP4_BLOCK} divides, and a layer has {columns}. Choose int8 or fp8.")
    return {
        "weight": ((rows, columns // 2), torch.uint8),
        "weight_scale": (padded(rows, columns // FP4_BLOCK), FP8),
        "weight_scale_2": ((), torch.float32),
    }


def quantised_bytes(shape: tuple[int, ...], precision: str) -> int:
    return sum(math.prod(size) * dtype.itemsize for size, dtype in _storage(tuple(shape), precision).values())


def peak(x: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    """The largest magnitude, in fp32, without a copy of x."""
    low, high = torch.aminmax(x) if dim is None else (x.amin(dim, keepdim=True), x.amax(dim, keepdim=True))
    return torch.maximum(-low, high).float()


def _to_fp4(part: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = part.to(torch.float32, copy=True).view(len(part), -1, FP4_BLOCK)
    scales = (peak(blocks, -1) / FP4_MAX / scale).clamp_(max=FP8_MAX).to(FP8)
    blocks.div_((scales.float() * scale).clamp_(min=TINY))
    signs = blocks.signbit().view(torch.uint8)
    blocks.abs_()
    # The levels are evenly spaced in three stretches, and rounding within each sends ties to the even code.
    codes = blocks.clamp(max=2).mul_(2).round_().to(torch.uint8)
    codes += blocks.clamp(2, 4).sub_(2).round_().to(torch.uint8)
    codes += blocks.clamp_(4, FP4_MAX).sub_(4).div_(2).round_().to(torch.uint8)
    codes = codes.add_(signs, alpha=8).view(len(part), -1, 2)
    height, width = padded(*scales.shape[:2])
    tiles = codes.new_zeros(height, width)
    tiles[: len(part), : scales.shape[1]] = scales.view(torch.uint8)[..., 0]
    tiles = tiles.view(-1, 4, 32, width // 4, 4).transpose(1, 3).reshape(height, width)
    return codes[..., 1].add(codes[..., 0], alpha=16), tiles.view(FP8)


def quantise(weight: torch.Tensor, precision: str) -> Tensors:
    """What `matrix_from` takes with `marker_for`. A NaN in the weight reaches the scales, so it is not hidden."""
    # MPS has no float8, so those formats are made on the CPU.
    if weight.device.type == "mps" and precision != "int8":
        made = quantise(weight.cpu(), precision)
        return {name: (t.view(torch.uint8) if t.dtype == FP8 else t).to(weight.device) for name, t in made.items()}
    shape = tuple(weight.shape)
    made = {name: weight.new_empty(size, dtype=dtype) for name, (size, dtype) in _storage(shape, precision).items()}
    codes, scales = made["weight"], made["weight_scale"]
    if precision == "fp8":
        scales.copy_((peak(weight) / FP8_MAX).clamp_(min=TINY))
    elif precision == "nvfp4":
        made["weight_scale_2"].copy_((peak(weight) / (FP8_MAX * FP4_MAX)).clamp_(min=TINY))
    for rows in row_chunks(shape):
        if precision == "nvfp4":
            tiled = slice(rows.start, padded(rows.stop, 1)[0])
            codes[rows], scales[tiled] = _to_fp4(weight[rows], made["weight_scale_2"])
            continue
        part = weight[rows].to(torch.float32, copy=True)
        if precision == "fp8":
            codes[rows] = part.div_(scales).clamp_(-FP8_MAX, FP8_MAX)
        else:
            part = rotate(part, rotation_group(shape[1]))
            scales[rows] = (peak(part, -1) / INT8_MAX).clamp_(min=TINY)
            codes[rows] = part.div_(scales[rows]).round_()
    return made
