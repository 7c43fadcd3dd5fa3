"""A conditioning as a safetensors file, so that one machine can encode and another sample."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save as serialise

from .. import files
from ..engine.conditioning import USES, Conditioning, EncoderIdentity, Reference, Segment
from ..engine.pictures.references import MAX_PICTURES, MIN_SIDE
from ..engine.size import Size
from ..engine.weights import Tensors
from ..errors import KilnError
from .safetensors.header import read_header
from .safetensors.reader import read

KEY, VERSION = "h3_kiln_conditioning", 1
MAX_BYTES = 4 * 10**9


def save(conditioning: Conditioning, path: Path) -> None:
    tensors: Tensors = {}
    for i, segment in enumerate(conditioning.segments):
        tensors |= {f"segment.{i}.embeddings": segment.embeddings, f"segment.{i}.tags": segment.tags}
    for i, reference in enumerate(conditioning.references):
        tensors[f"reference.{i}.pixels"] = reference.pixels
    facts = {
        "version": VERSION,
        "encoder": dataclasses.asdict(conditioning.encoder),
        "segments": [{"start": segment.start, "stop": segment.stop} for segment in conditioning.segments],
        "references": [{"size": reference.size, "use": reference.use} for reference in conditioning.references],
    }
    data = serialise({name: tensor.contiguous() for name, tensor in tensors.items()}, {KEY: json.dumps(facts)})
    try:
        files.write_bytes(path, data)  # not save_file, whose files only their owner can read
    except OSError as error:
        raise KilnError(f"{path} could not be written ({error}). Check the folder's free space and rights.") from error


def load(path: Path) -> Conditioning:
    header = read_header(path)
    if KEY not in header.metadata or header.file.size > MAX_BYTES:
        raise KilnError(f"{path} is not a saved conditioning. Choose a file from H3 Kiln Save Conditioning.")
    try:
        facts = json.loads(header.metadata[KEY])
        if facts["version"] > VERSION:
            raise KilnError(f"{path} has format {facts['version']}, and this H3 Kiln reads up to {VERSION}. Update it.")
        return _assemble(facts, read(header.tensors, torch.device("cpu")))
    except KilnError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise KilnError(f"{path} is damaged ({error!r}). Encode and save it again.") from error


def _expect(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(what)


def _assemble(facts: Any, tensors: Tensors) -> Conditioning:
    encoder = EncoderIdentity(
        str(facts["encoder"]["model"]), str(facts["encoder"]["precision"]), facts["encoder"]["width"]
    )
    segments, references = [], []
    for i, steps in enumerate(facts["segments"]):
        embeddings, tags = tensors.pop(f"segment.{i}.embeddings"), tensors.pop(f"segment.{i}.tags")
        _expect(embeddings.dtype == torch.bfloat16 and embeddings.isfinite().all(), "embeddings are not finite bf16")
        _expect(tags.ndim == 1 and len(tags) and embeddings.shape == (len(tags), encoder.width), "shapes disagree")
        _expect(tags.dtype == torch.int64 and set(tags.tolist()) <= {0, 1}, "tags are not 0 and 1")
        segments.append(Segment(embeddings, tags, int(steps["start"]), steps["stop"] and int(steps["stop"])))
    for i, about in enumerate(facts["references"]):
        pixels, (width, height) = tensors.pop(f"reference.{i}.pixels"), map(int, about["size"])
        _expect(pixels.dtype == torch.uint8 and pixels.shape[2:] == (3,), "a reference is not 8-bit RGB")
        _expect(min(width, height, *pixels.shape[:2]) >= MIN_SIDE and about["use"] in USES, "a reference is invalid")
        references.append(Reference(pixels, Size(width, height), about["use"]))
    _expect(any(s.start <= 0 and s.stop is None for s in segments), "no segment applies to every step")
    _expect(len(references) <= MAX_PICTURES and not tensors, "it has too many tensors")
    return Conditioning(tuple(segments), tuple(references), encoder)
