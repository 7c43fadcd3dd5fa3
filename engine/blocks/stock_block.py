"""`kernels=reference`: diffusers' own blocks, run on our weights."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_minimax_h3_image import (
    MiniMaxH3ImageAttention,
    MiniMaxH3ImageTokenRefinerBlock,
    MiniMaxH3ImageTransformerBlock,
    _apply_rotary_emb,
)

from ..adapters import Base, cast_linear
from ..emphasis import Emphasis
from ..kernels import weighted_attention
from ..kernels.kernel_set import KernelSet
from ..kernels.weighted_attention import Attend
from ..layout import Layout
from ..modules import Call
from ..weights import Block, Matrix, TransformerConfig

Tensor = torch.Tensor
# Whatever backend another node pack chose for diffusers, the reference is torch's own attention.
BACKEND = "native"
SETTINGS = ("hidden_size", "num_attention_heads", "attention_head_dim", "ffn_dim", "norm_eps", "qk_norm_eps")


class StockBlocks:
    """A `BlockRunner` that builds diffusers' module around each block's weights."""

    def __init__(self, config: TransformerConfig, layout: Layout) -> None:
        self.config = config
        self.layout = layout

    def refine(self, x: Tensor, block: Block) -> Tensor:
        module = self._module(MiniMaxH3ImageTokenRefinerBlock, block)
        return module(x[None])[0]

    def __call__(self, x: Tensor, block: Block, modulation: Tensor, last: bool, attend: Attend | None = None) -> Tensor:
        """`attend` replaces this block's attention, and is given every row."""
        module = self._module(MiniMaxH3ImageTransformerBlock, block, time_embed_dim=1)
        module.adaln_proj = Call(lambda _: modulation.unbind(1))
        emphasis = self.layout.emphasis
        if attend is not None:
            weighted = functools.partial(weighted_attention.attend, KernelSet(), emphasis, replacement=attend)
            _replace_attention(module.attn, weighted)
        elif emphasis is not None:
            _replace_attention(module.attn, functools.partial(_masked_attention, emphasis))
        return module(x[None], None, self.layout.kinds, (self.layout.cos, self.layout.sin))[0]

    def own_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The attention that `attend` replaces. Prompt weights are applied around either."""
        return dispatch_attention_fn(q[None], k[None], v[None], backend=BACKEND)[0]

    def _module(self, kind: type, block: Block, **extra: int) -> torch.nn.Module:
        settings = {name: getattr(self.config, name) for name in SETTINGS}
        with torch.device("meta"):
            module = kind(**settings, **extra)
        attention = module.attn
        attention.set_attention_backend(BACKEND)
        for owner, name in ((module, "norm1"), (module, "norm2"), (attention, "norm_q"), (attention, "norm_k")):
            getattr(owner, name).weight = torch.nn.Parameter(getattr(block, name), requires_grad=False)

        inner = self.config.inner_dim
        attention.to_q = Call(_linear(block, block.qkv, "q", slice(0, inner)))
        attention.to_k = Call(_linear(block, block.qkv, "k", slice(inner, 2 * inner)))
        attention.to_v = Call(_linear(block, block.qkv, "v", slice(2 * inner, 3 * inner)))
        attention.to_out[0] = Call(_linear(block, block.out, "out"))
        module.ff.net[0].proj = Call(functools.partial(_value_and_gate, block))
        module.ff.net[2] = Call(_linear(block, block.down, "down"))
        return module.eval()


def _replace_attention(layer: MiniMaxH3ImageAttention, attend: Attend) -> None:
    """Gives the layer a processor like diffusers' own, with `attend` in place of the attention itself."""

    def process(layer: MiniMaxH3ImageAttention, x: Tensor, rotary: tuple[Tensor, Tensor], mask: None) -> Tensor:
        heads = (layer.heads, layer.head_dim)
        q = _apply_rotary_emb(layer.norm_q(layer.to_q(x).unflatten(-1, heads)), *rotary)
        k = _apply_rotary_emb(layer.norm_k(layer.to_k(x).unflatten(-1, heads)), *rotary)
        v = layer.to_v(x).unflatten(-1, heads)
        attended = attend(q[0], k[0], v[0]).to(x.dtype)
        return layer.to_out[0](attended.flatten(1)[None])

    layer.set_processor(process)


def _masked_attention(emphasis: Emphasis, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Prompt weights in the plainest way, with a mask on diffusers' own attention."""
    weighted_attention.scale_values(emphasis, v)
    mask = weighted_attention.key_bias(emphasis, len(k)).to(q.dtype).view(1, 1, 1, -1)
    return dispatch_attention_fn(q[None], k[None], v[None], attn_mask=mask, backend=BACKEND)[0]


def _add_branches(y: Tensor, x: Tensor, block: Block, part: str) -> Tensor:
    """`y`, which that part made of `x`, with what its adapters add."""
    base = Base(y, functools.partial(block.weight, part))
    for branch in block.branches.get(part, ()):
        y = y.add(branch(x, cast_linear, base), alpha=branch.scale)
    return y


def _linear(block: Block, matrix: Matrix, part: str, rows: slice = slice(None)) -> Callable[[Tensor], Tensor]:
    """The linear layer of the part that those rows of `matrix` hold."""

    def linear(x: Tensor) -> Tensor:
        return _add_branches(F.linear(x, matrix.dense()[rows]), x, block, part)

    return linear


def _value_and_gate(block: Block, x: Tensor) -> Tensor:
    """The feed-forward's first layer, with its halves in diffusers' order."""
    y = F.linear(x, block.up.dense())
    adapted = "value" in block.branches or "gate" in block.branches
    if not block.gate_first and not adapted:
        return y
    value, gate = y.chunk(2, dim=-1)
    if block.gate_first:
        value, gate = gate, value
    value = _add_branches(value, x, block, "value")
    gate = _add_branches(gate, x, block, "gate")
    return torch.cat([value, gate], dim=-1)
