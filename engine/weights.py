"""The forms in which the engine receives weights, whatever file they came from."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from .adapters import Branches
from .size import Size

Tensors = dict[str, torch.Tensor]
USES = 3
TEXT_TO_IMAGE, EDIT, REFERENCE = range(USES)  # along the `use` axis of `Tables`


class Weights(Protocol):
    """A model's named units (a block, a layer), which may be resident or read on the way."""

    def stream(self, names: Sequence[str]) -> Generator[Any, None, None]:
        """Yield the units in order. Let go of each before asking for the next, or it is held twice."""

    def get(self, name: str) -> Any:
        """One unit. Its type follows from its name."""


class Matrix(Protocol):
    """A linear layer's weight, [out, in], in any storage format."""

    format: ClassVar[str]

    def dense(self) -> torch.Tensor:
        """The plain bf16 matrix."""


@dataclass(frozen=True)
class Dense:
    """A matrix that is not quantised."""

    weight: torch.Tensor
    format: ClassVar[str] = "bf16"

    def dense(self) -> torch.Tensor:
        return self.weight


@dataclass(frozen=True)
class Block:
    """A block of the transformer or of its token refiner."""

    norm1: torch.Tensor
    norm2: torch.Tensor
    norm_q: torch.Tensor
    norm_k: torch.Tensor
    qkv: Matrix  # rows [q; k; v]
    out: Matrix
    up: Matrix  # rows [value; gate] as in diffusers, unless gate_first
    down: Matrix
    gate_first: bool = False
    branches: Branches = field(default_factory=dict)

    @property
    def parts(self) -> dict[str, tuple[str, ...]]:
        """By matrix, the names of its equal shares of rows."""
        halves = ("gate", "value") if self.gate_first else ("value", "gate")
        return {"qkv": ("q", "k", "v"), "out": ("out",), "up": halves, "down": ("down",)}

    def weight(self, part: str) -> torch.Tensor:
        """That part as a plain bf16 matrix."""
        for name, parts in self.parts.items():
            if part in parts:
                shares = getattr(self, name).dense().chunk(len(parts))
                return shares[parts.index(part)]
        raise KeyError(part)


class Linear(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor


@dataclass(frozen=True)
class Stem:
    """The transformer's input and output layers."""

    proj_in: Linear  # fp32
    context: Linear
    refiner_norm: torch.Tensor
    norm_out: torch.Tensor
    heads: Sequence[Linear]  # one a step, fp32


class Modulation(NamedTuple):
    """What AdaLN gives at one timestep."""

    blocks: torch.Tensor  # [layers, kinds of row, (shift, scale, gate) x 2, hidden]
    final: torch.Tensor  # the last norm's, [(shift, scale), hidden]


@dataclass(frozen=True)
class Tables:
    """What the AdaLN projections give at each step, in bf16.

    The `use` axis holds text-to-image, an edit's generated rows and an edit's reference rows. The first two share a
    timestep but not their bits, because a matmul's rounding depends on its row count.
    """

    blocks: torch.Tensor  # [layers, steps, use, modality, (shift, scale, gate) x 2, hidden]
    final: torch.Tensor  # [steps, use, (shift, scale), hidden]
    # For any other timestep: the time embedding's curve in a small basis, and the projections of that basis, in fp32.
    curve: torch.Tensor  # [points, rank + 1], for t evenly from 0 to 1. The last column is 1, for the bias.
    blocks_basis: torch.Tensor  # [layers, modality x 6 x hidden, rank + 1]
    final_basis: torch.Tensor

    def at(self, step: int, edit: bool) -> Modulation:
        """The modulation at a step of the grid."""
        uses = slice(EDIT, REFERENCE + 1) if edit else slice(TEXT_TO_IMAGE, TEXT_TO_IMAGE + 1)
        return Modulation(self.blocks[:, step, uses].flatten(1, 2), self.final[step, uses.start])

    def between(self, time: float, edit: bool) -> Modulation:
        """The modulation at any timestep."""
        position = min(max(time, 0), 1) * (len(self.curve) - 1)
        below = min(int(position), len(self.curve) - 2)
        point = torch.lerp(self.curve[below], self.curve[below + 1], position - below)
        blocks = (self.blocks_basis @ point).bfloat16().view_as(self.blocks[:, 0, 0])
        final = (self.final_basis @ point).bfloat16().view_as(self.final[0, 0])
        if edit:  # the references have the same timestep at every step
            blocks = torch.cat([blocks, self.blocks[:, 0, REFERENCE]], dim=1)
        return Modulation(blocks, final)


@dataclass(frozen=True)
class TransformerConfig:
    """Named as in diffusers. The units are "stem", "refiner.N" and "block.N"."""

    hidden_size: int
    num_attention_heads: int
    attention_head_dim: int
    ffn_dim: int
    num_layers: int
    num_refiner_layers: int
    in_channels: int
    text_dim: int
    patch_size: tuple[int, int, int] = (1, 2, 2)
    rope_freq_dim: int = 16
    rope_theta: float = 10000.0
    norm_eps: float = 1e-5
    qk_norm_eps: float = 1e-5
    final_norm_eps: float = 1e-5

    @property
    def inner_dim(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def matrix_shapes(self) -> list[tuple[int, int]]:
        """Of a block's qkv, out, up and down."""
        hidden, inner, ffn = self.hidden_size, self.inner_dim, self.ffn_dim
        return [(3 * inner, hidden), (hidden, inner), (2 * ffn, hidden), (hidden, ffn)]

    @property
    def part_shapes(self) -> dict[str, tuple[int, int]]:
        """Of the parts that take LoRAs."""
        hidden, inner, ffn = self.hidden_size, self.inner_dim, self.ffn_dim
        attention = {"q": (inner, hidden), "k": (inner, hidden), "v": (inner, hidden), "out": (hidden, inner)}
        return attention | {"value": (ffn, hidden), "gate": (ffn, hidden), "down": (hidden, ffn)}

    def whole_patches(self, size: Size) -> Size:
        """A latent's size without the rim that fills no patch."""
        _, high, wide = self.patch_size
        return Size(size.width // wide * wide, size.height // high * high)

    @property
    def refiner_units(self) -> list[str]:
        return [f"refiner.{i}" for i in range(self.num_refiner_layers)]

    @property
    def block_units(self) -> list[str]:
        return [f"block.{i}" for i in range(self.num_layers)]


RELEASED = TransformerConfig(
    hidden_size=5376,
    num_attention_heads=56,
    attention_head_dim=128,
    ffn_dim=14336,
    num_layers=50,
    num_refiner_layers=2,
    in_channels=24,
    text_dim=5120,
)
