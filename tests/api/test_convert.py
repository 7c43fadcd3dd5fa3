"""Bringing a built-in workflow along. tests/nodes/test_convert_canvas.py does it from the menu, and runs the result."""

import copy
import functools
import itertools
import json
import random
import sys

import builtin_workflow as builtin
import numpy as np
import pytest
import torch
from api_tools import command, noise
from builtin_workflow import CONDITIONING, SAMPLING, by_id
from comfy_files import save
from PIL.PngImagePlugin import PngInfo
from running import PROMPT, node
from safetensors.torch import load_file

from h3_kiln import Kiln
from h3_kiln.api.convert import convert
from h3_kiln.errors import KilnError
from h3_kiln.loaders.find import ModelFolders

NOWHERE = ModelFolders()
TWIN = "H3KilnImageConditioning"
REPLACED = {"1": "H3KilnTransformerLoader", "2": "H3KilnEncoderLoader", "3": "H3KilnVAELoader", "6": TWIN}


def kinds(workflow):
    if "nodes" not in workflow:
        return {key: each["class_type"] for key, each in workflow.items()}
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", ())]
    return {str(each["id"]): each["type"] for graph in graphs for each in graph["nodes"]}


def replaced(workflow, folders=NOWHERE):
    """The new type of each node that has one."""
    untouched = copy.deepcopy(workflow)
    after = kinds(convert(workflow, folders).workflow)
    assert workflow == untouched
    return {key: after[key] for key, kind in kinds(workflow).items() if after[key] != kind}


@pytest.fixture(params=["api", "canvas"])
def form(request):
    return builtin.canvas if request.param == "canvas" else dict


def another_model(first, unet, clip, vae, **sampler):
    """A chain of nodes from the id `first` on, up to its picture at `first + 5`. `clip` is a link or a file."""
    ids = [str(first + offset) for offset in range(6)]
    links = {"model": [ids[0], 0], "positive": [ids[3], 0], "negative": [ids[3], 0]}
    nodes = [
        node("UNETLoader", unet_name=unet, weight_dtype="default"),
        node("CLIPLoader", clip_name=str(clip), type="minimax", device="default"),
        node("VAELoader", vae_name=vae),
        node("CLIPTextEncode", clip=clip if isinstance(clip, list) else [ids[1], 0], text="another"),
        node("KSampler", **links, **SAMPLING, **sampler),
        node("VAEDecode", samples=[ids[4], 0], vae=[ids[2], 0]),
    ]
    return dict(zip(ids, nodes, strict=True))


def test_a_pngs_graph_runs_on_the_packs_loaders_with_its_values(served, files, tmp_path, capsys, monkeypatch):
    dit, encoder, vae = builtin.install(served, files)
    monkeypatch.setenv("COMFYUI_PATH", str(served.base))
    info = PngInfo()
    info.add_text("prompt", json.dumps(builtin.api(edit=False)))
    noise().save(tmp_path / "made.png", pnginfo=info)
    assert command("convert", tmp_path / "made.png") == 0
    assert capsys.readouterr().out.startswith("Converted, and ready to run.")
    (found,) = served.run(json.loads((tmp_path / "made.h3-kiln.json").read_text())).images
    with Kiln(dit, encoder=encoder, vae=vae, loras={builtin.LORA: 0.5}, device="cpu") as kiln:
        same, other = kiln.generate(PROMPT, seed=11, batch_size=2, width=96, height=64, min_canvas=32)
    distances = [np.abs(np.array(found, int) - np.array(picture)).mean() for picture in (same, other)]
    assert distances[0] < 1 < distances[1]
    assert command("convert", tmp_path / "made.png") == 1


@pytest.mark.parametrize(
    ("model", "picture", "sides", "expected"),
    [
        ("plain", None, (0, 0), (2048, 2048)),
        ("plain", None, (1000, 0), (992, 2048)),
        ("plain", (640, 480), (0, 0), (1376, 1024)),
        ("sharded", (400, 260), (0, 720), (192, 720)),  # its references' short edge is at most 128
    ],
)
def test_the_latent_has_the_size_that_the_built_in_node_gives(served, model, picture, sides, expected):
    graph = {
        "encoder": node("H3KilnEncoderLoader", model=model, precision="bf16"),
        "clip": node("H3KilnToClip", encoder=["encoder", 0]),
        "twin": node(TWIN, clip=["clip", 0], prompt="", width=sides[0], height=sides[1]),
        "save": node("SaveLatent", samples=["twin", 1], filename_prefix="size"),
    }
    if picture:
        graph["batch"] = node("EmptyImage", width=picture[0], height=picture[1], batch_size=2, color=0)
        graph["twin"]["inputs"]["images.image_2"] = ["batch", 0]
    result = served.run(graph)
    assert result.error is None
    assert ("only the first counts" in result.text) == bool(picture)
    assert "Picture 2" not in result.text
    (saved,) = result.outputs["save"]["latents"]
    latent = load_file(served.base / "output" / saved["filename"])["latent_tensor"]
    assert latent.shape == (1, 24, 1, expected[1] // 16, expected[0] // 16)


@pytest.mark.parametrize("seed", range(3))
def test_only_what_feeds_the_model_is_replaced_in_any_order(seed):
    graph = builtin.api(enhancer=True)
    shuffled = dict(random.Random(seed).sample(list(graph.items()), len(graph)))
    for workflow in (shuffled, builtin.canvas(graph, seed), builtin.text_to_image(seed)):
        assert replaced(workflow) == REPLACED


def test_the_nodes_between_a_loader_and_its_use_stay_in_the_path():
    graph = convert(builtin.api(), NOWHERE).workflow
    for name, adapter, socket, loader in [("model", "ToModel", "transformer", "1"), ("clip", "ToClip", "encoder", "2")]:
        between = graph[graph["4"]["inputs"][name][0]]
        assert (between["class_type"], between["inputs"][socket]) == (f"H3Kiln{adapter}", [loader, 0])
    assert graph["6"]["inputs"] == builtin.api()["6"]["inputs"]


def test_another_model_before_or_after_keeps_its_loaders(form):
    graph = builtin.api(**{"images.image_1": ["25", 0]})
    graph |= another_model(20, "flux.safetensors", "t5.safetensors", "ae.safetensors")
    graph |= another_model(30, "refiner.safetensors", "t5.safetensors", "own.safetensors", latent_image=["8", 0])
    graph["3"]["inputs"]["vae_name"] = "renamed.safetensors"
    graph["1"]["inputs"]["unet_name"] = "renamed.safetensors"
    assert replaced(form(graph)) == REPLACED


def test_an_encoder_that_the_video_model_shares_stays_and_is_reported(form):
    graph = builtin.api() | another_model(20, "minimax_h3_fl2va.safetensors", ["2", 0], "h3_video_vae.safetensors")
    assert replaced(form(graph)) == {key: REPLACED[key] for key in "13"}
    notes = convert(form(graph), NOWHERE).notes
    assert [line.partition(",")[0] for line in notes[2:]] == ["CLIPLoader 2 stays", f"{CONDITIONING} 6 stays"]


def test_links_are_followed_through_switches_and_reroutes_to_gguf_loaders(form):
    graph = builtin.api() | {
        "1": node("UnetLoaderGGUF", unet_name="minimax_h3_image_pruned-Q4_K.gguf"),
        "2": node("CLIPLoaderGGUF", clip_name="qwen3vl_32b-Q4_K_M.gguf", type="minimax"),
        "20": node("UNETLoader", unet_name="flux.safetensors", weight_dtype="default"),
        "21": node("ComfySwitchNode", on_false=["20", 0], on_true=["1", 0], switch=True),
        "22": node("Reroute", **{"": ["2", 0]}),
        "23": node("UNETLoader", unet_name=builtin.DIT, weight_dtype="default"),  # it feeds nothing
    }
    graph["4"]["inputs"] |= {"model": ["21", 0], "clip": ["22", 0]}
    assert replaced(form(graph)) == REPLACED


def test_links_that_other_packs_make_on_the_canvas_are_followed():
    graph = builtin.api() | {"20": node("SetNode", value=["1", 0], Constant="m"), "21": node("GetNode", Constant="m")}
    graph["4"]["inputs"]["model"] = ["21", 0]
    del graph["4"]["inputs"]["clip"]
    broadcast = {"upstream": "2", "upstream_slot": 0, "downstream": 4, "downstream_slot": 1, "type": "CLIP"}
    assert replaced(builtin.canvas(graph) | {"extra": {"ue_links": [broadcast]}}) == REPLACED


@pytest.mark.parametrize(
    ("file", "conditioning", "words"),
    [
        ("minimax_h3_fl2va_pruned.safetensors", "MiniMaxH3ImageToVideo", "for the MiniMax-H3 video model"),
        ("minimax_h3_fl2va_pruned.safetensors", CONDITIONING, "for the MiniMax-H3 video model"),
        ("minimax_h3_image_finetune.safetensors", "MiniMaxH3ImageToVideo", "for the MiniMax-H3 video model"),
        ("minimax_music3_dit.safetensors", "MiniMaxMusic3TextEncode", "for MiniMax Music 3"),
        ("p_h3_image_bf16.safetensors", "CLIPTextEncode", "for P-H3-Image"),
        ("renamed.safetensors", "PH3ImageConditioning", "for P-H3-Image"),
        ("flux.safetensors", "CLIPTextEncode", "No sampler in this workflow gets MiniMax-H3-Image"),
    ],
)
def test_another_models_workflow_is_refused(file, conditioning, words):
    graph = builtin.api()
    graph["1"]["inputs"]["unet_name"] = file
    graph["6"]["class_type"] = conditioning
    with pytest.raises(KilnError, match=words):
        convert(graph, NOWHERE)


def test_a_file_that_is_here_is_judged_by_its_header_and_runs_in_the_same_precision(files, tmp_path):
    folders = ModelFolders({name: [tmp_path] for name in ("diffusion_models", "text_encoders", "vae")})
    (tmp_path / "minimax_h3_tokenizer").symlink_to(files.folder / "tokenizer")
    (tmp_path / "vae.safetensors").symlink_to(files.vae)
    graph = builtin.api()
    graph["6"]["class_type"] = "CLIPTextEncode"
    graph["3"]["inputs"]["vae_name"] = "vae.safetensors"
    for kind, expected in (("bf16", ["fp8", "bf16"]), ("int8", ["auto", "auto"])):
        (tmp_path / f"a-{kind}.safetensors").symlink_to(files.dit_as(kind)[0])
        (tmp_path / f"b-{kind}.safetensors").symlink_to(files.encoder_as(kind)[0])
        graph["1"]["inputs"] = {"unet_name": f"a-{kind}.safetensors", "weight_dtype": "fp8_e4m3fn"}
        graph["2"]["inputs"]["clip_name"] = f"b-{kind}.safetensors"
        conversion = convert(graph, folders)
        assert conversion.runs, conversion.notes
        assert [conversion.workflow[key]["inputs"]["precision"] for key in "12"] == expected

    graph["3"]["inputs"]["vae_name"] = builtin.VAE
    assert f"{builtin.VAE} is not in the model folders" in convert(graph, folders).notes[1]
    save(tmp_path / "h3_image.safetensors", files.dit | {"audio_patch_proj.weight": torch.zeros(1, 1)})
    graph["1"]["inputs"]["unet_name"] = "h3_image.safetensors"
    with pytest.raises(KilnError, match="nothing to convert"):
        convert(graph, folders)


def test_it_says_first_that_it_will_not_run_and_marks_the_nodes_at_fault(form):
    graph = builtin.api(enhancer=True, clip=["20", 0]) | {"20": node("CLIPSetLastLayer", clip=["4", 1])}
    conversion = convert(form(graph), NOWHERE, missing=["TextGenerateV2", CONDITIONING])
    assert not conversion.runs
    assert "will not run" in conversion.notes[0]
    assert [line.split()[:2] for line in conversion.notes[1:3]] == [
        ["CLIPSetLastLayer", "20"],
        ["TextGenerateV2", "13"],
    ]
    assert json.dumps(conversion.workflow).count("WILL NOT RUN") == 2


@pytest.mark.parametrize(
    ("dtype", "used", "runs"), [("fp16", True, False), ("bf16", True, True), ("fp16", False, True)]
)
def test_only_a_node_that_would_act_is_an_obstacle(dtype, used, runs):
    graph = builtin.api() | {"20": node("ModelComputeDtype", model=["4", 0], dtype=dtype)}
    if used:
        next(each for each in graph.values() if each["class_type"] == "KSampler")["inputs"]["model"] = ["20", 0]
    assert convert(graph, NOWHERE).runs == runs


def test_an_encoder_that_leaves_the_cpu_is_named():
    graph = builtin.api()
    graph["2"]["inputs"]["device"] = "cpu"
    assert "CLIPLoader 2 was set to the CPU" in convert(graph, NOWHERE).notes[-1]


def test_a_bypassed_node_is_no_obstacle_and_a_bypassed_loader_stays_so():
    workflow = builtin.canvas(builtin.api(clip=["20", 0]) | {"20": node("CLIPSetLastLayer", clip=["4", 1])})
    by_id(workflow, 20)["mode"] = by_id(workflow, 1)["mode"] = 4
    conversion = convert(workflow, NOWHERE)
    assert conversion.runs
    bypassed = {each["type"] for each in conversion.workflow["nodes"] if each["mode"] == 4}
    assert bypassed == {"CLIPSetLastLayer", "H3KilnTransformerLoader", "H3KilnToModel"}


def test_titles_colours_and_model_links_stay_and_nothing_overlaps():
    workflow = builtin.canvas(builtin.api(enhancer=True))
    models = [{"name": builtin.DIT, "url": "https://example.com/model", "directory": "diffusion_models"}]
    looks = {"title": "Mine", "color": "#232", "bgcolor": "#353"}
    for number in (1, 6):
        by_id(workflow, number).update(looks, properties={"models": models, "cnr_id": "comfy-core"})
    by_id(workflow, 1)["size"][1] += 25  # under the title of the node below
    converted = convert(workflow, NOWHERE).workflow
    for each in (by_id(converted, 1), by_id(converted, 6)):
        assert looks.items() <= each.items()
        assert each["properties"] == {"models": models, "Node name for S&R": each["type"]}

    places = [each["pos"] + each["size"] for each in converted["nodes"]]
    boxes = [(x, y - 30, x + width, y + height) for x, y, width, height in places]
    for one, other in itertools.combinations(boxes, 2):
        assert one[2] <= other[0] or other[2] <= one[0] or one[3] <= other[1] or other[3] <= one[1]
    _, top, _, height = converted["groups"][0]["bounding"]
    assert all(top <= box[1] and box[3] <= top + height for box in boxes)


def test_widgets_that_an_older_frontend_shows_on_a_subgraph_follow_their_loader():
    workflow = builtin.as_subgraph(builtin.canvas(builtin.api()), [])
    by_id(workflow, 50)["properties"] = {"proxyWidgets": [["1", "unet_name"], ["8", "seed"], ["2", "device"]]}
    conversion = convert(workflow, NOWHERE)
    shown = by_id(conversion.workflow, 50)["properties"]["proxyWidgets"]
    assert shown == [["1", "model"], ["8", "seed"], ["2", "device"]]
    assert "CLIPLoader 50:2 stays, since a setting besides its file comes from outside" in conversion.notes[2]


def test_a_subgraph_that_is_also_used_for_another_model_keeps_its_loaders():
    workflow = builtin.text_to_image()
    other = ["", "minimax_h3_fl2va.safetensors", builtin.ENCODER, "minimax_h3_video_vae.safetensors", builtin.ENHANCER]
    workflow["nodes"].append(by_id(workflow, 50) | {"id": 51, "widgets_values": other})
    with pytest.raises(KilnError, match="also used for another model. Unpack it"):
        convert(workflow, NOWHERE)


def test_a_converted_workflow_is_not_converted_again(form):
    with pytest.raises(KilnError, match="on H3 Kiln already"):
        convert(convert(form(builtin.api()), NOWHERE).workflow, NOWHERE)


def lines_run(work):
    """A measure of time that a busy machine does not move."""
    count = itertools.count()

    def tracer(frame, event, argument):
        next(count)
        return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        work()
    finally:
        sys.settrace(before)
    return next(count)


def test_ten_times_the_nodes_take_ten_times_the_work(form):
    def large(count):
        """Each link of a long chain has a loader and a sampler of its own."""
        graph, model = builtin.api(), ["4", 0]
        for number in range(100, 100 + count, 3):
            loader, switch, sampler = (str(number + offset) for offset in range(3))
            graph[loader] = graph["1"]
            graph[switch] = node("ComfySwitchNode", on_false=model, on_true=[loader, 0], switch=True)
            model = [switch, 0]
            graph[sampler] = node("KSampler", **graph["8"]["inputs"] | {"model": model})
        return form(graph)

    small, big = (lines_run(functools.partial(convert, large(count), NOWHERE)) for count in (200, 2000))
    assert big < 11 * small


def test_subgraphs_that_multiply_or_contain_themselves_are_refused():
    def using(kind, count):
        return [{"id": number, "type": kind, "pos": [0, 0], "size": [1, 1]} for number in range(count)]

    doubling = [{"id": str(level), "nodes": using(str(level + 1), 2)} for level in range(30)]
    with pytest.raises(KilnError, match="more than 200000"):
        convert({"nodes": using("0", 1), "definitions": {"subgraphs": doubling}}, NOWHERE)
    with pytest.raises(KilnError, match="more than 32 deep"):
        convert({"nodes": using("0", 1), "definitions": {"subgraphs": [{"id": "0", "nodes": using("0", 1)}]}}, NOWHERE)


JUNK = [None, True, -1, 0, 1, 6, 50, -10, -20, 10**30, 1.5, float("nan"), "", "1", "²", "\0", "a" * 5000, "UNETLoader"]
JUNK += [
    builtin.DIT,
    builtin.uuid_for(1000),
    "GetNode",
    [],
    [[]],
    ["1", 0],
    ["6", 9],
    [1, 2, 3, 4, 5, 6],
    {},
    {"id": 1},
]


def places(value):
    """(container, key) of everything inside a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def test_a_damaged_workflow_converts_or_is_refused_in_words(tmp_path):
    rng = random.Random(0)
    folders = ModelFolders({"diffusion_models": [tmp_path]})
    sound = [builtin.api(enhancer=True), builtin.canvas(builtin.api(enhancer=True)), builtin.text_to_image()]
    outcomes = []
    for _ in range(1200):
        holder = [json.loads(json.dumps(rng.choice(sound)))]
        for _ in range(rng.randint(1, 3)):
            container, key = rng.choice(list(places(holder)))
            if container is not holder and rng.random() < 0.3:
                del container[key]
            elif isinstance(container, list) and rng.random() < 0.2:
                container.append(copy.deepcopy(container[key]))
            else:
                container[key] = copy.deepcopy(rng.choice(JUNK))
        try:
            outcomes.append(bool(json.dumps(convert(holder[0], folders).workflow)))
        except KilnError as error:
            assert len(str(error)) < 1000
            outcomes.append(False)
    assert 300 < sum(outcomes) < 1100
