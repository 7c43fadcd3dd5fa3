"""What the quantised formats share."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from ...errors import KilnError
from ..chunks import decoding_chunks, quantising_chunks, tiles, weight_slices
from ..devices import synchronize
from ..weights import Tensors

Tensor = torch.Tensor
Storage = dict[str, tuple[tuple[int, ...], torch.dtype]]  # shape and type, by tensor name
FP8 = torch.float8_e4m3fn
FP8_MAX, INT8_MAX, FP4_MAX = 448.0, 127.0, 6.0
NVFP4_MAX = FP8_MAX * FP4_MAX  # a code times its block's scale
TINY = 1e-30  # the scale of an all-zero row
NIBBLE_BLOCK = 16  # 4-bit values that share a scale


class Scaled(NamedTuple):
    """values * rows * columns, left unmultiplied so that the next kernel can apply the scales."""

    values: Tensor
    rows: Tensor | None = None
    columns: Tensor | None = None

    def plain(self) -> Tensor:
        """The product, in bf16."""
        if self.rows is None:
            return self.values
        return self.multiply_into(torch.empty_like(self.values, dtype=torch.bfloat16))

    def multiply_into(self, out: Tensor) -> Tensor:
        """Writes the product a tile at a time, which bounds its fp32 temporaries. `out` may be `values`."""
        assert self.rows is not None
        for rows in tiles(self.values):
            product = self.values[rows].float().mul_(self.rows[rows])
            out[rows] = product if self.columns is None else product.mul_(self.columns)
        return out


@functools.cache
def unit_scale(device: torch.device) -> Tensor:
    """The 1.0 that cuBLASLt's matmuls get as their scale. The real scales are applied afterwards.

    On a GB10 those matmuls are reported to read a scale before the kernel that fills it has finished, which leaves some
    tiles silently wrong. So this one is filled once, and waited for.
    """
    one = torch.ones((), dtype=torch.float32, device=device)
    synchronize(device)
    return one


@functools.cache
def hadamard(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """ConvRot's regular Hadamard matrix: symmetric and its own inverse. `size` is a power of 4."""
    seed = 0.5 - torch.eye(4, device="cpu").flip(0)
    matrix = torch.ones(1, 1, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix, seed)
    return matrix.to(device, dtype)


def rotate(x: Tensor, group: int) -> Tensor:
    """Multiplies each `group` columns by the Hadamard matrix."""
    if group == 1:
        return x
    return (x.reshape(-1, group) @ hadamard(group, x.device, x.dtype)).view(x.shape)


def widen_fp8(codes: Tensor) -> Tensor:
    """e4m3's bits, moved into a float16, are the value / 256. torch's own cast is slow on a CPU and absent on MPS."""
    return codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16)


def nibble_table(levels: Tensor, high_first: bool) -> Tensor:
    """For each byte, the levels of its two nibbles, viewed as one integer so that one look-up gets both."""
    high = levels.repeat_interleave(16)
    low = levels.repeat(16)
    pairs = torch.stack((high, low) if high_first else (low, high), dim=1)
    return pairs.view(torch.int64 if levels.element_size() == 4 else torch.int32).view(256)


def unpack_nibbles(packed: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    """The levels of packed 4-bit codes, as [rows, blocks, NIBBLE_BLOCK]."""
    values = table.index_select(0, packed.view(torch.uint8).int().view(-1))
    return values.view(dtype).view(len(packed), -1, NIBBLE_BLOCK)


def peak(x: Tensor, dim: int | None = None) -> Tensor:
    """The largest magnitude, in fp32, without a copy of x."""
    if dim is None:
        low, high = torch.aminmax(x)
    else:
        low = x.amin(dim, keepdim=True)
        high = x.amax(dim, keepdim=True)
    return torch.maximum(-low, high).float()


def scratch_bytes(shape: tuple[int, ...]) -> int:
    """The most that `quantise` needs beyond its input and result."""
    return 16 * next(quantising_chunks(shape, "cuda")).stop * shape[1] + (1 << 19)


def decoding_bytes(shape: tuple[int, ...], device: str) -> int:
    """The temporaries of `decode_slice`."""
    part, _ = next(decoding_chunks(next(weight_slices(shape, device)), shape[1], device))
    bytes_a_value = 12 if device == "cpu" else 7  # a CPU makes fp32 copies of mixed operands
    return bytes_a_value * part.stop * shape[1]


def _without_fp8(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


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
        """That tensor, which must have one of those numbers of values, if any are given."""
        if name not in self.tensors:
            raise self.fault(f"has no {name}")
        if counts and self.tensors[name].numel() not in counts:
            raise self.fault(f"has {self.tensors[name].numel()} values in {name} where {counts[0]} belong")
        return self.tensors[name]

    def scale(self, name: str, rows: int) -> Tensor:
        """That tensor as a scale for each row, or for the whole matrix."""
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

    def scaled_matmul(self, x: Scaled, defer: bool) -> Scaled:
        """For an x that is rotated and quantised already. With `defer`, the scales are left for the next kernel."""
        raise NotImplementedError

    def kitchen_matmul(self, x: Tensor, swiglu: bool) -> Tensor:
        """comfy-kitchen rotates, quantises to int8, multiplies and scales. With `swiglu`, x is still [gate, value]."""
        raise NotImplementedError

    @classmethod
    def nbytes(cls, shape: tuple[int, ...]) -> int:
        return sum(math.prod(size) * dtype.itemsize for size, dtype in cls.storage(*shape).values())

    @classmethod
    def quantise(cls, weight: Tensor) -> Tensors:
        """The tensors that store a plain matrix in this format."""
        if weight.device.type == "mps" and cls.format != "int8":  # MPS has no float8
            made = cls.quantise(weight.cpu())
            return {name: _without_fp8(tensor).to(weight.device) for name, tensor in made.items()}
        storage = cls.storage(*weight.shape)
        stored = {name: weight.new_empty(size, dtype=dtype) for name, (size, dtype) in storage.items()}
        cls.quantise_into(stored, weight)
        return stored

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1] * 8 // self.bits

    @property
    def takes_plain_input(self) -> bool:
        """Whether x is neither scaled nor rotated before the matmul."""
        return self.group == 1 and self.input_scale is None

    def row_scales(self, rows: slice) -> Tensor:
        """Those rows' scales. They are two-dimensional, so that a product with them is computed in fp32."""
        return self.scale[rows] if self.scale.ndim else self.scale.view(1, 1)

    def column_scales(self) -> Tensor:
        """A scale for each column of the matmul's result."""
        return self.scale.reshape(-1).expand(self.shape[0]).contiguous()

    def decode_slice(self, rows: slice, out: Tensor) -> None:
        """`decode` in parts, which bounds its temporaries."""
        for part, source in decoding_chunks(rows, self.shape[1], out.device.type):
            self.decode(source, out[part])

    def dense(self) -> Tensor:
        """The plain bf16 matrix, with the rotation and the input scale undone."""
        result = self.weight.new_empty(self.shape, dtype=torch.bfloat16)
        for rows in quantising_chunks(self.shape, result.device.type):
            part = torch.empty_like(result[rows], dtype=torch.float32)
            self.decode(rows, part)
            part = rotate(part, self.group)
            result[rows] = part if self.input_scale is None else part.mul_(self.input_scale)
            del part
        return result
