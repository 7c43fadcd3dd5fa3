"""From a request's steps, spacing, sigmas and denoise to the schedule that is run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..engine.sampling.schedule import GRID_STEPS, Grid, Schedule, shifted
from ..errors import KilnError
from .request import Request

if TYPE_CHECKING:
    from ..loaders.handles import TransformerHandle

PDMD_STEPS = {"pdmd_image": (2,), "pdmd_video": (2, 3, 4)}


def plan_schedule(request: Request, transformer: "TransformerHandle") -> tuple[Schedule, list[str]]:
    """And warnings about it."""
    grid, spacing, warnings = transformer.grid, request.spacing, []
    steps = len(request.sigmas) - 1 if request.sigmas else request.steps
    if steps not in PDMD_STEPS.get(spacing, (steps,)):
        raise KilnError(
            f"spacing {spacing} is for {_counts(spacing)} steps, not {steps}. Change one of them.", "spacing"
        )
    for lora in (adapter for adapter in transformer.adapters if adapter.few_step):
        name, kind = lora.component.model, str(lora.few_step)
        if kind not in PDMD_STEPS:
            if steps == GRID_STEPS and not request.sigmas:
                warnings.append(f"{name} looks like a few-step LoRA. Set steps, or sigmas, as its author says.")
            continue
        if spacing == "auto" and steps in PDMD_STEPS[kind]:
            spacing = kind  # type: ignore[assignment]
        own = not request.sigmas or max(abs(a - b) for a, b in zip(request.sigmas, shifted(steps), strict=True)) < 1e-3
        if spacing != kind or not own:
            warnings.append(
                f"{name} is a pDMD LoRA, made for another schedule, so expect a worse picture. Set steps to "
                f"{_counts(kind)} and spacing to auto or {kind}, with no sigmas."
            )
    usual = shifted(steps) if spacing in PDMD_STEPS else grid.spaced(min(steps, 50))
    whole = tuple(map(grid.snapped, request.sigmas or usual))
    first = min(grid.at(GRID_STEPS * (1 - request.denoise)), whole[0])
    sigmas = (first, *(sigma for sigma in whole if sigma < first))
    if request.draft_steps >= len(sigmas) > 1:
        message = (
            f"draft_steps is {request.draft_steps}, and denoise {request.denoise:g} leaves {len(sigmas) - 1} steps."
        )
        raise KilnError(f"{message} Lower draft_steps.", "draft_steps")
    check_sigmas(transformer, sigmas[:-1])
    own_grid = Grid(whole) if spacing == "pdmd_image" else None
    return Schedule(grid, sigmas, request.method, request.draft_steps * (len(sigmas) > 1), own_grid), warnings


def check_sigmas(transformer: "TransformerHandle", sigmas: Sequence[float]) -> None:
    if transformer.grid_only and (off := [sigma for sigma in sigmas if sigma not in transformer.grid.sigmas]):
        raise KilnError(
            f"{transformer.component.model} holds AdaLN values for its own sigmas only, and this schedule needs "
            f"{off[0]:.4g}. Use 6 steps or fewer and a denoise in sixths, or another file."
        )


def _counts(spacing: str) -> str:
    return " or ".join(map(str, PDMD_STEPS[spacing]))
