"""One component's units: those on the device, those staged in RAM, and streaming the rest."""

import contextlib
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

import torch

from ..engine.devices import selected
from ..engine.weights import Tensors
from ..loaders.component import Component, Tick
from . import transfers
from .disk_cache import PREPARED, key_for
from .plan import Holding


def _until(stopped: threading.Event) -> Tick:
    """A tick that cancels a read on another thread."""

    def tick() -> None:
        if stopped.is_set():
            raise CancelledError

    return tick


class Residency:
    """The engine's `Weights`. Where a unit comes from never changes its bits."""

    def __init__(self, component: Component, device: torch.device) -> None:
        self.component = component
        self.device = device
        self.resident: dict[str, Any] = {}
        self.staged: dict[str, Tensors] = {}  # beside a discrete GPU only
        self.in_use = 0
        self.prefetch = True
        self.reads = 0  # units read from disk so far
        self._key = key_for(device, component.key)

    def snapshot(self) -> Holding:
        """Safe to take while another thread loads."""
        return Holding(self.component, frozenset(self.resident), frozenset(self.staged), self.in_use > 0)

    def _tensors(self, name: str, tick: Tick) -> Tensors:
        if name in self.staged:
            return {leaf: tensor.to(self.device) for leaf, tensor in self.staged[name].items()}
        unit = self.component.units[name]
        self.reads += 1
        if not unit.prepared:
            return unit.read(self.device, tick)

        def prepare() -> Tensors:
            with transfers.on_default_stream(self.device):
                return unit.read(self.device, tick)

        # Saved before it is assembled: on some CPUs bitsandbytes repacks its weights at the first forward pass.
        return PREPARED.through(self._key, name, self.device, prepare)

    def load(self, name: str, tick: Tick) -> None:
        self.resident[name] = self.component.units[name].assemble(self._tensors(name, tick))
        self.staged.pop(name, None)

    def stage(self, name: str, tick: Tick) -> None:
        self.staged[name] = {leaf: transfers.to_ram(tensor) for leaf, tensor in self._tensors(name, tick).items()}

    def get(self, name: str) -> Any:
        if name in self.resident:
            return self.resident[name]
        return self.component.units[name].assemble(self._tensors(name, lambda: None))

    def stream(self, names: Sequence[str]) -> Generator[Any, None, None]:
        missing = iter([name for name in names if name not in self.resident])
        if not self.prefetch or self.device.type == "mps":  # MPS is not safe across threads
            for name in names:
                yield self.get(name)
            return
        stopped = threading.Event()
        compute = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        ahead: list[Future[Tensors]] = []

        def fetch_next() -> None:
            name = next(missing, None)
            if name is not None:
                ahead.append(pool.submit(self._fetch, name, stopped, compute))

        def take(name: str) -> Any:
            tensors = ahead.pop().result()
            fetch_next()
            return self.component.units[name].assemble(tensors)

        with ThreadPoolExecutor(1, thread_name_prefix="h3-kiln-prefetch") as pool:
            try:
                fetch_next()
                for name in names:
                    yield self.resident[name] if name in self.resident else take(name)
            finally:
                stopped.set()
                ahead.clear()

    @torch.inference_mode()
    def _fetch(self, name: str, stopped: threading.Event, compute: "torch.cuda.Stream | None") -> Tensors:
        tick = _until(stopped)
        if compute is None:
            return self._tensors(name, tick)
        # A stream of its own lets the copy overlap the block that is running.
        with selected(self.device), torch.cuda.stream(transfers.copy_stream(self.device)):
            tensors = self._tensors(name, tick)
            torch.cuda.current_stream(self.device).synchronize()
        for tensor in tensors.values():
            tensor.record_stream(compute)
        return tensors


@contextlib.contextmanager
def preloading(units: Sequence[tuple[Residency, str]], device: torch.device) -> Iterator[None]:
    """Loads those units on another thread until the block ends. Their own stage loads the rest, and reports faults."""
    stopped = threading.Event()
    tick = _until(stopped)

    def load() -> None:
        with torch.inference_mode(), selected(device):
            for entry, name in units:
                tick()
                entry.load(name, tick)

    with ThreadPoolExecutor(1, thread_name_prefix="h3-kiln-preload") as pool:
        pool.submit(load)
        try:
            yield
        finally:
            stopped.set()
