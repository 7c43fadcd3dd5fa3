"""ComfyUI's real frontend in Chromium."""

import json
import os

import pytest
from browser import find_chromium, open_frontend, press_run
from canvas_tools import load, node_id, plain, saved, set_widgets, watched
from install import ROOT
from shrunk import GRAPHS, photo, read
from template_graphs import TEMPLATES

pytestmark = pytest.mark.skipif(not find_chromium() and not os.environ.get("CI"), reason="needs Chromium")


@pytest.fixture(scope="module")
def frontend(comfy):
    comfy.upload(photo(), "example.png")
    comfy.upload(photo(), "template-photo.png")
    with open_frontend(comfy) as page:
        yield page


@pytest.fixture
def page(frontend, request):
    with watched(frontend, request.node.name) as page:
        yield page


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_matches_its_api_form(page, name):
    load(page, read(name))
    assert plain(saved(page)["output"]) == plain(read(f"api/{name}"))


def test_a_saved_copy_of_the_enhancer_is_not_marked_for_replacement(page):
    assert "h3_kiln_successor" in str(read("expand_prompt"))
    load(page, read("expand_prompt"))
    assert "h3_kiln_successor" not in str(saved(page)["workflow"])


def test_a_dropped_png_restores_its_graph_and_gives_the_picture_again(page, comfy):
    load(page, read("miniature_demo"))
    set_widgets(page, [(node_id(page, "H3KilnEncode"), "prompt", "a green {square|x} on a white background, naïve")])
    set_widgets(page, [(node_id(page, "H3KilnSampler"), "seed", 77)])
    graph = saved(page)["output"]
    first = comfy.wait(press_run(page)["prompt_id"])
    load(page, read("edit"))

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
    again = comfy.wait(press_run(page)["prompt_id"])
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


@pytest.mark.parametrize(
    "path", sorted(GRAPHS.parent.glob("0.*/templates/*.json")), ids=lambda path: f"{path.parts[-3]}-{path.stem}"
)
def test_a_released_template_opens_with_its_values(page, path):
    load(page, json.loads(path.read_text()))
    now, then = plain(saved(page)["output"]), plain(json.loads((path.parent / "api" / path.name).read_text()))
    assert now.keys() == then.keys()
    assert all(now[node][0] == kind and inputs.items() <= now[node][1].items() for node, (kind, inputs) in then.items())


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
    load(page, read("edit"))
    load(page, before["workflow"])
    assert saved(page)["output"] == before["output"]
    assert page.evaluate("(id) => app.graph.getNodeById(id).findInputSlot('images.image_17')", encode) == -1


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "web/docs").iterdir()))
def test_a_nodes_help_page_opens_and_fits_the_side_panel(page, name):
    page.evaluate(
        """(kind) => {
          app.graph.clear();
          const node = app.graph.add(LiteGraph.createNode(kind));
          [node.pos, app.canvas.ds.offset, app.canvas.ds.scale] = [[300, 250], [0, 0], 1];
          app.canvas.selectItems([node]);
        }""",
        name,
    )
    text = page.locator(".markdown-content", has_text=f"{name}.")
    page.wait_for_timeout(300)
    if not text.count():
        page.get_by_test_id("info-button").click(timeout=20_000)
    assert text.evaluate(
        "(box) => box.scrollWidth <= box.clientWidth && box.getBoundingClientRect().right <= innerWidth"
    )
