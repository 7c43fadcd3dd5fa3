"""Digests of the files that go into a picture. They follow the content, so a copy has the same one anywhere."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from ..errors import KilnError
from ..loaders.find import Location, fingerprint
from ..pipeline.request import Request
from .models import Models

LENGTH = 16  # hexadecimal digits in a record
SAMPLES = 64
SAMPLE_BYTES = 2**14


def of_models(models: Models, find: Callable[[str, str], Location]) -> dict[str, str]:
    """By "model", "encoder", "vae", "upscaler", "lora 1" and so on."""
    wanted = {
        "model": ("transformer", models.model),
        "encoder": ("encoder", models.encoder),
        "vae": ("vae", models.vae),
    }
    if models.upscaler:
        wanted["upscaler"] = ("upscaler", models.upscaler)
    for number, lora in enumerate(models.loras, 1):
        wanted[f"lora {number}"] = ("lora", lora[0])
    return {role: _of_model(find(kind, name), kind) for role, (kind, name) in wanted.items()}


def _of_model(location: Location, kind: str) -> str:
    parts = sorted(_sampled(*file) for file in fingerprint(location, kind) if os.path.isfile(file[0]))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:LENGTH]


@functools.lru_cache(maxsize=1024)
def _sampled(path: str, size: int, *_times: int) -> bytes:
    """From a megabyte spread over the file. Training changes weights throughout, and 135 GB take minutes to read."""
    digest = hashlib.sha256(str(size).encode())
    stride = max(SAMPLE_BYTES, (size - SAMPLE_BYTES) // (SAMPLES - 1))
    with open(path, "rb", buffering=0) as file:
        for offset in range(0, size, stride):
            file.seek(offset)
            digest.update(file.read(SAMPLE_BYTES))
    return digest.digest()


def picture_paths(request: Request) -> dict[str, Path]:
    """Those of its pictures that are files, by "image 1", "start", "mask" and so on."""
    sources = {f"image {number}": image for number, image in enumerate(request.images, 1)}
    sources |= {"start": request.start, "mask": request.mask}
    return {role: Path(source) for role, source in sources.items() if isinstance(source, str | os.PathLike)}


def of_pictures(request: Request) -> dict[str, str]:
    return {role: sha256(path)[:LENGTH] for role, path in picture_paths(request).items()}


def stamp(path: Path) -> tuple[int, int, int]:
    """Changes whenever the file is written."""
    found = path.stat()
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


def sha256(path: Path) -> str:
    """Of a picture's whole file."""
    try:
        return _sha256(path.absolute(), stamp(path))
    except (OSError, ValueError) as error:
        raise KilnError(f"A picture cannot be read ({error}). Check the path.") from error


@functools.lru_cache(maxsize=2**16)
def _sha256(path: Path, _stamp: tuple[int, int, int]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
