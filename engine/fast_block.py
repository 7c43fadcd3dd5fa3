"""`kernels=fast`: the block, in place."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from .kernels import Kernels
from .layout import Layout
from .weights import Block, Matrix, TransformerConfig

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def working_bytes(config: TransformerConfig, rows: int, kernels: Kernels) -> int:
    c = config
    return rows * (12 * c.hidden_size + 20 * c.inner_dim + 12 * c.ffn_dim) + 12 * c.hidden_size * c.ffn_dim


class FastBlocks:
    def __init__(self, config: TransformerConfig, layout: Layout, kernels: Kernels, attend: Attend | None = None) -> None:
        self.config, self.layout, self.kernels, self.attend = config, layout, kernels, attend or kernels.attend

    def refine(self, x: torch.Tensor, block: Block) -> torch.Tensor:
        return self._run(x, block, None)

    def __call__(self, x: torch.Tensor, block: Block, modulation: torch.Tensor, last: bool) -> torch.Tensor:
        return self._run(x, block, modulation)

    def _run(self, x: torch.Tensor, block: Block, modulation: torch.Tensor | None) -> torch.Tensor:
        c, linear = self.config, self.kernels.linear

        def project(h: torch.Tensor, matrix: Matrix, *parts: str) -> tuple[torch.Tensor, ...]:
            ys = linear(h, matrix.dense()).chunk(len(parts), dim=-1)
            for part, y in zip(parts, ys, strict=True):
                for branch in block.branches.get(part, ()):
                    y.add_(linear(linear(h, branch.down), branch.up), alpha=branch.scale)
            return ys

        def norm(weight: torch.Tensor, at: int) -> torch.Tensor:
            h = F.rms_norm(x, weight.shape, weight, c.norm_eps)
            if modulation is not None:
                for a, b, kind in self.layout.runs:
                    torch.addcmul(modulation[kind, at], h[a:b], 1 + modulation[kind, at + 1], out=h[a:b])
            return h

        def add(y: torch.Tensor, at: int) -> None:
            if modulation is None:
                x.add_(y)
                return
            for a, b, kind in self.layout.runs:
                x[a:b].addcmul_(y[a:b], modulation[kind, at])

        q, k, v = (t.unflatten(1, (-1, c.attention_head_dim)) for t in project(norm(block.norm1, 0), block.qkv, *"qkv"))
        q, k = (F.rms_norm(t, w.shape, w, c.qk_norm_eps) for t, w in ((q, block.norm_q), (k, block.norm_k)))
        if modulation is not None:
            half = self.layout.cos.shape[1] // 2
            cos, sin = self.layout.cos[:, None, :half], self.layout.sin[:, None, :half]
            for t in (q, k):
                a, b = t[..., :half], t[..., half : 2 * half]
                a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        attend = self.kernels.attend if modulation is None else self.attend
        add(project(attend(q, k, v).flatten(1), block.out, "out")[0], 2)
        order = -1 if block.gate_first else 1
        value, gate = project(norm(block.norm2, 3), block.up, *("value", "gate")[::order])[::order]
        add(project(F.silu(gate).mul_(value), block.down, "down")[0], 5)
        return x
