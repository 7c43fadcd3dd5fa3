"""Making room on a canvas for added nodes, so that none overlaps another and the rows stay aligned."""

import bisect
import itertools

from .saved import Canvas, CanvasNode

TITLE_HEIGHT = 30  # drawn above a node's position


def bottom_of(node: CanvasNode) -> float:
    collapsed = node.get("flags", {}).get("collapsed")
    return node["pos"][1] + (0 if collapsed else node["size"][1])


def open_bands(graph: Canvas, bands: dict[float, float]) -> None:
    """Opens an empty band of each height at each line. All that begins at or below a line moves down, and groups grow.

    Whatever lay above another node still does, so this makes no overlap.
    """
    lines = sorted(bands)
    moved = [0.0, *itertools.accumulate(bands[line] for line in lines)]

    def shift(top: float) -> float:
        return moved[bisect.bisect_right(lines, top)]

    for node in graph["nodes"]:
        # By the node's position, not its title's top, for one whose title touches the node above.
        node["pos"][1] += moved[bisect.bisect_left(lines, node["pos"][1])]
    for reroute in [*graph.get("reroutes", ()), *(graph.get("extra") or {}).get("reroutes", ())]:
        reroute["pos"][1] += shift(reroute["pos"][1])
    for group in graph.get("groups", ()):
        _, top, _, height = group["bounding"]
        group["bounding"][1] += shift(top)
        group["bounding"][3] += shift(top + height) - shift(top)
    for boundary in (graph.get("inputNode"), graph.get("outputNode")):
        if boundary:
            boundary["bounding"][1] += shift(boundary["bounding"][1])
