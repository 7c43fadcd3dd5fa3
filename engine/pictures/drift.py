"""The slight shift of colour that an edit gives the whole picture, told apart from the change that was asked for."""

from dataclasses import dataclass

import torch

from .references import to_floats

LARGEST_DRIFT = 0.2  # a pixel that changed by more than this in a channel was edited
LEAST_EVIDENCE = 0.02  # the share of the pixels that must have changed by less
SEED_SHARE = 0.1  # of those, the ones that changed least are trusted first
TOLERANCE = 0.04  # a pixel further than this from the fit was edited too
ROUNDS = 8
# A gain is trusted only where the pixels vary by clearly more than this; flat ones give just an offset.
FLAT_VARIANCE = 0.002
SAMPLES = 100_000


@dataclass(frozen=True, eq=False)
class Correction:
    """A gain and an offset for each channel."""

    gain: torch.Tensor
    offset: torch.Tensor

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        return (pixels * self.gain + self.offset).clamp_(0, 1)


NO_CORRECTION = Correction(torch.ones(3), torch.zeros(3))


def correction_for(edit: torch.Tensor, before: torch.Tensor, where: torch.Tensor | None = None) -> Correction:
    """Undoes the drift from `before` to `edit`, [height, width, 3], as the pixels in `where` show it.

    The model often recolours a whole object of which the mask holds a part, and the rest of the object may be most of
    what can be measured. So the fit starts from the pixels that changed least, and takes in those that agree with it.
    """
    drifted, true = _samples(edit, before, where)
    change = _distance(drifted, true)
    plausible = change <= LARGEST_DRIFT
    if plausible.sum() <= LEAST_EVIDENCE * len(change):
        return NO_CORRECTION
    trusted = change <= change[plausible].quantile(SEED_SHARE)
    for _ in range(ROUNDS):
        correction = _fitted(drifted[trusted], true[trusted])
        error = _distance(correction(drifted), true)
        trusted = plausible & (error <= max(TOLERANCE, float(error[trusted].median())))
    return correction


def _samples(edit: torch.Tensor, before: torch.Tensor, where: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Evenly spread pixels of both, [count, 3], so that a large picture costs no more than a small one."""
    count = edit.shape[0] * edit.shape[1] if where is None else int(where.count_nonzero())
    step = max(1, int((count / SAMPLES) ** 0.5))
    grid = slice(None, None, step), slice(None, None, step)
    chosen = slice(None) if where is None else where[grid]
    return to_floats(edit[grid][chosen]).reshape(-1, 3), to_floats(before[grid][chosen]).reshape(-1, 3)


def _distance(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (one - other).abs().amax(-1)


def _fitted(drifted: torch.Tensor, true: torch.Tensor) -> Correction:
    drifted_variance, drifted_mean = torch.var_mean(drifted, 0, correction=0)
    true_variance, true_mean = torch.var_mean(true, 0, correction=0)
    gain = ((true_variance + FLAT_VARIANCE) / (drifted_variance + FLAT_VARIANCE)).sqrt()
    return Correction(gain, true_mean - gain * drifted_mean)
