"""A workflow as one flat graph, whichever form it was saved in, with each subgraph opened wherever it is used."""

import enum
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from ...errors import KilnError, TooLargeError
from .saved import ApiGraph, ApiNode, Canvas, CanvasNode, Link, as_link, graphs_of

MAX_ITEMS = 200_000  # nodes and sockets, with every subgraph opened
MAX_DEPTH = 32  # of subgraphs within subgraphs
INPUT_NODE, OUTPUT_NODE = "-10", "-20"  # the ids that stand for a subgraph's boundary
ALWAYS = 0  # the mode of a node that is neither muted nor bypassed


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


_DATA_TYPES = ("IMAGE", "MASK", "STRING", "INT", "FLOAT", "BOOLEAN", "COMBO", "SIGMAS", "NOISE", "SAMPLER", "AUDIO")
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


def _connect(source: Node, target: Node, load: Load, name: str = "") -> None:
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
                _connect(nodes[origin], nodes[key], next(named, Load.ANY), name)
    return list(nodes.values())


def api_origin(value: object) -> str | None:
    """The id of the node that an input is linked to, if it is a link."""
    match value:
        case [str() | int() as origin, int()]:
            return str(origin)
    return None


def _load_of(*types: object) -> Load:
    """From the first of those socket types that tells."""
    for name in types:
        if name in _DATA_TYPES:
            return Load.DATA
        if isinstance(name, str) and name in Load.__members__:
            return Load[name]
    return Load.ANY


@dataclass
class _Scope:
    """The workflow itself, or one use of a subgraph."""

    graph: Canvas
    prefix: str = ""
    depth: int = 0
    active: bool = True
    entrances: list[Node] = field(default_factory=list)
    shown: dict[str, set[str]] = field(default_factory=dict)  # widgets, by their node's id
    exits: dict[int, Node] = field(default_factory=dict)
    variables: dict[str, Node] = field(default_factory=dict)  # KJNodes' Set nodes, by name
    outer: "_Scope | None" = None

    def exit(self, slot: int) -> Node:
        return self.exits.setdefault(slot, Node())

    def variable(self, name: str) -> Node | None:
        if name in self.variables or self.outer is None:
            return self.variables.get(name)
        return self.outer.variable(name)


class _Flattener:
    def __init__(self, workflow: Canvas) -> None:
        self._definitions = {graph["id"]: graph for graph in graphs_of(workflow)[1:] if "id" in graph}
        self._items = 0
        self._widget_names: dict[str, list[str]] = {}
        self.nodes: list[Node] = []
        waiting = [_Scope(workflow)]
        while waiting:
            waiting += self._open(waiting.pop())

    def _count(self, items: int) -> None:
        self._items += items
        if self._items > MAX_ITEMS:
            raise TooLargeError(
                f"With its subgraphs opened, this workflow has more than {MAX_ITEMS} nodes and sockets. "
                "Convert a part of it."
            )

    def _open(self, scope: _Scope) -> list[_Scope]:
        """Adds one scope's nodes and links. Returns the subgraphs that it uses."""
        graph = scope.graph
        broadcasts = (graph.get("extra") or {}).get("ue_links", [])
        self._count(1 + len(graph.get("links", ())) + len(broadcasts))
        plain: dict[str, Node] = {}
        inner: dict[str, _Scope] = {}
        for saved in graph["nodes"]:
            self._count(1 + len(saved.get("inputs", ())))
            key = str(saved["id"])
            active = scope.active and saved.get("mode", ALWAYS) == ALWAYS
            if saved["type"] in self._definitions:
                inner[key] = self._instance(saved, scope, active)
            else:
                shown = scope.shown.get(key, ())
                plain[key] = Node(scope.prefix + key, saved["type"], saved, graph, active, _values(saved), shown)
        self.nodes += plain.values()

        def origin_of(link: Link) -> Node | None:
            key, slot = str(link["origin_id"]), link["origin_slot"]
            if key == INPUT_NODE and 0 <= slot < len(scope.entrances):
                return scope.entrances[slot]
            return inner[key].exit(slot) if key in inner else plain.get(key)

        links = {link["id"]: link for link in map(as_link, graph.get("links", ()))}
        for saved in graph["nodes"]:
            key = str(saved["id"])
            entrances = _entrances_by_name(inner[key]) if key in inner else {}
            for socket in saved.get("inputs", ()):
                link = links.get(socket.get("link"))  # type: ignore[arg-type]
                source = origin_of(link) if link else None
                if link is None or source is None:
                    continue
                load = _load_of(socket.get("type"), link.get("type"))
                if socket["name"] in entrances:
                    _connect(source, entrances[socket["name"]], load)
                elif key in plain:
                    _connect(source, plain[key], load, socket["name"])
        for link in links.values():
            source = origin_of(link)
            if source and str(link["target_id"]) == OUTPUT_NODE:
                _connect(source, scope.exit(link["target_slot"]), _load_of(link.get("type")))
        for broadcast in broadcasts:
            source, target = plain.get(str(broadcast["upstream"])), plain.get(str(broadcast["downstream"]))
            if source and target:
                _connect(source, target, _load_of(broadcast.get("type")))
        _connect_variables(plain.values(), scope)
        return list(inner.values())

    def _instance(self, saved: CanvasNode, outer: _Scope, active: bool) -> _Scope:
        if outer.depth >= MAX_DEPTH:
            raise KilnError(f"This workflow's subgraphs lie more than {MAX_DEPTH} deep. Unpack some of them.")
        definition = self._definitions[saved["type"]]
        sockets = definition.get("inputs", [])
        proxies = proxy_widgets(saved)
        self._count(len(sockets) + len(proxies))
        scope = _Scope(definition, f"{outer.prefix}{saved['id']!s:.40}:", outer.depth + 1, active, outer=outer)
        values = self._shown_values(saved, definition)
        for socket in sockets:
            value = [values[socket["name"]]] if socket["name"] in values else []
            scope.entrances.append(Node(is_entrance=True, values=value))
        for inner, name in proxies:
            scope.shown.setdefault(inner, set()).add(name)
        return scope

    def _shown_values(self, saved: CanvasNode, definition: Canvas) -> dict[str, object]:
        """By the subgraph's inputs, the values of the widgets on its outer node."""
        if "widgets_values_named" in saved:
            return saved["widgets_values_named"]
        values = _values(saved)
        if isinstance(values, dict):
            return values
        names = [name for _, name in proxy_widgets(saved)] or self._widget_inputs(definition)
        return dict(zip(names, values, strict=True)) if len(names) == len(values) else {}

    def _widget_inputs(self, definition: Canvas) -> list[str]:
        """The inputs that lead to a widget, and so are shown as one."""
        if definition["id"] not in self._widget_names:
            sockets = (socket for node in definition["nodes"] for socket in node.get("inputs", ()))
            to_widgets = {socket.get("link") for socket in sockets if socket.get("widget")}
            links = (link for link in map(as_link, definition.get("links", ())) if link["id"] in to_widgets)
            slots = {link["origin_slot"] for link in links if str(link["origin_id"]) == INPUT_NODE}
            inputs = enumerate(definition.get("inputs", ()))
            self._widget_names[definition["id"]] = [socket["name"] for slot, socket in inputs if slot in slots]
        return self._widget_names[definition["id"]]


def of_canvas(workflow: Canvas) -> list[Node]:
    return _Flattener(workflow).nodes


def proxy_widgets(saved: CanvasNode) -> list[tuple[str, str]]:
    """Older frontends list the inner widgets that a subgraph's node shows, each by its node's id and its name."""
    listed = saved.get("properties", {}).get("proxyWidgets")
    if not isinstance(listed, list) or not all(isinstance(entry, list) and len(entry) > 1 for entry in listed):
        return []
    return [(str(entry[0]), str(entry[1])) for entry in listed]


def _values(saved: CanvasNode) -> list[object] | dict[str, object]:
    values = saved.get("widgets_values")
    return values if isinstance(values, list | dict) else []


def _entrances_by_name(scope: _Scope) -> dict[str, Node]:
    names = (socket["name"] for socket in scope.graph.get("inputs", ()))
    return dict(zip(names, scope.entrances, strict=True))


def _connect_variables(nodes: Collection[Node], scope: _Scope) -> None:
    """KJNodes' Get node gives what the Set node of its name takes, in its own graph or one around it."""
    for node in nodes:
        if node.kind == "SetNode":
            scope.variables[str(node.value("Constant", 0))] = node
    for node in nodes:
        setter = scope.variable(str(node.value("Constant", 0))) if node.kind == "GetNode" else None
        if setter:
            _connect(setter, node, Load.ANY)
