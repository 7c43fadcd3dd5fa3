"""The canvas's form as a flat graph, with each subgraph opened wherever it is used."""

from dataclasses import dataclass, field

from ...errors import KilnError, TooLargeError
from .saved import Broadcast, Canvas, CanvasNode, Link, as_link, graphs_of
from .wiring import MAX_DEPTH, Load, Node, connect

MAX_ITEMS = 200_000  # nodes and sockets, with every subgraph opened
INPUT_NODE, OUTPUT_NODE = "-10", "-20"  # the ids that stand for a subgraph's boundary
ALWAYS = 0  # the mode of a node that is neither muted nor bypassed
_DATA_TYPES = ("IMAGE", "MASK", "STRING", "INT", "FLOAT", "BOOLEAN", "COMBO", "SIGMAS", "NOISE", "SAMPLER", "AUDIO")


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
    nodes: dict[str, Node] = field(default_factory=dict)  # by their ids in the graph
    inner: dict[str, "_Scope"] = field(default_factory=dict)  # likewise, the subgraphs that it uses
    entrances: list[Node] = field(default_factory=list)
    shown: dict[str, set[str]] = field(default_factory=dict)  # widgets, by their node's id
    exits: dict[int, Node] = field(default_factory=dict)
    variables: dict[str, Node] = field(default_factory=dict)  # KJNodes' Set nodes, by name
    outer: "_Scope | None" = None

    def exit(self, slot: int) -> Node:
        return self.exits.setdefault(slot, Node())

    def entrances_by_name(self) -> dict[str, Node]:
        names = (socket["name"] for socket in self.graph.get("inputs", ()))
        return dict(zip(names, self.entrances, strict=True))

    def origin_of(self, link: Link) -> Node | None:
        key = str(link["origin_id"])
        slot = link["origin_slot"]
        if key == INPUT_NODE and 0 <= slot < len(self.entrances):
            return self.entrances[slot]
        return self.inner[key].exit(slot) if key in self.inner else self.nodes.get(key)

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
        self._count(1 + len(graph.get("links", ())) + len(_broadcasts(graph)))
        for saved in graph["nodes"]:
            self._count(1 + len(saved.get("inputs", ())))
            key = str(saved["id"])
            active = scope.active and saved.get("mode", ALWAYS) == ALWAYS
            if saved["type"] in self._definitions:
                scope.inner[key] = self._instance(saved, scope, active)
            else:
                shown = scope.shown.get(key, ())
                scope.nodes[key] = Node(scope.prefix + key, saved["type"], saved, graph, active, _values(saved), shown)
        self.nodes += scope.nodes.values()
        _connect_links(scope)
        _connect_broadcasts(scope)
        _connect_variables(scope)
        return list(scope.inner.values())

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


def _broadcasts(graph: Canvas) -> list[Broadcast]:
    return (graph.get("extra") or {}).get("ue_links", [])


def _connect_links(scope: _Scope) -> None:
    links: dict[int | None, Link] = {link["id"]: link for link in map(as_link, scope.graph.get("links", ()))}
    for saved in scope.graph["nodes"]:
        key = str(saved["id"])
        entrances = scope.inner[key].entrances_by_name() if key in scope.inner else {}
        for socket in saved.get("inputs", ()):
            link = links.get(socket.get("link"))
            source = scope.origin_of(link) if link else None
            if link is None or source is None:
                continue
            load = _load_of(socket.get("type"), link.get("type"))
            if socket["name"] in entrances:
                connect(source, entrances[socket["name"]], load)
            elif key in scope.nodes:
                connect(source, scope.nodes[key], load, socket["name"])
    for link in links.values():
        source = scope.origin_of(link)
        if source and str(link["target_id"]) == OUTPUT_NODE:
            connect(source, scope.exit(link["target_slot"]), _load_of(link.get("type")))


def _connect_broadcasts(scope: _Scope) -> None:
    for broadcast in _broadcasts(scope.graph):
        source = scope.nodes.get(str(broadcast["upstream"]))
        target = scope.nodes.get(str(broadcast["downstream"]))
        if source and target:
            connect(source, target, _load_of(broadcast.get("type")))


def _connect_variables(scope: _Scope) -> None:
    """KJNodes' Get node gives what the Set node of its name takes, in its own graph or one around it."""
    for node in scope.nodes.values():
        if node.kind == "SetNode":
            scope.variables[str(node.value("Constant", 0))] = node
    for node in scope.nodes.values():
        setter = scope.variable(str(node.value("Constant", 0))) if node.kind == "GetNode" else None
        if setter:
            connect(setter, node, Load.ANY)
