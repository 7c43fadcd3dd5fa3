"""The account of one pass through a folder on the canvas: what is left, what was made and what failed."""

import hashlib
import json
import re
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import KilnError
from ...pipeline.pictures.outputs import texts_of
from .names import safe

SOURCE = "h3-kiln-source"  # the text in a result that says which picture it was made from
MOST_ALIKE = 10  # this many failures in a row, for one reason, are the graph's fault and not the pictures'


@dataclass(frozen=True)
class Entry:
    path: Path
    name: str  # that its result is saved under
    mark: str  # the result's SOURCE text


def _mark(folder: str, path: Path) -> str:
    """Tells a picture from others of its name, without putting any name into a result that may be shared."""
    identity = json.dumps([folder, path.name, path.stat().st_size])
    return json.dumps(hashlib.sha256(identity.encode()).hexdigest()[:16])


def entries(folder: str, paths: Sequence[Path]) -> list[Entry]:
    """Name each result for its picture. cat.jpg beside cat.png gives cat-jpg and cat-png."""
    stems = Counter(safe(path.stem).casefold() for path in paths)
    taken: set[str] = set()
    named = []
    for path in paths:
        wanted = safe(path.stem) or "picture"
        if stems[wanted.casefold()] > 1:
            wanted = safe(f"{path.stem}-{path.suffix[1:]}")
        name = wanted
        number = 1
        while name.casefold() in taken:
            number += 1
            name = safe(f"{number}-{wanted}")  # in front, since a long name loses its end
        taken.add(name.casefold())
        named.append(Entry(path, name, _mark(folder, path)))
    return named


def with_results(pictures: Sequence[Entry], results: Iterable[Path]) -> set[Entry]:
    """Those that have a result among these files: one that carries their mark, or their name and no mark."""
    by_name = {entry.name.casefold(): entry for entry in pictures}
    by_mark = {entry.mark: entry for entry in pictures}
    done = set()
    for result in results:
        name = result.stem.casefold()
        unnumbered = re.sub(r"-\d+$", "", name)  # a name that was taken got -2
        if name not in by_name and unnumbered not in by_name:
            continue
        mark = _mark_in(result)
        entry = by_mark.get(mark) if mark else by_name.get(name)
        if entry:
            done.add(entry)
    return done


def _mark_in(result: Path) -> str | None:
    try:
        return texts_of(result).get(SOURCE)
    except KilnError:  # another program's format
        return None


class FolderRun:
    """Hands out the pictures that are not done, and keeps count."""

    def __init__(self, pictures: Sequence[Entry], done: set[Entry]) -> None:
        self._left = deque(entry for entry in pictures if entry not in done)
        self._total = len(self._left)
        self._skipped = len(pictures) - self._total
        self._made = 0
        self._failed: dict[str, list[str]] = {}  # file names, by reason
        self._latest_reasons: deque[str] = deque(maxlen=MOST_ALIKE)
        self._stop_reason = ""
        self.current: Entry | None = None

    def advance(self) -> Entry | None:
        """Move on to the next picture, or to None when the run is over."""
        self.current = self._left.popleft() if self._left and not self._stop_reason else None
        return self.current

    def succeeded(self) -> None:
        self._made += 1
        self._latest_reasons.clear()

    def failed(self, reason: str) -> None:
        assert self.current
        self._failed.setdefault(reason, []).append(self.current.path.name)
        self._latest_reasons.append(reason)
        if self._latest_reasons.count(reason) == MOST_ALIKE:
            self._stop_reason = f"Stopped, because {MOST_ALIKE} in a row failed for one reason."

    def cancelled(self) -> None:
        assert self.current
        self._left.appendleft(self.current)
        self._stop_reason = "Cancelled."

    def status(self) -> str:
        """Where the run stands, or how it ended."""
        if self.current:
            lines = [f"{self.current.path.name}, {self._total - len(self._left)} of {self._total}."]
        elif self._left:
            lines = [f"{self._stop_reason} Made {self._made} of {self._total}. Run again to carry on."]
        elif self._total:
            lines = [f"Done. Made {self._made} of {self._total}."]
        else:
            lines = ["Nothing to do. To make results again, move them away or change filename_prefix."]
        if self._skipped:
            lines.append(f"{self._skipped} had a result already.")
        if self._failed:
            lines.append(f"{sum(map(len, self._failed.values()))} failed.")
        return " ".join(lines)

    def failures(self) -> list[str]:
        """A line for each reason, with the pictures that failed for it."""
        return [f"{', '.join(names)}: {reason}" for reason, names in self._failed.items()]
