"""The weights that this process holds. `plan.py` decides which they are, and `stages.py` loads and uses them."""

import contextlib
import dataclasses
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TypedDict

import torch

from .. import settings
from ..loaders.component import Component
from . import budget, process_claims
from .budget import Budget
from .encoding_cache import IN_MEMORY
from .host import Host
from .plan import Piece, Reading, plan_release, total
from .residency import Residency

CPU = torch.device("cpu")
EVERYTHING = 1e18  # a request for this many bytes or more means all. ComfyUI's Unload Models asks for 1e30.


class ComponentStatus(TypedDict):
    kind: str
    model: str
    precision: str
    device: str
    resident_bytes: int
    host_bytes: int
    total_bytes: int
    units_read: int


class Cache:
    """What is on a device changes only under that device's lock. Looking at it needs no lock."""

    def __init__(self) -> None:
        self.host = Host()
        self._entries: dict[tuple[str, torch.device], Residency] = {}  # least recently used first
        self._locks: dict[str, threading.RLock] = {}
        self._users: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()
        self._users_lock = threading.Lock()

    def lock_for(self, device: torch.device) -> contextlib.AbstractContextManager[bool]:
        """Devices that share their memory share the lock, or two stages would count on the same room."""
        return self._locks.setdefault(budget.pool_name(device), threading.RLock())

    def _on(self, device: torch.device | None) -> list[Residency]:
        return [entry for entry in tuple(self._entries.values()) if device in (None, entry.device)]

    def held(self, device: torch.device | None = None) -> int:
        """Bytes of weights on that device, or on all."""
        return sum(entry.snapshot().resident_bytes for entry in self._on(device))

    def describe(self) -> list[ComponentStatus]:
        parts = []
        for entry in self._on(None):
            holding = entry.snapshot()
            if holding.resident or holding.staged:
                part = ComponentStatus(
                    kind=entry.component.kind,
                    model=entry.component.model,
                    precision=entry.component.precision,
                    device=str(entry.device),
                    resident_bytes=holding.resident_bytes,
                    host_bytes=holding.staged_bytes,
                    total_bytes=entry.component.nbytes,
                    units_read=entry.reads,
                )
                parts.append(part)
        return parts

    def budget(self, device: torch.device) -> Budget:
        return self._own_reading(device).budget

    def reading(self, device: torch.device) -> Reading:
        """Measures all that a plan depends on."""
        reading = self._own_reading(device)
        in_ram = 0 if reading.budget.ram is None else self.host.holds(CPU)
        return dataclasses.replace(reading, host_holds=self.host.holds(device), host_holds_in_ram=in_ram)

    def _own_reading(self, device: torch.device) -> Reading:
        """It leaves the host's models alone, so any thread may take it."""
        holdings = [entry.snapshot() for entry in self._on(device)]
        others = process_claims.others(budget.pool_name(device))
        encodings = IN_MEMORY.nbytes
        reserve = self.host.reserve()
        readings = budget.read_memory(device)
        limits = Budget.of(
            readings,
            on_device=sum(holding.resident_bytes for holding in holdings),
            in_ram=sum(holding.staged_bytes for holding in holdings) + encodings,
            promised=sum(claim.working for claim in others),
            reserve=reserve,
            cap=settings.memory_cap(),
        )
        own_reserve = budget.ram_reserve(readings) if limits.ram is None else budget.DEVICE_RESERVE
        binding = reserve if reserve > own_reserve else 0
        return Reading(device, limits, holdings, encodings, host_reserve=binding, others=others)

    @contextlib.contextmanager
    def using(self, component: Component, device: torch.device) -> Iterator[Residency]:
        """The component's entry, which no other stage evicts meanwhile. The caller has the device's lock."""
        key = (component.key, device)
        entry = self._entries.pop(key, None) or Residency(component, device)
        self._entries[key] = entry
        entry.in_use += 1
        try:
            yield entry
        finally:
            entry.in_use -= 1

    def evict(self, device: torch.device, resident: Iterable[Piece], staged: Iterable[Piece] = ()) -> None:
        """Drops those units. The caller has the device's lock."""
        for piece in resident:
            del self._entries[piece.component.key, device].resident[piece.name]
        for piece in staged:
            del self._entries[piece.component.key, device].staged[piece.name]

    def settle(self, device: torch.device, collect: bool = False) -> None:
        """After a stage or a release: returns freed memory to the system, and tells other processes what is left."""
        for entry in self._on(device):
            if not (entry.in_use or entry.resident or entry.staged):
                del self._entries[entry.component.key, device]
        budget.release_unused(device, collect)
        process_claims.publish(budget.pool_name(device), self.held(device), 0)

    def release(self, nbytes: float = math.inf, device: torch.device | None = None, keep: str = "") -> int:
        """Drops that much, least useful first, of all but the component with the key `keep`. Returns the bytes freed.

        It waits for a stage that another thread is running on the device.
        """
        freed = self._release(nbytes, device, lambda key: key != keep)
        if nbytes >= EVERYTHING:
            IN_MEMORY.clear()
        return freed

    def add_user(self, user: object, components: Iterable[Component]) -> None:
        """Notes that `user`, such as an executor, works with those components."""
        with self._users_lock:
            self._users.setdefault(user, set()).update(component.key for component in components)

    def remove_user(self, user: object) -> None:
        """Frees the components that it worked with and no other user does."""
        with self._users_lock:
            keys = self._users.pop(user, set())
            others = list(self._users.values())
            keys = keys.difference(*others)
        self._release(math.inf, None, lambda key: key in keys)
        if not others:
            IN_MEMORY.clear()

    def _release(self, nbytes: float, device: torch.device | None, may_go: Callable[[str], bool]) -> int:
        freed = 0
        for used in {entry.device for entry in self._on(device) if may_go(entry.component.key)}:
            with self.lock_for(used):
                idle = [entry for entry in self._on(used) if may_go(entry.component.key) and not entry.in_use]
                pieces = plan_release([entry.snapshot() for entry in idle], nbytes - freed)
                self.evict(used, pieces)
                freed += total(pieces)
                if nbytes >= EVERYTHING:
                    for entry in idle:
                        entry.staged.clear()
                self.settle(used, collect=True)
        return freed


CACHE = Cache()
