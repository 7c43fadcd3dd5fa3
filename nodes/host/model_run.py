"""One run of a core sampler over the pack's denoiser."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import comfy.model_management
import torch
import torch.nn.functional as F

from ...engine.conditioning import EncoderIdentity, Segment
from ...engine.devices import Ticker, check_finite
from ...engine.sampling import solvers
from ...engine.sampling.denoiser import Denoiser, Transformer
from ...engine.sampling.noise import SEEDS, Noise
from ...engine.sampling.schedule import Schedule
from ...engine.size import Size
from ...errors import KilnError
from ...loaders.handles import TransformerHandle
from ...memory.stages import retry_once
from ...pipeline.canvases import check_typed
from ...pipeline.job import check_width
from ...pipeline.request import MAX_SIGMAS
from ...pipeline.scheduling import check_sigmas, plan_schedule
from ...pipeline.transformer import entered
from ...pipeline.workload import Workload
from . import conditioning, model_management
from .progress import CoreNodeProgress

Tensor = torch.Tensor
KEY = "h3_kiln"
# What core itself puts in transformer_options. Anything else asks for a change inside the model.
_PLAIN_OPTIONS = {
    "wrappers",
    "callbacks",
    "sample_sigmas",
    "sigmas",
    "cond_or_uncond",
    "uuids",
    "prefetch_dynamic_vbars",
}


@dataclasses.dataclass(eq=False)
class Prompt:
    segments: list[Segment]
    posteriors: list[Any]
    sizes: list[Size]

    @property
    def tokens(self) -> int:
        return sum(len(segment.tags) for segment in self.segments) + sum(size.area // 4 for size in self.sizes)


def _refuse_patches(names: Sequence[str]) -> None:
    if names:
        raise KilnError(
            f"H3 Kiln's model runs its own blocks, and cannot apply this patch: {', '.join(names)}. Remove or bypass "
            "the node that adds it."
        )


def _option_patches(options: Mapping[str, Any]) -> list[str]:
    names = [f"{kind} {name}" for kind in ("patches", "patches_replace") for name in options.get(kind) or ()]
    names += ["a diffusion_model wrapper"] * any(options.get("wrappers", {}).get("diffusion_model", {}).values())
    return names + [name for name in options.keys() - _PLAIN_OPTIONS - {"patches", "patches_replace"} if options[name]]


class Run:
    model: Transformer

    def __init__(self, handle: TransformerHandle, schedule: Schedule, seed: int, batch: int, tick: Ticker) -> None:
        self._handle, self._schedule, self._seed, self._batch, self._tick = handle, schedule, seed, batch, tick
        self._prompts: dict[tuple[int, ...], Prompt] = {}
        self._denoisers: dict[tuple[Prompt, Size], Denoiser] = {}
        self._references: dict[tuple[Prompt, int], list[Tensor]] = {}

    def prompt_for(self, embeddings: Tensor, extras: Mapping[str, Any]) -> Prompt:
        key, config = (id(embeddings), id(extras.get(conditioning.REFERENCES))), self._handle.config
        segments = conditioning.segments_of(embeddings, extras)
        check_width(EncoderIdentity("of this CONDITIONING", "", embeddings.shape[2]), self._handle)
        posteriors = conditioning.references_of(extras, config.in_channels)
        return self._prompts.setdefault(
            key, Prompt(segments, posteriors, [config.whole_patches(p.size) for p in posteriors])
        )

    def draw(self, prompt: Prompt, item: int, shape: Sequence[int], device: torch.device) -> Tensor:
        """As the Sampler draws that picture of a batch: its noise, and on the way its references."""
        draws = Noise((self._seed + item) % SEEDS, device)
        noise, self._references[prompt, item] = draws.begin((1, *shape), prompt.posteriors, prompt.sizes)
        return noise

    def denoised(self, x: Tensor, sigmas: Tensor, prompt: Prompt, options: Mapping[str, Any]) -> Tensor:
        _refuse_patches(_option_patches(options))
        grid, (height, width), (_, high, wide) = self._schedule.grid, x.shape[-2:], self._handle.config.patch_size
        padded = F.pad(x[:, :, 0].float(), (0, -width % wide, 0, -height % high), "replicate")
        denoiser, results = self._denoiser(prompt, Size.of(padded)), []
        for index, (latent, sigma) in enumerate(zip(padded.split(1), sigmas.tolist(), strict=True)):
            sigma, item = grid.snapped(min(sigma, 1)), index % self._batch
            check_sigmas(self._handle, [sigma])
            if (prompt, item) not in self._references:
                self.draw(prompt, item, latent.shape[1:], x.device)
            following = next((each for each in self._schedule.sigmas if each < sigma - 1e-6), 0.0)
            results.append(
                solvers.estimate(latent, denoiser(latent, sigma, following, self._references[prompt, item]), sigma)
            )
        return torch.cat(results)[:, :, None, :height, :width]

    def _denoiser(self, prompt: Prompt, canvas: Size) -> Denoiser:
        for key, other in self._denoisers.items():
            if key != (prompt, canvas):
                other.close()  # the budget has room for one to read ahead
        if (prompt, canvas) not in self._denoisers:
            whole = dataclasses.replace(self._schedule, sigmas=(1.0, *self._schedule.sigmas[1:-1], 0.0))
            self._denoisers[prompt, canvas] = Denoiser(
                self.model, whole, prompt.segments, prompt.sizes, [canvas], self._batch, self._tick
            )
        return self._denoisers[prompt, canvas]

    def close(self) -> None:
        while self._denoisers:
            self._denoisers.popitem()[1].close()
        vars(self).pop("model", None)


def outer_sample(
    proceed: Any, noise: Tensor, latent: Tensor, sampler: Any, sigmas: Tensor, *rest: Any, **options: Any
) -> Tensor:
    """Checks the run, and holds the weights for it. `rest` is the mask, the callback, disable_pbar and the seed."""
    guider, progress, device = proceed.class_obj, CoreNodeProgress(), model_management.device()
    patcher = guider.model_patcher
    handle, request = patcher.get_attachment(KEY)
    changes = [
        *patcher.object_patches.keys() - {"model_sampling"},
        *patcher.injections,
        *patcher.weight_wrapper_patches,
    ]
    _refuse_patches(changes + _option_patches(guider.model_options.get("transformer_options", {})))
    if latent.ndim != 5 or latent.shape[1:3] != (handle.config.in_channels, 1):
        raise KilnError(f"The latent is {list(latent.shape)}, from another model. Use Empty Latent Image, or this VAE.")
    check_typed(Size.of(latent).times(16))
    falling = sorted(
        {round(min(max(sigma, 0), 1), 5): sigma for sigma in sigmas.clamp(0, 1).tolist()}.values(), reverse=True
    )
    schedule, warnings = Schedule(handle.grid, tuple(map(handle.grid.snapped, falling))), list[str]()
    if 2 <= len(falling) <= MAX_SIGMAS:
        plan = plan_schedule(request.replace(sigmas=falling), handle)
        schedule, warnings = plan.schedule, plan.notes
    if getattr(guider, "cfg", 1) != 1:
        warnings.append(f"cfg is {guider.cfg:g}. The model is distilled for 1; any other takes twice as long.")
    for warning in warnings:
        progress.warn(warning)

    # Core draws the bar for the steps, so a block only listens for Cancel.
    listener = progress.replacing(update=lambda *_: comfy.model_management.throw_exception_if_processing_interrupted())
    seed = (rest[3] if len(rest) > 3 else options.get("seed")) or 0
    run = Run(handle, schedule, seed, len(latent), Ticker("sampling", 1, device, listener))
    prompts = [
        run.prompt_for(entry["cross_attn"], entry) for entries in guider.conds.values() for entry in entries or ()
    ]
    first, cpu = prompts[0], torch.device("cpu")
    if first.posteriors and torch.equal(noise[:1].cpu().flatten(), Noise(seed, cpu).draw([noise[0].numel()])):
        # In an edit diffusers draws the references first, so the same seed gives other noise than core's.
        noise = torch.cat([run.draw(first, item, noise[0, :, 0].shape, device) for item in range(len(noise))])[
            :, :, None
        ]

    size = Size.of(latent)
    context_tokens = max(prompt.tokens for prompt in prompts)
    workload = Workload(handle, request, context_tokens, size.times(16), size, pictures=len(latent), together=True)

    def attempt() -> Tensor:
        with entered(workload, device, progress) as inside, contextlib.closing(run):
            run.model = inside.model
            patcher.model.run = run
            try:
                return check_finite(proceed(noise, latent, sampler, sigmas, *rest, **options), "transformer")
            finally:
                patcher.model.run = None

    return retry_once(attempt)
