"""The base of the pack's nodes."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context

from ...errors import KilnError

# ComfyUI's history keeps only an error's text. A route that needs its code and field lists its prompt's id here.
ERRORS: dict[str, KilnError | None] = {}


class Node(io.ComfyNode):
    def __init_subclass__(cls) -> None:
        for name in ("execute", "check_lazy_status"):
            own: Any = vars(cls).get(name)
            if own and not hasattr(own.__func__, "__wrapped__"):  # ComfyUI clones a node's class for each run
                setattr(cls, name, classmethod(_recording(own.__func__)))


def _recording(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def recorded(node: type, **inputs: Any) -> Any:
        try:
            return method(node, **inputs)
        except KilnError as error:
            if (context := get_executing_context()) and context.prompt_id in ERRORS:
                ERRORS[context.prompt_id] = copy.copy(error)  # without the traceback, which holds tensors
            raise

    return recorded
