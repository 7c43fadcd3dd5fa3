"""Makes each variant of each picture of a list, and reports on them in a sheet and as JSON."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ... import files
from ...errors import KilnError
from ...pipeline import record as records
from ...pipeline.pictures import images, outputs
from ...pipeline.pictures.photo import Photo
from .. import fields, sheet
from ..models import VARIABLES, Lora, described
from .batch import Batch, say
from .makers import ON_THE_SERVER, Maker, Picture
from .tasks import Item, Task, Tasks
from .variants import Variant, applied, check_count

SHEET, REPORT = "sheet.png", "compare.json"
TIMES = ".compare-seconds.json"  # by file, so that a later run knows them
# The stages that the settings decide. Loading, and encoding a prompt or a reference, happen once for many pictures.
_TIMED = ("sampling", "decoding", ON_THE_SERVER)
# These change no kernel and no shape, and so need no warming up.
_SAME_KERNELS = {"seed", "steps", "method", "spacing", "denoise"}


@dataclass(frozen=True)
class Cell:
    task: Task
    variant: Variant


class Comparison:
    def __init__(self, tasks: Tasks, maker: Maker, loras: Sequence[Lora]) -> None:
        """`loras` are the command's."""
        self._maker = maker
        self._loras = loras
        self._folder = tasks.output.folder
        self.batch = Batch(tasks, self._note_time)
        self._seconds = _read_times(self._folder / TIMES)
        self._warm: set[str] = set()
        self.cells: list[Cell] = []

    def plan(self, items: Sequence[Item], variants: Sequence[Variant]) -> None:
        """Each item's cells are listed seed by seed, so that those which are compared lie together."""
        for item in items:
            cells = []
            for variant in variants:
                tasks = self.batch.plan(applied(variant, item, self._loras))
                cells += [(index, Cell(task, variant)) for index, task in enumerate(tasks)]
                check_count(len(self.cells) + len(cells))
            if any(cell.task.path == self._folder / SHEET for _, cell in cells):
                raise KilnError(f"--name gives {SHEET}, which is the sheet's own name. Choose another.")
            self.cells += [cell for _, cell in sorted(cells, key=lambda pair: pair[0])]

    def make(self) -> None:
        self.batch.complete(sorted((cell.task for cell in self.cells), key=_loading_order), self._warm_and_make)

    def _warm_and_make(self, tasks: Sequence[Task]) -> Iterator[Picture | KilnError]:
        """The first picture on new kernels or shapes pays for compiling and planning, so another goes before it."""
        runs: list[Task] = []
        for task in tasks:
            if (kind := _kind_of_work(task)) not in self._warm:
                self._warm.add(kind)
                # Another seed, or ComfyUI would answer the second from its cache.
                runs.append(dataclasses.replace(task, request=task.request.single(task.request.seed ^ 1)))
            runs.append(task)
        wanted = {id(task) for task in tasks}
        for run, outcome in zip(runs, self._maker.make(runs), strict=True):
            if id(run) in wanted:
                yield outcome
                self.batch.wait()  # compressing it meanwhile would slow the next

    def _note_time(self, path: Path, picture: Picture) -> None:
        self._seconds[self._name(path)] = round(sum(picture.seconds.get(stage, 0) for stage in _TIMED), 3)
        files.write_bytes(self._folder / TIMES, json.dumps(self._seconds).encode())

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    def report(self, columns: int) -> list[Path]:
        """On the pictures that are there, from this run or an earlier one. Returns the files that it wrote."""
        found = [(cell, path) for cell in self.cells if (path := self.batch.finished.find(cell.task))]
        if not found:
            return []
        entries = [
            sheet.Entry(_shown(cell), functools.partial(_load, path), self._seconds.get(self._name(path)))
            for cell, path in found
        ]
        drawn = sheet.draw(entries, columns)
        varying = _varying(self.cells)
        rows = [
            {
                "settings": _values(cell, path, varying),
                "file": self._name(path),
                "seconds": entry.seconds,
                "psnr": psnr,
            }
            for (cell, path), entry, psnr in zip(found, entries, drawn.psnr, strict=True)
        ]
        files.write_bytes(self._folder / SHEET, outputs.write(Photo.of(drawn.image)))
        files.write_bytes(self._folder / REPORT, json.dumps(rows, indent=1).encode())
        return [self._folder / SHEET, self._folder / REPORT]


def _read_times(path: Path) -> dict[str, float]:
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # the sheet then shows no time
        return {name: float(seconds) for name, seconds in json.loads(path.read_bytes()).items()}
    return {}


def _loading_order(task: Task) -> list[str]:
    """Each transformer's pictures together, and among those each LoRA's, so that nothing is loaded twice."""
    slowest_first = ("model", "precision", "encoder", "encoder_precision", "vae", "upscaler")
    order = [str(task.models.get(name, "")) for name in slowest_first]
    order.insert(2, str(bool(task.request.nvfp4_steps)))  # that is a second set of weights
    return [*order, *(lora.name for lora in task.models.get("loras", ()))]


def _kind_of_work(task: Task) -> str:
    settings = {name: value for name, value in task.request.settings.items() if name not in _SAME_KERNELS}
    models = fields.among(task.models, VARIABLES)
    has_lora = any(lora.strength for lora in task.models.get("loras", ()))
    # The prompt and the pictures decide the length of the sequence.
    return repr([settings, models, has_lora, task.request.prompt, list(task.stamps)])


def _load(path: Path) -> Image.Image:
    return Image.fromarray(images.read(path, path.name, say).srgb())


def _settings(cell: Cell) -> dict[str, Any]:
    """What may tell it from the others: its subject, its variant, and its line's own settings."""
    request = cell.task.request
    settings = {"prompt": request.prompt, "seed": request.seed, **cell.variant}
    settings |= fields.among(request.given, [*cell.variant, *request.changed])  # as numbers, and no longer as text
    if "size" in settings:
        settings = {name: value for name, value in settings.items() if name not in ("width", "height")}
    if "strength" in settings:
        settings["strength"] = float(settings["strength"])
    if source := request.images[0] if request.images else request.start:
        settings["picture"] = source.name
    return settings


def _shown(cell: Cell) -> dict[str, Any]:
    """For the sheet, which names a LoRA and its strength together."""
    shown = {name: value for name, value in _settings(cell).items() if name not in ("lora", "strength")}
    return shown | fields.among(described(cell.task.models), ["loras"])


def _varying(cells: Sequence[Cell]) -> list[str]:
    each = [_settings(cell) for cell in cells]
    names = dict.fromkeys(name for settings in each for name in settings)
    return [name for name in names if any(settings.get(name) != each[0].get(name) for settings in each)]


def _values(cell: Cell, path: Path, names: Sequence[str]) -> dict[str, Any]:
    """A setting that this cell leaves alone is taken from its picture's record."""
    values = records.parse(outputs.texts_of(path).get(records.KEY, "{}")) | _settings(cell)
    return {name: values.get(name) for name in names}
