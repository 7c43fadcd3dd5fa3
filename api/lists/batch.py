"""Works through a list into a folder. A second run carries on with the pictures that are not there yet."""

import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from ... import files
from ...errors import KilnError
from .. import identities
from ..http.client import ServerError
from .finished import Finished
from .folders import FOUND_MASK
from .makers import Picture
from .tasks import Item, Task, Tasks

LOOK_AHEAD = 2000  # lines that are checked before their pictures are made

Make = Callable[[Sequence[Task]], Iterator[Picture | KilnError]]


def say(text: str) -> None:
    tqdm.write(text, sys.stderr)


def _times(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{stage} {taken:.2f} s" for stage, taken in seconds.items())


def _placed(where: str, text: str) -> str:
    return f"{where}: {text}" if where else text


class Batch:
    def __init__(self, tasks: Tasks, on_saved: Callable[[Path, Picture], None] | None = None) -> None:
        self._tasks = tasks
        self._on_saved = on_saved
        self.finished = Finished(tasks.output)
        self.total = 0  # pictures, and lines that gave none
        self.made = 0
        self.skipped = 0
        self.failed = 0
        self._is_list = False
        self._has_more = False
        self._seconds: dict[str, float] = {}
        self._warned: set[str] = set()
        self._saver = ThreadPoolExecutor(1, "h3-kiln-save")
        self._saving: Future[None] | None = None

    def run(self, items: Iterable[Item], make: Make) -> None:
        remaining = iter(items)
        while some := list(itertools.islice(remaining, LOOK_AHEAD)):
            self._has_more = len(some) == LOOK_AHEAD
            self.complete([task for item in some for task in self.plan(item)], make)
        self._has_more = False

    def plan(self, item: Item) -> list[Task]:
        """A line that cannot be used is reported, and gives no tasks."""
        where = self._tasks.where(item)
        self._is_list |= bool(where)
        try:
            return self._tasks.of(item, functools.partial(self._warn, where))
        except ServerError:
            raise
        except KilnError as error:
            self.total += 1
            self._fail(where, error)
            return []

    def complete(self, tasks: Sequence[Task], make: Make) -> None:
        """Makes those that are not done."""
        missing = [task for task in tasks if not self.finished.find(task)]
        self.total += len(tasks)
        self.skipped += len(tasks) - len(missing)
        if not missing:
            return
        counted = tqdm(missing, "pictures", leave=False, unit="", disable=True if len(missing) == 1 else None)
        for task, outcome in zip(counted, make(missing), strict=True):
            # It is saved while the next is made, and one at a time, so that a full disk stops the list.
            self.wait()
            if isinstance(outcome, KilnError):
                self._fail(task.where, outcome)
            else:
                self._saving = self._saver.submit(self._save, task, outcome)
        self.wait()

    def wait(self) -> None:
        """Until the last picture is saved."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _save(self, task: Task, picture: Picture) -> None:
        started = time.perf_counter()
        warn = functools.partial(self._warn, task.where)
        try:
            _check_unchanged(task)
            encoded = picture.encode()
        except KilnError as error:
            self._fail(task.where, error)
            return
        path = self.finished.add(task, encoded.picture, warn)
        if path is None:
            self.skipped += 1
            return
        self.made += 1
        if encoded.found_mask:
            files.write_new(path.with_name(path.stem + FOUND_MASK), encoded.found_mask)
        if self._on_saved:
            self._on_saved(path, picture)
        for warning in picture.warnings:
            warn(warning)
        seconds = {**picture.seconds, "saving": time.perf_counter() - started}
        for stage, taken in seconds.items():
            self._seconds[stage] = self._seconds.get(stage, 0) + taken
        tqdm.write(str(path), sys.stdout)
        sys.stdout.flush()
        say(f"  seed {task.request.seed}: {_times(seconds)}")

    def _warn(self, where: str, text: str) -> None:
        # Each line's own, except the one that a whole file would repeat.
        key = text if text.startswith("These fields") else f"{where}{text}"
        if key not in self._warned:
            self._warned.add(key)
            say(_placed(where, f"Warning: {text}"))

    def _fail(self, where: str, error: KilnError) -> None:
        self.failed += 1
        say(_placed(where, str(error)))

    def summarise(self) -> None:
        self._saver.shutdown()
        if self.skipped or (self.total and self._is_list):
            folder = self._tasks.output.folder
            text = f"{self.made} made, {self.skipped} already in {folder}, {self.failed} failed"
            if left := self.total - self.made - self.skipped - self.failed:
                about = "at least " if self._has_more else ""
                text += f", {about}{left} left: run the same command to carry on"
            say(f"{text}.")
        if self.made > 1:
            say(f"In all: {_times(self._seconds)}")


def _check_unchanged(task: Task) -> None:
    """Otherwise the picture's mark would name a source that it was not made from."""
    for path, stamp in task.stamps.items():
        if identities.stamp(path) != stamp:
            raise KilnError(f"{path} changed during the run, so its picture is not kept. Run the same command again.")
