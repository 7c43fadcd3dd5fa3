"""What a supervisor of `h3-kiln serve` relies on: a file of progress, and an exit when the work hangs."""

import contextlib
import faulthandler
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

STALLED = 3
_BACKSTOP_SECONDS = 30


class ProgressFile:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._progress = 0.0
        self._last_line = ""
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    def write(self, phase: str, progress: float | None, detail: str) -> None:
        """Progress runs from 0 to 1 and never back. None leaves it where it is."""
        self._progress = max(self._progress, round(progress or 0, 2))
        line = json.dumps({"phase": phase, "progress": self._progress, "detail": detail})
        if not self._path or line == self._last_line:
            return
        self._last_line = line
        try:
            with self._path.open("a") as file:
                file.write(line + "\n")
        except OSError as error:
            print(f"h3-kiln serve: {error}", file=sys.stderr)


class Watchdog:
    """A thread that is stuck in a driver cannot be cancelled, so the whole process ends."""

    def __init__(self, limit: float, last_words: Callable[[str], None]) -> None:
        self._limit = limit
        self._last_words = last_words
        self._stage = ""
        self._beat = 0.0  # when progress was last reported
        self._armed = 0.0  # when the backstop was last set

    def beat(self, stage: str) -> None:
        self._beat = time.monotonic()
        self._stage = stage
        if self._limit and self._beat - self._armed > 1:
            # For a hang that holds the interpreter's lock, and so stops the watching thread too.
            faulthandler.dump_traceback_later(self._limit + _BACKSTOP_SECONDS, exit=True, file=2)
            self._armed = self._beat

    @contextlib.contextmanager
    def watching(self, stage: str) -> Iterator[None]:
        done = threading.Event()
        self._armed = 0.0
        self.beat(stage)
        if self._limit:
            threading.Thread(target=self._watch, args=(done,), daemon=True).start()
        try:
            yield
        finally:
            done.set()
            faulthandler.cancel_dump_traceback_later()

    def _watch(self, done: threading.Event) -> None:
        while not done.wait(min(1, self._limit / 4)):
            if time.monotonic() - self._beat > self._limit:
                faulthandler.dump_traceback(2)
                self.give_up(
                    f"No progress in {self._limit:g} s while {self._stage}. If it is only slow, raise --stall-seconds."
                )

    def give_up(self, reason: str) -> None:
        self._last_words(reason)
        print(f"h3-kiln serve: {reason}", file=sys.stderr, flush=True)
        os._exit(STALLED)
