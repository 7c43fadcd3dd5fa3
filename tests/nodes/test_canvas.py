"""The canvas as a newcomer meets it, in the pinned frontend and a current one, with classic nodes and Nodes 2.0."""

import contextlib
import os
import shlex
import subprocess

import builtin_workflow as builtin
import pytest
from browser import QUEUE, find_chromium, open_frontend
from canvas_tools import NOTE, NOTES, load, node_id, note, saved, set_widgets, watched
from comfy_host import Comfy
from install import current_frontend
from shrunk import photo, read

from h3_kiln.api.convert import convert

pytestmark = pytest.mark.skipif(not find_chromium() and not os.environ.get("CI"), reason="needs Chromium")
OPEN_TAB = "(name) => app.loadGraphData(tabs[name].activeState, true, true, tabs[name])"


@pytest.fixture(scope="module", params=["pinned", "current"])
def server(request, comfy, files, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        if request.param == "current":
            comfy = stack.enter_context(
                Comfy(tmp_path_factory.mktemp("current"), ["--front-end-root", current_frontend()])
            )
        comfy.upload(photo(), "example.png")
        builtin.install(comfy, files)
        yield comfy


@pytest.fixture(scope="module", params=["classic", "nodes 2"])
def frontend(request, server):
    server.upload(photo(), "template-photo.png")
    with open_frontend(server, nodes_2=request.param == "nodes 2") as page:
        page.set_default_timeout(40_000)
        yield page


@pytest.fixture
def page(frontend, request):
    with watched(frontend, request.node.name) as page:
        yield page


def test_a_missing_model_is_explained_before_run_and_one_click_takes_the_installed_files(page, server):
    load(page, read("text_to_image"))
    page.wait_for_function(f"{NOTES}.filter((text) => text.includes('not on this machine')).length === 3")
    text = note(page, "H3KilnTransformerLoader")
    assert "126 GB" in text and builtin.DIT in text
    words = shlex.split(text.partition("run: ")[2].splitlines()[0])
    assert "--accept-license" in subprocess.check_output([*words, "--help"], text=True)

    offered = [
        note(page, f"H3Kiln{kind}Loader").partition("Installed: ")[2].split(", ")[0]
        for kind in ("Encoder", "Transformer", "VAE")
    ]
    page.locator(".h3-kiln-notes button:visible").first.click()
    page.get_by_text(f"is now {offered[1]}").first.wait_for(state="attached")
    assert [each["inputs"]["model"] for each in saved(page)["output"].values() if "model" in each["inputs"]] == offered
    page.wait_for_function(f"!{NOTES}.join('')")


def test_a_late_answer_leaves_no_note_over_the_next_workflow(page):
    page.evaluate(
        """() => {
          const fetchApi = app.api.fetchApi, gate = new Promise((open) => (window.answer = open));
          window.answers = [];
          app.api.fetchApi = function (route, ...rest) {
            const reply = fetchApi.call(this, route, ...rest);
            if (!route.includes("/missing")) return reply;
            if (answers.push(reply) === 3) app.api.fetchApi = fetchApi;
            return gate.then(() => reply);
          };
        }"""
    )
    load(page, read("text_to_image"))
    page.wait_for_function("answers.length === 3")
    page.evaluate(
        "async (next) => { await Promise.all(answers); await app.loadGraphData(next); answer(); }",
        read("miniature_demo"),
    )
    assert "exception_message" not in page.evaluate(QUEUE)
    page.get_by_text("Canvas 256x256").first.wait_for()
    assert page.get_by_text("not on this machine").count() == 0


def test_notes_are_plain_text_fit_their_box_stay_with_their_workflow_and_are_never_saved(page, server):
    page.evaluate("window.tabs = {}")
    for name in ("other", "running"):
        load(page, read("miniature_demo"))
        page.evaluate("(name) => { tabs[name] = app.extensionManager.workflow.activeWorkflow; }", name)
    prompt = f"a red <lora:{page.evaluate('Date.now()')}:1> circle"
    set_widgets(
        page,
        [
            (node_id(page, "H3KilnEncode"), "prompt", prompt),
            (node_id(page, "H3KilnSampler"), "control_after_generate", "fixed"),
        ],
    )
    page.evaluate("tabs.running.changeTracker.checkState()")
    before = saved(page)
    page.evaluate(
        f"""() => new Promise((go) => {{
          app.api.addEventListener("execution_start", () => go(), {{once: true}});
          window.ended = ({QUEUE})();
        }})"""
    )
    page.evaluate(OPEN_TAB, "other")
    assert "exception_message" not in page.evaluate("ended") and not "".join(page.evaluate(NOTES))

    page.evaluate(OPEN_TAB, "running")
    assert "Canvas 256x256" in note(page, "H3KilnSampler") and prompt.split()[2] in note(page, "H3KilnEncode")
    set_widgets(page, [(node_id(page, "H3KilnSampler"), "seed", 5)])
    page.evaluate("async () => { tabs.running.changeTracker.checkState(); await tabs.running.changeTracker.undo(); }")
    assert "Canvas 256x256" in note(page, "H3KilnSampler")
    after = saved(page)
    values = [[node.get("widgets_values") for node in each["workflow"]["nodes"]] for each in (before, after)]
    assert after["output"] == before["output"] and values[0] == values[1]
    boxes = "[...document.querySelectorAll('.h3-kiln-notes')].filter((box) => box.textContent && box.clientHeight)"
    page.wait_for_function(f"{boxes}.length === 2 && {boxes}.every((box) => box.scrollHeight <= box.clientHeight + 1)")


def test_a_note_reaches_a_node_inside_a_subgraph(page):
    load(page, read("miniature_demo"))
    page.evaluate(
        "app.graph.convertToSubgraph(new Set(app.graph.nodes.filter((n) => /Sampler|Encode$/.test(n.type)))) && 0"
    )
    assert "exception_message" not in page.evaluate(QUEUE)
    assert "Canvas 256x256" in "".join(
        page.evaluate(f"app.graph.nodes.find((node) => node.subgraph).subgraph.nodes.map({NOTE})")
    )


def test_the_sampler_is_the_red_node_and_cores_nodes_and_status_show_their_text(page, server):
    load(page, read("miniature_demo"))
    sampler = node_id(page, "H3KilnSampler")
    set_widgets(page, [(sampler, "width", 4096), (node_id(page, "H3KilnEncode"), "prompt", "never encoded")])
    assert page.evaluate(QUEUE)["node_type"] == "H3KilnSampler" and "8:1" in note(page, "H3KilnSampler")
    assert not note(page, "H3KilnEncode")

    load(page, read("miniature_demo"))
    set_widgets(page, [(sampler, "width", 544)])
    page.evaluate(
        """(id) => {
          const sampler = app.graph.getNodeById(id), vae = app.graph.nodes.find((n) => n.type === "H3KilnVAELoader");
          const add = (kind) => app.graph.add(LiteGraph.createNode(kind));
          const [tiled, status] = ["VAEDecodeTiled", "H3KilnStatus"].map(add);
          sampler.connect(1, tiled, 0), vae.connect(0, tiled, 1), tiled.connect(0, status, 0);
          [tiled.pos, status.pos] = [[1380, 250], [1000, 720]];
        }""",
        sampler,
    )
    assert "exception_message" not in page.evaluate(QUEUE)
    assert "tile size is unused" in note(page, "VAEDecodeTiled") and "draws at 256x256" in note(page, "H3KilnSampler")
    assert "sampling:" in note(page, "H3KilnStatus") and page.evaluate("app.graph.nodes.at(-1).size[0]") >= 520


def test_bypassed_nodes_pass_their_picture_on_and_a_renumbered_one_gets_a_warning(page, server):
    bypass = "(kind) => { app.graph.nodes.find((node) => node.type === kind).mode = 4; }"
    load(page, read("picture_to_picture"))
    page.evaluate(bypass, "H3KilnSampler")
    assert saved(page)["output"][node_id(page, "H3KilnSave")]["inputs"]["images"] == [node_id(page, "LoadImage"), 0]

    load(page, read("several_references"))
    page.evaluate(bypass, "H3KilnReference")
    graph, encode = saved(page)["output"], node_id(page, "H3KilnEncode")
    assert graph[graph[encode]["inputs"]["images.image_3"][0]]["_meta"]["title"] == "Picture 3"
    page.evaluate(
        "(id) => { const node = app.graph.getNodeById(id); "
        "node.disconnectInput(node.findInputSlot('images.image_1')); }",
        encode,
    )
    page.wait_for_function(f"{NOTES}.some((text) => text.includes('<Picture 2> is now <Picture 1>'))")


def test_a_search_for_minimax_finds_the_nodes(page):
    page.evaluate("app.graph.clear()")
    # Not a double click, which a busy machine turns into two clicks.
    page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
    page.locator("[role=dialog] input").first.fill("minimax h3 image sampler")
    page.locator("[role=dialog]").get_by_text("Kiln").first.wait_for()


def test_the_menu_converts_a_built_in_workflow(page, server):
    load(page, builtin.canvas(builtin.api(edit=False)))
    page.keyboard.press("Escape")
    page.evaluate("app.extensionManager.command.execute('h3-kiln.convert')")
    page.wait_for_function("app.graph.nodes.some((node) => node.type === 'H3KilnToModel')")
    assert "Convert to H3 Kiln" in page.evaluate(
        "JSON.stringify(app.canvas.getCanvasMenuOptions().map((item) => item?.content))"
    )
    (found,) = server.wait(page.evaluate(QUEUE)["prompt_id"]).images
    assert found.tobytes() == server.run(convert(builtin.api(edit=False))[0]).images[0].tobytes()
