"""Giving the memory back after H3_KILN_IDLE_SECONDS without work."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from .. import settings
from ..engine.progress import log


class IdleTimer:
    def __init__(self, lock: contextlib.AbstractContextManager, release: Callable[[], object]) -> None:
        self._lock, self._release = lock, release
        self._timer: threading.Timer | None = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around each piece of work, with the lock held."""
        seconds = settings.idle_seconds()
        try:
            yield
        finally:
            if self._timer:
                self._timer.cancel()
            self._timer = None if seconds is None else threading.Timer(seconds, self._expire)
            if self._timer:
                self._timer.daemon = True
                self._timer.start()

    def _expire(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():  # else work came while this one waited for the lock
                log.info("H3 Kiln: idle, so the weights are freed.")
                self._release()
