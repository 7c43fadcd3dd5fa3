"""The parts of a saved workflow that Convert reads. Every other key is carried along untouched."""

from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, Field, FiniteFloat, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict  # pydantic takes typing's only from Python 3.12

from ...errors import KilnError

_OPEN = ConfigDict(extra="allow")

Id = int | str
Point = Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)]
Box = Annotated[list[FiniteFloat], Field(min_length=4, max_length=4)]  # left, top, width, height
LinkRow = tuple[int, Id, int, Id, int, Any]  # how the outermost graph usually saves a link


@with_config(_OPEN)
class Link(TypedDict):
    id: int
    origin_id: Id
    origin_slot: int
    target_id: Id
    target_slot: int
    type: NotRequired[Any]


@with_config(_OPEN)
class Socket(TypedDict):
    name: str
    type: NotRequired[Any]
    link: NotRequired[int | None]  # of an input
    links: NotRequired[list[int] | None]  # of an output
    widget: NotRequired[dict[str, Any] | None]
    pos: NotRequired[Any]


@with_config(_OPEN)
class CanvasNode(TypedDict):
    id: Id
    type: str
    pos: Point
    size: Point
    title: NotRequired[str | None]
    color: NotRequired[Any]
    bgcolor: NotRequired[Any]
    mode: NotRequired[int]
    order: NotRequired[int]
    flags: NotRequired[dict[str, Any]]
    inputs: NotRequired[list[Socket]]
    outputs: NotRequired[list[Socket]]
    properties: NotRequired[dict[str, Any]]
    widgets_values: NotRequired[Any]
    widgets_values_named: NotRequired[dict[str, Any]]


@with_config(_OPEN)
class Frame(TypedDict):
    """A group, or the node that stands for a subgraph's inputs or outputs."""

    id: NotRequired[Id]
    bounding: Box


@with_config(_OPEN)
class Reroute(TypedDict):
    pos: Point


@with_config(_OPEN)
class Broadcast(TypedDict):
    """A link that the pack Use Everywhere makes when the graph is queued."""

    upstream: Id
    downstream: Id
    type: NotRequired[Any]


@with_config(_OPEN)
class Extra(TypedDict, total=False):
    reroutes: list[Reroute]
    ue_links: list[Broadcast]


@with_config(_OPEN)
class State(TypedDict, total=False):
    lastNodeId: int
    lastLinkId: int


@with_config(_OPEN)
class Definitions(TypedDict, total=False):
    subgraphs: list["Canvas"]


@with_config(_OPEN)
class Canvas(TypedDict):
    """A workflow as the canvas saves it, or the definition of one of its subgraphs."""

    nodes: list[CanvasNode]
    links: NotRequired[list[LinkRow | Link]]
    id: NotRequired[str]
    groups: NotRequired[list[Frame]]
    reroutes: NotRequired[list[Reroute]]
    extra: NotRequired[Extra | None]
    state: NotRequired[State]
    last_node_id: NotRequired[Id]
    last_link_id: NotRequired[int]
    definitions: NotRequired[Definitions]
    inputs: NotRequired[list[Socket]]
    inputNode: NotRequired[Frame]
    outputNode: NotRequired[Frame]


@with_config(_OPEN)
class ApiNode(TypedDict):
    class_type: str
    inputs: dict[str, Any]
    _meta: NotRequired[dict[str, Any]]


ApiGraph = dict[str, ApiNode]
_CANVAS = TypeAdapter(Canvas)
_API_GRAPH = TypeAdapter(ApiGraph)


def read_canvas(workflow: object) -> Canvas:
    """A checked copy, which may be edited."""
    try:
        return _CANVAS.validate_python(workflow)
    except ValidationError as error:
        raise _malformed(error) from None


def read_api_graph(workflow: object) -> ApiGraph:
    """A checked copy, which may be edited."""
    try:
        return _API_GRAPH.validate_python(workflow)
    except ValidationError as error:
        raise _malformed(error) from None


def _malformed(error: ValidationError) -> KilnError:
    first = error.errors(include_input=False)[0]
    place = "/".join(map(str, first["loc"])) or "the top"
    return KilnError(f"This is not a ComfyUI workflow (at {place:.100}: {first['msg']}). Export it again from ComfyUI.")


def as_link(saved: LinkRow | Link) -> Link:
    if isinstance(saved, dict):
        return saved
    number, origin, origin_slot, target, target_slot, kind = saved
    return Link(
        id=number, origin_id=origin, origin_slot=origin_slot, target_id=target, target_slot=target_slot, type=kind
    )


def graphs_of(workflow: Canvas) -> list[Canvas]:
    """The workflow, then the definition of each subgraph."""
    graphs = [workflow]
    for graph in graphs:  # it grows, since a definition may hold further ones
        graphs += graph.get("definitions", {}).get("subgraphs", [])
    return graphs
