"""From a location to a checked handle. Importing this needs no heavy library."""

import functools
from typing import TYPE_CHECKING

from .. import libraries
from ..errors import KilnError
from .find import Fingerprint, Location, fingerprint

if TYPE_CHECKING:
    from .handles import EncoderHandle, TransformerHandle, VaeHandle

ENCODER_PRECISIONS = ("auto", "nf4", "bf16")
QKV_ORDERS = ("auto", "stacked", "interleaved")  # of a LoRA
TRANSFORMER_PRECISIONS = ("auto", "bf16", "int8", "fp8", "nvfp4")

# Handles hold no weights, and the real encoder's takes seconds to make. A fingerprint in the key notices changed files.
_remembered = functools.lru_cache(maxsize=6)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise KilnError(f"{name} is {value!r}. Choose one of {', '.join(choices)}.")


def open_encoder(location: Location, precision: str = "auto") -> "EncoderHandle":
    check_choice("The encoder's precision", precision, ENCODER_PRECISIONS)
    return _encoder(location, fingerprint(location, "encoder"), precision)


def open_transformer(location: Location, precision: str = "auto") -> "TransformerHandle":
    check_choice("The transformer's precision", precision, TRANSFORMER_PRECISIONS)
    return _transformer(location, fingerprint(location, "transformer"), precision)


def open_vae(location: Location) -> "VaeHandle":
    return _vae(location, fingerprint(location, "vae"))


@_remembered
def _encoder(location: Location, files: Fingerprint, precision: str) -> "EncoderHandle":
    libraries.require()
    from .models.encoder import open_folder
    from .single_file.encoder import open_file

    return open_folder(location, precision) if location.path.is_dir() else open_file(location, precision)


@_remembered
def _transformer(location: Location, files: Fingerprint, precision: str) -> "TransformerHandle":
    libraries.require()
    from .models.transformer import open_folder
    from .single_file.transformer import open_file

    return open_folder(location, precision) if location.path.is_dir() else open_file(location, precision)


@_remembered
def _vae(location: Location, files: Fingerprint) -> "VaeHandle":
    libraries.require()
    from .models.vae import open_folder
    from .single_file.vae import open_file

    return open_folder(location) if location.path.is_dir() else open_file(location)
