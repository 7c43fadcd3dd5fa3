"""Each worker reads its own copy of the code and the weights. This finds them, and refuses any that differ."""

import functools
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import libraries
from ..errors import KilnError
from ..loaders.comfyui import model_folders
from ..loaders.component import Component
from ..loaders.find import SAFETENSORS, Location
from ..loaders.handles import EncoderHandle, TransformerHandle, VaeHandle
from ..loaders.lora.adapter import Lora, with_lora
from ..loaders.models.upscaler import open_upscaler
from ..loaders.open import open_encoder, open_transformer, open_vae
from ..loaders.safetensors.header import File, read_header

Plain = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = ("torch", "diffusers", "transformers")
WORKER_CODE = ("*.py", *(f"{name}/**/*.py" for name in ("cluster", "pipeline", "memory", "loaders", "engine")))
SAMPLE_BYTES = 4096
MODELS = "H3_KILN_WORKER_MODELS"


def software() -> dict[str, str]:
    """The pack goes by its files, since two clones with one version number can be many commits apart."""
    found = {name: libraries.version(name) for name in LIBRARIES}
    for path in sorted(path for folder in WORKER_CODE for path in ROOT.glob(folder)):
        digest = hashlib.sha256(path.read_text("utf-8").encode()).hexdigest()
        found[f"H3 Kiln's {path.relative_to(ROOT).as_posix()}"] = digest[:8]
    return found


def check_software(theirs: Mapping[str, str], ours: Mapping[str, str], worker: str) -> None:
    if names := _differing(theirs, ours):
        listed = "; ".join(
            f"{n} is {theirs.get(n, 'missing')} there and {ours.get(n, 'missing')} here" for n in names[:4]
        )
        raise KilnError(f"The software of {worker} differs: {listed}. Install the same versions on every host.")


def _differing(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    return [name for name in {**first, **second} if first.get(name) != second.get(name)]


@functools.lru_cache(maxsize=256)
def _digest(file: File) -> str:
    """Of weights, the names, shapes and the start of each tensor: hashing 135 GB would take minutes."""
    if file.path.suffix.lower() not in SAFETENSORS:
        return hashlib.sha256(file.path.read_bytes()).hexdigest()
    digest = hashlib.sha256()
    with file.path.open("rb", buffering=0) as stream:
        for name, entry in sorted(read_header(file.path).tensors.items()):
            stream.seek(entry.pieces[0].offset)
            digest.update(
                repr((name, entry.shape, entry.dtype)).encode() + stream.read(min(entry.nbytes, SAMPLE_BYTES))
            )
    return digest.hexdigest()


def _files(location: Location, component: Component) -> dict[str, str]:
    def name(path: Path) -> str:
        if path == location.path:
            return "the file"
        return path.relative_to(location.path).as_posix() if path.is_relative_to(location.path) else path.name

    return {name(file.path): _digest(file) for file in component.files}


def describe_upscaler(component: Component) -> Plain:
    return _describe(Location(component.model, component.files[0].path), component)


def _describe(location: Location, component: Component) -> Plain:
    return {
        "kind": component.kind,
        "name": location.name,
        "path": str(location.path.absolute()),
        "comfyui": location.comfyui and str(location.comfyui.absolute()),
        "precision": component.precision,
        "files": _files(location, component),
    }


def describe(model: EncoderHandle | TransformerHandle | VaeHandle | Lora) -> Plain:
    """All that a worker needs to open the same model."""
    plain = _describe(model.location, model.component)
    if isinstance(model, Lora):
        plain |= {"strength": model.strength, "qkv_order": model.qkv_order}
    return plain | {"adapters": [describe(adapter) for adapter in getattr(model, "adapters", ())]}


def _locate(plain: Plain) -> Location:
    """In the worker's own models folder if one is set, else at the same path, else by name as ComfyUI would."""
    kind, name, path = plain["kind"], plain["name"], Path(plain["path"])
    comfyui = Path(plain["comfyui"]) if os.path.isdir(plain["comfyui"] or "") else None
    chosen = os.environ.get(MODELS)
    if not chosen and path.exists():
        return Location(name, path, comfyui)
    folders = model_folders(Path(chosen).expanduser() if chosen else None)
    for candidate in (name, path.name):
        try:
            return Location(name, folders.find(kind, candidate).path, comfyui or folders.comfyui)
        except KilnError:
            continue
    raise KilnError(
        f"The {kind} {name} is not {f'under {chosen}' if chosen else f'at {path}'} on that host. Copy it there, or "
        f"start that host's Ray with {MODELS} set to a folder that holds it and is laid out like ComfyUI's models."
    )


def _check_files(plain: Plain, location: Location, component: Component) -> None:
    if names := _differing(_files(location, component), plain["files"]):
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        raise KilnError(
            f"Its {plain['kind']} {location.path} differs from {plain['path']} on the machine that asked: see "
            f"{listed}. Copy the same files to every host."
        )


def reopen(plain: Plain) -> Any:
    """The handle that `describe` was given, from this host's disk."""
    location = _locate(plain)
    handle: Any
    if plain["kind"] == "upscaler":
        _check_files(plain, location, upscaler := open_upscaler(location))
        return upscaler
    if plain["kind"] == "vae":
        handle = open_vae(location)
    else:
        opener = open_encoder if plain["kind"] == "encoder" else open_transformer
        handle = opener(location, "auto")  # a file may be stored in a precision that cannot be asked for
        _check_files(plain, location, handle.component)
        if handle.component.precision != plain["precision"]:
            handle = opener(location, plain["precision"])
    _check_files(plain, location, handle.component)
    for adapter in plain["adapters"]:
        # Its warnings were given where the LoRA was chosen.
        handle = with_lora(handle, _locate(adapter), adapter["strength"], adapter["qkv_order"], lambda _: None)
        _check_files(adapter, handle.adapters[-1].location, handle.adapters[-1].component)
    return handle
