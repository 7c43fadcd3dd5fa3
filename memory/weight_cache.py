"""The one cache of weights in this process. It checks before it allocates, and drops before it reads."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ..engine.progress import Progress
from ..errors import NoRoomError
from . import budget, process_claims
from .budget import Budget, gigabytes
from .encoding_cache import ENCODING_CACHE
from .placement import Needs, Placement, spread
from .residency import Residency
from .stage_stats import STAGE_STATS

# Who gives way first. The encoder is read once a prompt at most, and the transformer six times a picture.
_USEFULNESS = {"encoder": 0, "transformer": 1, "lora": 2, "vae": 3}


class Host:
    """The program around the pack, whose own models can give way."""

    def holds(self, device: torch.device) -> int:
        return 0

    def make_room(self, nbytes: int, device: torch.device) -> None:
        """Free that much, if it can."""

    def loaded(self, device: torch.device) -> None:
        """The pack now holds weights there."""


class Cache:
    def __init__(self) -> None:
        self.host = Host()
        self.lock = threading.RLock()  # one stage at a time, or two would count on the same room
        self._entries: dict[tuple[str, torch.device], Residency] = {}  # least recently used first

    def _on(self, device: torch.device | None) -> list[Residency]:
        return [entry for entry in tuple(self._entries.values()) if device in (None, entry.device)]

    def held(self, device: torch.device | None = None) -> int:
        return sum(entry.size(entry.resident) for entry in self._on(device))

    def _in_ram(self) -> int:
        return sum(entry.size(entry.staged) for entry in self._on(None)) + ENCODING_CACHE.nbytes

    def budget(self, device: torch.device) -> Budget:
        promised = sum(claim.working for claim in process_claims.others(_pool(device)))
        return budget.budget(device, self.held(device), self._in_ram(), promised)

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "kind": entry.component.kind,
                "model": entry.component.model,
                "precision": entry.component.precision,
                "device": str(entry.device),
                "resident_bytes": entry.size(entry.resident),
                "host_bytes": entry.size(entry.staged),
                "total_bytes": entry.size(entry.component.units),
                "units_read": entry.reads,
            }
            for entry in self._on(None)
            if entry.resident or entry.staged
        ]

    def _room(self, needs: Needs, device: torch.device) -> tuple[int, Budget]:
        """The budget less what the stage cannot take: results, and components that are in use beside it."""
        limits = self.budget(device)
        busy = sum(e.size(e.resident) for e in self._on(device) if e.in_use and e.component.key != needs.component.key)
        results = needs.ram + ENCODING_CACHE.nbytes
        if limits.ram is None:
            return limits.device - busy - results, limits
        return (limits.device if limits.cap is None else min(limits.device, limits.cap - results)) - busy, limits

    def check(self, needs: Needs, device: torch.device) -> None:
        """Refuse now a later stage that could not run even if everything else gave way."""
        room, limits = self._room(needs, device)
        spare = self.host.holds(device)
        room += spare if limits.cap is None else min(spare, limits.cap - limits.device)
        entry = self._entries.get((needs.component.key, device))
        least = needs.least(device, tuple(entry.resident) if entry else ())
        if least > room or (limits.ram is not None and needs.ram > limits.ram):
            raise _refusal(needs, least, room, limits, device)

    @contextlib.contextmanager
    def hold(self, needs: Needs, device: torch.device, progress: Progress) -> Iterator[Residency]:
        """The component's weights, as resident as the budget allows, for the length of one stage."""
        stage = f"loading the {needs.component.kind}"
        with self.lock, torch.inference_mode():
            key = needs.component.key, device
            known = self._entries.pop(key, None)
            entry = self._entries[key] = known or Residency(needs.component, device)
            entry.in_use += 1
            try:
                with process_claims.loading_lock(lambda: progress.update("waiting for another H3 Kiln process", 0, 1)):
                    placement, staged = self._arrange(needs, entry)
                    self._load(needs, entry, placement, staged, stage, progress)
                    self._publish(device, placement.peak - needs.size([*needs.kept, *placement.resident]) + needs.ram)
                entry.prefetch = placement.prefetch
                measuring = STAGE_STATS.stage(
                    needs.stage, device, self.held(device), self._predict(needs, entry, placement)
                )
                with measuring if needs.measured else contextlib.nullcontext():
                    yield entry
            finally:
                entry.in_use -= 1
                self._settle(device)

    def make_room(self, needs: Needs, device: torch.device) -> None:
        """For work that holds no weights. It frees what it can, and refuses nothing."""
        with self.lock, contextlib.suppress(NoRoomError):
            key = needs.component.key, device
            self._arrange(needs, self._entries.get(key) or Residency(needs.component, device))

    def _settle(self, device: torch.device) -> None:
        self._entries = {key: e for key, e in self._entries.items() if e.in_use or e.resident or e.staged}
        budget.release_unused(device)
        self._publish(device, 0)
        if self.held(device):
            self.host.loaded(device)

    def _publish(self, device: torch.device, working: int) -> None:
        process_claims.publish(_pool(device), self.held(device), working)

    def _predict(self, needs: Needs, entry: Residency, placement: Placement) -> int:
        peak = needs.peak(placement.resident, placement.prefetch, entry.device, entry.resident)
        beside = self.held(entry.device) - needs.size([n for n in (*needs.kept, *needs.layers) if n in entry.resident])
        return beside + peak + (needs.ram if budget.is_unified(entry.device) else 0)

    def _spare_units(self, needs: Needs, entry: Residency) -> list[tuple[Residency, str]]:
        """All that could be dropped for this stage, least useful first."""
        wanted = {*needs.kept, *needs.layers}
        entries = [e for e in self._on(entry.device) if e is entry or not e.in_use]
        latest = {e.component.kind: e for e in entries}
        entries.sort(key=lambda e: _USEFULNESS[e.component.kind] if latest[e.component.kind] is e else -1)
        return [
            (e, name)
            for e in entries
            for name in _eviction_order(e)
            if name in e.resident and not (e is entry and name in wanted)
        ]

    def _arrange(self, needs: Needs, entry: Residency) -> tuple[Placement, list[str]]:
        """Decide what is resident and what waits on the host, and drop whatever is in the way."""
        device, component = entry.device, needs.component
        for old in self._on(device):  # the same model, from files that have changed since
            if old is not entry and not old.in_use and old.component.label == component.label:
                old.resident.clear()
                old.staged.clear()
        budget.release_unused(device)

        def free_room() -> int:
            return self._room(needs, device)[0] - sum(e.size([name]) for e, name in self._spare_units(needs, entry))

        def drop(wish: int, only_replaced: bool = False) -> None:
            short = wish - free_room()
            for victim, name in self._spare_units(needs, entry):
                replaced = victim is not entry and victim.component.kind == component.kind
                if short > 0 and (replaced or not only_replaced):
                    short -= victim.size([name])
                    del victim.resident[name]
            budget.release_unused(device)

        self.check(needs, device)
        whole = needs.peak(needs.layers, False, device, entry.resident)
        if whole > free_room():
            drop(whole, only_replaced=True)
            limits = self.budget(device)
            if whole > free_room() and limits.device != limits.cap:
                self.host.make_room(whole - free_room(), device)
            drop(min(whole, needs.peak([], True, device, entry.resident)) if needs.one_pass else whole)
        placement = needs.place(free_room(), device, entry.resident)
        if placement is None:
            drop(2**62)
            placement = needs.place(free_room(), device, entry.resident)
        room, limits = self._room(needs, device)
        if placement is None:
            raise _refusal(needs, needs.least(device, entry.resident), room, limits, device)
        streamed = [name for name in needs.layers if name not in placement.resident]
        for name in streamed:
            entry.resident.pop(name, None)
        budget.release_unused(device)
        on_device = limits.device - free_room() + placement.peak if limits.ram is not None else 0
        return placement, self._arrange_ram(needs, entry, streamed, limits.ram_room(on_device) - needs.ram)

    def _arrange_ram(self, needs: Needs, entry: Residency, streamed: list[str], room: int) -> list[str]:
        """Beside a discrete GPU, streamed layers wait in host memory as far as it goes."""
        staged = []
        for name in () if needs.one_pass else streamed:
            if needs.size([name]) <= room:
                room -= needs.size([name])
                staged.append(name)
        for other in reversed(self._on(None)):
            for name in [name for name in other.staged if not (other is entry and name in staged)]:
                if other.size([name]) <= room:
                    room -= other.size([name])
                else:
                    del other.staged[name]
        return staged

    def _load(
        self, needs: Needs, entry: Residency, placement: Placement, staged: list[str], stage: str, progress: Progress
    ) -> None:
        jobs = [(entry.load, name) for name in (*needs.kept, *placement.resident) if name not in entry.resident]
        jobs += [(entry.stage, name) for name in staged if name not in entry.staged]
        if not jobs:
            return
        unread = needs.size([name for _, name in jobs])
        done, device = 0, entry.device

        def tick() -> None:
            progress.update(stage, done * 1000 // unread, 1000)

        loading = Needs(stage, needs.component, needs.kept, placement.resident)
        predicted = self._predict(loading, entry, placement)
        with STAGE_STATS.stage(stage, device, self.held(device), predicted):
            for job, name in jobs:
                tick()
                job(name, tick)
                budget.trim()
                done += needs.size([name])
            tick()
        budget.release_unused(device)

    def release(self, nbytes: float = float("inf"), device: torch.device | None = None) -> int:
        """Drop that much of what is not in use, least useful first. Nothing is moved, so memory only falls."""
        with self.lock:
            freed, everything = 0, nbytes >= 1e18
            entries = [entry for entry in self._on(device) if not entry.in_use]
            for entry in sorted(entries, key=lambda e: _USEFULNESS[e.component.kind]):
                for name in _eviction_order(entry):
                    if freed < nbytes and name in entry.resident:
                        del entry.resident[name]
                        freed += entry.size([name])
                if everything:
                    entry.staged.clear()
            if everything:
                ENCODING_CACHE.clear()
            for used in {entry.device for entry in entries}:
                budget.release_unused(used, collect=True)
                self._publish(used, 0)
            self._entries = {key: e for key, e in self._entries.items() if e.in_use or e.resident or e.staged}
            return freed


def _eviction_order(entry: Residency) -> list[str]:
    """The tables are last: they are the slowest to make for their size."""
    return sorted(spread(list(entry.component.units)), key=lambda name: name != "tables")[::-1]


def _pool(device: torch.device) -> str:
    return "host" if budget.is_unified(device) else str(torch.cuda.get_device_properties(device).uuid)


def _refusal(needs: Needs, least: int, room: int, limits: Budget, device: torch.device) -> NoRoomError:
    subject = f"{needs.stage.capitalize()} with the {needs.component.label}"
    if limits.ram is not None and needs.ram > limits.ram:
        return NoRoomError(
            f"{subject} needs {gigabytes(needs.ram)} of host memory for its results, and {gigabytes(limits.ram)} is "
            "available. Lower batch_size or the size."
        )
    results = needs.ram if limits.ram is None else 0
    text = f"{subject} needs {gigabytes(least + results)} at the least, and {gigabytes(room + results)} is available"
    text += " under H3_KILN_MEMORY_GB." if limits.device == limits.cap else "."
    for claim in process_claims.others(_pool(device)):
        text += (
            f" Another H3 Kiln process ({claim.program}, pid {claim.pid}) holds "
            f"{gigabytes(claim.held + claim.working)}: unload its models or stop it."
        )
    remedy = "Raise H3_KILN_MEMORY_GB." if limits.device == limits.cap else "Close other programs to free memory."
    return NoRoomError(" ".join(filter(None, [text, needs.advice(room + results), remedy])))


CACHE = Cache()
