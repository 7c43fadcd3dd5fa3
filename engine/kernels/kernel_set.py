"""Which implementation each heavy operation uses."""

from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import torch
import torch.nn.functional as F

from ..adapters import LowRank
from ..chunks import weight_slices
from ..formats import FORMATS, Int8, Quantised
from ..formats.base import Scaled
from ..weights import Matrix
from . import attention as attentions
from . import matmuls
from .pointwise import POINTWISE, Eager
from .tilings import DEFAULT_TILING, TILINGS

Tensor = torch.Tensor

# "int8" and the sparse "sol" are comfy-kitchen's, and "sage" is SageAttention. All three are lossy and need a GPU.
Attention = Literal["exact", "int8", "sage", "sol"]
ATTENTIONS: tuple[str, ...] = get_args(Attention)
CHOICES = {  # by slot, its candidates
    "dense": ("native", "widened"),
    "sdpa": ("cudnn", "flash", "efficient", "native", "sliced", "widened"),
    "pointwise": tuple(POINTWISE),
    "matmul": ("kitchen", "torch", "decoded"),
    "epilogue": ("triton", "separate"),
    "tiling": tuple(TILINGS),
    "vae": ("compiled", "eager"),
}


@dataclass(frozen=True)
class KernelSet:
    """A candidate for each slot. The defaults run anywhere."""

    dense: str = "native"  # bf16 matmuls as they are, or widened to fp32
    sdpa: str = "native"  # exact attention's backend
    pointwise: str = "eager"
    matmul: str = "decoded"  # for matrices in `precision`; any others are decoded
    attention: str = "exact"
    precision: str = "bf16"
    device: str = "cpu"  # its type
    epilogue: str = "separate"  # or inside the pack's own matmul
    tiling: str = DEFAULT_TILING  # of that matmul
    vae: str = "eager"  # the decoder's pointwise work
    exact_rows: int = 2**31  # the first rows, which sparse attention never skips
    notes: tuple[str, ...] = field(default=(), compare=False)  # about faster kernels that could not run

    def using(self, slot: str, name: str) -> "KernelSet":
        return replace(self, **{slot: name})  # type: ignore[arg-type]

    def at(self, rows: int, target_start: int, progress: float) -> "KernelSet":
        """The kernels for a step that far through the schedule."""
        if self.attention != "sol":
            return self
        # Sparse attention pays only on long sequences, and harms the first steps.
        sparse = rows >= attentions.SPARSE_ROWS and progress >= attentions.SPARSE_FROM
        return replace(self, exact_rows=target_start) if sparse else replace(self, attention="exact")

    @property
    def activations(self) -> str:
        """The format in which the matmuls read their input."""
        return "bf16" if self.matmul == "decoded" else FORMATS[self.precision].activations

    def describe(self) -> dict[str, str]:
        """The slots that are in use, for the status and for `choose_kernels(forced=)`."""
        chosen = {slot: getattr(self, slot) for slot in CHOICES}
        if self.precision == "bf16":
            del chosen["matmul"]
        if self.epilogue != "triton":
            del chosen["tiling"]
        return chosen | {"attention": self.attention, "activations": self.activations}

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.dense == "widened" and x.dtype != torch.float32:
            return matmuls.widened(x, weight, bias)
        if bias is not None and x.is_cuda:
            # With the bias inside, cuBLAS is reported to pick a kernel five times slower for a VAE shape on a GB10.
            return F.linear(x, weight).add_(bias)
        return F.linear(x, weight, bias)

    def _add_linear(self, y: Tensor, x: Tensor, weight: Tensor) -> None:
        """y += x @ weight.T, for a narrow x."""
        if self.dense == "native" and self.device != "mps":
            y.addmm_(x, weight.T)
            return
        for rows in weight_slices(weight.shape, self.device):
            y[:, rows].add_(self.linear(x, weight[rows]))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None = None) -> Tensor:
        """Attention over [rows, heads, dim]. q may have fewer rows. Only `int8` and `sol` take a `key_bias`."""
        if self.attention == "exact":
            assert key_bias is None
            return attentions.exact(self.sdpa, q, k, v)
        return attentions.lossy(self.attention, q, k, v, self.exact_rows, key_bias)

    @property
    def ops(self) -> Eager:
        return POINTWISE[self.pointwise]

    def route(self, matrix: Matrix) -> str:
        """Which matmul serves that matrix: "dense", or a candidate of the matmul slot."""
        if not isinstance(matrix, Quantised):
            return "dense"
        return "decoded" if matrix.weights_only or matrix.format != self.precision else self.matmul

    def wants(self, matrix: Matrix) -> str | None:
        """The format in which `project` can take its input ready-made. int8 is left out, since it is rotated first."""
        if not isinstance(matrix, Quantised) or self.route(matrix) == "decoded":
            return None
        return matrix.activations if matrix.activations != "int8" and matrix.takes_plain_input else None

    def folds_swiglu(self, matrix: Matrix) -> bool:
        """Whether `project` can apply SwiGLU to that matrix's input."""
        return self.route(matrix) == "kitchen" and isinstance(matrix, Int8) and matrix.input_scale is None

    def project(
        self, x: Scaled, matrix: Matrix, swiglu: bool = False, fused: bool = True, lora: LowRank | None = None
    ) -> Scaled:
        """A block's linear layer. The result has scales only if `fused` and `ops.fuses`."""
        if lora:
            return self._project_with_lora(x, matrix, fused, lora)
        if not isinstance(matrix, Quantised):
            return Scaled(self.linear(x.values, matrix.dense()))
        route = self.route(matrix)
        dtype = torch.bfloat16 if self.dense == "native" else torch.float32
        if route == "decoded":
            return Scaled(matmuls.decoded(x.values, matrix, dtype))
        if route == "kitchen" and isinstance(matrix, Int8):
            return Scaled(matrix.kitchen_matmul(matmuls.input_scaled(x.values, matrix), swiglu))
        if x.rows is None:
            x = self.ops.quantise(matmuls.rotated(x.values, matrix, dtype), matrix.activations)
        return matrix.scaled_matmul(x, defer=fused and self.ops.fuses)

    def _project_with_lora(self, x: Scaled, matrix: Matrix, fused: bool, lora: LowRank) -> Scaled:
        if self.dense == "widened" and not isinstance(matrix, Quantised):
            return Scaled(matmuls.widened(x.values, matrix.dense(), None, lora))
        # Nothing can be added to int8's sums before they are scaled, because they are integers.
        y = self.project(x, matrix, fused=fused and not isinstance(matrix, Int8))
        low = self.linear(x.values, lora.down)
        up = lora.up
        if y.rows is not None and y.columns is not None:  # the next kernel multiplies by both
            low = (low / y.rows).bfloat16()
            up = (up / y.columns[:, None]).bfloat16()
        self._add_linear(y.values, low, up)
        return y
