"""What prompt weights do in the attention of every block."""

from dataclasses import dataclass

import torch

LOGITS_PER_UNIT = 2.0  # added for each unit by which a weight exceeds 1


@dataclass(frozen=True, eq=False)
class Emphasis:
    """The rows of a sequence that have a weight. Either group may be empty."""

    boosted: torch.Tensor  # [count] int64: the rows with a weight above 1
    bias: torch.Tensor  # [count] fp32, added to every query's logit for that row's key
    scaled: torch.Tensor  # [count] int64: the rows with a weight below 1
    gain: torch.Tensor  # [count] fp32, by which that row's value vector is multiplied


def emphasis_of(weights: torch.Tensor, device: torch.device) -> Emphasis | None:
    """From the weight of each text row, on the CPU. None if all are 1."""
    (boosted,) = torch.where(weights > 1)
    (scaled,) = torch.where(weights < 1)
    if not len(boosted) and not len(scaled):
        return None
    bias = LOGITS_PER_UNIT * (weights[boosted] - 1)
    return Emphasis(boosted.to(device), bias.to(device), scaled.to(device), weights[scaled].to(device))
