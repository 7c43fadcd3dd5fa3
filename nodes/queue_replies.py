"""Lets a reply leave before ComfyUI tidies up.

Straight after a job, ComfyUI's worker collects garbage. With diffusers loaded, that stops every thread for about half
a second, just as the picture is ready. Python calls us before a collection starts, so it can wait its turn.
"""

import asyncio
import gc
import threading
from collections.abc import Callable, Mapping

LONGEST_WAIT = 1.0  # so that a slow client cannot hold up the queue

_unsent: dict[threading.Event, Callable[[], bool]] = {}


def _before_collection(phase: str, info: Mapping[str, int]) -> None:
    if phase == "start" and info["generation"] == 2 and "prompt_worker" in threading.current_thread().name:
        for sent, finished in _unsent.copy().items():
            if finished():
                _unsent.pop(sent, None)
                sent.wait(LONGEST_WAIT)


def send_first(finished: Callable[[], bool]) -> None:
    """Call this in a handler, whose task ends once its reply is written. `finished` must take no lock."""
    sent, task = threading.Event(), asyncio.current_task()
    assert task

    def done(_: object) -> None:
        sent.set()
        _unsent.pop(sent, None)
        if not _unsent and _before_collection in gc.callbacks:
            gc.callbacks.remove(_before_collection)

    _unsent[sent] = finished
    task.add_done_callback(done)
    if _before_collection not in gc.callbacks:
        gc.callbacks.append(_before_collection)
