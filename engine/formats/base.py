"""What the quantised formats share."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from ...errors import KilnError
from ..chunks import decoding_chunks, quantising_chunks, weight_slices
from ..weights import Tensors

Tensor = torch.Tensor
Storage = dict[str, tuple[tuple[int, ...], torch.dtype]]  # shape and type, by tensor name
FP8 = torch.float8_e4m3fn
FP8_MAX, INT8_MAX = 448.0, 127.0
TINY = 1e-30  # the scale of an all-zero row
NIBBLE_BLOCK = 16  # 4-bit values that share a scale


class Scaled(NamedTuple):
    """values * rows * columns, left unmultiplied so that the next kernel can apply the scales."""

    values: Tensor
    rows: Tensor | None = None
    columns: Tensor | None = None

    def wide(self) -> Tensor:
        wide = self.values.float() if self.rows is None else self.values.float() * self.rows
        return wide if self.columns is None else wide * self.columns

    def plain(self) -> Tensor:
        return self.values if self.rows is None else self.wide().bfloat16()


@functools.cache
def hadamard(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """ConvRot's regular Hadamard matrix: symmetric and its own inverse. `size` is a power of 4."""
    seed, matrix = 0.5 - torch.eye(4, device="cpu").flip(0), torch.ones(1, 1, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix, seed)
    return matrix.to(device, dtype)


def rotate(x: Tensor, group: int) -> Tensor:
    return x if group == 1 else (x.reshape(-1, group) @ hadamard(group, x.device, x.dtype)).view(x.shape)


def widen_fp8(codes: Tensor) -> Tensor:
    """e4m3's bits, moved into a float16, are the value / 256. torch's own cast is slow on a CPU and absent on MPS."""
    return codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16)


def nibble_table(levels: Tensor, high_first: bool) -> Tensor:
    """For each byte, the levels of its two nibbles, viewed as one integer so that one look-up gets both."""
    high, low = levels.repeat_interleave(16), levels.repeat(16)
    pairs = torch.stack((high, low) if high_first else (low, high), dim=1)
    return pairs.view(torch.int64 if levels.element_size() == 4 else torch.int32).view(256)


def unpack_nibbles(packed: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, blocks, NIBBLE_BLOCK]"""
    values = table.index_select(0, packed.view(torch.uint8).int().view(-1))
    return values.view(dtype).view(len(packed), -1, NIBBLE_BLOCK)


def peak(x: Tensor, dim: int | None = None) -> Tensor:
    """The largest magnitude, in fp32, without a copy of x."""
    low, high = torch.aminmax(x) if dim is None else (x.amin(dim, keepdim=True), x.amax(dim, keepdim=True))
    return torch.maximum(-low, high).float()


def scratch_bytes(shape: tuple[int, ...]) -> int:
    """The most that `quantise` needs beyond its input and result."""
    return 16 * next(quantising_chunks(shape, "cuda")).stop * shape[1] + (1 << 19)


def decoding_bytes(shape: tuple[int, ...], device: str) -> int:
    """The temporaries of `decode_slice`."""
    part, _ = next(decoding_chunks(next(weight_slices(shape, device)), shape[1], device))
    return (12 if device == "cpu" else 7) * part.stop * shape[1]  # a CPU makes fp32 copies of mixed operands


@dataclass(frozen=True)
class StoredLayer:
    """One layer's tensors by leaf name, and its parsed `comfy_quant`. float8 may come viewed as uint8."""

    tensors: Mapping[str, Tensor]
    marker: Mapping[str, Any]

    def fault(self, fault: str) -> KilnError:
        kind = self.marker.get("format")
        return KilnError(
            f"A layer quantised as {kind!r} {fault}. It is a variant that H3 Kiln does not read. Use another file."
        )

    def take(self, name: str, *counts: int) -> Tensor:
        if name not in self.tensors:
            raise self.fault(f"has no {name}")
        if counts and self.tensors[name].numel() not in counts:
            raise self.fault(f"has {self.tensors[name].numel()} values in {name} where {counts[0]} belong")
        return self.tensors[name]

    def scale(self, name: str, rows: int) -> Tensor:
        values = self.take(name, rows, 1).float()
        return values.reshape(()) if values.numel() == 1 else values.reshape(-1, 1)


@dataclass(frozen=True, kw_only=True)
class Quantised:
    """The layer computes rotate(x * input_scale, group) @ decoded weight.T."""

    weight: Tensor
    scale: Tensor  # fp32: [out, 1], or a scalar for the whole matrix
    group: int = 1
    input_scale: Tensor | None = None
    weights_only: bool = False  # the file asks that activations stay unquantised

    format: ClassVar[str]
    stored_as: ClassVar[str]  # its name in `comfy_quant`
    weight_dtypes: ClassVar[tuple[torch.dtype, ...]]
    per_byte: ClassVar[int] = 1
    bits: ClassVar[int] = 8  # of one code in `weight`
    matmuls: ClassVar[tuple[str, ...]]  # those that quantise activations too, in order of preference
    activations: ClassVar[str]  # what they quantise them to

    @classmethod
    def storage(cls, rows: int, columns: int) -> Storage:
        """The tensors of a matrix of that shape."""
        raise NotImplementedError

    @classmethod
    def marker(cls, columns: int) -> dict[str, Any]:
        """The `comfy_quant` that goes with the result of `quantise`."""
        return {"format": cls.stored_as}

    @classmethod
    def read_fields(cls, layer: StoredLayer, rows: int, columns: int) -> dict[str, Any]:
        """The format's own fields, checked."""
        return {"scale": layer.scale("weight_scale", rows)}

    @classmethod
    def quantise_into(cls, stored: Tensors, weight: Tensor) -> None:
        """Fill the tensors of `storage`. A NaN in the weight must reach the scales, so that it is not hidden."""
        raise NotImplementedError

    def decode(self, rows: slice, out: Tensor) -> None:
        """Write those rows, still rotated, to `out`."""
        raise NotImplementedError

    def torch_matmul(self, x: Scaled, defer: bool) -> Scaled:
        """x is rotated and quantised. With `defer`, the scales are left for the next kernel."""
        raise NotImplementedError

    def kitchen_matmul(self, x: Tensor, swiglu: bool) -> Tensor:
        """comfy-kitchen rotates, quantises, multiplies and scales. With `swiglu`, x is still [gate, value]."""
        raise NotImplementedError

    @classmethod
    def nbytes(cls, shape: tuple[int, ...]) -> int:
        return sum(math.prod(size) * dtype.itemsize for size, dtype in cls.storage(*shape).values())

    @classmethod
    def quantise(cls, weight: Tensor) -> Tensors:
        if weight.device.type == "mps" and cls.format != "int8":  # MPS has no float8
            made = cls.quantise(weight.cpu())
            return {name: (t.view(torch.uint8) if t.dtype == FP8 else t).to(weight.device) for name, t in made.items()}
        stored = {name: weight.new_empty(size, dtype=t) for name, (size, t) in cls.storage(*weight.shape).items()}
        cls.quantise_into(stored, weight)
        return stored

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1] * self.per_byte

    @property
    def takes_plain_input(self) -> bool:
        return self.group == 1 and self.input_scale is None

    def row_scales(self, rows: slice) -> Tensor:
        """Two-dimensional, so that a product with it is computed in fp32."""
        return self.scale[rows] if self.scale.ndim else self.scale.view(1, 1)

    def column_scales(self) -> Tensor:
        """For the matmul's result."""
        return self.scale.reshape(-1).expand(self.shape[0]).contiguous()

    def decode_slice(self, rows: slice, out: Tensor) -> None:
        for part, source in decoding_chunks(rows, self.shape[1], out.device.type):
            self.decode(source, out[part])

    def dense(self) -> Tensor:
        result = self.weight.new_empty(self.shape, dtype=torch.bfloat16)
        for rows in quantising_chunks(self.shape, result.device.type):
            part = torch.empty_like(result[rows], dtype=torch.float32)
            self.decode(rows, part)
            part = rotate(part, self.group)
            result[rows] = part if self.input_scale is None else part.mul_(self.input_scale)
            del part
        return result
