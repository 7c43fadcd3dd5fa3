"""From a location to a checked handle. Importing this needs no heavy library."""

import functools
from typing import TYPE_CHECKING, Any

from .. import libraries
from ..errors import KilnError
from .find import Location, fingerprint

if TYPE_CHECKING:
    from .handles import EncoderHandle, TransformerHandle, VaeHandle

ENCODER_PRECISIONS = ("auto", "nf4", "bf16")
QKV_ORDERS = ("auto", "stacked", "interleaved")  # of a LoRA
TRANSFORMER_PRECISIONS = ("auto", "bf16", "int8", "fp8", "nvfp4")


# Handles hold no weights, and the real encoder's takes seconds to make.
@functools.lru_cache(maxsize=8)
def _open(kind: str, location: Location, files: object, *precision: str) -> Any:
    libraries.require()
    if location.path.is_dir():
        from .models import encoder, transformer, vae

        return {"encoder": encoder, "transformer": transformer, "vae": vae}[kind].open_folder(location, *precision)
    from .single_file import open as single_file

    return getattr(single_file, f"open_{kind}")(location, *precision)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise KilnError(f"{name} is {value!r}. Choose one of {', '.join(choices)}.")


def open_encoder(location: Location, precision: str = "auto") -> "EncoderHandle":
    check_choice("The encoder's precision", precision, ENCODER_PRECISIONS)
    return _open("encoder", location, fingerprint(location, "encoder"), precision)


def open_transformer(location: Location, precision: str = "auto") -> "TransformerHandle":
    check_choice("The transformer's precision", precision, TRANSFORMER_PRECISIONS)
    return _open("transformer", location, fingerprint(location, "transformer"), precision)


def open_vae(location: Location) -> "VaeHandle":
    return _open("vae", location, fingerprint(location, "vae"))
