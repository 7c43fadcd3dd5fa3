"""One run of a ComfyUI sampler over the pack's denoiser."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ...engine.conditioning import Segment
from ...engine.devices import Ticker, check_finite
from ...engine.kernels.kernel_set import KernelSet
from ...engine.layout import BlockRunner, Layout
from ...engine.progress import Progress
from ...engine.sampling.denoiser import Denoiser, Transformer
from ...engine.sampling.noise import SEEDS, Noise
from ...engine.sampling.schedule import Schedule, float32
from ...engine.size import Size
from ...engine.vae.autoencoder import Posterior
from ...errors import KilnError
from ...loaders.handles import TransformerHandle
from ...memory.stages import retry_once
from ...pipeline.canvases import check_typed
from ...pipeline.job import check_width
from ...pipeline.number_lists import MAX_SIGMAS
from ...pipeline.request import Request
from ...pipeline.scheduling import check_sigmas, plan_schedule
from ...pipeline.transformer import entered
from ...pipeline.workload import Workload, tokens_of
from . import conditioning, model_changes
from .areas import fit_areas
from .model_hooks import HookedBlocks, Pass, ReplacementError, unread_patches
from .model_layers import Options
from .progress import CoreNodeProgress
from .stand_ins import refuse

if TYPE_CHECKING:
    from .model import Patcher

Tensor = torch.Tensor
PROMPT = "h3_kiln_prompt"
TIMESTEP_SCALE = 1000  # wrappers get sigma times this, as around ComfyUI's own model
SAME_SIGMA = 1e-6
# What ComfyUI's model would take from its payload. Ours has its references already.
_PAYLOAD_REFERENCES = ("refs", "keyframes", "cond_video_latents", "visual_cond_noise_aug")


@dataclasses.dataclass(eq=False)
class Prompt:
    """One entry of a CONDITIONING."""

    segments: Sequence[Segment]
    posteriors: Sequence[Posterior]
    reference_sizes: Sequence[Size]
    context: Tensor  # all the segments' embeddings, [1, tokens, width] on the device

    def segments_at(self, interval: int) -> list[Segment]:
        return [segment for segment in self.segments if segment.covers(interval)]

    def rows_at(self, interval: int, context: Tensor) -> Tensor:
        """A copy of the part of that context which a step reads. A context of another length is read whole."""
        if context.shape[1] != self.context.shape[1]:
            return context.clone()
        parts = context.split([len(segment.tags) for segment in self.segments], dim=1)
        return torch.cat([part for part, each in zip(parts, self.segments, strict=True) if each.covers(interval)], 1)


class Run:
    """It lasts while the weights are held, and keeps a denoiser for each prompt and size that the sampler asks for."""

    def __init__(
        self, handle: TransformerHandle, schedule: Schedule, seed: int, batch: int, device: torch.device
    ) -> None:
        self._handle = handle
        self._schedule = schedule
        self._seed = seed
        self._batch = batch
        self._device = device
        self._prompts: dict[object, Prompt] = {}
        self._rewritten: dict[Prompt, Prompt] = {}  # the latest form that a wrapper gave each
        self._references: dict[tuple[Prompt, int], list[Tensor]] = {}
        self._denoisers: dict[tuple[Prompt, Size], Denoiser] = {}
        self._pass = Pass()
        self._model: Transformer | None = None
        self._tick: Callable[[int], None] = lambda count: None
        self.unread_patches: set[str] = set()  # that it has met
        self._kept: list[object] = []  # so that the ids in `_prompts` stay theirs

    def open(self, model: Transformer, progress: Progress) -> None:
        def hooked(*, kernels: KernelSet | None, layout: Layout) -> BlockRunner:
            return HookedBlocks(model.runner_for(layout, kernels), layout, self._pass)

        def listen(*_: object) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()

        self._model = dataclasses.replace(model, runner=hooked)
        # ComfyUI draws the bar for the steps, so a block only listens for Cancel.
        self._tick = Ticker("sampling", 1, self._device, progress.replacing(update=listen))

    def close(self) -> None:
        while self._denoisers:
            self._denoisers.popitem()[1].close()
        self._model = None
        self._pass = Pass()

    def prompt_for(self, embeddings: Tensor, extras: Mapping[str, Any]) -> Prompt:
        parts = [embeddings, *(extras.get(name) for name in conditioning.READ)]
        key = tuple(map(id, parts))
        conditioning.check_usable(extras)
        if key not in self._prompts:
            self._kept += parts
            config = self._handle.config
            segments = conditioning.segments_of(embeddings, extras)
            check_width(conditioning.identity_of(segments), self._handle)
            posteriors = conditioning.references_of(extras, config.in_channels)
            sizes = [config.whole_patches(posterior.size) for posterior in posteriors]
            context = torch.cat([segment.embeddings for segment in segments])[None].to(self._device)
            self._prompts[key] = Prompt(segments, posteriors, sizes, context)
        return self._prompts[key]

    def tokens(self, prompt: Prompt) -> int:
        references = sum(tokens_of(size, self._handle.config) for size in prompt.reference_sizes)
        return prompt.context.shape[1] + references

    def draw(self, prompt: Prompt, item: int, shape: Sequence[int]) -> Tensor:
        """As the Sampler draws that picture of a batch: its noise, and on the way its references."""
        draws = Noise((self._seed + item) % SEEDS, self._device)
        noise, self._references[prompt, item] = draws.begin((1, *shape), prompt.posteriors, prompt.reference_sizes)
        return noise

    def arguments(self, prompt: Prompt, sigmas: Tensor, context: Tensor) -> dict[str, Any]:
        """Those that ComfyUI's own H3 model gets beside the latent and the options."""
        interval = self._schedule.grid.interval(self._exact(float(sigmas[0])))
        tags = torch.cat([segment.tags for segment in prompt.segments_at(interval)])
        return {
            "timestep": sigmas.float() * TIMESTEP_SCALE,
            "context": prompt.rows_at(interval, context),
            "minimax_payload": {"text_token_tags": tags, "seed": self._seed, PROMPT: prompt},
        }

    def noise_minus_picture(
        self,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        transformer_options: Options,
        minimax_payload: Mapping[str, Any] | None = None,
        **_: object,
    ) -> Tensor:
        """What lies inside all wrappers. It takes their word for the latent, the timestep and the context."""
        payload = minimax_payload or {}
        if PROMPT not in payload or any(payload.get(name) is not None for name in _PAYLOAD_REFERENCES):
            refuse(
                "is given a model with a wrapper that changes the references, which H3 Kiln cannot honour",
                "Remove the wrapper's node, and give the pictures to H3 Kiln Encode.",
            )
        timesteps = timestep.flatten().expand(len(x)).tolist()
        contexts = context.expand(len(x), -1, -1)
        velocities = []
        for index, latent in enumerate(x[:, :, 0].float().split(1)):
            sigma = self._exact(timesteps[index] / TIMESTEP_SCALE)
            prompt = payload[PROMPT]
            item = index % self._batch
            if (prompt, item) not in self._references:
                self.draw(prompt, item, latent.shape[1:])
            denoiser = self._denoiser(self._as_given(prompt, contexts[index, None], sigma), Size.of(latent))
            self._begin_pass(transformer_options, sigma)
            following = next((each for each in self._schedule.sigmas if each < sigma - SAME_SIGMA), 0.0)
            velocities.append(denoiser(latent, sigma, following, self._references[prompt, item]))
        return -torch.cat(velocities)[:, :, None]

    def _exact(self, sigma: float) -> float:
        """A sigma that only rounding keeps off the schedule or the grid is put on it."""
        sigma = self._schedule.grid.snapped(min(max(sigma, 0), 1))
        return next((each for each in self._schedule.sigmas if abs(each - sigma) < SAME_SIGMA), sigma)

    def _begin_pass(self, options: Options, sigma: float) -> None:
        assert self._model
        check_sigmas(self._handle, [sigma])
        # The AdaLN projections are folded away. Like a pruned file, the tables have the embedding in a small basis.
        curve = self._model.tables.curve
        self._pass.time_embedding = curve[round((1 - sigma) * (len(curve) - 1)), None, :-1]
        self.unread_patches |= unread_patches(options)
        self._pass.options = options
        self._pass.next_block = 0

    def _as_given(self, prompt: Prompt, context: Tensor, sigma: float) -> Prompt:
        """The prompt, or another if a wrapper has changed its embeddings."""
        interval = self._schedule.grid.interval(sigma)
        context = context.to(prompt.context)
        if torch.equal(context, prompt.rows_at(interval, prompt.context)):
            return prompt
        last = self._rewritten.get(prompt)
        if last and torch.equal(context, last.context):
            return last
        for key in [key for key in self._denoisers if key[0] is last]:
            self._denoisers.pop(key).close()
        segments = conditioning.segments_of(context, conditioning.token_extras(prompt.segments_at(interval)))
        check_width(conditioning.identity_of(segments), self._handle)
        self._rewritten[prompt] = dataclasses.replace(prompt, segments=segments, context=context.clone())
        return self._rewritten[prompt]

    def _denoiser(self, prompt: Prompt, canvas: Size) -> Denoiser:
        assert self._model
        for key, other in self._denoisers.items():
            if key != (prompt, canvas):
                other.close()  # the budget has room for one to read ahead
        if (prompt, canvas) not in self._denoisers:
            # A sampler may ask for any sigma, so every interval of the grid is prepared.
            whole = dataclasses.replace(self._schedule, sigmas=(1.0, *self._schedule.sigmas[1:-1], 0.0))
            self._denoisers[prompt, canvas] = Denoiser(
                self._model, whole, prompt.segments, prompt.reference_sizes, [canvas], self._batch, self._tick
            )
        return self._denoisers[prompt, canvas]


def outer_sample(
    proceed: WrapperExecutor,
    noise: Tensor,
    latent: Tensor,
    sampler: object,
    sigmas: Tensor,
    denoise_mask: Tensor | None = None,
    callback: object = None,
    disable_pbar: bool = False,
    seed: int | None = None,
    *later: object,
    **named: object,
) -> Tensor:
    """Checks the run, and holds the weights for it."""
    guider = proceed.class_obj
    patcher: Patcher = guider.model_patcher
    progress = CoreNodeProgress()
    model_changes.check_for_core(patcher, progress.warn)
    _check_one_model(guider)
    _leave_out_compiling(guider.model_options)
    handle = patcher.transformer()
    request = patcher.model.request
    _check_latent(latent, handle)
    size = Size.of(latent)
    canvas = size.times(conditioning.PIXELS_PER_LATENT)
    check_typed(canvas)
    schedule = _schedule(sigmas, request, handle, progress)
    if getattr(guider, "cfg", 1) != 1:
        progress.warn(f"cfg is {guider.cfg:g}. The model is distilled for 1; any other takes twice as long.")

    run = Run(handle, schedule, seed or 0, len(latent), patcher.load_device)
    entries = [entry for own in guider.conds.values() for entry in own or ()]
    prompts = [run.prompt_for(entry["cross_attn"], entry) for entry in entries]
    fit_areas(entries, size)
    if prompts and prompts[0].posteriors and _is_the_seeds_own(noise, seed or 0):
        # In an edit diffusers draws the references first, so the same seed gives other noise than ComfyUI's.
        noises = [run.draw(prompts[0], item, noise[0, :, 0].shape) for item in range(len(noise))]
        noise = torch.cat(noises)[:, :, None]
    context_tokens = max(map(run.tokens, prompts), default=0)
    weighted = any(segment.weights is not None for prompt in prompts for segment in prompt.segments)
    workload = Workload(
        handle, request, context_tokens, canvas, size, pictures=len(latent), together=True, weighted=weighted
    )

    def attempt() -> Tensor:
        with entered(workload, patcher.load_device, progress) as transformer, contextlib.closing(run):
            run.open(transformer.model, progress)
            patcher.model.run = run
            try:
                others = denoise_mask, callback, disable_pbar, seed, *later
                return check_finite(proceed(noise, latent, sampler, sigmas, *others, **named), "transformer")
            except ReplacementError as error:
                raise model_changes.refusal_of(error, patcher) from None
            finally:
                patcher.model.run = None

    result = retry_once(attempt)
    model_changes.note_added_patches(run.unread_patches, patcher, progress.warn)
    return result


def _check_one_model(guider: Any) -> None:
    """The run holds one set of weights, so a second model would get the first one's LoRAs."""
    other = getattr(guider, "uncond_model_patcher", guider.model_patcher)
    if other is not guider.model_patcher and guider.cfg != 1 and other.model is guider.model_patcher.model:
        refuse("guides with two versions of the model, and H3 Kiln runs one at a time", "Use CFG Guider.")


def _leave_out_compiling(model_options: Mapping[str, Any]) -> None:
    """TorchCompileModel would trace the streaming of weights too. These options are the run's own copy."""
    wrappers = model_options.get("transformer_options", {}).get("wrappers", {})
    wrappers.get(WrappersMP.APPLY_MODEL, {}).pop(model_changes.COMPILE_KEY, None)


def _check_latent(latent: Tensor, handle: TransformerHandle) -> None:
    if latent.ndim != 5 or latent.shape[1:3] != (handle.config.in_channels, 1):
        raise KilnError(f"The latent is {list(latent.shape)}, from another model. Use Empty Latent Image, or this VAE.")


def _schedule(sigmas: Tensor, request: Request, handle: TransformerHandle, progress: Progress) -> Schedule:
    """The sampler's sigmas, falling and each once. Some samplers repeat them, or climb them to invert a picture."""
    if len(sigmas) and sigmas.min() > 1:
        raise KilnError(
            f"The sigmas end at {float(sigmas.min()):g}, and this model's lie between 1 and 0. Use Basic Scheduler."
        )
    distinct = {round(sigma, 5): float32(sigma) for sigma in sigmas.clamp(0, 1).tolist()}
    falling = sorted(distinct.values(), reverse=True)
    if not 2 <= len(falling) <= MAX_SIGMAS:
        return Schedule(handle.grid, tuple(map(handle.grid.snapped, falling)))
    plan = plan_schedule(request.replace(sigmas=falling), handle)
    for note in plan.notes:
        progress.warn(note)
    return plan.schedule


def _is_the_seeds_own(noise: Tensor, seed: int) -> bool:
    """Whether it is what KSampler draws for that seed, and not noise that a node made otherwise."""
    drawn = Noise(seed % SEEDS, torch.device("cpu")).draw([noise[0].numel()])
    return torch.equal(noise[0].cpu().flatten(), drawn)
