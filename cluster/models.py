"""Each worker reads its own copy of a model. This describes one, finds it there, and refuses one that differs."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict, TypeVar

from ..errors import KilnError
from ..loaders.comfyui import model_folders
from ..loaders.component import Component
from ..loaders.find import SAFETENSORS, Location
from ..loaders.handles import Adapter, EncoderHandle, TransformerHandle, VaeHandle
from ..loaders.lora.adapter import Lora, with_lora
from ..loaders.models.upscaler import open_upscaler
from ..loaders.open import open_encoder, open_transformer, open_vae
from ..loaders.safetensors.header import File, read_header
from .consistency import LISTED, differing

MODELS = "H3_KILN_WORKER_MODELS"
SAMPLE_BYTES = 4096
SAMPLES = 8192  # of a file that is not safetensors. They cover a tokenizer whole, and every matrix of a GGUF.
Handle = TypeVar("Handle", EncoderHandle, TransformerHandle)


class Description(TypedDict):
    """All that a worker needs to open the same model."""

    kind: str
    name: str
    path: str
    comfyui: str | None
    precision: str
    files: dict[str, str]  # each one's digest


class LoraDescription(TypedDict):
    model: Description
    strength: float
    qkv_order: str


def describe(location: Location, component: Component) -> Description:
    return {
        "kind": component.kind,
        "name": location.name,
        "path": str(location.path.absolute()),
        "comfyui": str(location.comfyui.absolute()) if location.comfyui else None,
        "precision": component.precision,
        "files": _digests(location, component),
    }


def describe_upscaler(upscaler: Component) -> Description:
    return describe(Location(upscaler.model, upscaler.files[0].path), upscaler)


def describe_lora(lora: Adapter) -> LoraDescription:
    if not isinstance(lora, Lora) or lora.location is None:
        raise KilnError(
            f"A cluster reads each LoRA from its file, and a node has changed {lora.component.model} since it was "
            "loaded. Add it with H3 Kiln LoRA, or leave the cluster out."
        )
    return {"model": describe(lora.location, lora.component), "strength": lora.strength, "qkv_order": lora.qkv_order}


def reopen_encoder(model: Description) -> EncoderHandle:
    return _in_its_precision(model, open_encoder)


def reopen_transformer(model: Description, loras: list[LoraDescription]) -> TransformerHandle:
    handle = _in_its_precision(model, open_transformer)
    for lora in loras:
        location = _locate(lora["model"])
        # Its warnings were given where the LoRA was chosen.
        handle = with_lora(handle, location, lora["strength"], lora["qkv_order"], lambda warning: None)
        _check_files(lora["model"], location, handle.adapters[-1].component)
    return handle


def reopen_vae(model: Description) -> VaeHandle:
    handle = open_vae(_locate(model))
    _check_files(model, handle.location, handle.component)
    return handle


def reopen_upscaler(model: Description) -> Component:
    location = _locate(model)
    upscaler = open_upscaler(location)
    _check_files(model, location, upscaler)
    return upscaler


def _in_its_precision(model: Description, opener: Callable[[Location, str], Handle]) -> Handle:
    location = _locate(model)
    handle = opener(location, "auto")  # a file may be stored in a precision that cannot be asked for
    _check_files(model, location, handle.component)
    if handle.component.precision == model["precision"]:
        return handle
    return opener(location, model["precision"])


def _locate(model: Description) -> Location:
    """In the worker's own models folder if one is set, else at the same path, else by name as ComfyUI would."""
    kind, name = model["kind"], model["name"]
    path = Path(model["path"])
    comfyui = Path(model["comfyui"]) if model["comfyui"] and os.path.isdir(model["comfyui"]) else None
    chosen = os.environ.get(MODELS)
    if not chosen and path.exists():
        return Location(name, path, comfyui)
    folders = model_folders(Path(chosen).expanduser() if chosen else None)
    for candidate in (name, path.name):
        try:
            return Location(name, folders.find(kind, candidate).path, comfyui or folders.comfyui)
        except KilnError:
            continue
    place = f"under {chosen}" if chosen else f"at {path}"
    raise KilnError(
        f"The {kind} {name} is not {place} on that host. Copy it there, or start that host's Ray with {MODELS} set "
        "to a folder that holds it and is laid out like ComfyUI's models."
    )


def _check_files(model: Description, location: Location, component: Component) -> None:
    names = differing(_digests(location, component), model["files"])
    if not names:
        return
    listed = ", ".join(names[:LISTED])
    if len(names) > LISTED:
        listed += f" and {len(names) - LISTED} more"
    raise KilnError(
        f"Its {model['kind']} {location.path} differs from {model['path']} on the machine that asked: see {listed}. "
        "Copy the same files to every host."
    )


def _digests(location: Location, component: Component) -> dict[str, str]:
    """Of the component's files, by names that are the same on every host."""

    def name(path: Path) -> str:
        if path == location.path:
            return "the file"
        return path.relative_to(location.path).as_posix() if path.is_relative_to(location.path) else path.name

    return {name(file.path): _digest(file) for file in component.files}


@functools.lru_cache(maxsize=256)
def _digest(file: File) -> str:
    """From samples, since hashing 135 GB would take minutes."""
    digest = hashlib.sha256()
    with file.path.open("rb", buffering=0) as stream:
        for label, offset, length in _samples(file):
            stream.seek(offset)
            digest.update(label.encode() + stream.read(length))
    return digest.hexdigest()


def _samples(file: File) -> Iterator[tuple[str, int, int]]:
    """What each sample is, its offset and its length: the start of each tensor, or else evenly spread."""
    if file.path.suffix.lower() in SAFETENSORS:
        for name, entry in sorted(read_header(file.path).tensors.items()):
            yield repr((name, entry.shape, entry.dtype)), entry.pieces[0].offset, min(entry.nbytes, SAMPLE_BYTES)
        return
    stride = max(SAMPLE_BYTES, file.size // SAMPLES)
    for offset in range(0, file.size, stride):
        yield f"{offset} of {file.size}", offset, SAMPLE_BYTES
