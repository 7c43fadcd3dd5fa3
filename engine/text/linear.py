"""The encoder's linear layers where its file holds them quantised.

A prompt has few rows, so decoding the weights would cost several times the matmul. The quantised matmuls need no
decoding, but round the activations too. They are used where that costs about 1 % a layer.
"""

import torch

from ..formats import Int8, Nvfp4, Quantised
from ..formats.base import FP4_MAX, FP8, NIBBLE_BLOCK, TINY, Scaled, peak
from ..kernels import matmuls
from ..kernels.kernel_set import KernelSet

Tensor = torch.Tensor

CHUNK_ROWS = 1024  # keeps a matmul's temporaries below those of decoding


class QuantisedLinear(torch.nn.Module):
    """Stands in for a linear layer of transformers' own. Until it is given `kernels`, it decodes its weight."""

    def __init__(self, matrix: Quantised, bias: Tensor | None) -> None:
        super().__init__()
        self.matrix = matrix
        self.bias = bias
        self.kernels: KernelSet | None = None

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        if self.kernels and _has_close_matmul(self.matrix, self.kernels):
            result = rows.new_empty(len(rows), self.matrix.shape[0])
            for part, out in zip(rows.split(CHUNK_ROWS), result.split(CHUNK_ROWS), strict=True):
                out.copy_(_quantised_matmul(part, self.matrix, self.kernels))
        else:
            result = matmuls.decoded(rows, self.matrix, x.dtype)
        if self.bias is not None:
            result.add_(self.bias)
        return result.unflatten(0, x.shape[:-1])


def _has_close_matmul(matrix: Quantised, kernels: KernelSet) -> bool:
    if isinstance(matrix, Nvfp4):
        # Such files ask for unquantised activations because 4 bits are too few. Two terms give about 8.
        return kernels.precision == matrix.format and kernels.matmul != "decoded"
    # A language model has channels far above the rest, which int8 survives only when they are rotated.
    return isinstance(matrix, Int8) and matrix.group > 1 and kernels.route(matrix) != "decoded"


def _quantised_matmul(x: Tensor, matrix: Quantised, kernels: KernelSet) -> Tensor:
    if not isinstance(matrix, Nvfp4):
        return kernels.project(Scaled(x), matrix, fused=False).plain()
    # The nearest nvfp4 values and what they miss go through one matmul as separate rows, and are added up after it.
    scaled = kernels.ops.quantise(matmuls.input_scaled(x, matrix), matrix.activations)
    nearest = _nearest_nvfp4(scaled.values)
    terms = torch.cat([nearest, scaled.values - nearest])
    sums = matrix.scaled_matmul(Scaled(terms, scaled.rows), defer=True)
    coarse, fine = sums.values.chunk(2)
    return Scaled(coarse.add_(fine), scaled.rows, sums.columns).plain()


def _nearest_nvfp4(x: Tensor) -> Tensor:
    """For an x in nvfp4's range, values that quantising leaves as they are. bf16 holds them exactly."""
    blocks = x.float().unflatten(1, (-1, NIBBLE_BLOCK))
    scales = (peak(blocks, -1) / FP4_MAX).to(FP8).float().clamp_(min=TINY)
    levels = blocks.div_(scales).clamp_(-FP4_MAX, FP4_MAX)
    spacing = levels.abs().div_(2, rounding_mode="floor").clamp_(0.5, 2)  # 0.5 up to 2, then 1 up to 4, then 2
    return levels.div_(spacing).round_().mul_(spacing).mul_(scales).flatten(1).to(x.dtype)
