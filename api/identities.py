"""Digests of the files that go into a picture. They follow the content, so a copy has the same one anywhere."""

import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import KilnError
from ..loaders.find import SUBFOLDERS, Location, fingerprint
from ..loaders.lora.settings import own_config
from ..pipeline.request import Request
from .models import Find, Lora, Models

LENGTH = 16  # hexadecimal digits in a record
MODEL_SUFFIXES = (".safetensors", ".gguf", ".json")
SAMPLES = 64
SAMPLE_BYTES = 2**14


def of_models(models: Models, find: Find) -> dict[str, str]:
    """By "model", "encoder", "vae", "upscaler", "lora 1" and so on."""
    wanted = {
        "model": ("transformer", models.model),
        "encoder": ("encoder", models.encoder),
        "vae": ("vae", models.vae),
    }
    if models.upscaler:
        wanted["upscaler"] = ("upscaler", models.upscaler)
    for number, lora in enumerate(models.loras, 1):
        wanted[f"lora {number}"] = ("lora", lora.name)
    return {role: of_model(find(kind, name), kind) for role, (kind, name) in wanted.items()}


def of_model(location: Location, kind: str) -> str:
    stamps = [stamp for stamp in fingerprint(location, kind) if _is_part(Path(stamp.path), location, kind)]
    parts = sorted(_sampled(*stamp) for stamp in stamps)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:LENGTH]


def _is_part(path: Path, location: Location, kind: str) -> bool:
    """Whether the file goes into a picture. One that merely lies there must not make finished pictures stale."""
    if path == location.path:
        return True
    if kind == "lora":
        return path == own_config(location.path)
    if path.name.startswith(".") or path.suffix.lower() not in MODEL_SUFFIXES or not path.is_file():
        return False
    # The Hub's repository has the transformer and the VAE a second time, in their original layout.
    has_own_folder = (location.path / SUBFOLDERS.get(kind, "")).is_dir()
    return not (has_own_folder and path.parent.name in ("transformer", "vae") and path.parent != location.path)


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


def lora_paths(loras: Sequence[Lora]) -> dict[str, Path]:
    """Those that were given as paths, and not by the names that ComfyUI lists."""
    paths = {f"lora {number}": Path(os.path.expanduser(lora.name)) for number, lora in enumerate(loras, 1)}
    return {role: path for role, path in paths.items() if os.path.isfile(path)}


def of_pictures(request: Request) -> dict[str, str]:
    """Of those that are plain files. Whoever reads a missing one reports it."""
    return {role: of_picture(path) for role, path in picture_paths(request).items() if os.path.isfile(path)}


def of_picture(path: Path) -> str:
    return sha256(path)[:LENGTH]


def stamp(path: Path) -> str | None:
    """Changes whenever the file is written. None if it is not there."""
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def sha256(path: Path) -> str:
    """Of a picture's whole file."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise KilnError(f"{path} is a folder, a pipe or a device. Give a picture's file.")
    try:
        return _sha256(path.absolute(), stamp(path))
    except (OSError, ValueError) as error:
        raise KilnError(f"A picture cannot be read ({error}). Check the path.") from error


@functools.lru_cache(maxsize=2**16)
def _sha256(path: Path, _stamp: str | None) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
