"""`h3-kiln verify`'s comparisons of the pack's arithmetic with diffusers' and with float32, on the user's weights."""

import contextlib
import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ...engine.blocks.block_pass import Attend
from ...engine.blocks.fast_block import FastBlocks
from ...engine.blocks.stock_block import StockBlocks
from ...engine.conditioning import Conditioning
from ...engine.devices import Ticker
from ...engine.kernels.kernel_set import KernelSet
from ...engine.kernels.probes import relative_error
from ...engine.kernels.trial import TOLERANCE
from ...engine.layout import Layout
from ...engine.progress import Progress
from ...engine.sampling import solvers
from ...engine.sampling.denoiser import Denoiser, RunnerFactory
from ...engine.sampling.noise import Noise
from ...engine.text import encoder as qwen
from ...engine.vae import autoencoder
from ...engine.weights import Block, Matrix
from ...loaders.handles import VaeHandle
from ...memory.placement import Needs
from ...memory.stages import holding
from ...pipeline import needs
from ...pipeline.encoding import Encoding, encoder_kernels, encoder_needs
from ...pipeline.executor import LocalExecutor
from ...pipeline.job import Job
from ...pipeline.transformer import entered, kernels_for
from . import stock
from .findings import NOTE, OK, PROBLEM, WARNING, Finding, Findings

Tensor = torch.Tensor
ENCODER_LAYERS = 2
SAME = 1e-3  # the same arithmetic, of which a GPU may still choose another kernel
# What quantised weights may cost a block, at about three times their error on Gaussian weights.
QUANTISED = {"bf16": SAME, "int8": 0.05, "fp8": 0.12, "nvfp4": 0.4}
MARGIN = 1.5  # how much further off than a sound bf16 run `fast` may be
# How far a sound bf16 port was from diffusers on the released weights. docs/troubleshooting.md has the source.
PUBLISHED_VELOCITY = 0.035
PUBLISHED_LATENT = 0.14


def row_error(found: Tensor, expected: Tensor) -> float:
    """The root mean square of each row's relative error.

    In the released model a few rows are so large that one norm over all would see nothing of the others.
    """
    sizes = expected.float().norm(dim=-1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    return relative_error(found.float() / sizes, expected.float() / sizes)


def _judged(what: str, error: float, limit: float) -> Finding:
    if error == 0:
        return Finding(OK, f"{what}: identical")
    if error <= limit:
        return Finding(OK, f"{what}: within {error:.2%}")
    return Finding(PROBLEM, f"{what}: off by {error:.2%}, where {limit:.2%} is the limit. Please report this.")


def compare_encoder(encoding: Encoding, device: torch.device) -> Findings:
    encoder = encoding.encoder
    passage = encoding.passages[-1]
    text = encoder.config.text_config
    their_layers = 8 * ENCODER_LAYERS * text.hidden_size * (text.hidden_size + text.intermediate_size)
    stage = encoder_needs(encoder, passage, device)
    stage = dataclasses.replace(stage, layers=stage.layers[: 1 + ENCODER_LAYERS], working=stage.working + their_layers)
    kernels = encoder_kernels(encoder, device, Progress())
    with holding(stage, device, Progress()) as held:
        ours = qwen.encode(encoder.config, held.weights, passage.ids, {}, device, Progress(), ENCODER_LAYERS, kernels)
        error = row_error(ours, stock.encoder_state(encoder, passage.ids, ENCODER_LAYERS, device))
    limit = SAME
    if encoder.component.precision not in ("bf16", "nf4"):  # its matmuls round otherwise than its decoded weights do
        limit = TOLERANCE[kernels.activations if kernels else "bf16"]
    yield _judged(f"The first {ENCODER_LAYERS} layers against transformers'", error, limit)


@dataclass(frozen=True)
class _Float32:
    """A matrix that is widened as it is used."""

    matrix: Matrix
    format: ClassVar[str] = "fp32"

    def dense(self) -> Tensor:
        return self.matrix.dense().float()


def _widened(block: Block) -> Block:
    matrices = {part: _Float32(getattr(block, part)) for part in ("qkv", "out", "up", "down")}
    norms = {part: getattr(block, part).float() for part in ("norm1", "norm2", "norm_q", "norm_k")}
    parts: dict[str, Any] = matrices | norms
    return dataclasses.replace(block, **parts)


class _Comparing(StockBlocks):
    """Samples as `reference` does, and on the way gives some blocks' true inputs to the others as well."""

    def __init__(self, job: Job, fast: KernelSet, findings: list[Finding], kernels: None, layout: Layout) -> None:
        super().__init__(job.transformer.config, layout)
        self._handle = job.transformer
        self._fast = fast
        self._findings = findings
        self._calls = 0
        layers = self.config.num_layers
        steps = len(job.schedule.steps)
        self._chosen = {(0, 0), (steps // 2, layers // 2), (steps - 1, layers - 1)}

    def __call__(self, x: Tensor, block: Block, modulation: Tensor, last: bool, attend: Attend | None = None) -> Tensor:
        result = super().__call__(x, block, modulation, last)
        step, index = divmod(self._calls, self.config.num_layers)
        self._calls += 1
        if (step, index) in self._chosen:
            self._findings += self._compare(step, index, x, block, modulation, result)
        return result

    def _compare(
        self, step: int, index: int, x: Tensor, block: Block, modulation: Tensor, reference: Tensor
    ) -> Findings:
        handle = self._handle
        name = f"Block {index} at step {step + 1}"
        if handle.location.path.is_dir() and not handle.adapters:
            theirs = stock.block_output(handle, index, x, float(handle.grid.timesteps[step]), self.layout)
            limit = QUANTISED[handle.component.precision]
            yield _judged(f"{name}, reference against diffusers'", row_error(reference, theirs), limit)
        exact = super().__call__(x.float(), _widened(block), modulation.float(), False)
        fast = FastBlocks(self.config, self.layout, self._fast)(x.clone(), block, modulation, False)
        limit = MARGIN * row_error(reference, exact)
        if self._fast.precision != "bf16":
            limit += TOLERANCE[self._fast.activations]
        yield _judged(f"{name}, fast against float32", row_error(fast, exact), limit)


@dataclass(frozen=True)
class _Run:
    first_velocity: Tensor
    latent: Tensor


def _sample(job: Job, device: torch.device, runner: RunnerFactory | None = None, extra_bytes: int = 0) -> _Run:
    """An encoded text-to-image job's steps, as the Sampler takes them."""
    assert isinstance(job.conditioning, Conditioning)
    velocities = []
    progress = Progress()
    workload = dataclasses.replace(job.workload, extra_bytes=extra_bytes)
    with entered(workload, device, progress, runner) as inside:
        tick = Ticker("sampling", 1, device, progress)
        denoiser = Denoiser(inside.model, job.schedule, job.conditioning.segments, [], [job.latent], 1, tick)

        def denoise(x: Tensor, sigma: float, next_sigma: float) -> Tensor:
            velocity = denoiser(x, sigma, next_sigma)
            velocities.append(velocity.to("cpu", copy=True))
            return velocity

        seed = job.request.seed
        noise = Noise(seed, device).draw((1, job.transformer.config.in_channels, *job.latent.shape))
        with contextlib.closing(denoiser):
            steps = solvers.steps_of(job.schedule, seed, device)
            latent = solvers.solve(denoise, noise, steps, solvers.Origin(), noise)
    return _Run(velocities[0], latent.cpu())


def compare_transformer(job: Job, device: torch.device) -> Findings:
    """`job` asks for `fast`."""
    assert isinstance(job.conditioning, Encoding)
    handle = job.transformer
    job = job.replace(conditioning=LocalExecutor(device).encode(job.conditioning, Progress()))
    kernels = kernels_for(job.workload, device, Progress())
    assert kernels
    if not handle.location.path.is_dir() or handle.adapters:
        yield Finding(
            NOTE, "diffusers loads no single file or LoRA. reference runs its blocks on the weights as read here."
        )
    fast = _sample(job, device)

    findings: list[Finding] = []
    comparing = functools.partial(_Comparing, job, kernels, findings)
    block_values = sum(map(math.prod, handle.config.matrix_shapes))
    plain = job.replace(request=job.request.replace(kernels="reference"))
    reference = _sample(plain, device, comparing, extra_bytes=5 * block_values)  # diffusers' block, and fp32 matrices
    yield from findings

    velocity = relative_error(fast.first_velocity, reference.first_velocity)
    latent = relative_error(fast.latent, reference.latent)
    yield from _against_published(velocity, latent, kernels)


def _against_published(velocity: float, latent: float, kernels: KernelSet) -> Findings:
    """How far `fast` is from `reference` over the whole model, beside what others measured on the released weights."""
    if kernels.activations != "bf16":
        yield Finding(
            NOTE,
            f"With {kernels.activations} activations, fast's first velocity is {velocity:.1%} from reference's, and "
            f"its last latent {latent:.1%}. The published figures, {PUBLISHED_VELOCITY:.1%} and "
            f"{PUBLISHED_LATENT:.0%}, are for bf16 alone.",
        )
        return
    what = f"The first velocity, fast against reference (published: up to {PUBLISHED_VELOCITY:.1%})"
    yield _judged(what, velocity, MARGIN * PUBLISHED_VELOCITY)
    text = f"The last latent, fast against reference (published: {PUBLISHED_LATENT:.0%}): {latent:.1%} apart."
    if latent <= MARGIN * PUBLISHED_LATENT:
        yield Finding(OK, text)
    else:  # rounding grows with each step, by an amount that depends on the prompt and the seed
        yield Finding(WARNING, f"{text} Compare a picture of each by eye, and report it if fast's is worse.")


def compare_vae(job: Job, device: torch.device) -> Findings:
    """`job` asks for `fast`."""
    handle = job.vae
    config = handle.config
    progress = Progress()
    (result,) = LocalExecutor(device).run([job], progress)
    kernels = kernels_for(job.workload, device, progress)
    pixels = result.pixels[0]
    latent = result.latents[:, :, 0]

    halves = list(handle.component.units)
    working = max(needs.of_vae(handle, half, job.canvas, False, device).working for half in halves)
    stage = Needs("comparing", handle.component, halves, working=working + handle.component.nbytes)
    with holding(stage, device, progress) as held:
        decode = functools.partial(autoencoder.decode, config, held.weights.get("decoder"), latent)
        encode = functools.partial(autoencoder.encode, config, held.weights.get("encoder"), pixels)
        decoded = decode(None, progress)
        moments = encode(None, progress)
        limit = TOLERANCE["bf16"]
        findings = [
            _judged("Decoding, fast against reference", relative_error(decode(kernels, progress), decoded), limit),
            _judged("Encoding, fast against reference", relative_error(encode(kernels, progress), moments), limit),
        ]
        if handle.location.path.is_dir():
            findings += _vae_against_diffusers(handle, latent, decoded, pixels, moments, device)
    yield from findings


def _vae_against_diffusers(
    handle: VaeHandle, latent: Tensor, decoded: Tensor, pixels: Tensor, moments: Tensor, device: torch.device
) -> Findings:
    """`decoded` is what `reference` made of the latent, and `moments` what it made of the pixels."""
    theirs = stock.Vae(handle, device)
    yield _judged("Decoding, reference against diffusers'", relative_error(decoded, theirs.decode(latent)), SAME)
    height, width = (side * handle.ratio for side in moments.shape[2:])
    expected = theirs.encode(pixels[:height, :width])
    yield _judged("Encoding, reference against diffusers'", relative_error(moments, expected), SAME)
