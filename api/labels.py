"""What the command, the routes and the class write into a picture: its record, and a graph that makes it again."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..engine.size import Size
from ..pipeline import record as records
from ..pipeline.pictures import outputs
from ..pipeline.pictures.photo import Photo
from ..pipeline.record import Record
from ..pipeline.request import Request
from .graph import graph
from .models import Models

LOSSY_FORMATS = ("jpeg", "webp")


def format_named(text: str) -> str:
    """A format's name, from that or from a suffix."""
    name = text.strip().lower().removeprefix(".")
    return {"jpg": "jpeg", "tif": "tiff"}.get(name, name)


def labels(
    models: Models, request: Request, record: Record, identities: Mapping[str, str], size: Size | None = None
) -> dict[str, str]:
    """The texts for the picture of `request` that `record` belongs to. `models` have names, and no paths."""
    named = _by_file_name(request.single(record["seed"]))
    whole = records.with_request(record, named, identities)
    if record["steps"] != named.step_count:  # a few-step LoRA's own, where the canvas would fill in the usual count
        named = named.replace(steps=record["steps"])
    return records.texts(whole, {"prompt": graph(models, named, size=size)})


def _by_file_name(request: Request) -> Request:
    """Pictures that are not files are called Picture 1 and so on."""
    names = {}
    for name, source in request.sources.items():
        names[name] = Path(source).name if isinstance(source, str | os.PathLike) else name
    return request.with_sources(names)


@dataclass(frozen=True)
class Writer:
    """Turns the pictures of one request into labelled files."""

    models: Models
    request: Request
    identities: Mapping[str, str]
    format: str
    quality: int
    warn: Callable[[str], None]
    notes: Record = field(default_factory=dict)  # a list's own entries for the record

    def __call__(self, photo: Photo, record: Record) -> bytes:
        record = record | self.notes
        if self.format in LOSSY_FORMATS:
            record["quality"] = self.quality
        texts = labels(self.models, self.request, record, self.identities, photo.size)
        return outputs.write(photo, self.format, self.quality, texts, self.warn)


def paths_from(folder: Path, files: Mapping[str, Path]) -> dict[str, str]:
    """The way to each file, for the record of a picture in `folder`. It never spells out the user's home."""
    start = folder.resolve()
    home = Path(os.path.expanduser("~")).resolve()
    paths = {}
    for role, file in files.items():
        path = file.parent.resolve() / file.name
        if path.is_relative_to(home) and not start.is_relative_to(home):
            path = "~" / path.relative_to(home)
        elif path.anchor == start.anchor:  # on Windows, the same drive
            path = Path(os.path.relpath(path, start))
        paths[role] = path.as_posix()
    return paths
