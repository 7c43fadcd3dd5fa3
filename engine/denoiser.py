"""The transformer as a function of a latent and its noise level."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers.modular_pipelines.minimax_h3_image.before_denoise import patchify_video_latents

from .blocks.fast_block import FastBlocks
from .blocks.stock_block import StockBlocks
from .conditioning import Segment
from .kernels.kernel_set import KernelSet
from .layout import BlockRunner, Layout, lay_out
from .schedule import Grid
from .weights import Block, Branches, Stem, Tables, TransformerConfig, Weights

Tensor = torch.Tensor


@dataclass(frozen=True)
class Transformer:
    config: TransformerConfig
    grid: Grid
    weights: Weights
    tables: Tables
    device: torch.device
    kernels: KernelSet | None  # None runs diffusers' own blocks
    branches: Mapping[str, Branches] = dataclasses.field(default_factory=dict)
    runner: Callable[[Layout], BlockRunner] | None = None  # in place of the usual one

    def runner_for(self, layout: Layout) -> BlockRunner:
        if self.runner:
            return self.runner(layout)
        return FastBlocks(self.config, layout, self.kernels) if self.kernels else StockBlocks(self.config, layout)

    def blocks(self, names: Sequence[str]) -> Generator[Block, None, None]:
        with contextlib.closing(self.weights.stream(names)) as units:
            for name in names:
                # No local holds a block, so a streamed one is freed as soon as it has run.
                yield dataclasses.replace(next(units), branches=self.branches.get(name, {}))


@dataclass(frozen=True)
class _Sequence:
    """What stays the same over the steps that read the same text segments."""

    layout: Layout
    runner: BlockRunner
    text: Tensor


class Denoiser:
    """For one conditioning and canvas. Close it after use, which stops the reading of streamed blocks."""

    def __init__(
        self,
        model: Transformer,
        segments: Sequence[Segment],
        references: Sequence[tuple[int, int]],
        canvas: tuple[int, int],
        calls: int,
        tick: Callable[[int], None],
    ) -> None:
        """Sizes are latent (height, width). Blocks are read ahead for `calls` calls, and `tick` counts them."""
        self.model, self.canvas, self._calls, self._tick = model, canvas, calls, tick
        self._stem: Stem = model.weights.get("stem")
        read = [tuple(s for s in segments if s.covers(step)) for step in range(model.grid.steps)]
        sequences = {group: self._sequence(group, references) for group in dict.fromkeys(read)}
        self._sequences = [sequences[group] for group in read]
        self._blocks = self._endless_blocks()

    def _sequence(self, segments: Sequence[Segment], references: Sequence[tuple[int, int]]) -> _Sequence:
        model, config = self.model, self.model.config
        layout = lay_out(config, torch.cat([s.tags for s in segments]), references, self.canvas, model.device)
        runner, linear = model.runner_for(layout), model.kernels.linear if model.kernels else F.linear
        text = linear(torch.cat([s.embeddings for s in segments]).to(model.device), *self._stem.context)
        with contextlib.closing(model.blocks(config.refiner_units)) as blocks:
            for _ in config.refiner_units:
                text = runner.refine(text, next(blocks))
                self._tick(0)
        text = F.rms_norm(text, text.shape[-1:], self._stem.refiner_norm, config.final_norm_eps)
        return _Sequence(layout, runner, text)

    def _endless_blocks(self) -> Generator[Block, None, None]:
        while True:
            yield from self.model.blocks(self.model.config.block_units * self._calls)

    def close(self) -> None:
        self._blocks.close()

    def __call__(self, x: Tensor, sigma: float, next_sigma: float, references: Sequence[Tensor] = ()) -> Tensor:
        """The velocity towards the picture, which is x + sigma * velocity. Latents are fp32 [1, channels, h, w]."""
        model, config, stem = self.model, self.model.config, self._stem
        step = model.grid.sigmas.index(sigma)
        sequence, head = self._sequences[step], stem.heads[step]
        modulations, (shift, scale) = model.tables.at(step, bool(references))

        rows = torch.cat([patchify_video_latents(z[:, :, None], config.patch_size) for z in (*references, x)])
        state = torch.cat([sequence.text, F.linear(rows, *stem.proj_in).bfloat16()])
        for layer, modulation in enumerate(modulations, 1):
            state = sequence.runner(state, next(self._blocks), modulation, layer == config.num_layers)
            self._tick(1)
        # Stock runs the head over every row, and its rounding depends on how many there are.
        first = sequence.layout.target_start if model.kernels else 0
        state = F.rms_norm(state[first:], state.shape[-1:], stem.norm_out, config.final_norm_eps)
        rows = F.linear(state.mul_(1.0 + scale).add_(shift).float(), *head)[sequence.layout.target_start - first :]

        (height, width), (_, patch_h, patch_w) = self.canvas, config.patch_size
        patches = rows.view(height // patch_h, width // patch_w, -1, patch_h, patch_w)
        return patches.permute(2, 0, 3, 1, 4).reshape(x.shape)
