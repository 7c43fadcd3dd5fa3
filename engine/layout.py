"""The packed sequence [text; references; generated picture], worked out once a picture."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from diffusers.models.transformers.transformer_minimax_h3_image import MiniMaxH3ImageRotaryPosEmbed
from diffusers.modular_pipelines.minimax_h3_image.before_denoise import build_image_packed_sequence

from .conditioning import IMAGE_TAG
from .emphasis import Emphasis, emphasis_of
from .size import Size
from .weights import Block, TransformerConfig

MODALITIES = 3


@dataclass(frozen=True)
class Layout:
    cos: torch.Tensor  # [rows, rotated channels], fp32; the two halves are equal
    sin: torch.Tensor
    kinds: torch.Tensor  # [rows]: which row of a block's modulation each row takes
    runs: tuple[tuple[int, int, int], ...]  # the same as (start, stop, kind), on the host
    text_rows: int
    target_start: int  # the generated picture's first row
    emphasis: Emphasis | None = None  # the rows that have a prompt weight

    @property
    def rows(self) -> int:
        return len(self.kinds)


class BlockRunner(Protocol):
    """Runs blocks over one layout. It may change `x`, [rows, hidden] in bf16, in place."""

    def refine(self, x: torch.Tensor, block: Block) -> torch.Tensor:
        """A token refiner block over the text rows: no modulation and no rotary."""

    def __call__(self, x: torch.Tensor, block: Block, modulation: torch.Tensor, last: bool) -> torch.Tensor:
        """`modulation` is [kinds, 6, hidden]. After the `last` block, rows before `target_start` may hold anything."""


def lay_out(
    config: TransformerConfig,
    tags: torch.Tensor,
    references: Sequence[Size],
    target: Size,
    device: torch.device,
    weights: torch.Tensor | None = None,
) -> Layout:
    """`references` and `target` are in latent pixels. `weights` are the text rows' prompt weights."""
    positions, kinds, _, _, reference_rows = build_image_packed_sequence(
        tags, [size.shape for size in references], *target.shape, config.patch_size, IMAGE_TAG
    )
    target_start = len(tags) + reference_rows
    kinds[len(tags) : target_start] += MODALITIES
    runs, start = [], 0
    for kind, rows in itertools.groupby(kinds.tolist()):
        stop = start + len(list(rows))
        runs.append((start, stop, kind))
        start = stop
    rope = MiniMaxH3ImageRotaryPosEmbed(config.rope_freq_dim, config.rope_theta).to(device)
    cos, sin = rope(positions.float().to(device))
    emphasis = None if weights is None else emphasis_of(weights, device)
    return Layout(cos, sin, kinds.to(device), tuple(runs), len(tags), target_start, emphasis)
