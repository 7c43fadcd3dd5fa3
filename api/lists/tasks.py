"""From a list's lines to the pictures that are still to be made. Each has a mark that says what it is."""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import KilnError
from ...pipeline.pictures import images, outputs
from ...pipeline.request import Request
from .. import fields
from ..models import Lora, checked_loras, parse_lora
from .names import Pattern, column
from .prompt_file import Line


@dataclass(frozen=True)
class Output:
    folder: Path
    pattern: Pattern | None = None  # without one, a name ends in its picture's mark
    format: str = "png"
    quality: int = outputs.QUALITY

    def finished(self) -> set[str]:
        """The marks of the pictures that are there."""
        suffix, marks = outputs.FORMATS[self.format], set()
        for path in filter(outputs.is_whole, self.folder.glob(f"{'**/' * bool(self.pattern)}*{suffix}")):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # someone else's picture
                named = path.stem.rpartition("-")[2]
                marks.add(json.loads(outputs.texts_of(path)[outputs.RECORD])["mark"] if self.pattern else named)
        return marks


@dataclass(frozen=True)
class Task:
    """One picture."""

    where: str  # its line or its source, for messages
    request: Request
    loras: tuple[Lora, ...] | None  # in place of the command's
    path: Path
    mark: str


def _content(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError) as error:
        raise KilnError(f"A picture cannot be read ({error}). Check the path.") from error


class Tasks:
    def __init__(
        self, output: Output, defaults: Mapping[str, Any], pictures: Mapping[str, Any], file: Path | None
    ) -> None:
        """A line's fields replace `defaults` and `pictures` (images, start, mask). Its paths start beside `file`."""
        self.output, self.defaults, self.pictures, self.file = output, fields.present(defaults), pictures, file
        self._content: Callable[[Any], str] = functools.cache(_content)
        self._repeats = Counter[bytes]()
        # A bad option is one error, not one for each line.
        lenient = {"images": pictures["images"] or [b""], "start": pictures["start"] or b""}
        fields.request_from({**defaults, "prompt": "-"}, print, **lenient)
        for path in filter(None, [*pictures["images"], pictures["start"], pictures["mask"]]):
            images.count_pixels(path, str(path))

    def where(self, line: Line, first: Path | None) -> str:
        return ", ".join([*[f"Line {line.number}"] * bool(self.file), *([first.name] if first else [])])

    def of(self, line: Line, first: Path | None, models: Mapping[str, Any], warn: images.Warn) -> Iterator[Task]:
        """`first` becomes Picture 1."""
        if line.problem:
            raise KilnError(line.problem)
        own, pattern = fields.present(line.fields), self.output.pattern
        values = {column(name): value for name, value in own.items()}
        loras, pictures = self._loras(own), self._pictures(own, first)
        own = {
            name: v
            for name, v in own.items()
            if name in fields.FIELDS or not pattern or column(name) not in pattern.names
        }
        given = fields.with_defaults(self.defaults, own)
        asked = fields.request_from(given, warn, **pictures)
        contents: list[Any] = [[*map(self._content, asked.images)], asked.mask and self._content(asked.mask)]
        contents += [self._content(asked.start)] if asked.start else []
        if source := asked.images[0] if asked.images else asked.start:
            values["stem"] = source.stem
        models = {**models, **({} if loras is None else {"loras": loras})}
        for request in map(asked.single, asked.seeds):
            # Not the line's number, so that lines can be added and moved between runs. A setting at its default is
            # left out, so that a later version's new settings rename nothing.
            settings = request.changed | {"seed": request.seed if "seed" in given else None}
            soft_start = settings.pop("soft_start", False)
            about = [request.prompt, settings, soft_start, contents, models]
            about += [pattern.path(values | {"seed": 0, "line": 0}).as_posix()] if pattern else []
            what = json.dumps(about, sort_keys=True)
            self._repeats[key := hashlib.sha256(what.encode()).digest()] += 1
            mark = hashlib.sha256(f"{what}{self._repeats[key]}".encode()).hexdigest()[:12]
            name = self._name(request, mark, values | {"seed": request.seed, "line": line.number})
            yield Task(self.where(line, first), request, loras, name, mark)

    def _name(self, request: Request, mark: str, values: Mapping[str, Any]) -> Path:
        folder, pattern, suffix = self.output.folder, self.output.pattern, outputs.FORMATS[self.output.format]
        if not pattern:
            words = "-".join(re.findall(r"[^\W_]+", request.prompt[:200].lower()))[:40].strip("-") or "picture"
            return folder / (f"{values['line']:04}-" * bool(self.file) + f"{words}-{mark}{suffix}")
        path = folder / f"{pattern.path(values)}{suffix}"
        if not path.parent.resolve().is_relative_to(folder.resolve()):
            raise KilnError(f"{path.parent} is a link that leads out of the output folder. Choose another --name.")
        return path

    def _loras(self, own: dict[str, Any]) -> tuple[Lora, ...] | None:
        if {"lora", "loras"} <= own.keys():
            raise KilnError("It has both lora and loras. Give one list, as loras.")
        if (given := own.pop("loras", own.pop("lora", None))) is None:
            return None
        if isinstance(given, str):  # a table's cell
            given = [] if given.lower() == "none" else [each.strip() for each in given.split(";") if each.strip()]
        if isinstance(given, list):
            given = [
                parse_lora(re.sub(r"(:-?\d*),(\d+)$", r"\1.\2", each)) if isinstance(each, str) else each
                for each in given
            ]
        beside = ((self._path(name), name, rest) for name, *rest in checked_loras(given))
        return tuple((str(path.absolute()) if os.path.isfile(path) else name, *rest) for path, name, rest in beside)

    def _pictures(self, own: dict[str, Any], first: Path | None) -> dict[str, Any]:
        if {"image", "images"} <= own.keys():
            raise KilnError("It has both image and images. Give one list, as images.")
        pictures: dict[str, Any] = dict(self.pictures)
        pictures |= {name: self._path(own.pop(name)) for name in ("start", "mask") if name in own}
        if (named := own.pop("images", own.pop("image", None))) is not None:
            pictures["images"] = [*map(self._path, named if isinstance(named, list) else [named])]
        return pictures | {"images": [first, *pictures["images"]]} if first else pictures

    def _path(self, name: object) -> Path:
        if not isinstance(name, str):
            raise KilnError(f"{name!r:.60} is not a picture's path. Give it as text.")
        folder = self.file.parent if self.file else Path()
        path = folder / os.path.expanduser(name)
        return path if os.path.exists(path) else folder / os.path.expanduser(name.replace("\\", "/"))
