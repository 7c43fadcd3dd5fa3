"""From a layer's tensors to the change that it makes: as a branch beside a weight, or merged into a small one."""

from dataclasses import dataclass

import torch

from ...engine.adapters import Branch, Difference, Hadamard, Kronecker, LowRank, as_matrix
from ...engine.weights import Tensors, Weights
from .keys import BIAS, DIFFERENCE, LOHA, LORA, MAGNITUDE, Layer
from .targets import Target

UNIT = "matrices"  # an adapter's only one
SMALLEST_NORM = 1e-12


@dataclass(frozen=True, eq=False)
class Placed:
    """A layer of an adapter, and the transformer's layer that it changes."""

    layer: Layer
    target: Target
    key: str  # of its tensors in the adapter's unit

    def tensors(self, weights: Weights) -> Tensors:
        """By role."""
        held = weights.get(UNIT)
        return {role: held[f"{self.key}.{role}"] for role in self.layer.matrices}


def branch_of(layer: Layer, tensors: Tensors, rows: slice, scale: float) -> Branch:
    """For those rows of the layer's weight, and without DoRA's magnitudes. `tensors` are by role."""
    factors = [[tensors[role] for role in factor] for factor in layer.form.factors]
    if layer.kind == DIFFERENCE:
        return Difference(tensors["diff"][rows], scale)
    if layer.kind == LORA:
        down, up = factors[0]
        return LowRank(down, up[rows], scale)
    if layer.kind == LOHA:
        (down, up), (other_down, other_up) = factors
        return Hadamard((down, other_down), (up[rows], other_up[rows]), scale)
    return Kronecker(factors[0], factors[1], range(rows.start, rows.stop), scale)


def merged(layer: Layer, tensors: Tensors, weight: torch.Tensor) -> torch.Tensor:
    """A new fp32 weight or bias, with the layer applied at its strength."""
    weight = weight.float()
    if layer.kind in (DIFFERENCE, BIAS):
        (difference,) = tensors.values()
        return weight.add(difference, alpha=layer.scale * layer.strength)
    branch = branch_of(layer, tensors, slice(0, len(weight)), layer.scale)
    change = as_matrix(branch, weight.shape[1], weight.device)
    if not layer.decomposed:
        return weight.add(change, alpha=layer.strength)
    changed = change.add_(weight)
    norms = changed.norm(dim=0 if layer.by_column else 1, keepdim=True).clamp(min=SMALLEST_NORM)
    return weight.lerp(changed.mul_(tensors[MAGNITUDE].view_as(norms) / norms), layer.strength)
