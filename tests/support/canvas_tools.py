"""Driving ComfyUI's frontend. Set SCREENSHOTS to a folder to keep a picture of each test's end."""

import contextlib
import itertools
import os
from pathlib import Path

NOTE = "(node) => node.widgets?.find((widget) => widget.name === 'h3_kiln_notes')?.element.textContent ?? ''"
NOTES = f"app.graph.nodes.map({NOTE})"


@contextlib.contextmanager
def watched(page, name):
    errors = []
    page.on("pageerror", record := lambda error: errors.append(error.stack))
    yield page
    page.remove_listener("pageerror", record)
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(1000)
        page.screenshot(path=Path(folder, f"{name}.png"))
    page.keyboard.press("Escape")
    assert not errors


def note(page, kind):
    return page.evaluate(f"(kind) => app.graph.nodes.filter((node) => node.type === kind).map({NOTE}).join('')", kind)


def load(page, workflow):
    page.evaluate("(workflow) => app.loadGraphData(workflow)", workflow)


def saved(page):
    return page.evaluate("async () => JSON.parse(JSON.stringify(await app.graphToPrompt()))")


def plain(graph):
    return {node: (graph[node]["class_type"], graph[node]["inputs"]) for node in graph}


def set_widgets(page, values):
    page.evaluate(
        """(values) => values.forEach(([id, name, value]) => {
          app.graph.getNodeById(id).widgets.find((widget) => widget.name === name).value = value;
        })""",
        [list(value) for value in values],
    )


def node_id(page, kind):
    return page.evaluate("(kind) => String(app.graph.nodes.find((node) => node.type === kind).id)", kind)


def overlaps(page):
    boxes = page.evaluate(
        "() => app.graph.nodes.map((n) => [n.title, n.pos[0], n.pos[1] - 30, n.size[0], n.size[1] + 30])"
    )
    return [
        (a[0], b[0])
        for a, b in itertools.combinations(boxes, 2)
        if all(a[axis] < b[axis] + b[axis + 2] and b[axis] < a[axis] + a[axis + 2] for axis in (1, 2))
    ]


def shown_pictures(page):
    savers = "app.graph.nodes.filter((node) => node.type === 'H3KilnSave')"
    page.wait_for_function(f"{savers}.every((node) => node.imgs?.every((image) => image.naturalWidth))")
    sizes = page.evaluate(f"{savers}.flatMap((node) => node.imgs.map((i) => [i.naturalWidth, i.naturalHeight]))")
    return [tuple(size) for size in sizes]
