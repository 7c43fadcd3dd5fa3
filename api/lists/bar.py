"""A progress bar for each stage."""

from typing import NoReturn

from tqdm import tqdm

from ...engine.progress import Progress

_LAYOUT = "{l_bar}{bar}| {elapsed}<{remaining}"


class Bar(Progress):
    def __init__(self) -> None:
        self._bar: tqdm[NoReturn] | None = None
        self._stage = ""

    def update(self, stage: str, done: int, total: int) -> None:
        if self._bar is None or stage != self._stage or done < self._bar.n:
            self.close()
            self._stage = stage
            self._bar = tqdm(desc=stage, total=total, leave=False, disable=None, bar_format=_LAYOUT)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
