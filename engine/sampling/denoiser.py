"""The transformer as a function of a latent and its noise level."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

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
from .nvfp4_steps import Nvfp4Steps
from .schedule import Schedule

Tensor = torch.Tensor


class RunnerFactory(Protocol):
    def __call__(self, *, kernels: KernelSet | None, layout: Layout) -> BlockRunner: ...


@dataclass(frozen=True)
class Transformer:
    """A transformer's weights, on a device and with the kernels that run them."""

    config: TransformerConfig
    weights: Weights
    tables: Tables
    device: torch.device
    kernels: KernelSet | None  # None runs diffusers' own blocks
    adapt: Callable[[str, Block], Branches] = lambda name, block: {}  # the adapters' branches for that unit
    runner: RunnerFactory | None = None  # in place of the usual one
    nvfp4_steps: Nvfp4Steps | None = None

    def kernels_at(self, layout: Layout, progress: float) -> KernelSet | None:
        """For a step that far through the schedule."""
        if self.kernels is None:
            return None
        return self.kernels.at(layout.rows, layout.target_start, progress)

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
    """What stays the same over the steps that read the same text segments on the same canvas."""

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
        """All that the seed does not change is worked out here, so that no step waits.

        `references` and `canvases` are the sizes of the latents that it will be given. Blocks are read ahead for
        `pictures` runs of the schedule, and `tick` counts them.
        """
        self.model = model
        self._schedule = schedule
        self._tick = tick
        self._stem: Stem = model.weights.get("stem")
        self._calls = pictures * len(schedule.steps)
        self._blocks: Generator[Block, None, None] | None = None
        grid = schedule.grid
        self._segments_by_interval = [
            tuple(segment for segment in segments if segment.covers(interval)) for interval in range(grid.steps)
        ]
        first = grid.interval(schedule.sigmas[0])
        last = grid.interval(schedule.sigmas[-1])
        self._sequences: dict[tuple[tuple[Segment, ...], Size], _Sequence] = {}
        for group in dict.fromkeys(self._segments_by_interval[first : last + 1]):
            self._prepare(group, references, canvases)

    def _prepare(self, segments: tuple[Segment, ...], references: Sequence[Size], canvases: Sequence[Size]) -> None:
        """Lays out those segments beside each canvas. Their text is refined once."""
        model = self.model
        tags = torch.cat([segment.tags for segment in segments])
        weights = torch.cat([segment.token_weights for segment in segments])
        text = None
        for canvas in canvases:
            layout = lay_out(model.config, tags, references, self._padded(canvas), model.device, weights)
            runners = functools.cache(functools.partial(model.runner_for, layout))
            if text is None:
                text = self._refined(segments, runners(model.kernels_at(layout, 0)))
            self._sequences[segments, canvas] = _Sequence(layout, text, runners)

    def _padded(self, size: Size) -> Size:
        """The next size that is made of whole patches. ComfyUI's latents may have an odd side."""
        _, high, wide = self.model.config.patch_size
        return Size(size.width + -size.width % wide, size.height + -size.height % high)

    def _refined(self, segments: Sequence[Segment], runner: BlockRunner) -> Tensor:
        model, config = self.model, self.model.config
        weight, bias = self._stem.context
        # With a LoRA merged into it, the weight is in fp32.
        linear = model.kernels.linear if model.kernels and weight.dtype == torch.bfloat16 else F.linear
        embeddings = torch.cat([segment.embeddings for segment in segments]).to(model.device)
        text = linear(embeddings.to(weight.dtype), weight, bias).bfloat16()
        with contextlib.closing(model.blocks(config.refiner_units)) as blocks:
            for _ in config.refiner_units:
                text = runner.refine(text, next(blocks))
                self._tick(0)
        return F.rms_norm(text, text.shape[-1:], self._stem.refiner_norm, config.final_norm_eps)

    def _endless_blocks(self) -> Generator[Block, None, None]:
        """ComfyUI's samplers may call more often than there are steps."""
        while True:
            yield from self.model.blocks(self.model.config.block_units * self._calls)

    def _blocks_at(self, sigma: float) -> Iterator[Block]:
        """The blocks for a step from that sigma, in its precision."""
        if self._blocks is None:
            self._blocks = self._endless_blocks()
        nvfp4_steps = self.model.nvfp4_steps
        if nvfp4_steps and nvfp4_steps.include(self._schedule, sigma):
            return nvfp4_steps.added_to(self._blocks, self.model.config.block_units)
        return self._blocks

    def close(self) -> None:
        if self._blocks:
            self._blocks.close()
        self._blocks = None

    def __call__(self, x: Tensor, sigma: float, next_sigma: float, references: Sequence[Tensor] = ()) -> Tensor:
        """The velocity towards the picture, which is x + sigma * velocity. Latents are fp32 [1, channels, h, w]."""
        size = Size.of(x)
        segments = self._segments_by_interval[self._schedule.grid.interval(sigma)]
        sequence = self._sequences[segments, size]
        padded = self._padded(size)
        if padded != size:
            x = F.pad(x, (0, padded.width - size.width, 0, padded.height - size.height), "replicate")
        modulations, final = self._modulations(sigma, edit=bool(references))
        state = self._through_blocks(self._embedded(sequence.text, [*references, x]), sequence, modulations, sigma)
        rows = self._output(state, sequence.layout, final, self._head(sigma, next_sigma))
        return self._unpatched(rows, padded)[..., : size.height, : size.width]

    def _modulations(self, sigma: float, edit: bool) -> tuple[Tensor, Tensor]:
        """Each block's, and the last norm's."""
        grid, tables = self._schedule.grid, self.model.tables
        if sigma in grid.sigmas[:-1]:
            return tables.at(grid.interval(sigma), edit)
        return tables.between(1 - sigma, edit)

    def _embedded(self, text: Tensor, latents: Sequence[Tensor]) -> Tensor:
        patch = self.model.config.patch_size
        rows = torch.cat([patchify_video_latents(latent[:, :, None], patch) for latent in latents])
        return torch.cat([text, F.linear(rows, *self._stem.proj_in).bfloat16()])

    def _through_blocks(self, state: Tensor, sequence: _Sequence, modulations: Tensor, sigma: float) -> Tensor:
        kernels = self.model.kernels_at(sequence.layout, self._schedule.progress(sigma))
        runner = sequence.runners(kernels)
        blocks = self._blocks_at(sigma)
        for layer, modulation in enumerate(modulations, 1):
            state = runner(state, next(blocks), modulation, layer == len(modulations))
            self._tick(1)
        return state

    def _head(self, sigma: float, next_sigma: float) -> tuple[Tensor, Tensor]:
        """The weight and bias of the output layer for that step."""
        shares = self._schedule.heads(sigma, next_sigma)
        heads = self._stem.heads
        if len(shares) == 1:
            return heads[min(shares)]
        weight = torch.stack([heads[index][0] * share for index, share in shares.items()]).sum(0)
        bias = torch.stack([heads[index][1] * share for index, share in shares.items()]).sum(0)
        return weight, bias

    def _output(self, state: Tensor, layout: Layout, modulation: Tensor, head: tuple[Tensor, Tensor]) -> Tensor:
        """The velocity of the generated picture's rows."""
        # diffusers runs the head over every row, and its rounding depends on how many there are.
        first = layout.target_start if self.model.kernels else 0
        shift, scale = modulation
        state = F.rms_norm(state[first:], state.shape[-1:], self._stem.norm_out, self.model.config.final_norm_eps)
        rows = F.linear(state.mul_(1.0 + scale).add_(shift).float(), *head)
        return rows[layout.target_start - first :]

    def _unpatched(self, rows: Tensor, size: Size) -> Tensor:
        _, high, wide = self.model.config.patch_size
        patches = rows.view(size.height // high, size.width // wide, -1, high, wide)
        return patches.permute(2, 0, 3, 1, 4).reshape(1, -1, *size.shape)
