"""Driving ComfyUI's frontend. Set SCREENSHOTS to a folder to keep a picture of each test's end."""

import contextlib
import itertools
import os
import re
from pathlib import Path

from playwright.sync_api import expect

CARDS = ".h3-kiln-notes"
WAIT = 60_000
expect.set_options(timeout=WAIT)

# A point of the graph, in the window.
ON_SCREEN = """(point) => {
  const {left, top} = app.canvas.canvas.getBoundingClientRect();
  const [x, y] = app.canvas.ds.convertOffsetToCanvas(point);
  return [x + left, y + top];
}"""


@contextlib.contextmanager
def watched(page, name):
    errors = []
    page.on("pageerror", record := lambda error: errors.append(error.stack))
    yield page
    page.remove_listener("pageerror", record)
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(500)
        page.screenshot(path=Path(folder, f"{name}.png"))
    page.keyboard.press("Escape")
    assert not errors


def load(page, workflow):
    """In a tab of its own. Others are closed, since each costs time and they would fill the bar."""
    page.evaluate(
        """async (workflow) => {
          const tabs = app.extensionManager.workflow;
          await app.loadGraphData(workflow, true, true, `test ${crypto.randomUUID().slice(0, 4)}`);
          for (const tab of tabs.openWorkflows.slice(0, -2)) if (!tabs.isActive(tab)) await tabs.closeWorkflow(tab);
        }""",
        workflow,
    )
    dismiss_toasts(page)
    drawn(page)


def dismiss_toasts(page):
    page.evaluate("() => { const toast = app.extensionManager.toast; (toast.dismissAll ?? toast.removeAll)(); }")


def drawn(page):
    page.evaluate("async () => { await new Promise(requestAnimationFrame); app.canvas.draw(true, true); }")


def saved(page):
    return page.evaluate("async () => JSON.parse(JSON.stringify(await app.graphToPrompt()))")


def plain(graph):
    return {node: (graph[node]["class_type"], graph[node]["inputs"]) for node in graph}


def inputs_of(page, kind):
    return next(node["inputs"] for node in saved(page)["output"].values() if node["class_type"] == kind)


def set_widgets(page, values):
    """(node id, widget, value) for each. It is one step of undo."""
    page.evaluate(
        """(values) => {
          app.canvas.emitBeforeChange();
          for (const [id, name, value] of values)
            app.graph.getNodeById(id).widgets.find((widget) => widget.name === name).value = value;
          app.canvas.emitAfterChange();
          app.canvas.draw(true, true);
        }""",
        [list(value) for value in values],
    )


def add_node(page, kind, position, **links):
    """Each of `links` is an input's (node id, slot)."""
    return page.evaluate(
        """([kind, position, links]) => {
          const node = app.graph.add(LiteGraph.createNode(kind));
          node.pos = position;
          for (const [name, [id, slot]] of Object.entries(links)) app.graph.getNodeById(id).connect(slot, node, name);
          return String(node.id);
        }""",
        [kind, position, {name: list(link) for name, link in links.items()}],
    )


def connect(page, origin, target, name):
    page.evaluate(
        "([from, to, name]) => void app.graph.getNodeById(from).connect(0, app.graph.getNodeById(to), name)",
        [origin, target, name],
    )


def node_id(page, kind):
    return page.evaluate("(kind) => String(app.graph.nodes.find((node) => node.type === kind).id)", kind)


def card(page, node):
    """The note under the node with that id, or under the first of that type."""
    return page.locator(f"{CARDS}[data-node='{node if node.isdigit() else node_id(page, node)}']")


def boxes(page):
    """[title, left, top, width, height] of each node, in the window."""
    return page.evaluate(
        f"""() => app.graph.nodes.map((node) => {{
          const [x, y, width, height] = node.boundingRect, scale = app.canvas.ds.scale;
          return [node.title, ...({ON_SCREEN})([x, y]), width * scale, height * scale];
        }})"""
    )


def overlaps(page):
    """Among the nodes and their notes."""
    page.mouse.move(700, 60)  # a note opens under the pointer
    drawn(page)
    cards = [[each.text_content(), *each.bounding_box().values()] for each in page.locator(CARDS).all()]
    return [
        (a[0], b[0])
        for a, b in itertools.combinations(boxes(page) + cards, 2)
        if all(a[axis] < b[axis] + b[axis + 2] and b[axis] < a[axis] + a[axis + 2] for axis in (1, 2))
    ]


def wires_behind_nodes(page):
    """The titles of the nodes that a wire runs into, further than their own sockets lie."""
    return page.evaluate(
        """() => {
          const context = document.createElement("canvas").getContext("2d");
          context.lineWidth = 6;
          const paths = [...app.canvas.renderedPaths].map((segment) => segment.path).filter(Boolean);
          if (paths.length < app.graph.links.size) throw Error("the wires are not drawn");
          const crossed = (x, y) => paths.some((path) => context.isPointInStroke(path, x, y));
          return app.graph.nodes.filter(({boundingRect: [left, top, width, height]}) => {
            for (let y = top; y < top + height; y += 5)
              if ([left + 24, left + width / 2, left + width - 24].some((x) => crossed(x, y))) return true;
          }).map((node) => node.title);
        }"""
    )


def click_title(page, node, **options):
    drawn(page)
    point = page.evaluate("(id) => [0, 1].map((i) => app.graph.getNodeById(id).pos[i] + [150, -15][i])", node)
    page.mouse.click(*page.evaluate(ON_SCREEN, point), **options)


def click_empty_canvas(page):
    page.mouse.click(900, 890)


def choose_from_menu(page, menu, entry):
    page.locator("[data-testid=comfy-menu-button], .comfy-menu-button-wrapper").first.click()
    page.get_by_role("menuitem", name=menu).first.hover()  # a click would close it again in the pinned frontend
    page.get_by_role("menuitem", name=entry).first.click()


def contrast(locator):
    """WCAG's ratio between an element's text and its own background."""
    colours = locator.evaluate("(box) => ['color', 'backgroundColor'].map((name) => getComputedStyle(box)[name])")
    luminances = []
    for colour in colours:
        red, green, blue = (int(part) / 255 for part in re.findall(r"[\d.]+", colour))  # fails if it has alpha
        linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in (red, green, blue)]
        luminances.append(0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2])
    return (max(luminances) + 0.05) / (min(luminances) + 0.05)


@contextlib.contextmanager
def holding_the_queue(server):
    """Queues a job that costs nothing, and ends with the block: its Load Image waits on a pipe."""
    path = server.base / "input" / f"gate-{os.urandom(4).hex()}.png"
    os.mkfifo(path)
    writer = os.open(path, os.O_RDWR)
    graph = {"gate": {"class_type": "LoadImage", "inputs": {"image": path.name}}}
    server.queue(graph | {"end": {"class_type": "PreviewAny", "inputs": {"source": ["gate", 0]}}})
    try:
        yield
    finally:
        path.unlink()
        path.write_bytes((server.base / "input/example.png").read_bytes())
        os.close(writer)
