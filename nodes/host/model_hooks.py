"""Attention overrides and block replacements, called as ComfyUI's own H3 model calls them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import torch
from comfy.ldm.modules.attention import attention_pytorch, wrap_attn

from ...engine.kernels.weighted_attention import Attend
from ...engine.layout import BlockRunner, Layout
from ...engine.weights import Block
from .model_layers import Options

Tensor = torch.Tensor
OVERRIDE = "optimized_attention_override"


def block_replacements(options: Options) -> Mapping[tuple[str, int], Any]:
    return options.get("patches_replace", {}).get("dit", {})


def unread_patches(options: Options) -> set[str]:
    """The patches for layers of other models, such as a UNet's. ComfyUI's H3 model does not read them either."""
    names = {name for name, patches in options.get("patches", {}).items() if patches}
    names |= {name for name, patches in options.get("patches_replace", {}).items() if patches and name != "dit"}
    return names | (options.keys() & {"rope_options"})


class ReplacementError(Exception):
    """A block replacement has asked for what the pack's blocks cannot do."""

    def __init__(self, what: str, replacement: object) -> None:
        super().__init__(what)
        self.replacement = replacement


@dataclass
class Pass:
    """One picture's way through the blocks."""

    options: Options = field(default_factory=dict)
    time_embedding: Tensor = field(default_factory=lambda: torch.empty(0))
    next_block: int = 0


@dataclass(frozen=True)
class PackedLayout:
    """The part of ComfyUI's class of that name which attention patches read."""

    seq_len: int
    segments: list[tuple[int, int, str]]

    @classmethod
    def of(cls, layout: Layout) -> "PackedLayout":
        spans = [
            (0, layout.text_rows, "text"),
            (layout.text_rows, layout.target_start, "ref_img"),
            (layout.target_start, layout.rows, "video"),
        ]
        return cls(layout.rows, [(start, stop, kind) for start, stop, kind in spans if start < stop])


class HookableRunner(Protocol):
    """A `BlockRunner` that takes another attention for a call, as both of the pack's own do."""

    def refine(self, x: Tensor, block: Block) -> Tensor: ...

    def own_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...

    def __call__(
        self, x: Tensor, block: Block, modulation: Tensor, last: bool, attend: Attend | None = None
    ) -> Tensor: ...


class HookedBlocks:
    """Runs blocks through another runner, under the hooks of the current pass. With none, it only passes them on."""

    def __init__(self, runner: BlockRunner, layout: Layout, current: Pass) -> None:
        self._runner = cast(HookableRunner, runner)
        self._layout = layout
        self._packed = PackedLayout.of(layout)
        self._pass = current

    def refine(self, x: Tensor, block: Block) -> Tensor:
        return self._runner.refine(x, block)  # ComfyUI refines the text before any hook is in place

    def __call__(self, x: Tensor, block: Block, modulation: Tensor, last: bool) -> Tensor:
        options = self._pass.options
        index = self._pass.next_block
        self._pass.next_block += 1
        options["block_index"] = index
        options["minimax_h3_layout"] = self._packed
        replacement = block_replacements(options).get(("double_block", index))
        if replacement is None:
            return self._run(x, block, modulation, last, options)
        fixed = {
            "t_emb": self._pass.time_embedding,
            "mod_segments": list(self._layout.runs),
            "rope_freqs": self._rotations,
        }

        def original_block(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
            _check_unchanged(arguments, fixed, replacement)
            # A replacement may read any row of the result, so none is left out of the last block.
            state = _like(arguments["img"], x, replacement)
            return {"img": self._run(state, block, modulation, False, arguments["transformer_options"])}

        arguments = {"img": x, **fixed, "layout": self._packed, "transformer_options": options}
        return _like(replacement(arguments, {"original_block": original_block})["img"], x, replacement)

    def _run(self, x: Tensor, block: Block, modulation: Tensor, last: bool, options: Options) -> Tensor:
        if options.get(OVERRIDE) is None:
            return self._runner(x, block, modulation, last)
        return self._runner(x, block, modulation, last, attend=functools.partial(self._overridden, options))

    def _overridden(self, options: Options, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each is [rows, heads, dim]. ComfyUI's wrapper hands them to the override, with ours as the usual function."""
        batched = [part.transpose(0, 1)[None] for part in (q, k, v)]
        attention = wrap_attn(self._usual_attention)
        result = attention(*batched, q.shape[1], mask=None, skip_reshape=True, transformer_options=options)
        return result.reshape(len(q), q.shape[1], -1)

    def _usual_attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, *more: Any, **options: Any) -> Tensor:
        """The runner's own where the call is a plain one, and otherwise torch's, which takes masks and the like."""
        changed = more or any(options.get(name) is not None for name in ("mask", "scale", "enable_gqa"))
        if changed or not options.get("skip_reshape") or len(q) != 1 or not q.shape == k.shape == v.shape:
            return attention_pytorch(q, k, v, heads, *more, **options)
        result = self._runner.own_attention(*(part[0].transpose(0, 1) for part in (q, k, v)))
        return result.transpose(0, 1)[None] if options.get("skip_output_reshape") else result.flatten(1)[None]

    @functools.cached_property
    def _rotations(self) -> Tensor:
        """The rotary tables as ComfyUI's matrices, [1, rows, 1, pairs, 2, 2]."""
        pairs = self._layout.cos.shape[1] // 2
        cos = self._layout.cos[:, :pairs]
        sin = self._layout.sin[:, :pairs]
        return torch.stack([cos, -sin, sin, cos], dim=-1).view(1, -1, 1, pairs, 2, 2).bfloat16()


def _like(state: Tensor, x: Tensor, replacement: object) -> Tensor:
    if state.shape != x.shape:
        raise ReplacementError("drops or adds rows of the sequence", replacement)
    return state.to(x).contiguous()


def _check_unchanged(arguments: Mapping[str, Any], fixed: Mapping[str, Any], replacement: object) -> None:
    if arguments.get("attention") is not None:
        raise ReplacementError("runs the attention's own layers", replacement)
    for name, value in fixed.items():
        given = arguments[name]
        if given is value:
            continue
        same = torch.equal(given, value) if isinstance(value, Tensor) else list(given) == value
        if not same:
            raise ReplacementError(f"changes the block's {name}", replacement)
