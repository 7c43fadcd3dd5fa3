"""LoRAs on the time embedder. It feeds every AdaLN projection, so they have the tables folded again."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ...engine.weights import Tensors
from ...errors import KilnError
from .changes import Placed, merged
from .keys import BIAS
from .source import read_on_cpu

if TYPE_CHECKING:  # they import diffusers, and ComfyUI imports this file as it starts
    from ..handles import TransformerHandle
    from ..models.adaln import Embed


def with_time_layers(handle: "TransformerHandle", all_placed: Sequence[Placed]) -> "TransformerHandle":
    """The transformer whose own time embedder has those layers merged in. They must be all of its adapters'."""
    from ..models.adaln import embedding_of

    time = handle.time_embedding

    def changed_weights() -> Tensors:
        weights = read_on_cpu(time.layers)
        for placed in all_placed:
            name = f"{placed.target.parts[0]}.{'bias' if placed.layer.kind == BIAS else 'weight'}"
            weights[name] = merged(placed.layer, read_on_cpu(placed.layer.matrices), weights[name])
        return weights

    def embedder(device: torch.device) -> "Embed":
        return embedding_of({name: tensor.to(device) for name, tensor in changed_weights().items()})

    # The tables are kept on disk, so they go by the merged weights themselves.
    digest = hashlib.sha256()
    for _, tensor in sorted(changed_weights().items()):
        if not tensor.isfinite().all():
            raise KilnError("A LoRA holds NaN or infinity for the time embedder. Use an earlier save of it.")
        digest.update(tensor.contiguous().numpy().data)
    changed = replace(time, embedder=embedder)
    adaln = changed.fold(options=digest.hexdigest())
    return replace(handle, adaln=adaln, time_embedding=changed, grid_only=not changed.basis.smooth)
