"""What `h3-kiln verify` looks at: the user's own weights on their own device."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ... import files, libraries, settings
from ...engine.blocks.fast_block import FastBlocks
from ...engine.blocks.stock_block import StockBlocks
from ...engine.devices import find_device
from ...engine.kernels.kernel_set import KernelSet
from ...engine.kernels.probes import relative_error
from ...engine.kernels.trial import TOLERANCE
from ...engine.layout import Layout
from ...engine.progress import Progress
from ...engine.text import encoder as qwen
from ...engine.vae import autoencoder
from ...engine.weights import Block, Weights
from ...loaders import checksums
from ...loaders.comfyui import locate
from ...loaders.find import MINIATURE, MODEL_FILES
from ...loaders.handles import Handles
from ...memory.budget import gigabytes
from ...memory.kernel_cache import device_name
from ...memory.placement import Needs
from ...memory.weight_cache import CACHE
from ...pipeline import needs, sampling
from ...pipeline.encoding import encoder_needs
from ...pipeline.executor import LocalExecutor
from ...pipeline.job import Job
from ...pipeline.pictures import outputs
from ...pipeline.planning import Planner
from ..fields import request_from
from ..graph import texts
from ..models import Models
from . import stock
from .findings import NOTE, OK, PROBLEM, WARNING, Finding, Findings, guarded

Tensor = torch.Tensor
PROMPT = "a red circle on a blue background"
ENCODER_LAYERS = 2
PROBE_SIDE = 512
SAME = 1e-3  # the same arithmetic, of which a GPU may still choose another kernel
# What quantised weights may cost a block, at about three times their error on Gaussian weights.
QUANTISED = {"bf16": SAME, "int8": 0.05, "fp8": 0.12, "nvfp4": 0.4}


def _judged(what: str, error: float, limit: float) -> Finding:
    if error <= limit:
        return Finding(OK, f"{what}: {f'within {error:.2%}' if error else 'identical'}")
    return Finding(PROBLEM, f"{what}: off by {error:.2%}, where {limit:.2%} is the limit. Please report this.")


def verify(
    wanted: Mapping[str, Any], device_choice: str | None, size: str | None, output: Path, sums: bool
) -> Iterator[tuple[str, Findings]]:
    device, models = find_device(device_choice), Models.choose(**wanted)
    size = size or ("256x256" if models.model == MINIATURE else "2048x2048")
    request = request_from({"prompt": PROMPT, "size": size, "min_canvas": 32, "seed": 0}, print)
    handles, named = models.open(locate), models.by_name(locate)
    job = Planner()(handles, request)
    probe = job.replace(
        request=job.request.replace(width=min(job.size[0], PROBE_SIDE), height=min(job.size[1], PROBE_SIDE))
    )

    def picture() -> Findings:
        (result,) = LocalExecutor(device).run([job], Progress())
        files.write_bytes(output, outputs.encode(result.images[0], texts=texts(named, request, result.provenance[0])))
        yield Finding(OK, f'Wrote {output}. Look at it: it should show "{PROMPT}".')
        yield from (Finding(WARNING, text) for text in result.warnings)
        yield Finding(NOTE, ", ".join(f"{slot}={name}" for slot, name in result.kernels.items()))
        for stage in result.stages:
            peak = "not measured" if stage.peak_bytes is None else gigabytes(stage.peak_bytes)
            yield Finding(
                NOTE, f"{stage.name}: {stage.seconds:.2f} s, peak {peak} (predicted {gigabytes(stage.predicted_bytes)})"
            )

    yield "Set-up", _set_up(handles, device)
    yield "Checksums", guarded(lambda: _checksums(handles)) if sums else iter([Finding(NOTE, "Skipped.")])
    yield f"A picture of {size}, with each component loaded in turn", guarded(picture)
    yield "Encoder", guarded(lambda: _encoder(handles, job, device))
    yield "Transformer", guarded(lambda: _transformer(probe, device))
    yield "VAE", guarded(lambda: _vae(probe, device))


def _set_up(handles: Handles, device: torch.device) -> Findings:
    versions = ", ".join(f"{name} {libraries.version(name)}" for name in ("torch", *libraries.LOWEST, "comfy-kitchen"))
    yield Finding(NOTE, f"H3 Kiln {settings.VERSION} on {device_name(device)}; {versions}")
    parts: tuple[Any, ...] = handles.encoder, handles.transformer, handles.vae, *handles.transformer.adapters
    yield Finding(NOTE, "; ".join(part.component.label for part in parts))


def _checksums(handles: Handles) -> Findings:
    parts = handles.encoder, handles.transformer, handles.vae
    paths = [file.path for part in parts for file in part.component.files if file.path.suffix.lower() in MODEL_FILES]
    known = {path: checksum for path in paths if (checksum := checksums.expected(path))}
    with ThreadPoolExecutor(8) as pool:
        found = dict(zip(known, pool.map(lambda path: checksums.measure(path, hashlib.sha256()), known), strict=True))
    wrong = [path for path in known if found[path] != known[path]]
    for path in wrong:
        yield Finding(PROBLEM, f"{path} has SHA-256 {found[path]:.16}, not {known[path]:.16}. Download it again.")
    if len(known) > len(wrong):
        yield Finding(OK, f"{len(known) - len(wrong)} of {len(paths)} files have their published SHA-256")
    if len(known) < len(paths):
        yield Finding(NOTE, f"No checksum is known for {len(paths) - len(known)} of {len(paths)} files")


def _encoder(handles: Handles, job: Job, device: torch.device) -> Findings:
    encoder, passage = handles.encoder, job.conditioning.passages[-1]  # type: ignore[union-attr]

    def work(weights: Weights) -> float:
        ours = qwen.encode(encoder.config, weights, passage.ids, {}, device, Progress(), ENCODER_LAYERS)
        return relative_error(ours, stock.encoder_state(encoder, passage.ids, ENCODER_LAYERS, device))

    text, stage = encoder.config.text_config, encoder_needs(encoder, passage, device)
    room = 8 * ENCODER_LAYERS * text.hidden_size * (text.hidden_size + text.intermediate_size)
    stage = dataclasses.replace(stage, layers=stage.layers[: 1 + ENCODER_LAYERS], working=stage.working + room)
    # A quantised file's matmuls round otherwise than its decoded weights do.
    limit = SAME if encoder.component.precision in ("bf16", "nf4") else TOLERANCE["bf16"]
    yield _judged(
        f"The first {ENCODER_LAYERS} layers against transformers'", CACHE.run(stage, device, Progress(), work), limit
    )


class _Float32:
    def __init__(self, matrix: Any) -> None:
        self.dense = lambda: matrix.dense().float()


class _Comparing(StockBlocks):
    """Samples as `reference` does, and on the way gives some blocks' true inputs to the others as well."""

    def __init__(self, job: Job, fast: KernelSet, findings: list[Finding], kernels: None, layout: Layout) -> None:
        super().__init__(job.transformer.config, layout)
        self._handle, self._kernels, self._findings, self._calls = job.transformer, fast, findings, 0
        layers, steps = self.config.num_layers, self._handle.grid.steps
        self._chosen = {(0, 0), (steps // 2, layers // 2), (steps - 1, layers - 1)}

    def __call__(self, x: Tensor, block: Block, modulation: Tensor, last: bool) -> Tensor:
        result = super().__call__(x, block, modulation, last)
        step, index = divmod(self._calls, self.config.num_layers)
        self._calls += 1
        if (step, index) in self._chosen:
            self._findings += self._compare(step, index, x, block, modulation, result)
        return result

    def _compare(
        self, step: int, index: int, x: Tensor, block: Block, modulation: Tensor, reference: Tensor
    ) -> Findings:
        handle, name, kernels = self._handle, f"Block {index} at step {step + 1}", self._kernels
        if handle.location.path.is_dir() and not handle.adapters:
            theirs = stock.block_output(handle, index, x, float(handle.grid.timesteps[step]), self.layout)
            limit = QUANTISED[handle.component.precision]
            yield _judged(f"{name}, reference against diffusers'", relative_error(reference, theirs), limit)
        wide: dict[str, Any] = {part: _Float32(getattr(block, part)) for part in ("qkv", "out", "up", "down")}
        wide |= {part: getattr(block, part).float() for part in ("norm1", "norm2", "norm_q", "norm_k")}
        exact = super().__call__(x.float(), dataclasses.replace(block, **wide), modulation.float(), False)
        fast = FastBlocks(self.config, self.layout, kernels)(x.clone(), block, modulation, False)
        limit = 1.5 * relative_error(reference, exact) + (kernels.precision != "bf16") * TOLERANCE[kernels.activations]
        yield _judged(f"{name}, fast against float32", relative_error(fast, exact), limit)


def _transformer(job: Job, device: torch.device) -> Findings:
    executor, progress, findings = LocalExecutor(device), Progress(), list[Finding]()
    fast = executor.run([job], progress)[0]
    kernels, job = (
        sampling.kernels_for(job.transformer, job.request, device, progress),
        fast.job.replace(request=job.request.replace(kernels="reference")),
    )
    assert kernels
    if not job.transformer.location.path.is_dir() or job.transformer.adapters:
        yield Finding(
            NOTE, "diffusers loads no single file or LoRA. reference runs its blocks on the weights as read here."
        )
    block = sum(map(math.prod, job.transformer.config.matrix_shapes))
    latents = sampling.sample(
        job, None, device, progress, functools.partial(_Comparing, job, kernels, findings), 5 * block
    )
    yield from findings
    error = relative_error(fast.latents, latents)
    yield Finding(
        NOTE, f"After all steps, fast's latent is {error:.1%} from reference's. Rounding grows with each step."
    )


def _vae(job: Job, device: torch.device) -> Findings:
    handle, config, progress = job.vae, job.vae.config, Progress()
    (result,) = LocalExecutor(device).run([job], progress)
    kernels, pixels, latent = (
        sampling.kernels_for(job.transformer, job.request, device, progress),
        result.pixels[0],
        result.latents[:, :, 0],
    )

    def work(weights: Weights) -> list[Finding]:
        decoder, encoder = weights.get("decoder"), weights.get("encoder")
        fast, plain = (autoencoder.decode(config, decoder, latent, each, progress) for each in (kernels, None))
        quick, moments = (autoencoder.encode(config, encoder, pixels, each, progress) for each in (kernels, None))
        found = [
            _judged("Decoding, fast against reference", relative_error(fast, plain), TOLERANCE["bf16"]),
            _judged("Encoding, fast against reference", relative_error(quick, moments), TOLERANCE["bf16"]),
        ]
        if handle.location.path.is_dir():
            mean, std, z_mean, z_std = (
                torch.tensor(values, device=device).view(-1, 1, 1)
                for values in (
                    autoencoder.PIXEL_MEAN,
                    autoencoder.PIXEL_STD,
                    config["latents_mean"],
                    config["latents_std"],
                )
            )
            theirs = stock.vae(handle, device)
            decoded = (theirs.decode(latent.to(device) * z_std + z_mean).sample[0].float() * std + mean).clamp(0, 1)
            height, width = (side * handle.ratio for side in moments.shape[2:])
            encoded = theirs.encode(((pixels[:height, :width].to(device).permute(2, 0, 1) / 255 - mean) / std)[None])
            for name, ours, expected in (
                ("Decoding", plain, (decoded * 255).byte().permute(1, 2, 0)),
                ("Encoding", moments, encoded.latent_dist.parameters),
            ):
                found.append(
                    _judged(f"{name}, reference against diffusers'", relative_error(ours, expected.cpu()), SAME)
                )
        return found

    room = max(needs.of_vae(handle, half, job.canvas, False, device).working for half in handle.component.units)
    stage = Needs("comparing", handle.component, list(handle.component.units), working=room + handle.component.nbytes)
    yield from CACHE.run(stage, device, progress, work)
