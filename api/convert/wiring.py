"""A workflow as one flat graph of nodes and what their links carry, and the walks over it."""

import enum
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from .saved import ApiGraph, ApiNode, Canvas, CanvasNode

MAX_DEPTH = 32  # of subgraphs within subgraphs


class Load(enum.Enum):
    """What a link carries."""

    MODEL = enum.auto()
    CLIP = enum.auto()
    VAE = enum.auto()
    CONDITIONING = enum.auto()
    GUIDER = enum.auto()
    LATENT = enum.auto()
    DATA = enum.auto()  # pictures, text and numbers, which belong to no model
    ANY = enum.auto()  # through a switch, a reroute or a bundle


# The API's form has no types, so there an input's name is all that tells.
_BY_NAME = {
    Load.MODEL: re.compile(r"model\d?"),
    Load.CLIP: re.compile(r"clip\d?"),
    Load.VAE: re.compile(r"(audio_)?vae"),
    Load.CONDITIONING: re.compile(r"positive|negative|cond(\d|itioning.*)"),
    Load.GUIDER: re.compile(r"guider"),
    Load.LATENT: re.compile(r"samples.*|latent.*"),
    Load.DATA: re.compile(r".*(image|mask|pixels|frame|text|prompt|string|width|height|seed|sigmas|noise|sampler).*"),
}


@dataclass(eq=False)
class Node:
    """One use of a saved node. A socket on a subgraph's boundary is one too, with nothing saved."""

    id: str = ""  # as ComfyUI names it when it runs: 23:5 is node 5 inside node 23
    kind: str = ""
    saved: CanvasNode | ApiNode | None = None
    graph: Canvas | None = None  # in which it is saved
    active: bool = True
    values: Sequence[object] | dict[str, object] = ()  # of its widgets
    shown: Collection[str] = ()  # its widgets that the node of its subgraph shows, with no link
    inputs: list["Wire"] = field(default_factory=list)
    outputs: list["Wire"] = field(default_factory=list)
    is_entrance: bool = False  # a subgraph's input. Its value, if it has one, is its widget's on the outer node.

    def __str__(self) -> str:
        return f"{self.kind:.60} {self.id:.60}"

    def source(self, name: str) -> "Node | None":
        return next((wire.source for wire in self.inputs if wire.name == name), None)

    def own_value(self, name: str, position: int) -> object:
        """What is saved for a widget, by its name or its position."""
        if isinstance(self.values, dict):
            return self.values.get(name)
        return self.values[position] if position < len(self.values) else None

    def value(self, name: str, position: int) -> object:
        """The value that a widget has in a run, wherever it is set. None if another node works it out."""
        value = self.own_value(name, position)
        source = self.source(name)
        for _ in range(MAX_DEPTH):
            if source is None or not source.is_entrance:
                break
            value = source._first_value(value)
            source = source.source("")
        if source is None:
            return value
        return source._first_value(None) if source.kind.startswith("Primitive") else None

    def _first_value(self, default: object) -> object:
        values = self.values.values() if isinstance(self.values, dict) else self.values
        return next(iter(values), default)


@dataclass(frozen=True)
class Wire:
    source: Node
    target: Node
    load: Load
    name: str  # of the target's input


def connect(source: Node, target: Node, load: Load, name: str = "") -> None:
    wire = Wire(source, target, load, name)
    source.outputs.append(wire)
    target.inputs.append(wire)


def downstream(starts: Iterable[Node], loads: Collection[Load], stop: Collection[Node] = ()) -> set[Node]:
    """Those nodes, and all that they feed through links that may carry those loads. It never enters `stop`."""
    return _reach(starts, stop, lambda node: (wire.target for wire in node.outputs if _carries(wire, loads)))


def upstream(starts: Iterable[Node], loads: Collection[Load], stop: Collection[Node] = ()) -> set[Node]:
    """Those nodes, and all that feed them through links that may carry those loads. It never enters `stop`."""
    return _reach(starts, stop, lambda node: (wire.source for wire in node.inputs if _carries(wire, loads)))


def _carries(wire: Wire, loads: Collection[Load]) -> bool:
    return wire.load is Load.ANY or wire.load in loads


def _reach(starts: Iterable[Node], stop: Collection[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(starts)
    waiting = list(found)
    while waiting:
        for node in neighbours(waiting.pop()):
            if node not in found and node not in stop:
                found.add(node)
                waiting.append(node)
    return found


def of_api_graph(graph: ApiGraph) -> list[Node]:
    nodes = {key: Node(key, saved["class_type"], saved, values=saved["inputs"]) for key, saved in graph.items()}
    for key, saved in graph.items():
        for name, value in saved["inputs"].items():
            origin = api_origin(value)
            if origin in nodes:
                named = (load for load, pattern in _BY_NAME.items() if pattern.fullmatch(name[-100:]))
                connect(nodes[origin], nodes[key], next(named, Load.ANY), name)
    return list(nodes.values())


def api_origin(value: object) -> str | None:
    """The id of the node that an input is linked to, if it is a link."""
    match value:
        case [str() | int() as origin, int()]:
            return str(origin)
    return None
