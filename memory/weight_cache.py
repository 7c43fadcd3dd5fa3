"""The one cache of weights in this process. It checks before it allocates, and drops before it reads."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from ..engine.devices import out_of_memory, running_on
from ..engine.progress import Progress, log
from ..errors import NoRoomAtAllError, NoRoomError
from ..loaders.safetensors.reader import BUFFER_BYTES
from . import budget, process_claims
from .budget import Budget, gigabytes
from .encoding_cache import IN_MEMORY
from .idle import IdleTimer
from .placement import Needs, Placement, spread
from .residency import Residency, preloading
from .stage_stats import STAGE_STATS

# The order of eviction. The encoder is read once a prompt at most, and the transformer six times a picture.
_USEFULNESS = {"encoder": 0, "transformer": 1, "adaln": 2, "upscaler": 2, "lora": 3, "vae": 4}
T = TypeVar("T")


class Host:
    """The program that hosts the pack. Its own models can be unloaded to make room."""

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
        self._idle = IdleTimer(self.lock, self.release)

    def _on(self, device: torch.device | None) -> list[Residency]:
        return [entry for entry in tuple(self._entries.values()) if device in (None, entry.device)]

    def held(self, device: torch.device | None = None) -> int:
        return sum(entry.size(entry.resident) for entry in self._on(device))

    def _in_ram(self) -> int:
        return sum(entry.size(entry.staged) for entry in self._on(None)) + int(IN_MEMORY.currsize)

    def budget(self, device: torch.device) -> Budget:
        promised = sum(claim.working for claim in process_claims.others(budget.pool_name(device)))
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
        results = needs.ram + int(IN_MEMORY.currsize)
        if limits.ram is None:
            return limits.device - busy - results, limits
        return (limits.device if limits.cap is None else min(limits.device, limits.cap - results)) - busy, limits

    def check(self, needs: Needs, device: torch.device) -> None:
        """Refuse now a later stage that could not run even if everything else were evicted."""
        room, limits = self._room(needs, device)
        spare = self.host.holds(device)
        room += spare if limits.cap is None else min(spare, limits.cap - limits.device)
        entry = self._entries.get((needs.component.key, device))
        least = needs.least(device, tuple(entry.resident) if entry else ())
        if least > room or (limits.ram is not None and needs.ram > limits.ram):
            raise _refusal(needs, least, room, limits, device)

    def run(
        self, needs: Needs, device: torch.device, progress: Progress, work: Callable[..., T], retry: bool = True
    ) -> T:
        """One stage. `work` gets the component's weights, as resident as the budget allows, then those of `beside`.

        If an allocation fails although the budget had room, memory is freed and the stage is run once more.
        """
        with self.lock, running_on(device), self._idle.paused():
            try:
                with contextlib.ExitStack() as stack:
                    beside = [stack.enter_context(self._hold(each, device, progress))[0] for each in needs.companions()]
                    own = dataclasses.replace(needs, beside=())  # they now count as held
                    entry, predicted = stack.enter_context(self._hold(own, device, progress))
                    with STAGE_STATS.stage(needs.stage, device, self.held(device), predicted):
                        return work(entry, *beside)
            except Exception as error:
                if not out_of_memory(error):
                    raise
                cause = str(error).strip().partition("\n")[0][:200]  # not the error: its traceback holds the tensors
            finally:
                self._settle(device)
            if not retry:
                raise NoRoomAtAllError(
                    f"{needs.stage.capitalize()} with the {needs.component.label} ran out of memory on {device}, "
                    f"although {gigabytes(self.budget(device).device)} seemed available ({cause}). Close other "
                    "programs, or set a lower H3_KILN_MEMORY_GB so that more of the model is streamed."
                )
            log.warning("H3 Kiln: %s ran out of memory (%s). Freeing memory to try again.", needs.stage, cause)
            self.release(device=device, keep=needs.component.key)
            budget.release_unused(device, collect=True)
            budget.reclaim_page_cache(needs.whole(device) - self.held(device), device)
            return self.run(needs, device, progress, work, retry=False)

    @contextlib.contextmanager
    def _hold(self, needs: Needs, device: torch.device, progress: Progress) -> Iterator[tuple[Residency, int]]:
        """The weights, and the peak that is predicted with them."""
        key = needs.component.key, device
        entry = self._entries.pop(key) if key in self._entries else Residency(needs.component, device)
        self._entries[key] = entry
        entry.in_use += 1
        try:
            placement, missing = self._arrange(needs, entry)
            if missing:
                pool = budget.pool_name(device)
                with process_claims.loading_lock(pool, lambda holder: progress.update(f"waiting for {holder}", 0, 1)):
                    placement, missing = self._arrange(needs, entry)  # the last holder may have taken the room
                    self._load(needs, entry, placement, missing, progress)
            self._claim(needs, entry, placement)
            entry.prefetch = placement.prefetch
            yield entry, self._predict(needs, entry, placement)
        finally:
            entry.in_use -= 1

    def run_while_loading(
        self, needs: Needs, later: Sequence[Needs], device: torch.device, progress: Progress, work: Callable[..., T]
    ) -> T:
        """As `run`. If all fits without evicting anything, another thread reads the later stages' weights meanwhile."""
        stages = [stage for each in later for stage in (*each.companions(), each)]
        with self.lock:
            entries = [self._entries.get((s.component.key, device)) or Residency(s.component, device) for s in stages]
            pairs = zip(entries, stages, strict=True)
            missing = [
                (e, name) for e, stage in pairs for name in (*stage.kept, *stage.layers) if name not in e.resident
            ]
            units = [entry.component.units[name] for entry, name in missing]
            extra = sum(unit.nbytes for unit in units) + max((unit.nbytes + unit.scratch for unit in units), default=0)
            both = dataclasses.replace(needs, working=needs.working + extra, meanwhile=extra)
            free = self._room(both, device)[0] - self.held(device)
            if not missing or device.type == "mps" or both.whole(device) + extra > free:  # MPS is not safe in threads
                return self.run(needs, device, progress, work)
            self._entries |= {(entry.component.key, device): entry for entry in entries}
            try:
                with preloading(missing, device):
                    return self.run(both, device, progress, work, retry=False)
            except NoRoomError:
                log.warning("H3 Kiln: there was no room to load two models at once. Loading them in turn.")
            finally:
                self._settle(device)
            return self.run(needs, device, progress, work)

    def make_room(self, needs: Needs, device: torch.device) -> None:
        """For work that holds no weights. It frees what it can, and refuses nothing."""
        with self.lock, contextlib.suppress(NoRoomError):
            key = needs.component.key, device
            self._arrange(needs, self._entries.get(key) or Residency(needs.component, device))

    def _settle(self, device: torch.device) -> None:
        self._entries = {key: e for key, e in self._entries.items() if e.in_use or e.resident or e.staged}
        budget.release_unused(device)
        process_claims.publish(budget.pool_name(device), self.held(device), 0)
        if self.held(device):
            self.host.loaded(device)

    def _claim(self, needs: Needs, entry: Residency, placement: Placement, loading: bool = False) -> None:
        """Tell other processes what the stage holds and what it has yet to take."""
        rest = placement.peak - needs.size([n for n in (*needs.kept, *placement.resident) if n in entry.resident])
        process_claims.publish(budget.pool_name(entry.device), self.held(entry.device), rest + needs.ram, loading)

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
        """Decide what is resident and what is staged in RAM, and evict what is in the way. Also lists what to read."""
        device, component, held = entry.device, needs.component, self.held(entry.device)
        for old in self._on(device):
            if not old.in_use and old is not entry and old.component.outdated_by(component):
                old.resident.clear()
                old.staged.clear()
        budget.trim()  # a reading counts what torch's CUDA cache holds as free, but not what malloc holds

        def free_room() -> int:
            return self._room(needs, device)[0] - sum(e.size([name]) for e, name in self._spare_units(needs, entry))

        def drop(wish: int, only_replaced: bool = False) -> None:
            short = wish - free_room()
            for victim, name in self._spare_units(needs, entry):
                replaced = victim is not entry and victim.component.kind == component.kind
                if short > 0 and (replaced or not only_replaced):
                    short -= victim.size([name])
                    del victim.resident[name]
            if device.type != "cuda":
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
        if self.held(device) < held:
            budget.release_unused(device)
        on_device = limits.device - free_room() + placement.peak if limits.ram is not None else 0
        staged = self._arrange_ram(needs, entry, streamed, limits.ram_room(on_device) - needs.ram)
        missing = [name for name in (*needs.kept, *placement.resident) if name not in entry.resident]
        return placement, missing + [name for name in staged if name not in entry.staged]

    def _arrange_ram(self, needs: Needs, entry: Residency, streamed: list[str], room: int) -> list[str]:
        """Beside a discrete GPU, streamed layers are staged in RAM as far as it goes."""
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

    def _load(self, needs: Needs, entry: Residency, placement: Placement, names: list[str], progress: Progress) -> None:
        kind, done, total = needs.component.kind, 0, max(needs.size(names), 1)
        stage = f"loading the {'AdaLN tables' if kind == 'adaln' else kind}"

        def tick() -> None:
            self._claim(needs, entry, placement, loading=True)
            progress.update(stage, done * 1000 // total, 1000)

        predicted = self._predict(Needs(stage, needs.component, needs.kept, placement.resident), entry, placement)
        predicted += needs.meanwhile
        staged = [needs.component.units[name] for name in names if name not in (*needs.kept, *placement.resident)]
        predicted += max((unit.nbytes + unit.scratch + BUFFER_BYTES for unit in staged), default=0)  # via the device
        with STAGE_STATS.stage(stage, entry.device, self.held(entry.device), predicted):
            for name in names:
                tick()
                (entry.load if name in (*needs.kept, *placement.resident) else entry.stage)(name, tick)
                budget.trim()
                done += needs.size([name])
            tick()

    def release(self, nbytes: float = float("inf"), device: torch.device | None = None, keep: str = "") -> int:
        """Drop that much of what is neither in use nor has the key `keep`, least useful first."""
        with self.lock:
            freed, everything = 0, nbytes >= 1e18
            entries = [entry for entry in self._on(device) if not entry.in_use and entry.component.key != keep]
            for entry in sorted(entries, key=lambda e: _USEFULNESS[e.component.kind]):
                for name in _eviction_order(entry):
                    if freed < nbytes and name in entry.resident:
                        del entry.resident[name]
                        freed += entry.size([name])
                if everything:
                    entry.staged.clear()
            if everything:
                IN_MEMORY.clear()
            for used in {entry.device for entry in entries}:
                budget.release_unused(used, collect=True)
                process_claims.publish(budget.pool_name(used), self.held(used), 0)
            self._entries = {key: e for key, e in self._entries.items() if e.in_use or e.resident or e.staged}
            return freed


def _eviction_order(entry: Residency) -> list[str]:
    return spread(list(entry.component.units))[::-1]


def _refusal(needs: Needs, least: int, room: int, limits: Budget, device: torch.device) -> NoRoomError:
    subject = f"{needs.stage.capitalize()} with the {needs.component.label}"
    if limits.ram is not None and needs.ram > limits.ram:
        return NoRoomError(
            f"{subject} needs {gigabytes(needs.ram)} of RAM for its results, and {gigabytes(limits.ram)} is "
            "available. Lower batch_size or the size."
        )
    results = needs.ram if limits.ram is None else 0
    text = f"{subject} needs {gigabytes(least + results)} at the least, and {gigabytes(room + results)} is available"
    text += " under H3_KILN_MEMORY_GB." if limits.device == limits.cap else "."
    for claim in process_claims.others(budget.pool_name(device)):
        text += f" Another {claim} holds {gigabytes(claim.held + claim.working)}: unload its models or stop it."
    remedy = "Raise H3_KILN_MEMORY_GB." if limits.device == limits.cap else "Close other programs to free memory."
    advice = needs.advice(room + results)
    smaller_fits = advice and dataclasses.replace(needs, working=0).least(device) <= room + results
    return (NoRoomError if smaller_fits else NoRoomAtAllError)(" ".join(filter(None, [text, advice, remedy])))


CACHE = Cache()
