"""Running a stage within the budget. It checks before it allocates, and evicts before it reads."""

import contextlib
import dataclasses
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from ..engine.devices import out_of_memory, running_on
from ..engine.progress import Progress, log
from ..engine.weights import Weights
from ..errors import NoRoomAtAllError
from ..loaders.safetensors.reader import BUFFER_BYTES
from . import budget, process_claims
from .budget import gigabytes
from .idle import IdleTimer
from .placement import Needs, Placement
from .plan import Piece, Plan, check_fits, plan_preloading, plan_reading_ahead, plan_stage, plan_work, preloading_bytes
from .residency import Residency, preloading
from .stage_stats import STAGE_STATS
from .weight_cache import CACHE, CPU

T = TypeVar("T")
MOST_HOST_REQUESTS = 2  # for one stage. The second makes up for what the first left short.
_IDLE = IdleTimer(CACHE.release)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.turns: set[torch.device] = set()  # the devices whose memory is this thread's now
        self.retrying = False


_THREAD = _ThreadState()


@dataclass(frozen=True)
class Held:
    weights: Weights  # as resident as the budget allows
    beside: list[Weights]  # in the order of `Needs.beside`


class _AllocationError(NoRoomAtAllError):
    """An allocation failed although the budget had room."""

    needs: Needs
    device: torch.device


def check(needs: Needs, device: torch.device) -> None:
    """Refuses now a later stage that could not run even if everything else were evicted."""
    check_fits(needs, CACHE.reading(device))


@contextlib.contextmanager
def holding(needs: Needs, device: torch.device, progress: Progress, later: Sequence[Needs] = ()) -> Iterator[Held]:
    """Holds a stage's weights and its working memory for the block, which runs on the device and is measured.

    If the `later` stages' weights fit too, another thread reads them meanwhile.
    """
    with _turn(device), running_on(device):
        try:
            with contextlib.ExitStack() as stack:
                beside: list[Weights] = []
                for companion in needs.companions():
                    entry = stack.enter_context(CACHE.using(companion.component, device))
                    _prepare(companion, entry, progress, stack)
                    beside.append(entry)
                entry = stack.enter_context(CACHE.using(needs.component, device))
                predicted = _prepare(dataclasses.replace(needs, beside=()), entry, progress, stack, later)
                with STAGE_STATS.stage(needs.stage, device, CACHE.held(device), predicted):
                    yield Held(entry, beside)
        except Exception as error:
            if not out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the stage's tensors
            raise _allocation_error(needs, device, error) from None


def retry_once(attempt: Callable[[], T]) -> T:
    """Calls `attempt`. If an allocation fails in a stage that it holds, frees memory and calls it once more."""
    try:
        return attempt()
    except _AllocationError as error:
        needs, device = error.needs, error.device
    log.warning("H3 Kiln: %s ran out of memory. Freeing memory to try again.", needs.stage)
    CACHE.release(device=device, keep=needs.component.key)
    budget.release_unused(device, collect=True)
    budget.reclaim_page_cache(needs.whole(device) - CACHE.held(device), device)
    _THREAD.retrying = True
    try:
        return attempt()
    except _AllocationError as error:
        message = str(error)
    finally:
        _THREAD.retrying = False
    raise NoRoomAtAllError(message)  # a plain one, which a stage around this one does not try again


@contextlib.contextmanager
def room_for_work(nbytes: int, device: torch.device) -> Iterator[None]:
    """For work that holds no weights, such as checking kernels. It frees what it can, and refuses nothing."""
    with _turn(device):
        budget.trim()
        from_host, _ = plan_work(nbytes, CACHE.reading(device))
        if from_host:
            CACHE.host.make_room(from_host, device)
        _, evict = plan_work(nbytes, CACHE.reading(device).without_host())
        CACHE.evict(device, evict)
        budget.release_unused(device)
        yield


@contextlib.contextmanager
def reading_meanwhile(needs: Needs, working: int, device: torch.device, progress: Progress) -> Iterator[None]:
    """While the block works in that many bytes, another thread reads the stage's own weights, if all of it fits.

    The components of `needs.beside` are left to the stage.
    """
    with _turn(device), contextlib.ExitStack() as stack:
        if plan_reading_ahead(needs, working, CACHE.reading(device)):
            with _loading_lock(device, progress):
                ahead = plan_reading_ahead(needs, working, CACHE.reading(device))
                to_come = working + preloading_bytes(ahead)
                process_claims.publish(budget.pool_name(device), CACHE.held(device), to_come)
            stack.enter_context(_preloading(ahead, device))
        yield


def _loading_lock(device: torch.device, progress: Progress) -> contextlib.AbstractContextManager[None]:
    def waiting(holder: str) -> None:
        progress.update(f"waiting for {holder}", 0, 1)

    return process_claims.loading_lock(budget.pool_name(device), waiting)


@contextlib.contextmanager
def _turn(device: torch.device) -> Iterator[None]:
    """The device's memory is this thread's for the block."""
    if device in _THREAD.turns:  # the outer block's claim must stand until it ends
        yield
        return
    with _IDLE.paused(), CACHE.lock_for(device):
        _THREAD.turns.add(device)
        try:
            yield
        finally:
            _THREAD.turns.remove(device)
            CACHE.settle(device)
            if CACHE.held(device):
                CACHE.host.loaded(device)


def _allocation_error(needs: Needs, device: torch.device, cause: Exception) -> _AllocationError:
    first_line = str(cause).strip().partition("\n")[0][:200]
    error = _AllocationError(
        f"{needs.description} ran out of memory on {device}, although {gigabytes(CACHE.budget(device).device)} seemed "
        f"available ({first_line}). Close other programs, or set a lower H3_KILN_MEMORY_GB so that more of the model "
        "is streamed."
    )
    error.needs = needs
    error.device = device
    return error


def _prepare(
    needs: Needs, entry: Residency, progress: Progress, stack: contextlib.ExitStack, later: Sequence[Needs] = ()
) -> int:
    """Makes room and loads. Returns the peak that is predicted. Preloading goes on until `stack` is closed."""
    device = entry.device
    plan = _make_room(needs, device)
    ahead = _worth_preloading(needs, later, device)
    beside = _held_beside(needs, entry)
    if plan.load or plan.stage or ahead:
        with _loading_lock(device, progress):
            plan = _make_room(needs, device)  # the lock's last holder may have taken the room
            ahead = _worth_preloading(needs, later, device)
            # Taken before the other thread starts, or what it has read would count twice.
            beside = _held_beside(needs, entry) + preloading_bytes(ahead)
            if ahead:
                stack.enter_context(_preloading(ahead, device))
            _load(needs, entry, plan, beside, progress)
    _claim(needs, entry, plan.placement, beside)
    entry.prefetch = plan.placement.prefetch
    peak = needs.peak(plan.placement.resident, plan.placement.prefetch, device, entry.resident)
    results = needs.ram if budget.is_unified(device) else 0
    return beside + peak + results


def _make_room(needs: Needs, device: torch.device) -> Plan:
    """Frees what the plan says and measures again, until a plan has nothing more to free.

    Memory may not come back as planned: the host may keep its models, and someone may still refer to a tensor.
    """
    host_requests = 0
    while True:
        budget.trim()  # a reading counts what torch's CUDA cache holds as free, but not what malloc holds
        reading = CACHE.reading(device)
        plan = plan_stage(needs, reading if host_requests < MOST_HOST_REQUESTS else reading.without_host())
        if plan.from_host or plan.from_host_ram:
            host_requests += 1
            for nbytes, place in ((plan.from_host, device), (plan.from_host_ram, CPU)):
                if nbytes:
                    CACHE.host.make_room(nbytes, place)
        elif plan.evict or plan.unstage:
            CACHE.evict(device, plan.evict, plan.unstage)
            budget.release_unused(device)
        else:
            return plan


def _worth_preloading(needs: Needs, later: Sequence[Needs], device: torch.device) -> list[Piece]:
    if not later or _THREAD.retrying:
        return []
    return plan_preloading(needs, later, CACHE.reading(device))


@contextlib.contextmanager
def _preloading(pieces: Sequence[Piece], device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        units = [(stack.enter_context(CACHE.using(piece.component, device)), piece.name) for piece in pieces]
        with preloading(units, device):
            yield


def _held_beside(needs: Needs, entry: Residency) -> int:
    """What stays on the device that the stage's own peak does not count."""
    own = [name for name in (*needs.kept, *needs.layers) if name in entry.resident]
    return CACHE.held(entry.device) - needs.size(own)


def _claim(needs: Needs, entry: Residency, placement: Placement, beside: int, loading: bool = False) -> None:
    """Tells other processes what this one holds, and how much more it will have taken at the stage's peak."""
    held = CACHE.held(entry.device)
    to_come = max(beside + placement.peak - held, 0) + needs.ram
    process_claims.publish(budget.pool_name(entry.device), held, to_come, loading)


def _load(needs: Needs, entry: Residency, plan: Plan, beside: int, progress: Progress) -> None:
    """Reads the plan's units, as a stage of its own. `beside` is what other components take meanwhile."""
    names = [*plan.load, *plan.stage]
    if not names:
        return
    device = entry.device
    component = needs.component
    title = "loading the AdaLN tables" if component.kind == "adaln" else f"loading the {component.kind}"
    total = max(needs.size(names), 1)
    done = 0

    def tick() -> None:
        _claim(needs, entry, plan.placement, beside, loading=True)
        progress.update(title, done * 1000 // total, 1000)

    resident = plan.placement.resident
    loading_alone = Needs(title, component, needs.kept, resident)
    predicted = beside + loading_alone.peak(resident, False, device, entry.resident)
    staged = [component.units[name] for name in plan.stage]  # each passes through the device
    predicted += max((unit.nbytes + unit.scratch + BUFFER_BYTES for unit in staged), default=0)
    with STAGE_STATS.stage(title, device, CACHE.held(device), predicted):
        for name in names:
            tick()
            if name in plan.load:
                entry.load(name, tick)
            else:
                entry.stage(name, tick)
            budget.trim()
            done += needs.size([name])
        tick()
