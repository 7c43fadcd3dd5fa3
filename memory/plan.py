"""Planning a stage's memory. Each function here is pure: it takes one `Reading`, and measures and frees nothing."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from ..errors import NoRoomAtAllError, NoRoomError
from ..loaders.component import Component
from ..loaders.safetensors.reader import BUFFER_BYTES
from .budget import Budget, gigabytes
from .placement import Needs, Placement, spread
from .process_claims import Claim

# The order of eviction. The encoder is read once a prompt at most, and the transformer six times a picture.
_USEFULNESS = {"encoder": 0, "nvfp4 weights": 1, "transformer": 2, "adaln": 3, "upscaler": 3, "lora": 4, "vae": 5}
_SUPERSEDED = -1  # a model after which another of its kind has been used


@dataclass(frozen=True)
class Piece:
    """One unit of one component."""

    component: Component
    name: str

    @property
    def nbytes(self) -> int:
        return self.component.units[self.name].nbytes


def total(pieces: Iterable[Piece]) -> int:
    return sum(piece.nbytes for piece in pieces)


@dataclass(frozen=True)
class Holding:
    """What the cache has of one component."""

    component: Component
    resident: frozenset[str] = frozenset()
    staged: frozenset[str] = frozenset()  # in RAM, beside a discrete GPU
    in_use: bool = False

    @property
    def resident_bytes(self) -> int:
        return sum(self.component.units[name].nbytes for name in self.resident)

    @property
    def staged_bytes(self) -> int:
        return sum(self.component.units[name].nbytes for name in self.staged)

    def pieces(self, names: frozenset[str]) -> list[Piece]:
        """Those units in the order of eviction, which leaves the rest evenly spread."""
        order = reversed(spread(list(self.component.units)))
        return [Piece(self.component, name) for name in order if name in names]


@dataclass(frozen=True)
class Reading:
    """A device's memory at one moment."""

    device: torch.device
    budget: Budget
    holdings: Sequence[Holding] = ()  # least recently used first
    encodings: int = 0  # cached in RAM
    host_holds: int = 0  # what the host could give up on the device
    host_holds_in_ram: int = 0  # and in RAM, beside a discrete GPU
    host_reserve: int = 0  # already taken off the budget. 0 unless it is above the pack's own.
    others: Sequence[Claim] = ()  # of other processes, already taken off the budget

    def holding_of(self, component: Component) -> Holding:
        found = (holding for holding in self.holdings if holding.component.key == component.key)
        return next(found, Holding(component))

    def without_host(self) -> "Reading":
        """For when the host has been asked, and gives up no more."""
        return dataclasses.replace(self, host_holds=0, host_holds_in_ram=0)

    def with_host_emptied(self) -> "Reading":
        budget = self.budget.widened(self.host_holds, self.host_holds_in_ram)
        return dataclasses.replace(self.without_host(), budget=budget)

    def room_for(self, needs: Needs) -> int:
        """The budget less what the stage cannot take: results, and components that are in use beside it."""
        beside = [each for each in self.holdings if each.in_use and each.component.key != needs.component.key]
        room = self.budget.device
        results = needs.ram + self.encodings
        if self.budget.ram is None:
            room -= results
        elif self.budget.cap is not None:
            room = min(room, self.budget.cap - results)
        return room - sum(holding.resident_bytes for holding in beside)


@dataclass(frozen=True)
class Plan:
    """How a stage fits: what is freed first, and what is then read."""

    placement: Placement
    from_host: int  # bytes to ask the host for, on the device
    from_host_ram: int
    evict: list[Piece]  # from the device
    unstage: list[Piece]  # from RAM
    load: list[str]  # of the stage's own units, onto the device
    stage: list[str]  # and into RAM


class _Eviction:
    """Chooses among the spare units, and counts the room that they free."""

    def __init__(self, spare: list[Piece], room: int) -> None:
        self.spare = spare
        self.chosen: list[Piece] = []
        self.free = room - total(spare)

    def take(self, candidates: Iterable[Piece], until: float = math.inf) -> None:
        for piece in candidates:
            if self.free >= until:
                return
            if piece not in self.chosen:
                self.chosen.append(piece)
                self.free += piece.nbytes


def check_fits(needs: Needs, reading: Reading) -> None:
    """Refuses a stage that could not run even if everything else were evicted."""
    best = reading.with_host_emptied()
    ram = best.budget.ram
    if ram is not None and needs.ram > ram:
        raise NoRoomError(
            f"{needs.description} needs {gigabytes(needs.ram)} of RAM for its results, and {gigabytes(ram)} is "
            "available. Lower batch_size or the size."
        )
    if needs.least(best.device, best.holding_of(needs.component).resident) > best.room_for(needs):
        raise _refusal(needs, best)


def plan_stage(needs: Needs, reading: Reading) -> Plan:
    """Keeps as much of the stage resident as fits, or refuses it. The components of `needs.beside` are held already.

    Room comes first from other models of the stage's kind, then from the host, and last from the pack's other models.
    """
    check_fits(needs, reading)
    device = reading.device
    component = needs.component
    have = reading.holding_of(component).resident
    whole = needs.peak(needs.layers, False, device, have)

    eviction = _Eviction(_spare_pieces(needs, reading), reading.room_for(needs))
    others = [piece for piece in eviction.spare if piece.component.key != component.key]
    outdated = _outdated(component, reading)
    eviction.take(piece for piece in others if piece.component.key in outdated)
    eviction.take((piece for piece in others if piece.component.kind == component.kind), until=whole)

    host_could_give = reading.with_host_emptied().room_for(needs) - reading.room_for(needs)
    from_host = min(max(whole - eviction.free, 0), host_could_give)
    eviction.free += from_host

    wish = whole
    if needs.one_pass:
        wish = min(whole, needs.peak([], True, device, have))
    eviction.take(eviction.spare, until=wish)
    placement = needs.place(eviction.free, device, have)
    if placement is None:
        raise _refusal(needs, reading.with_host_emptied())

    streamed = [name for name in needs.layers if name not in placement.resident]
    evict = [*eviction.chosen, *(Piece(component, name) for name in streamed if name in have)]
    load = [name for name in (*needs.kept, *placement.resident) if name not in have]
    if from_host:
        from_host += reading.budget.overdrawn
    plan = Plan(placement, from_host, 0, evict, [], load, [])
    if reading.budget.ram is None:
        return plan
    return _with_staging(plan, needs, reading)


def _outdated(component: Component, reading: Reading) -> set[str]:
    """The keys of idle components that were read from earlier versions of its files."""
    idle = [holding.component for holding in reading.holdings if not holding.in_use]
    return {old.key for old in idle if old.outdated_by(component)}


def _least_useful_first(holdings: Sequence[Holding]) -> list[Holding]:
    latest = {holding.component.kind: holding for holding in holdings}

    def usefulness(holding: Holding) -> int:
        kind = holding.component.kind
        return _USEFULNESS[kind] if latest[kind] is holding else _SUPERSEDED

    return sorted(holdings, key=usefulness)


def _spare_pieces(needs: Needs, reading: Reading) -> list[Piece]:
    """All that could be evicted for this stage, least useful first."""
    own = needs.component.key
    holdings = [each for each in reading.holdings if each.component.key == own or not each.in_use]
    spare = []
    for holding in _least_useful_first(holdings):
        wanted = {*needs.kept, *needs.layers} if holding.component.key == own else set()
        spare += holding.pieces(holding.resident - wanted)
    return spare


def _with_staging(plan: Plan, needs: Needs, reading: Reading) -> Plan:
    """Beside a discrete GPU, streamed layers wait in RAM as far as it goes. Other models' layers get what is left."""
    own = reading.holding_of(needs.component)
    held = sum(holding.resident_bytes for holding in reading.holdings)
    placed = needs.size(own.resident & {*needs.kept, *plan.placement.resident})
    on_device = held - total(plan.evict) - placed + plan.placement.peak
    results = needs.ram + reading.encodings

    streamed = [name for name in needs.layers if name not in plan.placement.resident]
    worth_staging = [] if needs.one_pass else streamed
    room = reading.budget.ram_room(on_device) - results
    host_could_give = reading.with_host_emptied().budget.ram_room(on_device) - results - room
    from_host_ram = min(max(needs.size(worth_staging) - room, 0), host_could_give)
    room += from_host_ram

    staged = []
    for name in worth_staging:
        if needs.size([name]) <= room:
            room -= needs.size([name])
            staged.append(name)
    outdated = _outdated(needs.component, reading)
    unstage = []
    for holding in reversed(reading.holdings):
        undecided = holding.staged.difference(staged) if holding is own else holding.staged
        for piece in holding.pieces(undecided):
            if piece.nbytes <= room and holding.component.key not in outdated:
                room -= piece.nbytes
            else:
                unstage.append(piece)
    stage = [name for name in staged if name not in own.staged]
    return dataclasses.replace(plan, from_host_ram=from_host_ram, unstage=unstage, stage=stage)


def preloading_bytes(pieces: Sequence[Piece]) -> int:
    """The most that reading those units one by one takes."""
    units = [piece.component.units[piece.name] for piece in pieces]
    return total(pieces) + max((unit.nbytes + unit.scratch for unit in units), default=0)


def plan_preloading(needs: Needs, later: Sequence[Needs], reading: Reading) -> list[Piece]:
    """The later stages' units to read while this stage runs: all that are missing if nothing has to go, else none."""
    if reading.device.type == "mps":  # not safe across threads
        return []
    missing = []
    for stage in later:
        for part in (*stage.companions(), stage):
            missing += _missing(part, reading)
    free = reading.room_for(needs) - total(_spare_pieces(needs, reading))
    whole = needs.peak(needs.layers, False, reading.device, reading.holding_of(needs.component).resident)
    return missing if whole + preloading_bytes(missing) <= free else []


def plan_reading_ahead(needs: Needs, working: int, reading: Reading) -> list[Piece]:
    """The stage's own units to read beside other work of that size: all that are missing if nothing has to go."""
    if reading.device.type == "mps":
        return []
    missing = _missing(needs, reading)
    return missing if working + preloading_bytes(missing) + BUFFER_BYTES <= _unused(reading) else []


def _missing(needs: Needs, reading: Reading) -> list[Piece]:
    have = reading.holding_of(needs.component).resident
    return [Piece(needs.component, name) for name in (*needs.kept, *needs.layers) if name not in have]


def _unused(reading: Reading) -> int:
    """What can be taken on the device with nothing evicted."""
    encodings = reading.encodings if reading.budget.ram is None else 0
    return reading.budget.device - encodings - sum(holding.resident_bytes for holding in reading.holdings)


def plan_work(nbytes: int, reading: Reading) -> tuple[int, list[Piece]]:
    """For working memory with no weights: the bytes to ask the host for, and the units to evict after that."""
    short = max(nbytes - _unused(reading), 0)
    from_host = min(short, reading.with_host_emptied().budget.device - reading.budget.device)
    idle = [holding for holding in reading.holdings if not holding.in_use]
    return from_host, plan_release(idle, short - from_host)


def plan_release(holdings: Sequence[Holding], nbytes: float) -> list[Piece]:
    """The least useful units that add up to that much."""
    chosen = []
    freed = 0
    for holding in _least_useful_first(holdings):
        for piece in holding.pieces(holding.resident):
            if freed < nbytes:
                chosen.append(piece)
                freed += piece.nbytes
    return chosen


def _refusal(needs: Needs, reading: Reading) -> NoRoomError:
    device = reading.device
    budget = reading.budget
    results = needs.ram if budget.ram is None else 0
    least = needs.least(device, reading.holding_of(needs.component).resident) + results
    room = reading.room_for(needs) + results

    limit = " under H3_KILN_MEMORY_GB" if budget.is_capped else ""
    sentences = [
        f"{needs.description} needs {gigabytes(least)} at the least, and {gigabytes(room)} is available{limit}."
    ]
    for claim in reading.others:
        sentences.append(
            f"Another {claim} holds {gigabytes(claim.held + claim.working)}: unload its models or stop it."
        )
    advice = needs.advice(room)
    if advice:
        sentences.append(advice)
    if budget.is_capped:
        sentences.append("Raise H3_KILN_MEMORY_GB.")
    elif reading.host_reserve:
        kept_free = gigabytes(reading.host_reserve)
        sentences.append(f"Close other programs, or lower --reserve-vram or --vram-headroom, which keep {kept_free}.")
    else:
        sentences.append("Close other programs to free memory.")

    weights_fit = dataclasses.replace(needs, working=0).least(device) <= room
    error = NoRoomError if advice and weights_fit else NoRoomAtAllError
    return error(" ".join(sentences))
