"""The encoder's linear layers where its file holds them quantised."""

import torch

from ..formats import Quantised
from ..kernels.matmuls import decoded


class QuantisedLinear(torch.nn.Module):
    """Stands in for a linear layer of transformers' own."""

    def __init__(self, matrix: Quantised, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.matrix = matrix
        self.bias = bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = decoded(x.flatten(0, -2), self.matrix, x.dtype)
        if self.bias is not None:
            result.add_(self.bias)
        return result.unflatten(0, x.shape[:-1])
