"""The base of the pack's nodes."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context

from ...errors import KilnError


@dataclass
class Watch:
    """What a route learns of its graph. ComfyUI's history keeps only an error's text, and may be cleared."""

    preview: Callable[[Any], None] | None = None
    error: KilnError | None = None
    saved: list[tuple[bytes, dict[str, Any]]] = field(default_factory=list)  # each PNG, and its provenance
    warnings: list[str] = field(default_factory=list)


WATCHES: dict[str, Watch] = {}  # by prompt id


def watch() -> Watch:
    """The running graph's. One that no route waits for gets one that nobody reads."""
    return WATCHES.get(getattr(get_executing_context(), "prompt_id", "")) or Watch()


class Node(io.ComfyNode):
    def __init_subclass__(cls) -> None:
        wrappers: dict[str, Any] = {
            "define_schema": _searchable,
            "execute": _recording,
            "check_lazy_status": _recording,
        }
        for name, wrap in wrappers.items():
            own: Any = vars(cls).get(name)
            if own and not hasattr(own.__func__, "__wrapped__"):  # ComfyUI clones a node's class for each run
                setattr(cls, name, classmethod(wrap(own.__func__)))


def _searchable(define: Callable[[type], io.Schema]) -> Callable[[type], io.Schema]:
    @functools.wraps(define)
    def defined(node: type) -> io.Schema:
        schema = define(node)
        schema.search_aliases = [schema.display_name.replace("H3 Kiln", "MiniMax H3 Image")]
        return schema

    return defined


def check_names(node: Any, inputs: dict[str, Any]) -> None:
    """ComfyUI passes on any linked input of a graph that was written by hand, whatever its name."""
    known = [each.id for each in (node.SCHEMA or node.GET_SCHEMA()).inputs]
    if unknown := sorted(name for name in inputs if name not in known):
        message = f"{node.SCHEMA.display_name} has no input {unknown[0]:.80}. Its inputs are {', '.join(known)}."
        raise KilnError(message + getattr(node, "ABOUT_INPUTS", ""))


def _recording(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def recorded(node: type, **inputs: Any) -> Any:
        try:
            check_names(node, inputs)
            return method(node, **inputs)
        except KilnError as error:
            watch().error = copy.copy(error)  # without the traceback, which holds tensors
            raise

    return recorded
