"""Comfy-Org's single files, requantised ones, GGUF and all-in-one files, recognised by their contents."""

from ...errors import KilnError
from ..find import Location
from ..handles import EncoderHandle, TransformerHandle, VaeHandle
from ..models.checkpoint import blaming
from ..safetensors.header import Header
from . import encoder, transformer, vae
from .identify import what_is
from .parts import part_of

_WANTED = {
    "encoder": "text encoder. Use one of Comfy-Org's qwen3vl_32b_minimax_h3 files",
    "transformer": "transformer. Use one of Comfy-Org's minimax_h3_image_pruned files",
    "vae": "VAE. Use Comfy-Org's minimax_h3_image_vae_fp16.safetensors",
}


def header_of(location: Location, kind: str) -> Header:
    header = part_of(location, kind)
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
