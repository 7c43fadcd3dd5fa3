"""A conditioning as a safetensors file, so that one machine can encode and another sample."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save as serialise

from .. import files
from ..engine.conditioning import IMAGE_TAG, TEXT_TAG, USES, Conditioning, EncoderIdentity, Reference, Segment
from ..engine.pictures.references import MAX_PICTURES, MIN_SIDE
from ..engine.size import Size
from ..engine.text.weights import MAX_WEIGHT
from ..engine.weights import Tensors
from ..errors import KilnError
from .safetensors.header import read_header
from .safetensors.reader import read

KEY = "h3_kiln_conditioning"
VERSION = 2  # it adds prompt weights. A file without any is still written as 1, which older releases read.
MAX_BYTES = 4 * 10**9
Facts = dict[str, Any]  # JSON from the file, not yet checked


def save(conditioning: Conditioning, path: Path) -> None:
    tensors: Tensors = {}
    for i, segment in enumerate(conditioning.segments):
        tensors |= {f"segment.{i}.embeddings": segment.embeddings, f"segment.{i}.tags": segment.tags}
        if segment.weights is not None:
            tensors[f"segment.{i}.weights"] = segment.weights
    for i, reference in enumerate(conditioning.references):
        tensors[f"reference.{i}.pixels"] = reference.pixels
    weighted = any(segment.weights is not None for segment in conditioning.segments)
    facts = {
        "version": VERSION if weighted else 1,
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
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise KilnError(f"{path} is damaged ({error!r}). Encode and save it again.") from error


def _expect(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(what)


def _assemble(facts: Facts, tensors: Tensors) -> Conditioning:
    """Takes each tensor that it uses out of `tensors`."""
    about = facts["encoder"]
    encoder = EncoderIdentity(str(about["model"]), str(about["precision"]), about["width"])
    segments = [_segment(f"segment.{i}", steps, tensors, encoder.width) for i, steps in enumerate(facts["segments"])]
    references = [_reference(f"reference.{i}", each, tensors) for i, each in enumerate(facts["references"])]
    _expect(any(each.start <= 0 and each.stop is None for each in segments), "no segment applies to every step")
    _expect(len(references) <= MAX_PICTURES and not tensors, "it has too many tensors")
    weighted = any(segment.weights is not None for segment in segments)
    return Conditioning(tuple(segments), tuple(references), encoder, prompt_weights=weighted)


def _segment(name: str, steps: Facts, tensors: Tensors, width: int) -> Segment:
    embeddings = tensors.pop(f"{name}.embeddings")
    tags = tensors.pop(f"{name}.tags")
    weights = tensors.pop(f"{name}.weights", None)
    _expect(embeddings.dtype == torch.bfloat16 and embeddings.isfinite().all(), "embeddings are not finite bf16")
    _expect(tags.ndim == 1 and len(tags) and embeddings.shape == (len(tags), width), "shapes disagree")
    _expect(tags.dtype == torch.int64 and set(tags.tolist()) <= {IMAGE_TAG, TEXT_TAG}, "tags are not 0 and 1")
    if weights is not None:
        _expect(weights.dtype == torch.float32 and weights.shape == tags.shape, "weights do not fit the tokens")
        _expect((weights.abs() <= MAX_WEIGHT).all(), "a weight is out of range")
    stop = None if steps["stop"] is None else int(steps["stop"])
    return Segment(embeddings, tags, int(steps["start"]), stop, weights)


def _reference(name: str, about: Facts, tensors: Tensors) -> Reference:
    pixels = tensors.pop(f"{name}.pixels")
    size = Size(*map(int, about["size"]))
    _expect(pixels.dtype == torch.uint8 and pixels.shape[2:] == (3,), "a reference is not 8-bit RGB")
    _expect(min(*size, *Size.of_pixels(pixels)) >= MIN_SIDE and about["use"] in USES, "a reference is invalid")
    return Reference(pixels, size, about["use"])
