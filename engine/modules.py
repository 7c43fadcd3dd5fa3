"""Putting our own weights and functions into the libraries' modules."""

import collections
import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from .weights import Tensors

Module = TypeVar("Module", bound=torch.nn.Module)


class Call(torch.nn.Module):
    """A function where a module is expected."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def shallow_copy(module: Module) -> Module:
    """A copy with its own submodules, parameter slots and hooks, in a tenth of the time that deepcopy takes."""
    other = copy.copy(module)
    for name, value in vars(module).items():
        if name == "_modules":
            vars(other)[name] = {key: child if child is None else shallow_copy(child) for key, child in value.items()}
        elif type(value) in (dict, collections.OrderedDict, set):
            vars(other)[name] = value.copy()
    return other


def fill(module: Module, tensors: Tensors, replace: Mapping[str, torch.nn.Module] | None = None) -> Module:
    """Give a module built on the meta device its tensors, without copying them, and swap in the named submodules."""
    for name, submodule in (replace or {}).items():
        module.set_submodule(name, submodule)
    for name, tensor in tensors.items():
        owner, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(owner), leaf, torch.nn.Parameter(tensor, requires_grad=False))
    return module.eval()
