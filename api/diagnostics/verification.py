"""What `h3-kiln verify` looks at: the user's own weights on their own device."""

import hashlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ... import files, libraries, settings
from ...engine.devices import find_device
from ...engine.progress import Progress
from ...engine.size import Size
from ...loaders import checksums
from ...loaders.comfyui import locate
from ...loaders.find import MINIATURE, MINIATURE_SIDE, MODEL_FILES
from ...loaders.handles import Handles
from ...memory.kernel_settings import device_name
from ...pipeline import record
from ...pipeline.encoding import Encoding
from ...pipeline.executor import LocalExecutor
from ...pipeline.job import Job, Result
from ...pipeline.pictures import outputs
from ...pipeline.pictures.photo import Photo
from ...pipeline.planning import Planner
from ...pipeline.request import Request
from ...pipeline.status import describe_stage
from ..fields import request_from
from ..labels import labels
from ..models import Models
from . import comparisons, published
from .findings import NOTE, OK, PROBLEM, WARNING, Finding, Findings, guarded

PROMPT = "a red circle on a blue background"
PROBE_SIDE = 512


@dataclass(frozen=True)
class Choices:
    models: Mapping[str, Any]  # the model flags
    device: str | None
    size: str | None
    output: Path
    checksums: bool
    example: published.Example | None  # to make as well, and compare


@dataclass(frozen=True)
class _Maker:
    handles: Handles
    named: Models  # without paths, for the record
    device: torch.device

    def job(self, request: Request) -> Job:
        return Planner().plan(self.handles, request).jobs[0]

    def write(self, request: Request, path: Path) -> Result:
        (result,) = LocalExecutor(self.device).run([self.job(request)], Progress())
        texts = labels(self.named, request, record.of_result(result)[0], {})
        files.write_bytes(path, outputs.write(Photo.of(result.pixels[0]), texts=texts))
        return result


def verify(choices: Choices) -> Iterator[tuple[str, Findings]]:
    """Each section's title, and its findings, which are worked out as they are read."""
    device = find_device(choices.device)
    models = Models.choose(**choices.models)
    fields: dict[str, object] = {"prompt": PROMPT, "size": choices.size, "min_canvas": 32, "seed": 0}
    if choices.size is None and models.model == MINIATURE:
        fields["size"] = str(Size(MINIATURE_SIDE, MINIATURE_SIDE))
    request = request_from(fields, print)
    maker = _Maker(models.open(locate), models.by_name(locate), device)
    probe = maker.job(request.replace(width=min(request.width, PROBE_SIDE), height=min(request.height, PROBE_SIDE)))
    encoding = probe.conditioning
    assert isinstance(encoding, Encoding)

    yield "Set-up", _set_up(maker.handles, device)
    if choices.checksums:
        yield "Checksums", guarded(_checksums(maker.handles))
    else:
        yield "Checksums", iter([Finding(NOTE, "Skipped.")])
    yield f"A picture of {request.size(None)}", guarded(_picture(maker, request, choices.output))
    yield "Encoder", guarded(comparisons.compare_encoder(encoding, device))
    yield "Transformer", guarded(comparisons.compare_transformer(probe, device))
    yield "VAE", guarded(comparisons.compare_vae(probe, device))
    if choices.example:
        path = choices.output.with_stem(f"{choices.output.stem}-published")
        yield "MiniMax's published picture", guarded(_published(maker, choices.example, path))


def _set_up(handles: Handles, device: torch.device) -> Findings:
    versions = ", ".join(f"{name} {libraries.version(name)}" for name in ("torch", *libraries.LOWEST, "comfy-kitchen"))
    yield Finding(NOTE, f"H3 Kiln {settings.VERSION} on {device_name(device)}; {versions}")
    components = [handles.encoder.component, handles.transformer.component, handles.vae.component]
    components += [adapter.component for adapter in handles.transformer.adapters]
    yield Finding(NOTE, "; ".join(component.label for component in components))


def _checksums(handles: Handles) -> Findings:
    components = handles.encoder.component, handles.transformer.component, handles.vae.component
    paths = [file.path for each in components for file in each.files if file.path.suffix.lower() in MODEL_FILES]
    expected = {path: checksums.expected(path) for path in paths}
    known = [path for path in paths if expected[path]]
    with ThreadPoolExecutor(8) as pool:
        measured = list(pool.map(lambda path: checksums.measure(path, hashlib.sha256()), known))
    sound = 0
    for path, found in zip(known, measured, strict=True):
        if found == expected[path]:
            sound += 1
        else:
            yield Finding(PROBLEM, f"{path} has SHA-256 {found:.16}, not {expected[path]:.16}. Download it again.")
    if sound:
        yield Finding(OK, f"{sound} of {len(paths)} files have their published SHA-256")
    if len(known) < len(paths):
        yield Finding(NOTE, f"No checksum is known for {len(paths) - len(known)} of {len(paths)} files")


def _picture(maker: _Maker, request: Request, path: Path) -> Findings:
    result = maker.write(request, path)
    yield Finding(OK, f'Wrote {path}. Look at it: it should show "{PROMPT}".')
    for text in result.warnings:
        yield Finding(WARNING, text)
    yield Finding(NOTE, ", ".join(f"{slot}={name}" for slot, name in result.kernels.items()))
    for stage in result.stages:
        yield Finding(NOTE, describe_stage(stage))


def _published(maker: _Maker, example: published.Example, path: Path) -> Findings:
    size = published.SIZE
    request = Request(prompt=example.prompt, width=size.width, height=size.height, min_canvas=32, seed=published.SEED)
    result = maker.write(request, path)
    yield Finding(NOTE, f"Wrote {path}, from their prompt at {size} with seed {published.SEED}.")
    handles = maker.handles
    precisions = {handles.encoder.component.precision, handles.transformer.component.precision}
    exact = precisions == {"bf16"} and not handles.transformer.adapters
    yield published.judge(Image.fromarray(result.pixels[0].numpy()), example.picture, exact)
