"""Comfy-Org's single files and third parties' requantised ones, recognised by their contents."""

from ...errors import KilnError
from ..find import Location
from ..handles import EncoderHandle, TransformerHandle, VaeHandle
from ..models.checkpoint import blaming
from ..safetensors.header import Header, read_header
from . import encoder, transformer, vae
from .identify import what_is

_WANTED = {
    "encoder": "text encoder. Use one of Comfy-Org's qwen3vl_32b_minimax_h3 files",
    "transformer": "transformer. Use one of Comfy-Org's minimax_h3_image_pruned files",
    "vae": "VAE. Use Comfy-Org's minimax_h3_image_vae_fp16.safetensors",
}


def _header(location: Location, kind: str) -> Header:
    header = read_header(location.path)
    known = what_is(header.tensors)
    if known is None:
        raise KilnError(f"{location.path} is not MiniMax-H3-Image's {_WANTED[kind]}, or the official checkpoint.")
    if known.kind != kind:
        raise KilnError(f"{location.path} is {known.name}. {known.remedy}")
    return header


def open_encoder(location: Location, precision: str) -> EncoderHandle:
    with blaming(location.path):
        return encoder.handle(location, _header(location, "encoder"), precision)


def open_transformer(location: Location, precision: str) -> TransformerHandle:
    with blaming(location.path):
        return transformer.handle(location, _header(location, "transformer"), precision)


def open_vae(location: Location) -> VaeHandle:
    with blaming(location.path):
        return vae.handle(location, _header(location, "vae"))
