"""ComfyUI's real frontend in Chromium. Set SCREENSHOTS to a folder to keep a picture of each test's end."""

import itertools
import json
import os
from pathlib import Path

import pytest
from browser import QUEUE, find_chromium, open_frontend
from shrunk import GRAPHS, SIZES, TEMPLATES, changes, photo, read

pytestmark = pytest.mark.skipif(not find_chromium() and not os.environ.get("CI"), reason="needs Chromium")

NOTES = "app.graph.nodes.flatMap((n) => n.widgets ?? []).filter((w) => w.lines).map((w) => w.element.value)"


@pytest.fixture(scope="module")
def frontend(comfy):
    comfy.upload(photo(), "example.png")
    comfy.upload(photo(), "template-photo.png")
    with open_frontend(comfy) as page:
        yield page


@pytest.fixture
def page(frontend, request):
    errors = []
    frontend.on("pageerror", record := lambda error: errors.append(error.stack))
    yield frontend
    frontend.remove_listener("pageerror", record)
    if folder := os.environ.get("SCREENSHOTS"):
        frontend.wait_for_timeout(1000)
        frontend.screenshot(path=Path(folder, f"{request.node.name}.png"))
    frontend.keyboard.press("Escape")
    assert not errors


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
    savers = "app.graph.nodes.filter((node) => node.type === 'SaveImage')"
    page.wait_for_function(f"{savers}.every((node) => node.imgs?.every((image) => image.naturalWidth))")
    sizes = page.evaluate(f"{savers}.flatMap((node) => node.imgs.map((i) => [i.naturalWidth, i.naturalHeight]))")
    return [tuple(size) for size in sizes]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_opens_tidily_matches_its_api_form_and_shows_a_picture(page, comfy, name):
    load(page, read(name))
    assert (
        page.evaluate("app.graph.nodes.map((node) => node.type).filter((type) => !LiteGraph.getNodeType(type))") == []
    )
    assert overlaps(page) == []
    graph = read(f"api/{name}")
    assert plain(saved(page)["output"]) == plain(graph)
    if name in SIZES:
        set_widgets(page, changes(graph, comfy))
        assert "exception_message" not in page.evaluate(QUEUE)
        assert shown_pictures(page) == SIZES[name]
        assert overlaps(page) == []


def test_notes_are_shown_as_plain_text_and_never_saved(page):
    load(page, read("miniature_demo"))
    sampler = node_id(page, "H3KilnSampler")
    set_widgets(page, [(sampler, "control_after_generate", "fixed")])
    before = saved(page)
    page.evaluate(QUEUE)
    notes = "app.graph.getNodeById(id).widgets.find((widget) => widget.lines).element"
    assert "Canvas 256x256" in page.evaluate(f"(id) => {notes}.value", sampler)
    after = saved(page)
    assert after["output"] == before["output"]
    values = [[node.get("widgets_values") for node in each["workflow"]["nodes"]] for each in (before, after)]
    assert values[0] == values[1]

    markup = "<Picture 1> <b>*plain*</b>"
    page.evaluate("([id, text]) => app.graph.getNodeById(id).onExecuted({text: [text]})", [sampler, markup])
    assert page.evaluate(f"(id) => [{notes}.value, {notes}.childElementCount]", sampler) == [markup, 0]


def test_a_dropped_png_restores_its_graph_and_gives_the_picture_again(page, comfy):
    load(page, read("miniature_demo"))
    set_widgets(page, [(node_id(page, "H3KilnEncode"), "prompt", "a green {square|x} on a white background, naïve")])
    set_widgets(page, [(node_id(page, "H3KilnSampler"), "seed", 77)])
    graph = saved(page)["output"]
    first = comfy.wait(page.evaluate(QUEUE)["prompt_id"])
    load(page, read("batch"))

    files = page.evaluate_handle(
        """(bytes) => {
          const transfer = new DataTransfer();
          transfer.items.add(new File([new Uint8Array(bytes)], "dropped.png", {type: "image/png"}));
          return transfer;
        }""",
        list(first.paths[0].read_bytes()),
    )
    page.dispatch_event("#graph-canvas", "drop", {"dataTransfer": files})
    page.wait_for_function("app.graph.nodes.some((node) => node.widgets?.some((widget) => widget.value === 77))")
    assert plain(saved(page)["output"]) == plain(graph)
    assert "{square|x}" in str(graph)

    comfy.post("/free", {"free_memory": True})
    assert comfy.run(read("api/miniature_demo")).error is None  # the flag is acted on between two runs
    again = comfy.wait(page.evaluate(QUEUE)["prompt_id"])
    assert node_id(page, "H3KilnSampler") not in again.cached
    assert again.images[0].tobytes() == first.images[0].tobytes()


@pytest.mark.parametrize("path", sorted(GRAPHS.glob("*.workflow.json")), ids=lambda path: path.name)
def test_a_frozen_workflow_opens_with_the_values_it_was_saved_with(page, path):
    load(page, json.loads(path.read_text()))
    frozen = json.loads(path.with_name(path.name.replace(".workflow.", ".api.")).read_text())["graph"]
    now = saved(page)["output"]
    assert now.keys() == frozen.keys()
    for node in frozen:
        assert {name: now[node]["inputs"].get(name) for name in frozen[node]["inputs"]} == frozen[node]["inputs"]


@pytest.mark.parametrize("path", sorted(GRAPHS.parent.glob("0.1/templates/*.json")), ids=lambda path: path.stem)
def test_a_released_template_opens_with_its_values(page, path):
    load(page, json.loads(path.read_text()))
    now, then = plain(saved(page)["output"]), plain(json.loads((path.parent / "api" / path.name).read_text()))
    assert now.keys() == then.keys()
    assert all(now[node][0] == kind and inputs.items() <= now[node][1].items() for node, (kind, inputs) in then.items())


def test_a_nodes_help_page_opens(page):
    load(page, read("miniature_demo"))
    page.evaluate(
        """(id) => {
          app.canvas.selectItems([app.graph.getNodeById(id)]);
        }""",
        node_id(page, "H3KilnSampler"),
    )
    page.get_by_test_id("info-button").click(timeout=20_000)
    page.get_by_text("The canvas is the size rounded").wait_for(state="attached", timeout=20_000)


def test_16_wired_references_survive_save_and_reload(page):
    load(page, read("miniature_demo"))
    encode = node_id(page, "H3KilnEncode")
    sources = page.evaluate(
        """async (id) => {
          const encode = app.graph.getNodeById(id), sources = [];
          for (let number = 1; number <= 16; number++) {
            const source = LiteGraph.createNode(number % 5 ? "EmptyImage" : "H3KilnReference");
            app.graph.add(source);
            source.pos = [490, 700 + 20 * number];
            source.connect(0, encode, encode.findInputSlot(`images.image_${number}`));
            sources.push(String(source.id));
            await new Promise(requestAnimationFrame);
          }
          return sources;
        }""",
        encode,
    )
    before = saved(page)
    sockets = {name: value for name, value in before["output"][encode]["inputs"].items() if name.startswith("images.")}
    assert sockets == {f"images.image_{number}": [source, 0] for number, source in enumerate(sources, 1)}
    load(page, read("batch"))
    load(page, before["workflow"])
    assert saved(page)["output"] == before["output"]
    assert page.evaluate("(id) => app.graph.getNodeById(id).findInputSlot('images.image_17')", encode) == -1


def test_an_error_reads_well_where_the_user_sees_it(page):
    load(page, read("miniature_demo"))
    set_widgets(page, [(node_id(page, "H3KilnEncode"), "prompt", "make <Picture 2> red")])
    message = page.evaluate(QUEUE)["exception_message"].strip()
    assert "<Picture 2>" in message
    assert message in page.evaluate(NOTES)
    page.get_by_role("button", name="View details").click()
    page.get_by_text(message).first.wait_for(state="attached", timeout=20_000)

    set_widgets(page, [(node_id(page, "H3KilnEncode"), "prompt", "a white square on black")])
    assert "exception_message" not in page.evaluate(QUEUE)
    assert message not in page.evaluate(NOTES)


def test_a_node_names_its_stage_while_it_works(page):
    load(page, read("miniature_demo"))
    set_widgets(page, [(node_id(page, "H3KilnSampler"), "seed", 78)])
    page.evaluate(
        f"""() => {{
          window.stages = [];
          app.api.addEventListener("h3-kiln.progress", ({{detail}}) => stages.push([detail.text, {NOTES}]));
        }}"""
    )
    page.evaluate(QUEUE)
    stages = [(sent, shown) for sent, shown in page.evaluate("stages") if sent]
    assert stages and all(sent in shown for sent, shown in stages)
