"""The canvas as a newcomer meets it, with real clicks and keys.

Notes are tested in the pinned frontend and a current one, with classic nodes and with Nodes 2.0.
"""

import json
import os
import random
import re
import shlex
import shutil
import subprocess

import builtin_workflow as builtin
import pytest
from browser import READY, click_run, find_chromium, open_frontend, press_run
from canvas_tools import (
    CARDS,
    WAIT,
    add_node,
    boxes,
    card,
    choose_from_menu,
    click_empty_canvas,
    click_title,
    connect,
    contrast,
    drawn,
    holding_the_queue,
    inputs_of,
    load,
    node_id,
    overlaps,
    saved,
    set_widgets,
    watched,
    wires_behind_nodes,
)
from comfy_host import Comfy
from install import ROOT, current_frontend
from playwright.sync_api import expect
from shrunk import changes, photo, read
from template_graphs import TEMPLATES

pytestmark = pytest.mark.skipif(not find_chromium() and not os.environ.get("CI"), reason="needs Chromium")
# pytest runs together the tests that share a place in these lists, so each frontend is opened once.
FRONTENDS = ["current-classic", "current-nodes2", "pinned-classic", "pinned-nodes2"]
everywhere = pytest.mark.parametrize("frontend", FRONTENDS, indirect=True)
in_both_looks = pytest.mark.parametrize("frontend", FRONTENDS[:2], indirect=True)
once = pytest.mark.parametrize("frontend", FRONTENDS[:1], indirect=True)

SUCCESSOR = """
from comfy_extras.nodes_textgen import TextGenerate

class TextGenerateV2(TextGenerate):
    @classmethod
    def define_schema(cls):
        schema = super().define_schema()
        schema.node_id = "TextGenerateV2"
        schema.inputs = [each for each in schema.inputs if each.id not in ("image", "video", "audio")]
        return schema

NODE_CLASS_MAPPINGS = {"TextGenerateV2": TextGenerateV2}
"""
ENCODE, SAMPLER = "5", "6"  # in the demo


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    flags = ["--front-end-root", current_frontend()]
    with Comfy(tmp_path_factory.mktemp("current"), flags, extra_nodes={"successor.py": SUCCESSOR}) as server:
        yield server


@pytest.fixture(scope="module")
def frontend(request, files):
    version, look = request.param.split("-")
    server = request.getfixturevalue("current" if version == "current" else "comfy")
    for name in ("example.png", "template-photo.png"):
        server.upload(photo(), name)
    builtin.install(server, files)
    with open_frontend(server, nodes_2=look == "nodes2") as page:
        page.set_default_timeout(WAIT)
        yield server, page


@pytest.fixture
def server(frontend):
    return frontend[0]


@pytest.fixture
def page(frontend, request):
    with watched(frontend[1], request.node.name) as page:
        yield page


def open_demo(page, prompt="a red circle on a blue background"):
    """Small, and with a seed that no cache has and that stays. Returns the seed."""
    seed = random.SystemRandom().randrange(10**8, 10**9)
    load(page, read("miniature_demo"))
    settings = {"seed": seed, "control_after_generate": "fixed", "width": 64, "height": 64}
    set_widgets(page, [(ENCODE, "prompt", prompt), *((SAMPLER, name, value) for name, value in settings.items())])
    return seed


def open_shrunk(page, server, name):
    load(page, read(name))
    set_widgets(page, changes(read(f"api/{name}"), server))


def succeeds(page):
    return "exception_message" not in press_run(page)


def set_setting(page, name, value):
    page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])


def into_a_subgraph(page, pattern):
    return page.evaluate(
        """(pattern) => {
          const chosen = app.graph.nodes.filter((node) => new RegExp(pattern).test(node.type));
          return String(app.graph.convertToSubgraph(new Set(chosen)).node.id);
        }""",
        pattern,
    )


def open_tab(page, name):
    page.locator(".workflow-label", has_text=name).first.click()
    page.wait_for_function("(name) => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)
    drawn(page)


def tab_name(page):
    return page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")


# Templates


@once
def test_a_search_finds_the_templates_and_the_demo_draws_a_picture(page):
    page.get_by_role("button", name="Templates").first.click()
    search = page.get_by_role("dialog").get_by_placeholder("Search").first
    titles = page.get_by_role("dialog").get_by_role("heading", name="(MiniMax H3)")
    for query, count in (("h3", len(TEMPLATES)), ("retouch", 1), ("minimax", len(TEMPLATES))):
        search.fill(query)
        expect(titles).to_have_count(count)
    titles.filter(has_text="Start here").click()
    page.wait_for_function("app.graph.nodes.some((node) => node.type === 'H3KilnSave')")
    assert succeeds(page)
    page.wait_for_function("app.graph.nodes.some((node) => node.imgs?.[0]?.naturalWidth === 256)")


@in_both_looks
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_opens_whole_tidy_and_readable(page, name):
    load(page, read(name))
    if name != "miniature_demo":
        expect(card(page, "H3KilnEncoderLoader")).to_contain_text("Not on this machine")
        assert card(page, "H3KilnEncoderLoader").evaluate("(box) => box.clientHeight") > 160  # down to the command
    assert overlaps(page) == []
    assert wires_behind_nodes(page) == []
    assert [title for title, x, y, width, height in boxes(page) if x + width > 1440 or y + height > 900] == []
    assert not page.evaluate("app.canvas.low_quality")
    read_me = page.locator(".comfy-markdown p:visible, .widget-markdown p:visible").last
    assert read_me.evaluate("(text) => parseFloat(getComputedStyle(text).fontSize) * app.canvas.ds.scale") >= 10
    text, (_, _, top, _, height) = read_me.bounding_box(), next(box for box in boxes(page) if box[0] == "Read me")
    assert 0 <= top + height - text["y"] - text["height"] < 45


@once
@pytest.mark.parametrize(
    "source", ["workflows/Edit a picture (MiniMax H3)", "tests/frozen/0.2/templates/edit"], ids=["new", "old"]
)
def test_a_node_can_be_copied_and_pasted(page, source):
    load(page, json.loads((ROOT / f"{source}.json").read_text()))
    click_title(page, node_id(page, "H3KilnSampler"))
    page.keyboard.press("Control+c")
    click_empty_canvas(page)
    page.keyboard.press("Control+v")
    page.wait_for_function("app.graph.nodes.filter((node) => node.type === 'H3KilnSampler').length === 2")


@once
def test_the_enhancer_takes_the_newer_node_where_comfyui_has_it(page):
    load(page, read("expand_prompt"))
    graph = saved(page)["output"]
    newer = node_id(page, "TextGenerateV2")
    old = next(node for node in read("api/expand_prompt").values() if node["class_type"] == "TextGenerate")
    assert graph[newer]["inputs"] == old["inputs"]
    assert "TextGenerate" not in [node["class_type"] for node in graph.values()]
    assert inputs_of(page, "H3KilnEncode")["prompt"] == inputs_of(page, "PreviewAny")["source"] == [newer, 0]


@once
def test_one_run_does_a_folder_and_ends_with_what_failed(page, server):
    folder = server.base / "input/five"
    folder.mkdir()
    for number in (1, 2, 10):
        photo().convert("RGB").resize((64, 64 + number)).save(folder / f"shot {number}.jpg")
    photo().convert("RGB").resize((900, 40)).save(folder / "shot 3.png")
    (folder / "shot 4.png").write_bytes(b"not a picture")
    open_shrunk(page, server, "edit_a_whole_folder")
    set_widgets(page, [(node_id(page, "H3KilnLoadFromFolder"), "folder", "five")])
    report = card(page, "H3KilnLoadFromFolder")

    click_run(page)
    expect(report).to_contain_text("Done. Made 3 of 5. 2 failed.", timeout=180_000)
    expect(report).to_contain_text(re.compile("shot 3.png: .*8:1.*shot 4.png: ", re.DOTALL))
    results = sorted(path.name for path in (server.base / "output/edited").iterdir())
    assert results == ["shot 1.png", "shot 10.png", "shot 2.png"]
    page.wait_for_function("app.graph.nodes.some((node) => node.imgs?.[0]?.naturalHeight === 74)")

    photo().convert("RGB").resize((64, 64)).save(folder / "shot 4.png")
    click_run(page)
    expect(report).to_contain_text("Done. Made 1 of 2. 3 had a result already. 1 failed.")


@once
def test_saved_names_keep_their_folder_and_seed_and_a_conditioning_in_both_folders_can_be_told_apart(page, server):
    seed = open_demo(page)
    save = node_id(page, "H3KilnSave")
    for prefix, pattern in (("", "h3-kiln_*.png"), ("shots/", "shots/h3-kiln_*.png"), ("%seed%", f"{seed}_*.png")):
        set_widgets(page, [(save, "filename_prefix", prefix)])
        (path,) = server.wait(press_run(page)["prompt_id"]).paths
        assert path in (server.base / "output").glob(pattern)

    saver = add_node(page, "H3KilnSaveConditioning", [0, 400], conditioning=(ENCODE, 0))
    set_widgets(page, [(saver, "filename_prefix", "twin")])
    assert succeeds(page)
    name = "twin_00001_.h3kiln.safetensors"
    shutil.copy(ROOT / "tests/frozen/conditioning-v1.h3kiln.safetensors", server.base / "input" / name)
    tokens = card(page, ENCODE).text_content()
    loader = add_node(page, "H3KilnLoadConditioning", [0, 600])
    connect(page, loader, saver, "conditioning")
    set_widgets(page, [(loader, "file", name)])
    assert succeeds(page)
    expect(card(page, loader)).to_contain_text("Both input and output have")
    assert f"{name} [output]" in str(server.get("/object_info/H3KilnLoadConditioning"))
    set_widgets(page, [(loader, "file", f"{name} [output]")])
    assert succeeds(page)
    expect(card(page, loader)).to_have_text(tokens)
    (server.base / "input" / name).unlink()


# Missing things


@everywhere
def test_missing_models_get_one_command_and_one_click_takes_the_installed_files_even_in_a_subgraph(page):
    load(page, read("text_to_image"))
    outer = into_a_subgraph(page, "Loader")
    expect(card(page, outer)).to_contain_text("the encoder, the transformer, the VAE")
    text = card(page, outer).text_content()
    assert text.count("run: ") == 1 and "126 GB" in text and builtin.DIT in text

    page.get_by_role("button", name="Use the installed files").click()
    expect(page.locator(CARDS)).to_have_count(0)
    assert inputs_of(page, "H3KilnTransformerLoader")["model"] == builtin.DIT


@once
def test_the_command_for_missing_models_runs(page):
    load(page, read("small_card"))
    note = card(page, "H3KilnEncoderLoader")
    expect(note).to_contain_text("29 GB")
    words = shlex.split(note.text_content().partition("run: ")[2].splitlines()[0])
    chosen = [node["inputs"].get("model") for node in read("api/small_card").values()][:3]
    assert all(name in " ".join(words) for name in chosen)
    assert "--accept-license" in subprocess.check_output([*words, "--help"], text=True)


@in_both_looks
def test_the_miniature_comes_with_its_size_and_prompt_as_one_step_of_undo(page):
    load(page, read("text_to_image"))
    set_widgets(page, [(loader, "model", "miniature") for loader in "123"])
    offer = page.get_by_role("button", name="Use its size and prompt")
    offer.click()
    expect(offer).to_have_count(0)
    click_empty_canvas(page)
    page.keyboard.press("Control+z")
    expect(offer).to_have_count(1)
    assert "potter" in inputs_of(page, "H3KilnEncode")["prompt"]

    load(page, read("text_to_image"))
    page.get_by_role("button", name="Try the miniature").click()
    assert succeeds(page)
    expect(card(page, "H3KilnSampler")).to_contain_text("256x256")
    assert inputs_of(page, "H3KilnEncode")["prompt"] == "a red circle on a blue background"


@once
def test_the_miniature_comes_with_its_size_and_prompt_for_ksampler_too(page):
    load(page, read("ksampler"))
    page.get_by_role("button", name="Try the miniature").click()
    assert inputs_of(page, "EmptyLatentImage") == {"width": 256, "height": 256, "batch_size": 1}
    texts = [node["inputs"]["text"] for node in saved(page)["output"].values() if "text" in node["inputs"]]
    assert texts == ["a red circle on a blue background", ""]


@in_both_looks
def test_an_empty_list_says_where_to_put_a_file_before_and_after_run(page):
    open_demo(page)
    upscaler = add_node(page, "H3KilnUpscalerLoader", [0, 400])
    conditioning = add_node(page, "H3KilnLoadConditioning", [0, 600])
    schedule = add_node(page, "H3KilnSchedule", [1000, 700], upscaler=(upscaler, 0))
    connect(page, schedule, SAMPLER, "schedule")
    connect(page, conditioning, SAMPLER, "conditioning")
    lora = add_node(page, "H3KilnLoRA", [650, 700], transformer=("2", 0))
    connect(page, lora, SAMPLER, "transformer")
    for node in (lora, conditioning):  # as with an empty list, though other tests have left such files here
        page.evaluate("(id) => { app.graph.getNodeById(id).widgets[0].value = undefined; }", node)
    drawn(page)
    for node, place in ((upscaler, "latent_upscale_models"), (conditioning, "input folder"), (lora, "models/loras")):
        expect(card(page, node)).to_contain_text(place)

    with page.expect_response("**/prompt") as reply:
        click_run(page)
    errors = reply.value.json()["node_errors"]
    for node, place in ((upscaler, "latent_upscale_models"), (conditioning, "input folder"), (lora, "loras")):
        (error,) = errors[node]["errors"]
        assert place in error["details"]
    expect(page.get_by_text("Missing connection")).to_have_count(0)


# Notes


@everywhere
def test_a_run_shows_its_stages_and_seed_as_plain_text_and_changes_nothing_in_the_workflow(page):
    seed = open_demo(page, f"a red <lora:{random.SystemRandom().random()}:1> circle")
    set_setting(page, "Comfy.Execution.PreviewMethod", "none")
    page.evaluate(
        f"""() => {{
          window.seen = {{previews: 0, stages: []}};
          app.api.addEventListener("b_preview_with_metadata", () => seen.previews++);
          app.api.addEventListener("h3-kiln.progress", () => {{
            app.canvas.draw(true);
            seen.stages.push(document.querySelector("{CARDS}[data-node='{SAMPLER}']")?.textContent);
          }}, {{signal: (window.watching = new AbortController()).signal}});
          // A neighbour that the Sampler's note would cover.
          const [x, y, , height] = app.graph.getNodeById({SAMPLER}).boundingRect;
          app.graph.getNodeById(3).pos = [x, y + height + 70];
        }}"""
    )
    click_empty_canvas(page)
    before = saved(page)["workflow"]["nodes"]
    assert succeeds(page)
    page.evaluate("watching.abort()")
    expect(card(page, SAMPLER)).to_contain_text(f"Seed {seed}")
    expect(card(page, ENCODE)).to_contain_text("<lora:")
    assert "Sampling..." in str(page.evaluate("seen.stages"))
    assert page.evaluate("seen.previews") == 0
    assert overlaps(page) == []
    card(page, SAMPLER).hover()
    assert card(page, SAMPLER).evaluate("(box) => box.scrollHeight <= box.clientHeight")
    assert saved(page)["workflow"]["nodes"] == before

    click_empty_canvas(page)
    page.keyboard.press("Control+z")  # the neighbour's move, and not the notes
    page.wait_for_function(f"app.graph.getNodeById(3)?.pos[0] < app.graph.getNodeById({SAMPLER})?.pos[0]")
    expect(card(page, SAMPLER)).to_contain_text(f"Seed {seed}")


@everywhere
def test_a_preview_goes_when_the_run_ends(page):
    open_demo(page)
    set_setting(page, "Comfy.Execution.PreviewMethod", "auto")
    page.evaluate("window.previewed = 0; app.api.addEventListener('b_preview_with_metadata', () => previewed++)")
    before = boxes(page)
    assert succeeds(page)
    set_setting(page, "Comfy.Execution.PreviewMethod", "none")
    assert page.evaluate("previewed")
    page.wait_for_timeout(1500)
    drawn(page)
    page.wait_for_function(f"!app.nodePreviewImages[{SAMPLER}] && !app.graph.getNodeById({SAMPLER}).imgs")
    expect(page.locator(f"[data-node-id='{SAMPLER}'] img")).to_have_count(0)
    drawn(page)
    assert boxes(page)[int(SAMPLER) - 1] == before[int(SAMPLER) - 1]


@everywhere
def test_an_error_is_readable_in_both_themes_marks_the_node_at_fault_and_gives_way_to_the_next(page):
    open_demo(page, "make <Picture 2> red")
    message = press_run(page)["exception_message"].strip()
    expect(card(page, ENCODE)).to_have_text(message)
    for theme in ("light", "dark"):
        before = card(page, ENCODE).evaluate("(box) => getComputedStyle(box).backgroundColor")
        set_setting(page, "Comfy.ColorPalette", theme)
        expect(card(page, ENCODE)).not_to_have_css("background-color", before)
        assert contrast(card(page, ENCODE)) >= 4.5

    schedule = add_node(page, "H3KilnSchedule", [0, 400])
    connect(page, schedule, SAMPLER, "schedule")
    set_widgets(page, [(ENCODE, "prompt", "a white square on black"), (schedule, "tile_size", 256)])
    assert press_run(page)["node_id"] == schedule  # only the Sampler knows that there is no start to tile
    errors = page.locator(f"{CARDS}[data-level=error]")
    expect(errors).to_have_attribute("data-node", schedule)

    set_widgets(page, [(schedule, "tile_size", 0), (SAMPLER, "width", 4096)])
    outer = into_a_subgraph(page, "Sampler|Encode$")
    assert not succeeds(page)
    expect(errors).to_have_attribute("data-node", outer)
    expect(errors).to_contain_text(re.compile("H3 Kiln Sampler: .*8:1"))


@everywhere
def test_notes_stay_with_their_workflow_through_a_reload_during_a_run_and_save_as(page, server):
    first_seed = open_demo(page)
    first = tab_name(page)
    with holding_the_queue(server):
        with page.expect_response("**/prompt") as reply:
            click_run(page)
        first_job = reply.value.json()["prompt_id"]
        second_seed = open_demo(page)
        second = tab_name(page)
        later = holding_the_queue(server)
        later.__enter__()
        with page.expect_response("**/prompt"):
            click_run(page)
        open_tab(page, first)
        page.wait_for_timeout(1500)  # for the frontend to store its tabs
        page.goto(f"{server.url}/system_stats")
    try:
        server.history(first_job)  # it ends with no page to hear of it
        page.goto(server.url)
        page.wait_for_function(READY, timeout=180_000)
        expect(card(page, SAMPLER)).to_contain_text(f"Seed {first_seed}")
    finally:
        later.__exit__(None, None, None)
    open_tab(page, second)
    expect(card(page, SAMPLER)).to_contain_text(f"Seed {second_seed}")

    for name in (f"named {second_seed}", f"copy {second_seed}"):  # the first renames the tab, the second copies it
        choose_from_menu(page, "File", "Save As")
        page.get_by_role("dialog").get_by_role("textbox").fill(name)
        page.keyboard.press("Enter")
        page.wait_for_function("(name) => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)
        drawn(page)
        expect(card(page, SAMPLER)).to_contain_text(f"Seed {second_seed}")
    open_tab(page, first)
    expect(card(page, SAMPLER)).to_contain_text(f"Seed {first_seed}")


@everywhere
def test_the_renumbering_warning_counts_pictures_and_goes_with_an_undo(page):
    open_demo(page, "a red circle like <Picture 4>")
    batch = add_node(page, "EmptyImage", [0, 330])
    single = add_node(page, "LoadImage", [0, 560])
    set_widgets(page, [(batch, "width", 32), (batch, "height", 32), (batch, "batch_size", 3)])
    references = []
    for number, source in enumerate((batch, single), 1):
        reference = add_node(page, "H3KilnReference", [400 + 330 * number, 700], image=(source, 0))
        connect(page, reference, ENCODE, f"images.image_{number}")
        set_widgets(page, [(reference, "short_edge", 32)])
        references.append(reference)
        drawn(page)
    set_widgets(page, [(single, "image", "example.png")])

    def remove_the_batch_and_undo(warning):
        click_title(page, batch)
        page.keyboard.down("Shift")
        click_title(page, references[0])
        page.keyboard.up("Shift")
        # The frontend moves the links up a frame later. On a busy machine it would make that a step of undo of its own.
        page.evaluate("app.canvas.emitBeforeChange()")
        page.keyboard.press("Delete")
        expect(card(page, ENCODE)).to_contain_text(warning)
        page.wait_for_function(f"app.graph.getNodeById({ENCODE}).findInputSlot('images.image_3') < 0")
        page.wait_for_timeout(500)  # for Nodes 2.0 to measure the node again
        page.evaluate("app.canvas.emitAfterChange()")
        page.keyboard.press("Control+z")
        page.wait_for_function(f"!!app.graph.getNodeById({batch})")
        drawn(page)
        expect(page.get_by_text("Check the prompt")).to_have_count(0)

    remove_the_batch_and_undo("moved past a batch")  # whose size nobody knows yet
    assert succeeds(page)
    drawn(page)
    remove_the_batch_and_undo("<Picture 4> is now <Picture 1>")


@in_both_looks
def test_comfyuis_own_nodes_and_status_show_their_text(page):
    open_demo(page)
    set_widgets(page, [(SAMPLER, "width", 544), (SAMPLER, "height", 96)])
    tiled = add_node(page, "VAEDecodeTiled", [0, 330], samples=(SAMPLER, 1), vae=("3", 0))
    status = add_node(page, "H3KilnStatus", [650, 700])
    connect(page, tiled, status, 0)
    assert succeeds(page)
    expect(card(page, tiled)).to_contain_text("tile size is unused")
    expect(card(page, status)).to_contain_text("sampling:")


# Bypassing and finding


@once
def test_bypassed_nodes_pass_their_picture_on(page):
    load(page, read("picture_to_picture"))
    click_title(page, node_id(page, "H3KilnSampler"))
    page.keyboard.press("Control+b")
    assert inputs_of(page, "H3KilnSave")["images"] == [node_id(page, "LoadImage"), 0]

    load(page, read("several_references"))
    click_title(page, node_id(page, "H3KilnReference"))
    page.keyboard.press("Control+b")
    source, _ = inputs_of(page, "H3KilnEncode")["images.image_3"]
    assert saved(page)["output"][source]["_meta"]["title"] == "Picture 3"


@once
@pytest.mark.parametrize(("query", "kind"), [("minimax h3 image sampler", "Sampler"), ("h3 prompt", "Encode")])
def test_a_search_finds_the_node(page, query, kind):
    load(page, {"nodes": [], "links": [], "version": 0.4})
    # Not a double click, which a busy machine turns into two clicks.
    page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
    page.locator("[role=dialog] input").first.fill(query)
    expect(page.get_by_role("dialog").get_by_role("option").filter(has_text=f"H3 Kiln {kind}").first).to_be_visible()
