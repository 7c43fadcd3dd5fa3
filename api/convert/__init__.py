"""Convert: a workflow for ComfyUI's built-in H3-Image nodes becomes one on the pack's loaders, with its meaning."""

import functools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from ...loaders.find import ModelFolders
from . import flattening, obstacles, wiring
from .loaders import Files, find_loaders
from .obstacles import Obstacle
from .rewrite import Changes, Swap, rewrite_api_graph, rewrite_canvas
from .saved import ApiGraph, Canvas, read_api_graph, read_canvas
from .selection import select

MOST_LINES = 5  # of obstacles, and of nodes that stay


@dataclass(frozen=True)
class Conversion:
    workflow: Canvas | ApiGraph  # in the form that it came in
    runs: bool  # false if something is known to stop it
    notes: list[str]  # a few lines, of which the first says whether it will run


def convert(workflow: object, folders: ModelFolders, missing: Collection[str] = ()) -> Conversion:
    """Converts a copy. `folders` are where its files would be, and `missing` are node types that ComfyUI lacks."""
    copy: Canvas | ApiGraph
    if isinstance(workflow, dict) and "nodes" in workflow:
        copy = canvas = read_canvas(workflow)
        nodes = flattening.of_canvas(canvas)
        rewrite = functools.partial(rewrite_canvas, canvas)
    else:
        copy = graph = read_api_graph(workflow)
        nodes = wiring.of_api_graph(graph)
        rewrite = functools.partial(rewrite_api_graph, graph)

    loaders = find_loaders(nodes, folders)
    selection = select(nodes, loaders)
    files = Files()
    found = [
        *obstacles.refused_nodes(nodes, selection),
        *obstacles.refused_files(selection, files),
        *obstacles.missing_nodes(nodes, selection, set(missing)),
        *obstacles.missing_files(loaders, folders),
    ]
    # A subgraph that is used twice is saved once.
    distinct = {id(loader.node.saved): loader for loader in selection.loaders}.values()
    changes = Changes(
        swaps=[Swap(each.node, each.part, each.widgets[0], files.precision(each)) for each in distinct],
        conditionings=selection.conditionings,
        marked=[obstacle.node for obstacle in found if obstacle.node],
    )
    rewrite(changes)

    staying = [f"{node} stays, since {reason}." for node, reason in selection.left.items()]
    moved = [
        f"{each.node} was set to the CPU. The pack's encoder runs on the GPU, and is streamed if it does not fit."
        for each in distinct
        if each.setting("device") == "cpu"
    ]
    notes = [*_verdict(found, files_checked=bool(folders.folders)), _summary(changes), *_few([*staying, *moved])]
    return Conversion(copy, not found, notes)


def _verdict(found: list[Obstacle], files_checked: bool) -> list[str]:
    if found:
        marks = " The nodes at fault are marked." if any(obstacle.node for obstacle in found) else ""
        return [f"Converted, but it will not run yet.{marks}", *_few([obstacle.text for obstacle in found])]
    if files_checked:
        return ["Converted, and ready to run."]
    return ["Converted. It will run if its model files are in place; set COMFYUI_PATH to have them checked."]


def _summary(changes: Changes) -> str:
    counts = Counter(swap.node.kind for swap in changes.swaps)
    counts.update(node.kind for node in changes.conditionings)
    parts = [kind if count == 1 else f"{kind} ({count})" for kind, count in counts.items()]
    return f"Now H3 Kiln's: {', '.join(parts)}. All else is as it was."


def _few(lines: list[str]) -> list[str]:
    lines = list(dict.fromkeys(lines))  # without repeats, in order
    if len(lines) > MOST_LINES:
        return [*lines[:MOST_LINES], f"And {len(lines) - MOST_LINES} more."]
    return lines
