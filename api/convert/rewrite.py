"""Putting the pack's nodes in place of the chosen ones, in either form of a workflow.

A replaced node keeps its id, so whatever refers to it still does: links, a subgraph's widgets and a program's code.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

from .flattening import proxy_widgets
from .layout import TITLE_HEIGHT, bottom_of, open_bands
from .loaders import Adapter, Part
from .saved import ApiGraph, ApiNode, Canvas, CanvasNode, Link, Socket, as_link, graphs_of
from .wiring import Node, api_origin

TWIN = "H3KilnImageConditioning"  # it has the built-in node's inputs, outputs and meaning
MARK = "WILL NOT RUN: "
_MARK_COLOURS = "#a00", "#522"
_LOADER_HEIGHT = 82
_ADAPTER_HEIGHT = 110
_GAP = 20
_PROVENANCE = ("cnr_id", "aux_id", "ver")  # properties that say which pack a node is from


@dataclass(frozen=True)
class Swap:
    """A loader, and the pack's that takes its place."""

    node: Node
    part: Part
    file_widget: str
    precision: str


@dataclass(frozen=True)
class Changes:
    swaps: Sequence[Swap]  # one for each saved node
    conditionings: Collection[Node]
    marked: Collection[Node]


def _settings(swap: Swap, file: object) -> dict[str, object]:
    return {"model": file, "precision": swap.precision} if swap.part.adapter else {"model": file}


def _marked(title: object, kind: str) -> str:
    return MARK + str(title or kind).removeprefix(MARK)


def rewrite_api_graph(graph: ApiGraph, changes: Changes) -> None:
    free_ids = (str(number) for number in itertools.count(len(graph)) if str(number) not in graph)
    adapters: dict[str | None, tuple[str, Swap]] = {}
    for swap in changes.swaps:
        saved = graph[swap.node.id]
        saved["class_type"] = swap.part.loader
        saved["inputs"] = _settings(swap, saved["inputs"].get(swap.file_widget, ""))
        if swap.part.adapter:
            adapters[swap.node.id] = next(free_ids), swap
    for saved in graph.values():
        for name, value in saved["inputs"].items():
            if api_origin(value) in adapters:
                adapter_id, _ = adapters[api_origin(value)]
                saved["inputs"][name] = [adapter_id, 0]
    for adapter_id, swap in adapters.values():
        adapter = cast(Adapter, swap.part.adapter)
        inputs = {swap.part.name: [swap.node.id, 0], **adapter.settings}
        graph[adapter_id] = ApiNode(class_type=adapter.kind, inputs=inputs)
    for node in changes.conditionings:
        graph[node.id]["class_type"] = TWIN
    for node in changes.marked:
        meta = graph[node.id].setdefault("_meta", {})
        meta["title"] = _marked(meta.get("title"), node.kind)


def rewrite_canvas(workflow: Canvas, changes: Changes) -> None:
    graphs = graphs_of(workflow)
    numbers = _Numbers(graphs)
    by_graph: dict[int, list[Swap]] = {}
    for swap in changes.swaps:
        by_graph.setdefault(id(swap.node.graph), []).append(swap)
    for graph in graphs:
        if id(graph) in by_graph:
            _swap_loaders(graph, by_graph[id(graph)], numbers)
    _rename_shown_widgets(graphs, changes.swaps)
    numbers.record(graphs)
    for node in changes.conditionings:
        _retype(_on_canvas(node), TWIN)
    for node in changes.marked:
        saved = _on_canvas(node)
        saved["title"] = _marked(saved.get("title"), node.kind)
        saved["color"], saved["bgcolor"] = _MARK_COLOURS


def _on_canvas(node: Node) -> CanvasNode:
    return cast(CanvasNode, node.saved)


class _Numbers:
    """Fresh ids for nodes and links, unique in the workflow and all its subgraphs."""

    def __init__(self, graphs: list[Canvas]) -> None:
        taken: list[Any] = [0]
        for graph in graphs:
            taken += [node["id"] for node in graph["nodes"]]
            taken += [as_link(link)["id"] for link in graph.get("links", ())]
            state = graph.get("state", {})
            taken += [state.get("lastNodeId"), state.get("lastLinkId")]
            taken += [graph.get("last_node_id"), graph.get("last_link_id")]
        texts = (str(number) for number in taken)
        self._last = max(int(text) for text in texts if text.isdecimal() and len(text) < 16)

    def next(self) -> int:
        self._last += 1
        return self._last

    def record(self, graphs: list[Canvas]) -> None:
        for graph in graphs:
            if "state" in graph:
                graph["state"]["lastNodeId"] = graph["state"]["lastLinkId"] = self._last
            else:
                graph["last_node_id"] = graph["last_link_id"] = self._last


def _retype(saved: CanvasNode, kind: str) -> None:
    """Its title, colours and links to model files stay."""
    properties = {name: value for name, value in saved.get("properties", {}).items() if name not in _PROVENANCE}
    saved["type"] = kind
    saved["properties"] = properties | {"Node name for S&R": kind}


def _swap_loaders(graph: Canvas, swaps: list[Swap], numbers: _Numbers) -> None:
    as_rows = "state" not in graph
    links = [as_link(link) for link in graph.get("links", ())]
    bands: dict[float, float] = {}
    adapters: dict[str, tuple[CanvasNode, CanvasNode]] = {}  # by the loader's id, each with its loader
    new_links = []
    for swap in swaps:
        loader = _on_canvas(swap.node)
        line = bottom_of(loader)
        outgoing = [number for socket in loader.get("outputs", [])[:1] for number in socket.get("links") or ()]
        _replace_loader(loader, swap, outgoing)
        if swap.part.adapter:
            adapter, link = _adapter_after(loader, swap.part, swap.part.adapter, numbers)
            adapters[str(loader["id"])] = adapter, loader
            new_links.append(link)
            needed = bottom_of(loader) - line + _GAP + TITLE_HEIGHT + _ADAPTER_HEIGHT
            needed += TITLE_HEIGHT  # the next node's title may reach up into the loader
            bands[line] = max(bands.get(line, 0), needed)

    open_bands(graph, bands)
    for adapter, loader in adapters.values():
        adapter["pos"] = [loader["pos"][0], bottom_of(loader) + _GAP + TITLE_HEIGHT]
        graph["nodes"].append(adapter)

    loaders = {str(_on_canvas(swap.node)["id"]) for swap in swaps}
    for link in links:
        if str(link["origin_id"]) in adapters:
            link["origin_id"] = adapters[str(link["origin_id"])][0]["id"]
        if str(link["target_id"]) in loaders:
            link["target_slot"] = 0  # the file, now its only socket
    links += new_links
    graph["links"] = [_as_row(link) if as_rows else link for link in links]


def _as_row(link: Link) -> Any:
    ends = link["origin_id"], link["origin_slot"], link["target_id"], link["target_slot"]
    return [link["id"], *ends, link.get("type")]


def _replace_loader(loader: CanvasNode, swap: Swap, outgoing: list[int]) -> None:
    _retype(loader, swap.part.loader)
    settings = _settings(swap, swap.node.own_value(swap.file_widget, 0) or "")
    loader["widgets_values"] = list(settings.values())
    if "widgets_values_named" in loader:
        loader["widgets_values_named"] = settings
    links = [socket.get("link") for socket in loader.get("inputs", ()) if socket["name"] == swap.file_widget]
    loader["inputs"] = [Socket(name="model", type="COMBO", widget={"name": "model"}, link=link) for link in links]
    loader["outputs"] = [Socket(name=swap.part.name, type=swap.part.output, links=outgoing)]
    if swap.part.adapter:
        loader["size"][1] = max(loader["size"][1], _LOADER_HEIGHT)


def _adapter_after(loader: CanvasNode, part: Part, adapter: Adapter, numbers: _Numbers) -> tuple[CanvasNode, Link]:
    """The adapter, which takes over the loader's links, and the link between the two."""
    number = numbers.next()
    link = Link(id=number, origin_id=loader["id"], origin_slot=0, target_id=number, target_slot=0, type=part.output)
    (output,) = loader["outputs"]
    node = CanvasNode(
        id=number,
        type=adapter.kind,
        pos=[0, 0],
        size=[loader["size"][0], _ADAPTER_HEIGHT],
        flags=dict(loader.get("flags", {})),
        order=loader.get("order", 0),
        mode=loader.get("mode", 0),
        inputs=[Socket(name=part.name, type=part.output, link=number)],
        outputs=[Socket(name=adapter.output.lower(), type=adapter.output, links=output["links"])],
        properties={"Node name for S&R": adapter.kind},
        widgets_values=list(adapter.settings.values()),
    )
    if "color" in loader and "bgcolor" in loader:
        node["color"], node["bgcolor"] = loader["color"], loader["bgcolor"]
    output["links"] = [number]
    return node, link


def _rename_shown_widgets(graphs: list[Canvas], swaps: Sequence[Swap]) -> None:
    """A subgraph's node may show the file widget of a loader inside it, by that widget's name."""
    renamed = set()
    for swap in swaps:
        subgraph = cast(Canvas, swap.node.graph).get("id")
        renamed.add((subgraph, str(_on_canvas(swap.node)["id"]), swap.file_widget))
    for saved in (node for graph in graphs for node in graph["nodes"]):
        shown = proxy_widgets(saved)
        if shown:
            entries = [list(entry) for entry in saved["properties"]["proxyWidgets"]]
            for entry, (inner, name) in zip(entries, shown, strict=True):
                if (saved["type"], inner, name) in renamed:
                    entry[1] = "model"
            saved["properties"]["proxyWidgets"] = entries
