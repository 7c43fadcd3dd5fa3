"""The transformer as a function of a latent and its noise level."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers.modular_pipelines.minimax_h3_image.before_denoise import patchify_video_latents

from ..adapters import Branches
from ..blocks.fast_block import FastBlocks
from ..blocks.stock_block import StockBlocks
from ..conditioning import Segment
from ..kernels.kernel_set import KernelSet
from ..layout import BlockRunner, Layout, lay_out
from ..size import Size
from ..weights import Block, Stem, Tables, TransformerConfig, Weights
from .schedule import Schedule

Tensor = torch.Tensor


@dataclass(frozen=True)
class Transformer:
    config: TransformerConfig
    weights: Weights
    tables: Tables
    device: torch.device
    kernels: KernelSet | None  # None runs diffusers' own blocks
    adapt: Callable[[str, Block], Branches] = lambda name, block: {}  # the adapters' branches for that unit
    runner: Callable[..., BlockRunner] | None = None  # in place of the usual one; it gets `kernels` and `layout`

    def kernels_at(self, layout: Layout, progress: float) -> KernelSet | None:
        """For a step that far through the schedule."""
        return self.kernels and self.kernels.at(layout.rows, layout.target_start, progress)

    def runner_for(self, layout: Layout, kernels: KernelSet | None) -> BlockRunner:
        if self.runner:
            return self.runner(kernels=kernels, layout=layout)
        return FastBlocks(self.config, layout, kernels) if kernels else StockBlocks(self.config, layout)

    def _adapted(self, name: str, block: Block) -> Block:
        return dataclasses.replace(block, branches=self.adapt(name, block))

    def blocks(self, names: Sequence[str]) -> Generator[Block, None, None]:
        with contextlib.closing(self.weights.stream(names)) as units:
            for name in names:
                # No local holds a block, so a streamed one is freed as soon as it has run.
                yield self._adapted(name, next(units))


@dataclass(frozen=True)
class _Sequence:
    """What stays the same over the steps that read the same text segments."""

    layout: Layout
    text: Tensor
    runners: Callable[[KernelSet | None], BlockRunner]


class Denoiser:
    """For one conditioning and schedule. Close it after use, which stops the reading of streamed blocks."""

    def __init__(
        self,
        model: Transformer,
        schedule: Schedule,
        segments: Sequence[Segment],
        references: Sequence[Size],
        canvases: Sequence[Size],
        pictures: int,
        tick: Callable[[int], None],
    ) -> None:
        """All that the seed does not change is worked out here, so that no step waits. `tick` counts the blocks."""
        self.model, self._schedule, self._tick = model, schedule, tick
        self._stem: Stem = model.weights.get("stem")
        self._read = [tuple(s for s in segments if s.covers(interval)) for interval in range(schedule.grid.steps)]
        first, last = (schedule.grid.interval(sigma) for sigma in (schedule.sigmas[0], schedule.sigmas[-1]))
        self._sequences: dict[tuple[object, Size], _Sequence] = {}
        for group in dict.fromkeys(self._read[first : last + 1]):
            tags, text = torch.cat([segment.tags for segment in group]), None
            for canvas in canvases:
                layout = lay_out(model.config, tags, references, canvas, model.device)
                runners = functools.cache(functools.partial(model.runner_for, layout))
                text = self._refined(group, runners(model.kernels_at(layout, 0))) if text is None else text
                self._sequences[group, canvas] = _Sequence(layout, text, runners)
        self._calls = pictures * len(schedule.steps)
        self._blocks: Generator[Block, None, None] | None = None

    def _refined(self, segments: Sequence[Segment], runner: BlockRunner) -> Tensor:
        model, config = self.model, self.model.config
        linear = model.kernels.linear if model.kernels else F.linear
        text = linear(torch.cat([s.embeddings for s in segments]).to(model.device), *self._stem.context)
        with contextlib.closing(model.blocks(config.refiner_units)) as blocks:
            for _ in config.refiner_units:
                text = runner.refine(text, next(blocks))
                self._tick(0)
        return F.rms_norm(text, text.shape[-1:], self._stem.refiner_norm, config.final_norm_eps)

    def _head(self, sigma: float, next_sigma: float) -> Sequence[Tensor]:
        weights, heads = self._schedule.heads(sigma, next_sigma), self._stem.heads
        if len(weights) == 1:
            return heads[min(weights)]
        return [torch.stack([heads[i][leaf] * weight for i, weight in weights.items()]).sum(0) for leaf in range(2)]

    def _endless_blocks(self) -> Generator[Block, None, None]:
        while True:
            yield from self.model.blocks(self.model.config.block_units * self._calls)

    def close(self) -> None:
        if self._blocks:
            self._blocks.close()
        self._blocks = None

    def __call__(self, x: Tensor, sigma: float, next_sigma: float, references: Sequence[Tensor] = ()) -> Tensor:
        """The velocity towards the picture, which is x + sigma * velocity. Latents are fp32 [1, channels, h, w]."""
        model, config, stem = self.model, self.model.config, self._stem
        grid, edit, (height, width) = self._schedule.grid, bool(references), x.shape[2:]
        sequence = self._sequences[self._read[grid.interval(sigma)], Size.of(x)]
        head, steps = self._head(sigma, next_sigma), self._schedule.steps
        runner = sequence.runners(
            model.kernels_at(sequence.layout, sum(start > sigma for start, _ in steps) / len(steps))
        )
        exact = sigma in grid.sigmas[:-1]
        modulations, (shift, scale) = (
            model.tables.at(grid.interval(sigma), edit) if exact else model.tables.between(1 - sigma, edit)
        )
        rows = torch.cat([patchify_video_latents(z[:, :, None], config.patch_size) for z in (*references, x)])
        state = torch.cat([sequence.text, F.linear(rows, *stem.proj_in).bfloat16()])
        blocks = self._blocks = self._blocks or self._endless_blocks()
        for layer, modulation in enumerate(modulations, 1):
            state = runner(state, next(blocks), modulation, layer == config.num_layers)
            self._tick(1)
        # Stock runs the head over every row, and its rounding depends on how many there are.
        first = sequence.layout.target_start if model.kernels else 0
        state = F.rms_norm(state[first:], state.shape[-1:], stem.norm_out, config.final_norm_eps)
        rows = F.linear(state.mul_(1.0 + scale).add_(shift).float(), *head)[sequence.layout.target_start - first :]

        _, patch_h, patch_w = config.patch_size
        patches = rows.view(height // patch_h, width // patch_w, -1, patch_h, patch_w)
        return patches.permute(2, 0, 3, 1, 4).reshape(x.shape)
