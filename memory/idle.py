"""Giving the memory back after H3_KILN_IDLE_SECONDS without work."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from .. import settings
from ..engine.progress import log


class IdleTimer:
    def __init__(self, release: Callable[[], object]) -> None:
        self._release = release
        self._lock = threading.Lock()
        self._working = 0  # pieces of work under way, in all threads
        self._timer: threading.Timer | None = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around each piece of work. The time starts when the last one ends."""
        seconds = settings.idle_seconds()
        with self._lock:
            self._working += 1
            if self._timer:
                self._timer.cancel()
                self._timer = None
        try:
            yield
        finally:
            with self._lock:
                self._working -= 1
                if seconds is not None and not self._working:
                    self._timer = threading.Timer(seconds, self._expire)
                    self._timer.daemon = True
                    self._timer.start()

    def _expire(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():  # else work came while this one waited for the lock
                log.info("H3 Kiln: idle, so the weights are freed.")
                self._release()
