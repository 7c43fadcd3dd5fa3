"""torch.compile, as the pack uses it: on small functions that hold no weight, and only while kernels are checked."""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch.utils._pytree import tree_map_only

from ..progress import log

Result = TypeVar("Result")
# Each model width, device and precision is a variant of a function, and torch's default allows only eight.
MOST_VARIANTS = 256

# By function, the calls outside a check that no graph fitted.
misses: collections.Counter[str] = collections.Counter()
_before_compiling: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar("check", default=None)


class _NoGraphError(Exception):
    """None of the function's graphs fits these arguments."""


@contextlib.contextmanager
def checking(before_compiling: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Allows new graphs, for a caller that checks their results. `before_compiling` may raise, to cancel."""
    token = _before_compiling.set(before_compiling)
    try:
        yield
    finally:
        _before_compiling.reset(token)


@functools.cache
def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function` through its graphs. Outside `checking` none is made, and a call that fits none runs as it is."""
    from torch._inductor import config

    def traced(*arguments: object) -> Result:
        if not torch.compiler.is_dynamo_compiling():
            raise _NoGraphError
        return function(*arguments)

    # Dynamo keeps the graphs on the code object, so each function needs its own.
    traced.__code__ = traced.__code__.replace(co_name=function.__name__)
    traced.__name__ = function.__name__
    look_up = torch._dynamo.run(traced)
    # Autotuning a reduction changes its order of summing, and so the picture, from one process to the next.
    options = {"deterministic": True} if hasattr(config, "deterministic") else {}
    build = torch.compile(traced, fullgraph=True, dynamic=False, options={**options})

    def run(*arguments: object) -> Result:
        with contextlib.suppress(_NoGraphError):
            return look_up(*arguments)
        before_compiling = _before_compiling.get()
        if before_compiling is None:
            _count_miss(function.__name__)
            return function(*arguments)
        before_compiling()
        with torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS):
            build(*tree_map_only(torch.Tensor, _example, arguments))
        return look_up(*arguments)

    return run


def _example(x: torch.Tensor) -> torch.Tensor:
    """A copy to trace with. A graph traced on a slice would fit only slices that lie in their storage as it does."""
    copy = _copy(x)
    vars(copy).update(vars(x))  # the mark of `any_length`
    return copy


def _copy(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)


def _count_miss(name: str) -> None:
    if not misses[name]:
        log.warning(
            "H3 Kiln: no checked kernel fits a call of %s, so it runs in plain torch. Please report this.", name
        )
    misses[name] += 1


def for_rows(function: Callable[..., Result], rows: int) -> Callable[..., Result]:
    """The form of `function` for that many rows. Dynamo would want a further graph for a single one."""
    return compiled(function) if rows > 1 else function


def fixed(x: torch.Tensor) -> torch.Tensor:
    """A small weight as a graph's input. Dynamo would want a further graph for one made outside inference mode."""
    if torch.is_inference_mode_enabled() and not x.is_inference():
        return _copy(x)
    return x.detach()  # and another for a Parameter


def any_length(x: torch.Tensor) -> torch.Tensor:
    """An input whose first axis may have any size."""
    x = x.detach()  # the mark stays on the object
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x
