"""A worker's process: it runs one task at a time on a thread, and says how that is going whenever it is asked."""

import contextlib
import logging
import queue
import traceback
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from PIL import Image

from ..engine.progress import Progress, log
from ..errors import KilnError
from . import wire
from .peers import PeerLost, PeerStopped
from .tasks import Tasks
from .wire import Plain

REPORT_SECONDS = 0.25
Event = tuple[object, ...]  # the name of a method of `Progress`, and its arguments


class Cancelled(Exception):
    """The worker pool asked for the task to stop."""


class _Recorder(Progress):
    """Keeps the calls that it gets, for the worker pool to repeat on the user's `Progress`."""

    def __init__(self, wants_preview: bool = False) -> None:
        self.wants_preview = wants_preview
        self.cancelled = False
        self.ticks = 0
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def update(self, stage: str, done: int, total: int) -> None:
        if self.cancelled:
            raise Cancelled
        self.ticks += 1
        self._events.put(("update", stage, done, total))

    def preview(self, picture: Image.Image) -> None:
        self._events.put(("preview", wire.from_image(picture)))

    def inform(self, text: str) -> None:
        self._events.put(("inform", text))

    def warn(self, text: str) -> None:
        self._events.put(("warn", text))

    def log(self, level: int, text: str) -> None:
        self._events.put(("log", level, text))

    def take(self) -> list[Event]:
        return [self._events.get() for _ in range(self._events.qsize())]


class Worker(logging.Handler):
    """It also passes on the pack's log, which would otherwise stay in Ray's files."""

    def __init__(self) -> None:
        super().__init__()
        self._tasks = Tasks()
        self._thread = ThreadPoolExecutor(1)
        self._recorder = _Recorder()
        self._outcome: Future[Plain] = Future()
        log.addHandler(self)
        log.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        self._recorder.log(record.levelno, record.getMessage())

    def answer(self, data: bytes) -> bytes:
        """A message starts a task, cancels it, or only asks. The answer comes as it ends, or else shortly."""
        message = wire.loads(data)
        if "task" in message:
            self._recorder = _Recorder(message["preview"])
            self._outcome = self._thread.submit(self._run, message["task"], message["arguments"], self._recorder)
        if "cancel" in message:
            self._recorder.cancelled = True
            return wire.dumps({"number": None})
        outcome = self._outcome.result() if wait([self._outcome], REPORT_SECONDS).done else {}
        state = {"ticks": self._recorder.ticks, "waiting": self._tasks.peers.waiting, "events": self._recorder.take()}
        return wire.dumps({"number": message["number"], **state, **outcome})

    def _run(self, name: str, arguments: Plain, recorder: _Recorder) -> Plain:
        together = self._tasks.peers.together() if arguments.get("split") else contextlib.nullcontext()
        try:
            with torch.inference_mode(), together:
                result = getattr(self._tasks, name)(recorder, **arguments)
            return {"result": result}
        except KilnError as error:
            return {"refused": error.to_data()}
        except (Cancelled, PeerStopped, PeerLost) as error:
            return {"stopped": str(error)}
        except Exception as error:  # such as a CUDA fault, after which the process cannot be trusted
            recorder.log(logging.ERROR, traceback.format_exc())
            return {"failed": f"{type(error).__name__}: {error}"}
