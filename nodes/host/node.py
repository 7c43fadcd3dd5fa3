"""The base of the pack's nodes."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from comfy_api.latest import io
from comfy_execution.utils import get_executing_context
from PIL import Image
from server import PromptServer

from ...errors import KilnError
from ...pipeline.pictures.outputs import Delivery


@dataclass
class Watch:
    """What a route learns of its graph. ComfyUI's history keeps only an error's text, and may be cleared."""

    preview: Callable[[Image.Image], None] | None = None
    error: KilnError | None = None
    delivery: Delivery | None = None
    warnings: list[str] = field(default_factory=list)


WATCHES: dict[str, Watch] = {}  # by prompt id


def watch() -> Watch:
    """The watch on the running graph. A graph that no route waits for gets one that nobody reads."""
    context = get_executing_context()
    if context is None:
        return Watch()
    return WATCHES.get(context.prompt_id, Watch())


def tell_canvas(event: str, **details: object) -> None:
    """Send a message about the running node to the browser that queued it. web/runs.js receives it."""
    context = get_executing_context()
    if context is None:
        return
    server = PromptServer.instance
    message = {"node": context.node_id, "prompt_id": context.prompt_id, **details}
    server.send_sync(f"h3-kiln.{event}", message, server.client_id)


class Node(io.ComfyNode):
    """A node that a search for the model's name finds, and whose errors reach the routes and the canvas."""

    ABOUT_INPUTS = ""  # added to the error about an unknown input

    def __init_subclass__(cls) -> None:
        _wrap(cls, "define_schema", _searchable)
        _wrap(cls, "execute", _reporting)
        _wrap(cls, "check_lazy_status", _reporting)


def _wrap(node: type[Node], name: str, decorator: Callable[[Callable], Callable]) -> None:
    """Decorate a class method, if the class itself defines it."""
    method = vars(node).get(name)
    # ComfyUI clones a node's class for each run, and a clone's methods are decorated already.
    if method and not hasattr(method.__func__, "__wrapped__"):
        setattr(node, name, classmethod(decorator(method.__func__)))


def _searchable(define_schema: Callable[[type[Node]], io.Schema]) -> Callable[[type[Node]], io.Schema]:
    @functools.wraps(define_schema)
    def with_alias(node: type[Node]) -> io.Schema:
        schema = define_schema(node)
        alias = schema.display_name.replace("H3 Kiln", "MiniMax H3 Image")
        schema.search_aliases = [alias, *schema.search_aliases]
        return schema

    return with_alias


def _reporting(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def reported(node: type[Node], **inputs: object) -> object:
        try:
            _check_names(node, inputs)
            return method(node, **inputs)
        except KilnError as error:
            watch().error = copy.copy(error)  # without the traceback, which holds tensors
            _point_to_schedule(node, error)
            raise

    return reported


def _check_names(node: type[Node], inputs: Mapping[str, object]) -> None:
    """Refuse an unknown input. ComfyUI passes on any linked input of a graph written by hand, whatever its name."""
    schema = node.SCHEMA or node.GET_SCHEMA()
    known = [each.id for each in schema.inputs]
    unknown = sorted(inputs.keys() - known)
    if unknown:
        message = f"{schema.display_name} has no input {unknown[0]:.80}. Its inputs are {', '.join(known)}."
        raise KilnError(message + node.ABOUT_INPUTS)


def _point_to_schedule(node: type[Node], error: KilnError) -> None:
    """Have the canvas mark the Schedule for a fault in it that only a Sampler, which knows the model, can find."""
    graph = getattr(node.hidden, "prompt", None)
    context = get_executing_context()
    if not graph or context is None or context.node_id not in graph:
        return
    link = graph[context.node_id]["inputs"].get("schedule")
    if not isinstance(link, list):
        return
    schedule_id = link[0]
    schedule = graph[schedule_id]
    if error.field in schedule["inputs"]:
        tell_canvas("fault", source=schedule_id, source_type=schedule["class_type"])
