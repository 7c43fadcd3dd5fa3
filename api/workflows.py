"""A saved workflow, in the canvas's form or the API's, with the few edits that converting one needs."""

import abc
import itertools
from collections.abc import Iterator
from typing import Any

Node = dict[str, Any]
Source = tuple[Any, int]  # a node's id, and which of its outputs


class Graph(abc.ABC):
    @abc.abstractmethod
    def nodes(self) -> list[tuple[Any, str]]:
        """Ids and types."""

    @abc.abstractmethod
    def values(self, node_id: Any, widgets: tuple[str, ...]) -> dict[str, Any]:
        """`widgets` names them in their order."""

    @abc.abstractmethod
    def sources(self, node_id: Any) -> dict[str, Source]:
        """By input."""

    @abc.abstractmethod
    def put(self, node_id: Any, kind: str, inputs: dict[str, Any], outputs: list[str], beside: Any = None) -> Any:
        """Replace that node, or with `beside` add one. An input is (type, value, source); outputs are types."""

    @abc.abstractmethod
    def redirect(self, old: Source, new: Source) -> None:
        """What took `old` now takes `new`."""


class ApiGraph(Graph):
    def __init__(self, nodes: dict[str, Node]) -> None:
        self._nodes = nodes

    def nodes(self) -> list[tuple[Any, str]]:
        return [(node_id, node["class_type"]) for node_id, node in self._nodes.items()]

    def values(self, node_id: Any, widgets: tuple[str, ...]) -> dict[str, Any]:
        return {name: value for name, value in self._nodes[node_id]["inputs"].items() if not isinstance(value, list)}

    def sources(self, node_id: Any) -> dict[str, Source]:
        inputs = self._nodes[node_id]["inputs"].items()
        return {name: (value[0], value[1]) for name, value in inputs if isinstance(value, list) and len(value) == 2}

    def put(self, node_id: Any, kind: str, inputs: dict[str, Any], outputs: list[str], beside: Any = None) -> Any:
        node_id = node_id or next(str(n) for n in itertools.count(len(self._nodes)) if str(n) not in self._nodes)
        given = {name: list(source) if source else value for name, (_, value, source) in inputs.items()}
        self._nodes[node_id] = {"class_type": kind, "inputs": {k: v for k, v in given.items() if v is not None}}
        return node_id

    def redirect(self, old: Source, new: Source) -> None:
        for node in self._nodes.values():
            node["inputs"] |= {name: list(new) for name, value in node["inputs"].items() if value == list(old)}


_LINK = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")


class CanvasGraph(Graph):
    """The workflow itself or one of its subgraphs. Call `finish` after the edits."""

    def __init__(self, graph: Node, numbers: Iterator[int]) -> None:
        self._graph, self._numbers = graph, numbers
        self._nodes = {node["id"]: node for node in graph["nodes"]}
        self._links = [
            dict(zip(_LINK, link, strict=True)) if isinstance(link, list) else link for link in graph["links"]
        ]

    def nodes(self) -> list[tuple[Any, str]]:
        return [(node_id, node["type"]) for node_id, node in self._nodes.items()]

    def values(self, node_id: Any, widgets: tuple[str, ...]) -> dict[str, Any]:
        return dict(zip(widgets, self._nodes[node_id].get("widgets_values") or (), strict=False))

    def sources(self, node_id: Any) -> dict[str, Source]:
        origins = {link["id"]: (link["origin_id"], link["origin_slot"]) for link in self._links}
        inputs = self._nodes[node_id].get("inputs", ())
        return {each["name"]: origins[each["link"]] for each in inputs if each.get("link") in origins}

    def put(self, node_id: Any, kind: str, inputs: dict[str, Any], outputs: list[str], beside: Any = None) -> Any:
        old, node_id = self._nodes[beside or node_id], node_id or next(self._numbers)
        self._links = [link for link in self._links if link["target_id"] != node_id]
        sockets: list[dict[str, Any]] = []
        for name, (form, value, source) in inputs.items():
            if source or value is None:
                socket = {"name": name, "type": form, "link": next(self._numbers) if source else None}
                self._links += (
                    [dict(zip(_LINK, (socket["link"], *source, node_id, len(sockets), form), strict=True))]
                    if source
                    else []
                )
                sockets.append(socket | ({} if value is None else {"widget": {"name": name}}))
        (left, top), (width, _) = old["pos"], old["size"]
        self._nodes[node_id] = {
            "id": node_id,
            "type": kind,
            # An added node starts collapsed, above its neighbour's title.
            "pos": [left + width / 2, top - 35] if beside else old["pos"],
            "size": old["size"],
            "flags": {"collapsed": True} if beside else old.get("flags", {}),
            "order": old.get("order", 0),
            "mode": old.get("mode", 0),
            "inputs": sockets,
            "outputs": [{"name": form.lower(), "type": form} for form in outputs],
            "properties": {"Node name for S&R": kind},
            "widgets_values": [value for _, value, _ in inputs.values() if value is not None],
        }
        return node_id

    def redirect(self, old: Source, new: Source) -> None:
        for link in self._links:
            if (link["origin_id"], link["origin_slot"]) == old:
                link["origin_id"], link["origin_slot"] = new

    def finish(self) -> None:
        def leaving(node_id: Any, slot: int) -> list[int]:
            return [link["id"] for link in self._links if (link["origin_id"], link["origin_slot"]) == (node_id, slot)]

        for node_id, node in self._nodes.items():
            for slot, output in enumerate(node.get("outputs", ())):
                output["links"] = leaving(node_id, slot)
        for slot, entrance in enumerate(self._graph.get("inputs", ())):
            entrance["linkIds"] = leaving(self._graph["inputNode"]["id"], slot)
        as_lists = any(isinstance(link, list) for link in self._graph["links"])
        self._graph["links"] = [[link[key] for key in _LINK] if as_lists else link for link in self._links]
        self._graph["nodes"] = list(self._nodes.values())
        last = next(self._numbers)
        if "state" in self._graph:
            self._graph["state"] |= {"lastNodeId": last, "lastLinkId": last}
        else:
            self._graph |= {"last_node_id": last, "last_link_id": last}
