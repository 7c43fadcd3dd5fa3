"""The fixed steps, from noise to a latent."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers.modular_pipelines.minimax_h3_image.before_denoise import patchify_video_latents

from .blocks.fast_block import FastBlocks
from .blocks.stock_block import StockBlocks
from .conditioning import Segment
from .devices import Pacer, check_finite
from .kernels.kernel_set import KernelSet
from .layout import BlockRunner, Layout, lay_out
from .progress import Progress
from .schedule import REFERENCE_TIME, Schedule
from .vae.autoencoder import Posterior
from .vae.preview import Previewer
from .weights import Block, Branches, Stem, Tables, TransformerConfig, Weights


@dataclass(frozen=True)
class Transformer:
    config: TransformerConfig
    schedule: Schedule
    weights: Weights
    device: torch.device
    kernels: KernelSet | None  # None is the reference path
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
class _Phase:
    """What stays the same over the steps that read the same segments."""

    layout: Layout
    runner: BlockRunner
    text: torch.Tensor


class Sampler:
    """Samples pictures of one conditioning and size. What does not depend on the seed is worked out once."""

    def __init__(
        self,
        model: Transformer,
        segments: Sequence[Segment],
        references: Sequence[Posterior],
        target: tuple[int, int],
        progress: Progress,
        pictures: int = 1,
        previewer: Previewer | None = None,
    ) -> None:
        """`target` is the latent's (height, width)."""
        self.model, self.references, self.target = model, references, target
        self.progress, self.previewer = progress, previewer
        self.stem: Stem = model.weights.get("stem")
        self.tables: Tables = model.weights.get("tables")
        self._pacer = Pacer(model.device)
        self._done, self._total = 0, pictures * model.schedule.steps * model.config.num_layers
        read = [tuple(s for s in segments if s.covers(step)) for step in range(model.schedule.steps)]
        phases = {group: self._phase(group) for group in dict.fromkeys(read)}
        self._phases = [phases[group] for group in read]

    def _phase(self, segments: Sequence[Segment]) -> _Phase:
        model, config = self.model, self.model.config
        _, patch_h, patch_w = config.patch_size
        grids = [(h // patch_h * patch_h, w // patch_w * patch_w) for h, w in (r.size for r in self.references)]
        layout = lay_out(config, torch.cat([s.tags for s in segments]), grids, self.target, model.device)
        runner = model.runner_for(layout)
        linear = model.kernels.linear if model.kernels else F.linear
        text = linear(torch.cat([s.embeddings for s in segments]).to(model.device), *self.stem.context)
        with contextlib.closing(model.blocks(config.refiner_units)) as blocks:
            for _ in config.refiner_units:
                text = runner.refine(text, next(blocks))
                self._tick(0)
        return _Phase(layout, runner, F.rms_norm(text, text.shape[-1:], self.stem.refiner_norm, config.final_norm_eps))

    def _tick(self, blocks: int) -> None:
        self._pacer.mark()
        self._done += blocks
        self.progress.update("sampling", self._done, self._total)

    def __call__(self, seed: int) -> torch.Tensor:
        """The normalised latent, [1, channels, height, width] in fp32 on the CPU."""
        model, config = self.model, self.model.config
        scheduler = model.schedule.scheduler(model.device)
        rows, held = self._start(seed, scheduler.scale_noise)
        with contextlib.closing(model.blocks(config.block_units * model.schedule.steps)) as blocks:
            for step, time in enumerate(scheduler.timesteps):
                velocity = self._velocity(rows, step, blocks)
                if self.previewer:
                    guess = self._unpack(rows[held:] + scheduler.sigmas[step] * velocity)
                    self._pacer.then(functools.partial(self._show, self.previewer.colours(guess)))
                rows[held:] = scheduler.step(velocity, time, rows[held:], return_dict=False)[0]
                self._tick(0)
        self._pacer.finish()
        return check_finite(self._unpack(rows[held:]).cpu(), "transformer")

    def _show(self, colours: torch.Tensor) -> None:
        self.progress.preview(Previewer.picture(colours))

    def _start(self, seed: int, add_noise: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, int]:
        """The image rows, and how many of them are references. The draws come in stock's order."""
        config, device = self.model.config, self.model.device
        _, patch_h, patch_w = config.patch_size
        generator = torch.Generator("cpu").manual_seed(seed)

        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32).to(device)

        latents = [reference.sample(generator, device) for reference in self.references]
        latents = [z[..., : z.shape[2] // patch_h * patch_h, : z.shape[3] // patch_w * patch_w] for z in latents]
        target = noise(1, config.in_channels, *self.target)
        latents = [add_noise(z, torch.tensor(REFERENCE_TIME), noise(*z.shape)) for z in latents]
        rows = [patchify_video_latents(z[:, :, None], config.patch_size) for z in (*latents, target)]
        return torch.cat(rows), sum(map(len, rows[:-1]))

    def _velocity(self, rows: torch.Tensor, step: int, blocks: Iterator[Block]) -> torch.Tensor:
        config, phase = self.model.config, self._phases[step]
        uses = slice(1, 3) if self.references else slice(0, 1)
        x = torch.cat([phase.text, F.linear(rows, *self.stem.proj_in).bfloat16()])
        for layer, table in enumerate(self.tables.blocks, 1):
            x = phase.runner(x, next(blocks), table[step, uses].flatten(0, 1), layer == config.num_layers)
            self._tick(1)
        # Stock runs the head over every row, and its rounding depends on how many there are.
        first = phase.layout.target_start if self.model.kernels else 0
        shift, scale = self.tables.final[step, uses.start]
        x = F.rms_norm(x[first:], x.shape[-1:], self.stem.norm_out, config.final_norm_eps).mul_(1.0 + scale).add_(shift)
        return F.linear(x.float(), *self.stem.heads[step])[phase.layout.target_start - first :]

    def _unpack(self, rows: torch.Tensor) -> torch.Tensor:
        (height, width), (_, patch_h, patch_w) = self.target, self.model.config.patch_size
        patches = rows.view(height // patch_h, width // patch_w, -1, patch_h, patch_w)
        return patches.permute(2, 0, 3, 1, 4).reshape(1, -1, height, width)
