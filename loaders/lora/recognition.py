"""Few-step LoRAs, which need a schedule of their own. Only a file's contents may change the schedule."""

import functools
import hashlib

from ..checksums import measure
from ..few_step import UNKNOWN, published_as, sounds_few_step, titles
from ..safetensors.header import File
from .source import Source

# The `spacing` of each published pDMD LoRA, by its size and then its SHA-256. Any LoRA of the same rank has nearly the
# same size, so the size only says which files are worth hashing.
PUBLISHED = {
    1_383_680_256: {"c0a88d9c1de401e50894424a6b9a73e46b4f0d977e181e48642fdcfe98ede435": "pdmd_image"},
    1_383_680_648: {"3179e630c3fbd96b9ad7aec3a54fe23fa0ddc63e4afb64607f10cdb3d05c862a": "pdmd_video"},
    1_956_194_168: {"5feaeef13df31f98f36364a95e7ce9e8ff0afd71570d1c53d7c3be599e3a0f22": "pdmd_video"},
}


def few_step_of(source: Source) -> str | None:
    """The `spacing` that the LoRA needs; UNKNOWN if it only sounds like a few-step one; None for any other."""
    if source.file and (spacing := _published(source.file)):
        return spacing
    title = " ".join(titles(source.metadata))
    if spacing := published_as(title):
        return spacing
    return UNKNOWN if sounds_few_step(f"{source.name} {title}") else None


@functools.lru_cache(maxsize=64)
def _published(file: File) -> str | None:
    if file.size not in PUBLISHED:
        return None
    return PUBLISHED[file.size].get(measure(file.path, hashlib.sha256()))
