"""The output folder of a list: which pictures are done, and where a new one goes."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from ... import files
from ...errors import KilnError, TooLargeError
from ...pipeline import record as records
from ...pipeline.pictures import images, outputs
from ...pipeline.record import Record
from .tasks import MARK_DIGITS, Output, Task

CUT_OFF = ".cut-off"
_MARK_IN_NAME = re.compile(rf"-([0-9a-f]{{{MARK_DIGITS}}})(?:-[0-9]{{1,4}})?$")
_SIGNATURES = (images.PNG_SIGNATURE, b"\xff\xd8\xff", b"RIFF", *images.TIFF_SIGNATURES)


def _record(path: Path) -> Record:
    """Empty for someone else's file."""
    try:
        return records.parse(outputs.texts_of(path).get(records.KEY, "{}"))
    except KilnError:
        return {}


def _is_broken_picture(path: Path) -> bool:
    """By decoding it, since a sound one may end unusually, as a phone's motion photo does."""
    with path.open("rb") as file:
        if not file.read(4).startswith(_SIGNATURES):
            return False
    try:
        images.read(path, path.name, lambda _: None)
    except KilnError as error:
        return not isinstance(error, TooLargeError)
    return False


def _outline(path: Path) -> str:
    """A name without the numbers that may differ between runs, and as a case-blind file system compares it."""
    name = unicodedata.normalize("NFC", path.with_suffix("").as_posix()).casefold()
    return re.sub(r"[0-9]+", "0", name)


class Finished:
    """A picture is done if it is whole, lies under its own name, and was made from the very files that are here now."""

    def __init__(self, output: Output) -> None:
        self._output = output
        output.folder.mkdir(parents=True, exist_ok=True)
        if not os.access(output.folder, os.W_OK):
            raise KilnError(f"{output.folder} cannot be written to. Choose another --output.")
        subfolders = "*/" * output.pattern.subfolders if output.pattern else ""
        self._by_mark: dict[str | None, list[Path]] = defaultdict(list)
        for path in sorted(output.folder.glob(f"{subfolders}*{output.suffix}")):
            self._by_mark[self._mark_of(path)].append(path)

    def find(self, task: Task) -> Path | None:
        return self._first_done(self._by_mark.get(task.mark, ()), task)

    def _mark_of(self, path: Path) -> str | None:
        if not path.is_file():
            return None
        if self._output.pattern:
            return _record(path).get("mark")
        match = _MARK_IN_NAME.search(path.stem)
        return match[1] if match else None

    def _first_done(self, paths: Iterable[Path], task: Task) -> Path | None:
        return next((path for path in paths if self._is_done(path, task)), None)

    def _is_done(self, path: Path, task: Task) -> bool:
        if not self._belongs_to(path, task) or not outputs.is_whole(path):
            return False
        # What an older release did not record is taken to be the same.
        record = _record(path)
        then = record.get("files", {})
        same_files = all(then.get(role, identity) == identity for role, identity in task.identities.items())
        return same_files and record.get("quality") in (None, self._output.quality)

    def _belongs_to(self, path: Path, task: Task) -> bool:
        if self._mark_of(path) != task.mark:
            return False
        wanted = _outline(task.path)
        return not self._output.pattern or _outline(path) in (wanted, f"{wanted}-0")

    def add(self, task: Task, data: bytes, warn: Callable[[str], None]) -> Path | None:
        """Where it now lies, or None if another command has made it meanwhile. No whole picture is replaced."""
        with files.drafted(task.path.parent, data) as draft:
            if task.with_any_seed and self._first_done(self._output.folder.glob(task.with_any_seed), task):
                return None
            for path in self._by_mark.get(task.mark, ()):  # its seed or its line's number may have been another
                if self._belongs_to(path, task):
                    self._clear_if_cut_off(path, task, warn)
            for path in files.numbered(task.path):
                self._clear_if_cut_off(path, task, warn)
                if files.claim(path):
                    break
                if self._is_done(path, task):
                    return None
            draft.replace(path)
        self._by_mark[task.mark].append(path)
        if path != task.path:
            warn(f"{task.path.name} is another picture, or is from other files or --quality. This is {path.name}.")
        return path

    def _clear_if_cut_off(self, path: Path, task: Task, warn: Callable[[str], None]) -> None:
        if not path.is_file() or outputs.is_whole(path):
            return
        if not path.stat().st_size or self._belongs_to(path, task):
            path.unlink(missing_ok=True)
        elif _is_broken_picture(path):  # it cannot be shown to be ours, so it is kept
            kept = path.replace(next(filter(files.claim, files.numbered(path.with_name(path.name + CUT_OFF)))))
            warn(f"{path.name} was cut off, and is now {kept.name}.")
