"""Which components a single file holds. This needs neither diffusers nor transformers."""

import functools
import json
from typing import Any

from ...errors import KilnError
from ..find import MINIATURE, SUBFOLDERS, Location, ModelFolders
from ..safetensors.header import File, Header, read_header, start_of
from .gguf import read_gguf
from .identify import PREFIXES, what_is


def part_of(location: Location, kind: str) -> Header:
    """Of an all-in-one file, that component's tensors under their own names. Of any other file, all."""
    file = File.at(location.path)
    header = read_gguf(file) if start_of(file, 4) == b"GGUF" else read_header(location.path)

    def own(named: dict[str, Any]) -> dict[str, Any]:
        found = {name[match.end() :]: value for name, value in named.items() if (match := PREFIXES[kind].match(name))}
        return found or {
            name: each for name, each in named.items() if not any(p.match(name) for p in PREFIXES.values())
        }

    if not any(map(PREFIXES[kind].match, header.tensors)):
        return header
    listed = json.loads(header.metadata.get("_quantization_metadata", '{"layers": {}}'))["layers"]
    tensors = own(header.tensors)
    markers = {"layers": {layer: marker for layer, marker in own(listed).items() if f"{layer}.weight" in tensors}}
    return Header(header.file, tensors, header.metadata | {"_quantization_metadata": json.dumps(markers)})


def holds(location: Location, kind: str) -> bool:
    return getattr(what_is(part_of(location, kind).tensors), "kind", None) == kind


@functools.lru_cache(maxsize=4096)
def _usable(location: Location, kind: str, file: File) -> bool:
    name = location.name.lower()
    # A language model's GGUF lists its whole vocabulary, which takes seconds to parse.
    return (not name.endswith(".gguf") or "h3" in name or "minimax" in name) and holds(location, kind)


def installed(folders: ModelFolders, kind: str) -> list[str]:
    """The names in a loader's list that are this model's, with checkpoint folders first."""

    def is_ours(name: str) -> bool:
        try:
            place = folders.find(kind, name)
            if place.path.is_dir():
                return all((place.path / SUBFOLDERS[each]).is_dir() for each in (kind, "transformer"))
            return _usable(place, kind, File.at(place.path))
        except (KilnError, ValueError, LookupError):
            return False

    return [name for name in folders.names(kind) if name != MINIATURE and is_ours(name)]
