"""Works through a list into a folder. A second run carries on with the pictures that are not there yet."""

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

from ... import files
from ...errors import KilnError
from ...pipeline.job import Result
from ...pipeline.pictures import outputs, png
from ..graph import by_file_name, texts
from ..http.client import Remote, ServerError
from ..models import Models
from ..runner import Runner
from .bar import Bar
from .prompt_file import Line
from .tasks import Task, Tasks

LOOK_AHEAD = 2000  # lines that are checked before their pictures are made
Items = Iterable[tuple[Line, Path | None]]  # each line, with the picture from a folder that it is for


def _say(text: str) -> None:
    tqdm.write(text, sys.stderr)


def _times(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{stage} {time:.2f} s" for stage, time in seconds.items())


class Batch:
    def __init__(self, tasks: Tasks) -> None:
        self.tasks, self.output = tasks, tasks.output
        self.made = self.skipped = self.failed = self.planned = 0
        self._listed = self._more = False
        self._seconds: dict[str, float] = defaultdict(float)
        self._warned: set[str] = set()
        self._saver = ThreadPoolExecutor(1, "h3-kiln-save")
        self._saving: Future[None] | None = None

    def here(self, items: Items, wanted: Mapping[str, Any], hardware: Mapping[str, Any]) -> None:
        models = Models.choose(**wanted)

        def models_of(task: Task) -> Models:
            return models if task.loras is None else dataclasses.replace(models, loras=task.loras)

        with contextlib.ExitStack() as stack:
            runner, bar = None, stack.enter_context(contextlib.closing(Bar()))
            for tasks in self._plan(items, json.loads(json.dumps(models.described()))):
                runner = runner or stack.enter_context(contextlib.closing(Runner(models, **hardware)))
                results = runner.run(((models_of(task), task.request) for task in tasks), bar)
                for task, result in zip(self._counted(tasks), results, strict=True):
                    bar.close()
                    if isinstance(result, KilnError):
                        self._fail(task.where, result)
                    else:
                        encode = functools.partial(self._encode, task, runner.opened(models_of(task))[1], result)
                        self._save_meanwhile(task, encode, result.warnings, result.seconds)
        self._wait()

    def on_server(self, items: Items, url: str, wanted: Mapping[str, Any]) -> None:
        remote = Remote(url, wanted)
        identity = dict(wanted) if "model" in wanted else (remote.served or {}) | dict(wanted)
        for task in itertools.chain.from_iterable(map(self._counted, self._plan(items, identity))):
            started = time.perf_counter()
            try:
                file, warnings = remote.make(task.request, functools.partial(self._warn, task.where), task.loras)
            except ServerError:
                raise
            except KilnError as error:
                self._fail(task.where, error)
            else:
                seconds = {"on the server": time.perf_counter() - started}
                self._save_meanwhile(task, functools.partial(self._convert, task, file), warnings, seconds)
        self._wait()

    def _counted(self, tasks: list[Task]) -> Iterator[Task]:
        yield from tqdm(tasks, "pictures", leave=False, unit="", disable=True if len(tasks) < 2 else None)

    def _plan(self, items: Items, models: Mapping[str, Any]) -> Iterator[list[Task]]:
        self.output.folder.mkdir(parents=True, exist_ok=True)
        if not os.access(self.output.folder, os.W_OK):
            raise KilnError(f"{self.output.folder} cannot be written to. Choose another --output.")
        finished, items = self.output.finished(), iter(items)
        while some := list(itertools.islice(items, LOOK_AHEAD)):
            tasks, self._more = list[Task](), len(some) == LOOK_AHEAD
            for line, first in some:
                where = self.tasks.where(line, first)
                self._listed |= bool(where)
                try:
                    tasks += [*self.tasks.of(line, first, models, functools.partial(self._warn, where))]
                except KilnError as error:
                    self.planned += 1
                    self._fail(where, error)
            wanted = [task for task in tasks if task.mark not in finished]
            self.planned, self.skipped = self.planned + len(wanted), self.skipped + len(tasks) - len(wanted)
            if wanted:
                yield wanted
        self._more = False

    def _mark(self, task: Task) -> dict[str, str]:
        """For the record of a picture whose name does not hold it."""
        return {"mark": task.mark} if self.output.pattern else {}

    def _encode(self, task: Task, models: Models, result: Result) -> bytes:
        labels = texts(models, by_file_name(task.request), result.provenance[0] | self._mark(task))
        return outputs.encode(result.images[0], self.output.format, self.output.quality, labels)

    def _convert(self, task: Task, file: bytes) -> bytes:
        labels = outputs.texts_of(io.BytesIO(file))
        labels[outputs.RECORD] = json.dumps(json.loads(labels[outputs.RECORD]) | self._mark(task))
        if self.output.format == "png":
            return png.with_text(file, labels)
        return outputs.encode(Image.open(io.BytesIO(file)), self.output.format, self.output.quality, labels)

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _save_meanwhile(self, *arguments: Any) -> None:
        """While the next picture is made. One at a time, so that a full disk stops the list."""
        self._wait()
        self._saving = self._saver.submit(self._save, *arguments)

    def _save(self, task: Task, encode: Callable[[], bytes], warnings: list[str], seconds: Mapping[str, float]) -> None:
        started, path = time.perf_counter(), task.path
        if self.output.pattern:
            path = files.write_new(path, encode())
        elif not outputs.is_whole(path):  # another run of the same list may have been quicker
            files.write_bytes(path, encode(), sync=True)
        self.made += 1
        for warning in [
            *warnings,
            *[f"{task.path.name} is another picture, so this is {path.name}."] * (path != task.path),
        ]:
            self._warn(task.where, warning)
        seconds = {**seconds, "saving": time.perf_counter() - started}
        for stage, taken in seconds.items():
            self._seconds[stage] += taken
        tqdm.write(str(path), sys.stdout)
        sys.stdout.flush()
        _say(f"  seed {task.request.seed}: {_times(seconds)}")

    def _warn(self, where: str, text: str) -> None:
        # Each line's own, except the one that a whole file would repeat.
        key = text if text.startswith("These fields") else f"{where}{text}"
        if key not in self._warned:
            self._warned.add(key)
            _say(f"{where}{': ' * bool(where)}Warning: {text}")

    def _fail(self, where: str, error: KilnError) -> None:
        self.failed += 1
        _say(f"{where}{': ' * bool(where)}{error}")

    def summarise(self) -> None:
        self._saver.shutdown()
        left = self.planned - self.made - self.failed
        if self.skipped or (self.planned and self._listed):
            rest = f", {'at least ' * self._more}{left} left: run the same command to carry on" if left > 0 else ""
            _say(f"{self.made} made, {self.skipped} already in {self.output.folder}, {self.failed} failed{rest}.")
        if self.made > 1:
            _say(f"In all: {_times(self._seconds)}")
