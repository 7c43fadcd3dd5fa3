"""torch.compile, as the pack uses it: on small functions that hold no weight."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._inductor import config

    # Autotuning a reduction changes its order of summing, and so the picture, from one process to the next.
    options: dict[str, Any] = {"deterministic": True} if hasattr(config, "deterministic") else {}
    made = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    # Each model width, device and precision is a variant, and the default allows only eight.
    return torch._dynamo.config.patch(recompile_limit=256)(made)


def any_length(x: torch.Tensor) -> torch.Tensor:
    """One kernel then serves every size of the first axis."""
    x = x.detach()  # the mark stays on the object
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x
