"""`kernels=reference`: diffusers' own blocks, run on our weights."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_minimax_h3_image import (
    MiniMaxH3ImageTokenRefinerBlock,
    MiniMaxH3ImageTransformerBlock,
)

from ..adapters import Base, cast_linear
from ..layout import Layout
from ..modules import Call
from ..weights import Block, Matrix, TransformerConfig


def _add_branches(y: torch.Tensor, x: torch.Tensor, block: Block, part: str) -> torch.Tensor:
    base = Base(y, functools.partial(block.weight, part))
    for branch in block.branches.get(part, ()):
        y = y.add(branch(x, cast_linear, base), alpha=branch.scale)
    return y


class StockBlocks:
    def __init__(self, config: TransformerConfig, layout: Layout) -> None:
        self.config, self.layout = config, layout

    def refine(self, x: torch.Tensor, block: Block) -> torch.Tensor:
        return self._module(MiniMaxH3ImageTokenRefinerBlock, block)(x[None])[0]

    def __call__(self, x: torch.Tensor, block: Block, modulation: torch.Tensor, last: bool) -> torch.Tensor:
        module = self._module(MiniMaxH3ImageTransformerBlock, block, time_embed_dim=1)
        module.adaln_proj = Call(lambda _: modulation.unbind(1))
        return module(x[None], None, self.layout.kinds, (self.layout.cos, self.layout.sin))[0]

    def _module(self, kind: type, block: Block, **extra: int) -> torch.nn.Module:
        c = self.config
        sizes = ("hidden_size", "num_attention_heads", "attention_head_dim", "ffn_dim", "norm_eps", "qk_norm_eps")
        with torch.device("meta"):
            module = kind(**{name: getattr(c, name) for name in sizes}, **extra)
        attention = module.attn
        for owner, name in ((module, "norm1"), (module, "norm2"), (attention, "norm_q"), (attention, "norm_k")):
            getattr(owner, name).weight = torch.nn.Parameter(getattr(block, name), requires_grad=False)
        # Whatever backend another node pack chose for diffusers, the reference is torch's own attention.
        attention.set_attention_backend("native")

        def linear(matrix: Matrix, part: str, rows: slice = slice(None)) -> Callable[[torch.Tensor], torch.Tensor]:
            return lambda x: _add_branches(F.linear(x, matrix.dense()[rows]), x, block, part)

        def up(x: torch.Tensor) -> torch.Tensor:
            y = F.linear(x, block.up.dense())
            if not block.gate_first and not {"value", "gate"} & block.branches.keys():
                return y
            value, gate = y.chunk(2, dim=-1)[:: -1 if block.gate_first else 1]
            halves = {"value": value, "gate": gate}
            return torch.cat([_add_branches(h, x, block, part) for part, h in halves.items()], dim=-1)

        for i, part in enumerate("qkv"):
            setattr(
                attention, f"to_{part}", Call(linear(block.qkv, part, slice(i * c.inner_dim, (i + 1) * c.inner_dim)))
            )
        attention.to_out[0] = Call(linear(block.out, "out"))
        module.ff.net[0].proj = Call(up)
        module.ff.net[2] = Call(linear(block.down, "down"))
        return module.eval()
