"""Which components a single file holds. This needs neither diffusers nor transformers."""

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ...errors import KilnError
from ..find import MINIATURE, SUBFOLDERS, Location, ModelFolders, is_bare
from ..safetensors.header import File, Header, read_header
from . import gguf, llama_cpp
from .identify import PREFIXES, what_is

T = TypeVar("T")

_WANTED = {
    "encoder": "text encoder. Use one of Comfy-Org's qwen3vl_32b_minimax_h3 files",
    "transformer": "transformer. Use one of Comfy-Org's minimax_h3_image_pruned files",
    "vae": "VAE. Use Comfy-Org's minimax_h3_image_vae_fp16.safetensors",
}


def header_at(path: Path) -> Header:
    """The header of a GGUF or safetensors file, whichever its contents are."""
    file = File.at(path)
    if gguf.is_gguf(file):
        return gguf.read_gguf(file)
    header = read_header(path)
    if "_quantization_metadata" not in header.metadata:
        return header
    try:
        return replace(header, markers=dict(json.loads(header.metadata["_quantization_metadata"])["layers"]))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise KilnError(f"{path} does not say how it is quantised ({error}). Use another file.") from error


def part_of(location: Location, kind: str) -> Header:
    """Of an all-in-one file, that component's tensors under their own names. Of any other file, all."""
    header = header_at(location.path)
    tensors = _under_prefix(header.tensors, kind)
    if not tensors:
        return header
    # Some tools list the quantised layers with the prefix, and some without.
    listed = _under_prefix(header.markers, kind) or header.markers
    markers = {layer: marker for layer, marker in listed.items() if f"{layer}.weight" in tensors}
    return replace(header, tensors=tensors, markers=markers)


def _under_prefix(named: Mapping[str, T], kind: str) -> dict[str, T]:
    return {name[match.end() :]: value for name, value in named.items() if (match := PREFIXES[kind].match(name))}


def header_of(location: Location, kind: str) -> Header:
    """That component's part of the file. A file that holds none is told what it is."""
    header = part_of(location, kind)
    known = what_is(header.tensors)
    if known is None:
        raise KilnError(f"{location.path} is not MiniMax-H3-Image's {_WANTED[kind]}, or the official checkpoint.")
    if known.kind == kind:
        llama_cpp.check_model(header)
        return header
    if known.kind == "transformer":
        raise KilnError(
            f"{location.path} is {known.name}, and holds no {kind}. {known.remedy} Name an encoder and a vae too "
            "(--encoder and --vae, or H3_KILN_ENCODER and H3_KILN_VAE)."
        )
    raise KilnError(f"{location.path} is {known.name}. {known.remedy}")


def holds(location: Location, kind: str) -> bool:
    """Whether the file is this model's component of that kind. A damaged one is an error."""
    header = part_of(location, kind)
    known = what_is(header.tensors)
    return known is not None and known.kind == kind and llama_cpp.other_model(header) is None


@functools.lru_cache(maxsize=4096)
def _file_holds(location: Location, kind: str, file: File) -> bool:
    return holds(location, kind)


def installed(folders: ModelFolders, kind: str) -> list[str]:
    """The names in a loader's list that are this model's, with checkpoint folders first."""

    def is_ours(name: str) -> bool:
        try:
            place = folders.find(kind, name)
            if not place.path.is_dir():
                return _file_holds(place, kind, File.at(place.path))
            parts = (SUBFOLDERS[kind], SUBFOLDERS["transformer"])
            return all((place.path / part).is_dir() for part in parts) or is_bare(place.path, kind)
        except KilnError:
            return False

    return [name for name in folders.names(kind) if name != MINIATURE and is_ours(name)]
