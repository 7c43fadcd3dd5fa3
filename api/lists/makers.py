"""Where a list's pictures are made: in this process, or on a server."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from ...engine.progress import Progress
from ...errors import KilnError
from ...loaders.comfyui import locate
from ...pipeline import record as records
from ...pipeline.pictures import outputs
from ...pipeline.record import Record
from .. import identities
from ..http.client import Remote, ServerError
from ..http.replies import NOTES
from ..labels import Writer, paths_from
from ..models import Lora, Models, described
from ..runner import Runner
from .bar import Bar
from .tasks import Catalogue, Output, Task

if TYPE_CHECKING:
    from ...pipeline.planning import Made

ON_THE_SERVER = "on the server"


@dataclass(frozen=True)
class Files:
    picture: bytes
    found_mask: bytes | None  # a PNG, with keep_unchanged


@dataclass(frozen=True)
class Picture:
    encode: Callable[[], Files]  # slow, and so called while the next picture is being made
    warnings: list[str]  # encoding may add to them
    seconds: Mapping[str, float]  # by stage


class Maker(Catalogue, Protocol):
    def make(self, tasks: Sequence[Task]) -> Iterator[Picture | KilnError]:
        """For each its picture, or the error that it alone suffered."""

    def close(self) -> None: ...


def _notes(task: Task, output: Output, loras: Sequence[Lora] = ()) -> Record:
    """The list's own entries in a picture's record."""
    notes: Record = {}
    if output.pattern:  # else its name holds the mark
        notes["mark"] = task.mark
    if sources := identities.picture_paths(task.request) | identities.lora_paths(loras):
        notes["paths"] = paths_from(task.path.parent, sources)
    return notes


class LocalMaker:
    def __init__(self, wanted: Mapping[str, Any], hardware: Mapping[str, Any], output: Output) -> None:
        self._wanted = wanted
        self._hardware = hardware
        self._output = output
        self._runner: Runner | None = None
        # The first look counts. If a file changes later, the next run finds its pictures stale, as it should.
        self._identities = functools.cache(lambda models: identities.of_models(models, locate))

    def models(self, choices: Mapping[str, Any]) -> Models:
        return Models.choose(**{**self._wanted, **choices})

    def described(self, choices: Mapping[str, Any]) -> dict[str, Any]:
        return self.models(choices).described()

    def identities(self, choices: Mapping[str, Any]) -> dict[str, str]:
        return self._identities(self.models(choices))

    def _opened_runner(self, choices: Mapping[str, Any]) -> Runner:
        """Made when it is first needed, so that a finished list loads nothing."""
        if self._runner is None:
            # Without a line's own LoRAs, whose faults are that line's alone.
            shared = {name: value for name, value in choices.items() if name != "loras"}
            self._runner = Runner(self.models(shared), **self._hardware)
        return self._runner

    def check(self, task: Task) -> None:
        """Raises what it would meet before a weight is read."""
        self._opened_runner(task.models).check([(self.models(task.models), task.request)], Progress())

    def make(self, tasks: Sequence[Task]) -> Iterator[Picture | KilnError]:
        asked = ((self.models(task.models), task.request) for task in tasks)
        with contextlib.closing(Bar()) as bar:
            for task, outcome in zip(tasks, self._opened_runner(tasks[0].models).make(asked, bar), strict=True):
                bar.close()
                yield outcome if isinstance(outcome, KilnError) else self._picture(task, outcome)

    def _picture(self, task: Task, made: "Made") -> Picture:
        models = self.models(task.models)
        output = self._output
        warnings = list(made.warnings)
        notes = _notes(task, output, models.loras)
        write = Writer(
            models.by_name(locate), task.request, task.identities, output.format, output.quality, warnings.append, notes
        )

        def encode() -> Files:
            (record,) = records.of_result(made.results[0])
            found = made.found_mask(0)
            return Files(write(made.picture(0), record), outputs.write(found) if found else None)

        return Picture(encode, warnings, made.seconds)

    def close(self) -> None:
        if self._runner:
            self._runner.close()


class ServerMaker:
    def __init__(self, url: str, wanted: Mapping[str, Any], output: Output, waiting: Callable[[str], None]) -> None:
        self._remote = Remote(url, described(wanted))
        self._wanted = wanted
        self._output = output
        self._waiting = waiting

    def described(self, choices: Mapping[str, Any]) -> dict[str, Any]:
        wanted = described({**self._wanted, **choices})
        return wanted if "model" in wanted else (self._remote.served or {}) | wanted

    def identities(self, choices: Mapping[str, Any]) -> dict[str, str]:
        return self._remote.identities(described(choices))

    def make(self, tasks: Sequence[Task]) -> Iterator[Picture | KilnError]:
        for task in tasks:
            try:
                yield self._picture(task)
            except ServerError:
                raise
            except KilnError as error:
                yield error

    def _picture(self, task: Task) -> Picture:
        started = time.perf_counter()
        reply = {"output_format": self._output.format, "output_compression": self._output.quality}
        if notes := _notes(task, self._output):
            reply[NOTES] = notes
        answer = self._remote.make(task.request, self._waiting, described(task.models), reply)
        files = Files(answer.picture, answer.found_mask)
        return Picture(lambda: files, answer.warnings, {ON_THE_SERVER: time.perf_counter() - started})

    def close(self) -> None:
        """Each request had a connection of its own."""
