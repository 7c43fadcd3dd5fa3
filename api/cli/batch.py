"""Works through a list of prompts into a folder. A picture's name tells what it is, so a second run carries on."""

import contextlib
import functools
import hashlib
import json
import os
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ... import files
from ...engine.progress import Progress
from ...errors import KilnError
from ...pipeline import images
from ...pipeline.request import Request
from .. import fields
from ..graph import by_file_name, labelled
from ..http.client import Remote, ServerError
from ..models import Models
from ..runner import Runner
from .prompt_file import Line

_SIZE = {"size", "width", "height"}


@dataclass(frozen=True)
class Task:
    """One picture."""

    line: int
    request: Request
    path: Path


class _Bar(Progress):
    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self._stage = ""

    def update(self, stage: str, done: int, total: int) -> None:
        if self._bar is None or stage != self._stage or done < self._bar.n:
            self.close()
            layout = "{l_bar}{bar}| {elapsed}<{remaining}"
            self._bar, self._stage = tqdm(desc=stage, total=total, leave=False, disable=None, bar_format=layout), stage
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _say(text: str) -> None:
    tqdm.write(text, sys.stderr)


def _times(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{stage} {time:.2f} s" for stage, time in seconds.items())


def _content(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError) as error:
        raise KilnError(f"A picture cannot be read ({error}). Check the path.") from error


def _is_whole(path: Path) -> bool:
    """Ours are written in one step, but a copy of the folder may have been cut short."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        return file.read(4) == b"IEND"
    return False


class Batch:
    def __init__(
        self,
        output: Path,
        defaults: Mapping[str, Any],
        pictures: Mapping[str, Any],
        folder: Path,
        numbered: bool,
    ) -> None:
        """A line's fields replace `defaults` and `pictures` (images, start, mask). Its paths start from `folder`."""
        self.output, self.defaults, self.pictures = output, defaults, pictures
        self.folder, self.numbered = folder, numbered
        self.made = self.skipped = self.failed = self.planned = 0
        self._seconds: dict[str, float] = defaultdict(float)
        self._warned: set[str] = set()
        self._content: Callable[[Any], str] = functools.cache(_content)
        # A bad option is one error, not one for each line.
        lenient = {"images": pictures["images"] or [b""], "start": pictures["start"] or b""}
        fields.request_from({**defaults, "prompt": "-"}, _say, **lenient)
        for path in filter(None, [*pictures["images"], pictures["start"], pictures["mask"]]):
            images.count_pixels(path, str(path))

    def here(self, lines: Sequence[Line], wanted: Mapping[str, Any], hardware: Mapping[str, Any]) -> None:
        models = Models.choose(**wanted)
        identity = json.loads(json.dumps(models.described()))
        if not (tasks := self._plan(lines, identity)):
            return
        with contextlib.closing(Runner(models, **hardware)) as runner, contextlib.closing(_Bar()) as bar:
            results = runner.run((task.request for task in tasks), bar)
            for task in self._counted(tasks):
                result = next(results)
                bar.close()
                if isinstance(result, KilnError):
                    self._fail(task.line, result)
                    continue
                started = time.perf_counter()
                png = labelled(images.encode(result.images[0]), runner.models, by_file_name(task.request))
                self._save(task, png, result.warnings, result.seconds, started)

    def on_server(self, lines: Sequence[Line], url: str, wanted: Mapping[str, Any]) -> None:
        remote = Remote(url, wanted)
        identity = dict(wanted) if "model" in wanted else (remote.served or {}) | dict(wanted)
        for task in self._counted(self._plan(lines, identity)):
            started = time.perf_counter()
            try:
                png, warnings = remote.make(task.request, functools.partial(self._warn, task.line))
            except ServerError:
                raise
            except KilnError as error:
                self._fail(task.line, error)
            else:
                self._save(task, png, warnings, {"on the server": time.perf_counter() - started}, time.perf_counter())

    def _counted(self, tasks: Sequence[Task]) -> Iterator[Task]:
        yield from tqdm(tasks, "pictures", leave=False, unit="", disable=True if len(tasks) < 2 else None)

    def _request(self, line: Line) -> tuple[Request, bool]:
        """And whether its seed was chosen."""
        if line.problem:
            raise KilnError(line.problem)
        own = fields.present(line.fields)
        if {"image", "images"} <= own.keys():
            raise KilnError("It has both image and images. Give one list, as images.")
        pictures = dict(self.pictures) | {name: self._path(own.pop(name)) for name in ("start", "mask") if name in own}
        if (named := own.pop("images", own.pop("image", None))) is not None:
            pictures["images"] = [*map(self._path, named if isinstance(named, list) else [named])]
        replaced = _SIZE if "size" in own else {"size"} if {"width", "height"} <= own.keys() else set()
        given = {name: value for name, value in self.defaults.items() if name not in replaced} | own
        return fields.request_from(given, functools.partial(self._warn, line.number), **pictures), "seed" in given

    def _path(self, name: object) -> Path:
        if not isinstance(name, str):
            raise KilnError(f"{name!r:.60} is not a picture's path. Give it as text.")
        path = self.folder / os.path.expanduser(name)
        return path if os.path.exists(path) else self.folder / os.path.expanduser(name.replace("\\", "/"))

    def _plan(self, lines: Sequence[Line], models: Mapping[str, Any]) -> list[Task]:
        self.output.mkdir(parents=True, exist_ok=True)
        if not os.access(self.output, os.W_OK):
            raise KilnError(f"{self.output} cannot be written to. Choose another --output.")
        finished = {path.stem.rpartition("-")[2] for path in self.output.glob("*.png") if _is_whole(path)}
        tasks, repeats = [], Counter[str]()
        for line in lines:
            try:
                asked, seeded = self._request(line)
                contents: list[Any] = [[*map(self._content, asked.images)], asked.mask and self._content(asked.mask)]
                contents += [self._content(asked.start)] if asked.start else []
            except KilnError as error:
                self._fail(line.number, error)
                continue
            for request in map(asked.single, asked.seeds):
                # Not the line's number, so that lines can be added and moved between runs. A setting at its default
                # is left out, so that a later version's new settings rename nothing.
                settings = request.changed
                settings["seed"] = request.seed if seeded else None
                soft_start = settings.pop("soft_start", False)
                what = json.dumps([request.prompt, settings, soft_start, contents, models], sort_keys=True)
                repeats[what] += 1
                mark = hashlib.sha256(f"{what}{repeats[what]}".encode()).hexdigest()[:12]
                if mark in finished:
                    self.skipped += 1
                    continue
                words = "-".join(re.findall(r"[^\W_]+", request.prompt[:200].lower()))[:40].strip("-") or "picture"
                name = f"{line.number:04}-{words}-{mark}.png" if self.numbered else f"{words}-{mark}.png"
                tasks.append(Task(line.number, request, self.output / name))
        self.planned = len(tasks) + self.failed
        return tasks

    def _save(self, task: Task, png: bytes, warnings: list[str], seconds: Mapping[str, float], started: float) -> None:
        if not _is_whole(task.path):  # another run of the same list may have been quicker
            files.write_bytes(task.path, png, sync=True)
        self.made += 1
        for warning in warnings:
            self._warn(task.line, warning)
        seconds = {**seconds, "saving": time.perf_counter() - started}
        for stage, taken in seconds.items():
            self._seconds[stage] += taken
        tqdm.write(str(task.path), sys.stdout)
        sys.stdout.flush()
        _say(f"  seed {task.request.seed}: {_times(seconds)}")

    def _where(self, line: int) -> str:
        return f"Line {line}: " if self.numbered else ""

    def _warn(self, line: int, text: str) -> None:
        # Each line's own, except the one that a whole file would repeat.
        key = text if text.startswith("These fields") else f"{line}{text}"
        if key not in self._warned:
            self._warned.add(key)
            _say(f"{self._where(line)}Warning: {text}")

    def _fail(self, line: int, error: KilnError) -> None:
        self.failed += 1
        _say(f"{self._where(line)}{error}")

    def summarise(self) -> None:
        left = self.planned - self.made - self.failed
        if self.skipped or (self.planned and self.numbered):
            rest = f", {left} left: run the same command to carry on" if left > 0 else ""
            _say(f"{self.made} made, {self.skipped} already in {self.output}, {self.failed} failed{rest}.")
        if self.made > 1:
            _say(f"In all: {_times(self._seconds)}")
