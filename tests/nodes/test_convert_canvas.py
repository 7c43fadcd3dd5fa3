"""Convert from the menu, and Run: workflows shaped like ComfyUI's own templates, with the enhancer on."""

import itertools
import os

import builtin_workflow as builtin
import pytest
from browser import find_chromium, open_frontend, press_run
from canvas_tools import dismiss_toasts, saved, watched
from comfy_host import Comfy
from install import current_frontend
from running import PROMPT, node

from h3_kiln.api.convert import convert
from h3_kiln.loaders.find import ModelFolders

pytestmark = pytest.mark.skipif(not find_chromium() and not os.environ.get("CI"), reason="needs Chromium")
TAB = "app.extensionManager.workflow.activeWorkflow.filename"
# Gives the toasts that it shows. They are noted, since one may have gone by the time that a busy machine looks.
CONVERT = """async () => {
  const {toast, command} = app.extensionManager, add = toast.add, shown = [];
  toast.add = (message) => (shown.push(message), add(message));
  await command.execute("h3-kiln.convert");
  toast.add = add;
  return shown;
}"""
BOXES = """[app.graph, ...app.graph.subgraphs.values()].map((graph) =>
  graph.nodes.map((node) => [node.pos[0], node.pos[1] - 30, node.pos[0] + node.size[0], node.pos[1] + node.size[1]]))"""


@pytest.fixture(scope="module", params=["pinned", "current"])
def server(request, files, tmp_path_factory):
    flags = ["--front-end-root", current_frontend()] if request.param == "current" else []
    with Comfy(tmp_path_factory.mktemp("convert"), flags, extra_nodes={"stand_ins.py": builtin.STAND_INS}) as started:
        builtin.install(started, files)
        (started.base / "models/text_encoders" / builtin.ENHANCER).touch()
        yield started


@pytest.fixture(scope="module")
def frontend(server):
    with open_frontend(server) as page:
        yield page


@pytest.fixture
def page(frontend, request):
    with watched(frontend, request.node.name) as page:
        yield page


def from_the_menu(page, workflow, name, verdict):
    page.evaluate("([workflow, name]) => app.loadGraphData(workflow, true, true, name)", [workflow, name])
    (toast,) = [toast for toast in page.evaluate(CONVERT) if "onverted" in toast["summary"]]
    text = f"{toast['summary']}\n{toast['detail']}"
    assert verdict in text
    return text


def picture_of(page, server):
    dismiss_toasts(page)
    ended = press_run(page)
    assert "exception_message" not in ended, ended["exception_message"]
    (picture,) = server.wait(ended["prompt_id"]).images
    return picture


def expected(server, **options):
    """Without an enhancer, a subgraph or a canvas."""
    (picture,) = server.run(convert(builtin.api(**options), ModelFolders()).workflow).images
    return picture


def test_text_to_image_in_a_subgraph_opens_in_a_named_tab_and_runs(page, server):
    from_the_menu(page, builtin.text_to_image(seed=1), "fox", "ready to run")
    assert page.evaluate(TAB) == "fox (H3 Kiln)"
    assert "Convert to H3 Kiln" in page.evaluate("app.canvas.getCanvasMenuOptions().map((item) => item?.content)")
    for boxes in page.evaluate(BOXES):
        for one, other in itertools.combinations(boxes, 2):
            assert one[2] <= other[0] or other[2] <= one[0] or one[3] <= other[1] or other[3] <= one[1]
    picture = picture_of(page, server).tobytes()
    assert picture == expected(server, edit=False).tobytes()
    assert picture != expected(server, edit=False, prompt="a red circle").tobytes()  # so the enhancer ran


def test_an_edit_keeps_the_meaning_of_a_bypassed_picture_and_a_batch(page, server):
    pictures = {"images.image_0": ["20", 0], "images.image_1": ["21", 0]}
    graph = builtin.api(edit=False, enhancer=True, **pictures)
    graph |= {"20": graph["5"], "21": node("RepeatImageBatch", image=["5", 0], amount=2)}
    workflow = builtin.canvas(graph, seed=2)
    builtin.by_id(workflow, 20)["mode"] = 4
    from_the_menu(page, workflow, "edit", "ready to run")
    assert picture_of(page, server).tobytes() == expected(server, edit=True).tobytes()


def test_wildcards_and_comments_are_still_read(page):
    prompt = "a red {circle|circle} on a blue background// for the cover"
    from_the_menu(page, builtin.canvas(builtin.api(edit=False, prompt=prompt)), "wild", "ready to run")
    assert page.evaluate(TAB) == "wild (H3 Kiln)"
    assert saved(page)["output"]["6"]["inputs"]["prompt"] == PROMPT


def test_a_node_that_this_comfyui_lacks_is_named_and_another_models_workflow_is_refused(page):
    workflow = builtin.canvas(builtin.api(edit=False))
    builtin.by_id(workflow, 7)["type"] = "FromAnotherPack"
    assert "FromAnotherPack 7 is not in this ComfyUI" in from_the_menu(page, workflow, "lacking", "will not run yet")
    page.get_by_text("it will not run yet").last.wait_for(state="attached")
    assert page.evaluate("app.graph.getNodeById(7).title").startswith("WILL NOT RUN")

    builtin.by_id(workflow, 1)["widgets_values"][0] = "minimax_h3_fl2va_pruned.safetensors"
    from_the_menu(page, workflow, "video", "is for the MiniMax-H3 video model")
    assert page.evaluate(TAB) == "video"
