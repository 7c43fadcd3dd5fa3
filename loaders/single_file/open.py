"""Comfy-Org's single files, requantised ones, GGUF and all-in-one files, recognised by their contents."""

import json
from typing import Any

from ...errors import KilnError
from ..find import Location
from ..handles import EncoderHandle, TransformerHandle, VaeHandle
from ..models.checkpoint import blaming
from ..safetensors.header import File, Header, read_header, start_of
from . import encoder, transformer, vae
from .gguf import read_gguf
from .identify import PREFIXES, what_is

_WANTED = {
    "encoder": "text encoder. Use one of Comfy-Org's qwen3vl_32b_minimax_h3 files",
    "transformer": "transformer. Use one of Comfy-Org's minimax_h3_image_pruned files",
    "vae": "VAE. Use Comfy-Org's minimax_h3_image_vae_fp16.safetensors",
}


def _part(location: Location, kind: str) -> Header:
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
    return getattr(what_is(_part(location, kind).tensors), "kind", None) == kind


def header_of(location: Location, kind: str) -> Header:
    header = _part(location, kind)
    known = what_is(header.tensors)
    if known is None:
        raise KilnError(f"{location.path} is not MiniMax-H3-Image's {_WANTED[kind]}, or the official checkpoint.")
    if known.kind == "transformer" != kind:
        raise KilnError(
            f"{location.path} is {known.name}, and holds no {kind}. {known.remedy} Name an encoder and a vae too "
            "(--encoder and --vae, or H3_KILN_ENCODER and H3_KILN_VAE)."
        )
    if known.kind != kind:
        raise KilnError(f"{location.path} is {known.name}. {known.remedy}")
    return header


def open_encoder(location: Location, precision: str) -> EncoderHandle:
    with blaming(location.path):
        return encoder.handle(location, header_of(location, "encoder"), precision)


def open_transformer(location: Location, precision: str) -> TransformerHandle:
    with blaming(location.path):
        return transformer.handle(location, header_of(location, "transformer"), precision)


def open_vae(location: Location) -> VaeHandle:
    with blaming(location.path):
        return vae.handle(location, header_of(location, "vae"))
