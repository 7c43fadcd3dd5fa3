"""From a list's lines to its pictures. Each has a mark: a digest of what was asked for, which says what it is."""

import glob
import hashlib
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ...errors import KilnError
from ...pipeline.pictures import images, outputs
from ...pipeline.request import Request
from .. import fields, identities
from ..models import Lora, checked_loras, parse_lora
from .lines import Line
from .names import Pattern, first_words
from .tables import column

MARK_DIGITS = 12
_ANY_SEED = "9" * 21  # longer than any real one


@dataclass(frozen=True)
class Output:
    folder: Path
    pattern: Pattern | None = None  # without one, a name ends in its picture's mark
    format: str = "png"
    quality: int = outputs.QUALITY

    @property
    def suffix(self) -> str:
        return outputs.FORMATS[self.format]


@dataclass(frozen=True)
class Item:
    """A line, and what it is applied to."""

    line: Line
    first: Path | None = None  # the picture from a folder that becomes Picture 1
    models: Mapping[str, Any] = field(default_factory=dict)  # choices in place of the command's and the line's
    variant: Mapping[str, Any] = field(default_factory=dict)  # what a comparison has changed, for names and messages


@dataclass(frozen=True)
class Task:
    """One picture."""

    where: str  # its line or its source, for messages
    request: Request
    models: Mapping[str, Any]  # choices in place of the command's
    identities: Mapping[str, str]  # of the files that go into it
    stamps: Mapping[Path, str | None]  # of its pictures, when they were read for the mark
    mark: str
    path: Path
    with_any_seed: str | None  # a glob for its name, if that holds a seed which another run would draw differently


class Catalogue(Protocol):
    """Knows the command's models, with some of the choices replaced."""

    def described(self, choices: Mapping[str, Any]) -> dict[str, Any]: ...

    def identities(self, choices: Mapping[str, Any]) -> dict[str, str]: ...


class Tasks:
    def __init__(
        self,
        output: Output,
        defaults: Mapping[str, Any],
        pictures: Mapping[str, Any],
        file: Path | None,
        catalogue: Catalogue,
    ) -> None:
        """A line's fields replace `defaults` and `pictures` (images, start, mask). Its paths start beside `file`."""
        self.output = output
        self._defaults = fields.present(defaults)
        self._pictures = pictures
        self._file = file
        self._catalogue = catalogue
        self._repeats = Counter[bytes]()
        self._check_options()

    def _check_options(self) -> None:
        """A bad option is one error, and not one for each line."""
        fields.check_alone(self._defaults, may_edit=True)
        for path in (*self._pictures["images"], self._pictures["start"], self._pictures["mask"]):
            if path:
                images.count_pixels(path, str(path), sys.maxsize)  # its limit depends on each line's settings

    def where(self, item: Item) -> str:
        parts = []
        if self._file:
            parts.append(f"Line {item.line.number}")
        if item.first:
            parts.append(item.first.name)
        parts += [f"{name}={value}" for name, value in item.variant.items()]
        return ", ".join(parts)

    def of(self, item: Item, warn: Callable[[str], None]) -> list[Task]:
        """One for each seed."""
        if item.line.problem:
            raise KilnError(item.line.problem)
        own = fields.present(item.line.fields)
        values = {column(name): value for name, value in {**own, **item.variant}.items()}
        models = {**self._take_loras(own), **item.models}
        pictures = self._take_pictures(own, item.first)
        given = fields.with_defaults(self._defaults, self._without_name_columns(own))
        asked = fields.request_from(given, warn, **pictures)
        if source := asked.images[0] if asked.images else asked.start:
            values["stem"] = source.stem
        values["line"] = item.line.number

        stamps = {path: identities.stamp(path) for path in identities.picture_paths(asked).values()}
        files = self._catalogue.identities(models) | identities.of_pictures(asked)
        drawn = "seed" not in given
        tasks = []
        for seed in asked.seeds:
            request = asked.single(seed)
            mark = self._mark(request, drawn, models, values)
            path = self._path_for(request, mark, values | {"seed": seed})
            with_any_seed = self._with_any_seed(values) if drawn else None
            tasks.append(Task(self.where(item), request, models, files, stamps, mark, path, with_any_seed))
        return tasks

    def _without_name_columns(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """A column that only --name uses is no unknown field."""
        in_names = self.output.pattern.names if self.output.pattern else set()
        return {name: value for name, value in own.items() if name in fields.FIELDS or column(name) not in in_names}

    def _mark(self, request: Request, drawn: bool, models: Mapping[str, Any], values: Mapping[str, Any]) -> str:
        """Released lists carry on by this digest, so its form never changes.

        It leaves out the line's number, so that lines can be moved, and settings at their defaults, so that a later
        version's new settings rename nothing.
        """
        settings = request.changed | {"seed": None if drawn else request.seed}
        if request.sigmas:
            settings["sigmas"] = request.sigmas
        soft_start = settings.pop("soft_start", False)
        contents: list[object] = [[identities.sha256(path) for path in request.images]]
        contents.append(identities.sha256(request.mask) if request.mask else None)
        if request.start:
            contents.append(identities.sha256(request.start))
        about = [request.prompt, settings, soft_start, contents, self._catalogue.described(models)]
        if self.output.pattern:
            about.append(self.output.pattern.path({**values, "seed": 0, "line": 0}).as_posix())
        text = json.dumps(about, sort_keys=True)

        # A repeated line gets a picture of its own.
        key = hashlib.sha256(text.encode()).digest()
        self._repeats[key] += 1
        return hashlib.sha256(f"{text}{self._repeats[key]}".encode()).hexdigest()[:MARK_DIGITS]

    def _path_for(self, request: Request, mark: str, values: Mapping[str, Any]) -> Path:
        output = self.output
        if not output.pattern:
            number = f"{values['line']:04}-" if self._file else ""
            return output.folder / f"{number}{first_words(request.prompt)}-{mark}{output.suffix}"
        path = output.folder / f"{output.pattern.path(values)}{output.suffix}"
        if not path.parent.resolve().is_relative_to(output.folder.resolve()):
            raise KilnError(f"{path.parent} is a link that leads out of the output folder. Choose another --name.")
        return path

    def _with_any_seed(self, values: Mapping[str, Any]) -> str | None:
        pattern = self.output.pattern
        if not pattern or "seed" not in pattern.names:
            return None
        name = pattern.path({**values, "seed": _ANY_SEED}).as_posix()
        return re.sub(f"({_ANY_SEED})+", "*", glob.escape(name)) + self.output.suffix

    def _take_loras(self, own: dict[str, Any]) -> dict[str, tuple[Lora, ...]]:
        if "lora" in own and "loras" in own:
            raise KilnError("It has both lora and loras. Give one list, as loras.")
        given = own.pop("loras", None) if "loras" in own else own.pop("lora", None)
        if given is None:
            return {}
        if isinstance(given, str):
            given = split_loras(given)
        if isinstance(given, list):
            given = [_lora_from_cell(each) if isinstance(each, str) else each for each in given]
        return {"loras": tuple(self._beside_the_list(lora) for lora in checked_loras(given))}

    def _beside_the_list(self, lora: Lora) -> Lora:
        path = self._path(lora.name)
        return lora._replace(name=str(path.absolute())) if os.path.isfile(path) else lora

    def _take_pictures(self, own: dict[str, Any], first: Path | None) -> dict[str, Any]:
        if "image" in own and "images" in own:
            raise KilnError("It has both image and images. Give one list, as images.")
        pictures = dict(self._pictures)
        for role in ("start", "mask"):
            if role in own:
                pictures[role] = self._path(own.pop(role))
        named = own.pop("images", None) if "images" in own else own.pop("image", None)
        if named is not None:
            names = named if isinstance(named, list) else [named]
            pictures["images"] = [self._path(name) for name in names]
        if first:
            pictures["images"] = [first, *pictures["images"]]
        return pictures

    def _path(self, name: object) -> Path:
        if not isinstance(name, str) or "\0" in name:
            raise KilnError(f"{name!r:.60} is not a file's path. Give it as text.")
        folder = self._file.parent if self._file else Path()
        path = folder / os.path.expanduser(name)
        if os.path.exists(path):
            return path
        return folder / os.path.expanduser(name.replace("\\", "/"))  # a list from Windows


def split_loras(cell: str) -> list[str]:
    if cell.strip().lower() == "none":
        return []
    return [part.strip() for part in cell.split(";") if part.strip()]


def _lora_from_cell(text: str) -> Lora:
    """Its strength may have a decimal comma."""
    return parse_lora(re.sub(r"(:-?\d*),(\d+(?::[a-z]+)?)$", r"\1.\2", text))
