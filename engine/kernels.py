"""Which implementation each heavy operation uses."""

from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F

ATTENTIONS = ("exact", "int8", "sage")


@dataclass(frozen=True)
class Kernels:
    dense: str = "native"

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.dense == "native":
            return F.linear(x, weight, bias)
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)

    def describe(self) -> dict[str, str]:
        return asdict(self)
