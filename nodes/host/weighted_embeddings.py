"""Embeddings that keep their prompt weights through Conditioning Concat, which drops the second prompt's extras."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class WeightedEmbeddings(torch.Tensor):
    """[1, tokens, width]. Only a prompt that has weights is given in this class."""

    token_weights: torch.Tensor  # [tokens]

    @classmethod
    def of(cls, embeddings: torch.Tensor, weights: torch.Tensor) -> "WeightedEmbeddings":
        weighted = embeddings.as_subclass(cls)
        weighted.token_weights = weights
        return weighted

    def __deepcopy__(self, memo: dict) -> torch.Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            plain_args, plain_kwargs = tree_map_only(cls, _plain, (tuple(args), dict(kwargs or {})))
        result = function(*plain_args, **plain_kwargs)
        if not isinstance(result, torch.Tensor) or result.ndim != 3 or not args:
            return result
        if function is torch.cat:
            weights = torch.cat([weights_of(part) for part in args[0]])
        elif isinstance(args[0], cls):
            weights = args[0].token_weights
        else:
            return result
        return cls.of(result, weights) if len(weights) == result.shape[1] else result


def _plain(embeddings: torch.Tensor) -> torch.Tensor:
    return embeddings.as_subclass(torch.Tensor)


def weights_of(embeddings: torch.Tensor) -> torch.Tensor:
    if isinstance(embeddings, WeightedEmbeddings):
        return embeddings.token_weights
    return torch.ones(embeddings.shape[1])
