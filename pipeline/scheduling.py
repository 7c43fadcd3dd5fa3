"""From a request's steps, spacing, sigmas and denoise to the schedule that is run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..engine.sampling.schedule import GRID_STEPS, Grid, Schedule, shifted
from ..errors import KilnError
from .request import Request

if TYPE_CHECKING:
    from ..loaders.handles import TransformerHandle

# The counts of steps that each kind of few-step LoRA works at. It was distilled for the first.
PDMD_STEPS = {"pdmd_image": (2,), "pdmd_video": (2, 3, 4)}
TYPED_SIGMA_TOLERANCE = 1e-3  # people copy sigmas to three places


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    steps: int  # before denoise leaves any out
    notes: list[str]


@dataclass(frozen=True)
class _FewStep:
    """A LoRA that was distilled for fewer steps, or a checkpoint with one merged in."""

    name: str
    spacing: str


def plan_schedule(request: Request, transformer: "TransformerHandle") -> Plan:
    """Refuses a schedule that the model or its LoRAs cannot run, and notes where they change it."""
    grid = transformer.grid
    few_steps = _few_steps(transformer)
    known = [each for each in few_steps if each.spacing in PDMD_STEPS]
    spacing = _spacing(request, known)
    steps = _count(request, spacing, known)
    whole = _whole_schedule(request, grid, spacing, steps)
    first = min(grid.at(GRID_STEPS * (1 - request.denoise)), whole[0])
    sigmas = (first, *(sigma for sigma in whole if sigma < first))
    check_sigmas(transformer, sigmas[:-1])
    if len(sigmas) == 1:
        return Plan(Schedule(grid, sigmas), steps, [])
    request.check_steps(steps)
    request.check_steps(len(sigmas) - 1, f"denoise {request.denoise:g} leaves")
    own_grid = Grid(tuple(map(grid.snapped, shifted(steps)))) if spacing == "pdmd_image" else None
    schedule = Schedule(grid, sigmas, request.method, request.draft_steps, own_grid)
    notes = _notes(request, few_steps, spacing, steps)
    if grid.steps != GRID_STEPS and whole == grid.sigmas:
        notes.append(f"{transformer.component.model} states a schedule of its own, so this ran {grid.steps} steps.")
    return Plan(schedule, steps, notes)


def check_sigmas(transformer: "TransformerHandle", sigmas: Sequence[float]) -> None:
    """Refuses sigmas that the file has no AdaLN values for."""
    off_grid = [sigma for sigma in sigmas if sigma not in transformer.grid.sigmas]
    if transformer.grid_only and off_grid:
        raise KilnError(
            f"{transformer.component.model} holds AdaLN values for its own sigmas only, and this schedule needs "
            f"{off_grid[0]:.4g}. Use 6 steps or fewer and a denoise in sixths, or another file.",
            "steps",
        )


def _few_steps(transformer: "TransformerHandle") -> list[_FewStep]:
    loras = [_FewStep(each.component.model, each.few_step) for each in transformer.adapters if each.few_step]
    if not transformer.few_step:
        return loras
    merged = _FewStep(transformer.component.model, transformer.few_step)
    for lora in loras:
        if lora.spacing in PDMD_STEPS and merged.spacing in PDMD_STEPS:
            raise KilnError(f"{merged.name} has a few-step LoRA merged in, and {lora.name} is one too. Leave it out.")
    return [merged, *loras]


def _spacing(request: Request, known: Sequence[_FewStep]) -> str:
    if request.spacing != "auto":
        return request.spacing
    if len({each.spacing for each in known}) > 1:
        names = " and ".join(each.name for each in known)
        raise KilnError(f"{names} were distilled for different schedules. Leave one out, or set spacing.", "spacing")
    return known[0].spacing if known else "grid"


def _count(request: Request, spacing: str, known: Sequence[_FewStep]) -> int:
    """Of the whole schedule's steps."""
    if spacing not in PDMD_STEPS:
        return request.step_count
    counts = PDMD_STEPS[spacing]
    if not request.chooses_steps:
        return counts[0]
    if request.sigmas and (count := _own_count(request.sigmas, spacing)):
        return count
    if request.step_count in counts:
        return request.step_count
    wrong = f"is for {_either(counts)} steps, not {request.step_count}"
    if request.spacing != "auto":
        raise KilnError(f"spacing {spacing} {wrong}. Change one of them.", "spacing")
    raise KilnError(
        f"{known[0].name} is a few-step model that {wrong}. Set steps to {_either(counts)}, or leave them out. To run "
        "it on the checkpoint's own schedule all the same, set spacing to grid.",
        "sigmas" if request.sigmas else "steps",
    )


def _own_count(sigmas: Sequence[float], spacing: str) -> int | None:
    """The length of that spacing's schedule which these sigmas are, or are a stretch of."""
    for count in PDMD_STEPS[spacing]:
        own = shifted(count)
        for first in range(len(own) - len(sigmas) + 1):
            if all(abs(sigma - each) < TYPED_SIGMA_TOLERANCE for sigma, each in zip(sigmas, own[first:], strict=False)):
                return count
    return None


def _whole_schedule(request: Request, grid: Grid, spacing: str, steps: int) -> tuple[float, ...]:
    if request.sigmas:
        sigmas = request.sigmas
    elif spacing in PDMD_STEPS:
        sigmas = shifted(steps)
    else:
        sigmas = grid.spaced(steps)
    return tuple(map(grid.snapped, sigmas))


def _notes(request: Request, few_steps: Sequence[_FewStep], spacing: str, steps: int) -> list[str]:
    notes = []
    for each in few_steps:
        if each.spacing not in PDMD_STEPS:
            if steps == GRID_STEPS and not request.sigmas:
                notes.append(f"{each.name} looks like a few-step model. Set steps, or sigmas, as its author says.")
        elif spacing != each.spacing or (request.sigmas and not _own_count(request.sigmas, spacing)):
            own = ", ".join(f"{sigma:.3g}" for sigma in shifted(PDMD_STEPS[each.spacing][0]))
            notes.append(
                f"{each.name} was distilled for the sigmas {own}, and you chose others, so expect a worse picture. "
                "For its own, set spacing to auto and give no sigmas."
            )
        elif request.spacing == "auto":
            notes.append(f"{each.name} is a few-step model, so this ran its own {steps} steps (spacing {spacing}).")
    return notes


def _either(counts: Sequence[int]) -> str:
    return " or ".join(map(str, counts))
