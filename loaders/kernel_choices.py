"""Chooses the kernels for a device."""

from collections.abc import Mapping

import torch

from ..engine.kernels import Kernels
from ..engine.progress import Progress
from ..engine.weights import TransformerConfig


def choose_kernels(
    device: torch.device,
    config: TransformerConfig | None,
    precision: str,
    attention: str,
    progress: Progress,
    forced: Mapping[str, str] | None = None,
) -> Kernels:
    return Kernels((forced or {}).get("dense", "native"))
