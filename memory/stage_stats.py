"""Time and peak memory of each stage, measured beside what was predicted."""

import contextlib
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from ..engine.devices import synchronize

MOST_STAGES = 64  # of one run. A process that only ever encodes never closes its run.


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float
    predicted_bytes: int
    peak_bytes: int | None  # what the pack held, plus the stage's growth; None where it cannot be measured


def _start(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    if device.type == "cpu":
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Linux: start the resident peak afresh
            return _anonymous()
    return None


def _anonymous() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        # torch's peak statistics belong to the whole process and are not reset. Its cache keeps what a stage took.
        return torch.cuda.memory_reserved(device)
    # Less the libraries' code, which is paged in on first use and can be dropped at any time.
    highest = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(highest) * 1024 - int(psutil.Process().memory_info().shared)


class _OpenRun(threading.local):
    """Each thread has its own, so that pictures made side by side keep their stages apart."""

    def __init__(self) -> None:
        self.stages: deque[Stage] = deque(maxlen=MOST_STAGES)


class StageStats:
    def __init__(self) -> None:
        self.last_run: list[Stage] = []
        self.last_picture: dict[str, object] = {}
        self._open = _OpenRun()

    @contextlib.contextmanager
    def stage(self, name: str, device: torch.device, held: int, predicted: int) -> Iterator[None]:
        """Measures the block, and adds it to this thread's run."""
        base = _start(device)
        started = time.perf_counter()
        try:
            yield
        except BaseException:
            self._open.stages.clear()  # the run was cancelled or failed, and its stages are not the next one's
            raise
        synchronize(device)
        peak = None if base is None else held + max(_peak(device) - base, 0)
        self._open.stages.append(Stage(name, time.perf_counter() - started, predicted, peak))

    def close_run(self, picture: dict[str, object]) -> list[Stage]:
        """Ends this thread's run, which is every stage since it last finished a picture."""
        stages = list(self._open.stages)
        self._open.stages.clear()
        self.last_run = stages
        self.last_picture = picture
        return stages

    def extend_run(self) -> list[Stage]:
        """Adds this thread's stages since then to the last run. Decoding comes after it, and may be another node."""
        stages = list(self._open.stages)
        self._open.stages.clear()
        self.last_run = [*self.last_run, *stages][-MOST_STAGES:]
        return stages


STAGE_STATS = StageStats()
