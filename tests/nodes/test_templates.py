"""The templates' API forms, and the framing nodes, through real ComfyUI."""

import json
from urllib.parse import quote

import numpy as np
import pytest
import torch
from install import ROOT
from PIL import Image
from safetensors.torch import save_file
from shrunk import API_GRAPHS, MASK, PHOTO_SIZE, SIZES, photo, read, shrink
from template_graphs import PORTRAIT, SCENE, TEMPLATES

MINIATURE = json.loads((ROOT / "miniature/transformer_diffusers/config.json").read_text())


def only(graph, kind):
    (node,) = (node for node in graph.values() if node["class_type"] == kind)
    return node["inputs"]


def test_comfyui_lists_every_template_with_a_thumbnail_of_its_own(comfy):
    titles = sorted(template.title for template in TEMPLATES.values())
    assert sorted(comfy.get("/workflow_templates")["h3-kiln"]) == titles
    thumbnails = {comfy.get(f"/api/workflow_templates/h3-kiln/{quote(title)}.jpg") for title in titles}
    assert len(thumbnails) == len(titles)
    assert all(file.startswith(b"\xff\xd8") for file in thumbnails)


def test_every_api_graph_is_tested_and_documented_and_none_that_was_released_is_gone():
    assert sorted([*SIZES, "expand_prompt", "expand_edit", "compare_lora_strengths"]) == API_GRAPHS
    assert {path.stem for path in (ROOT / "tests/frozen/0.2/templates/api").iterdir()} <= set(API_GRAPHS)
    page = (ROOT / "docs/templates.md").read_text()
    assert [name for name in API_GRAPHS if f"`{name}`" not in page] == []
    assert [each.job for each in TEMPLATES.values() if f"| {each.job} |" not in page] == []


# test_canvas.py runs the folder's, and the retouch needs a mask.
@pytest.mark.parametrize("name", sorted(SIZES.keys() - {"edit_a_whole_folder", "retouch_a_photo"}))
def test_a_template_runs(comfy, name):
    result = comfy.run(shrink(read(f"api/{name}"), comfy))
    assert result.error is None
    assert [image.size for image in result.images] == SIZES[name]
    assert len({image.tobytes() for image in result.images}) == len(result.images)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_names_a_portable_model_and_offers_no_other_download(name):
    graph = read(f"api/{name}")
    models = [only(graph, f"H3Kiln{kind}Loader")["model"] for kind in ("Encoder", "Transformer", "VAE")]
    loaders = [node for node in read(name)["nodes"] if node["type"].startswith("H3Kiln")]
    offered = [link["name"] for node in loaders for link in node["properties"].get("models", ())]
    if name == "small_card":
        assert models == offered
    else:
        assert models == ["miniature" if name == "miniature_demo" else "MiniMaxAI/MiniMax-H3-Image"] * 3
        assert offered == []


def test_no_two_samplers_share_a_seed():
    inputs = [node["inputs"] for name in TEMPLATES for node in read(f"api/{name}").values()]
    seeds = [each["seed"] for each in inputs if "seed" in each]
    assert len(set(seeds)) == len(seeds) == len(TEMPLATES)


@pytest.mark.parametrize("name", ["expand_prompt", "expand_edit"])
def test_an_enhancer_validates_and_reaches_the_language_model(comfy, name):
    graph = shrink(read(f"api/{name}"), comfy)
    assert only(graph, "TextGenerate").get("image") == only(graph, "H3KilnEncode").get("images.image_1")
    stand_in = comfy.base / "models/text_encoders" / only(graph, "CLIPLoader")["clip_name"]
    stand_in.parent.mkdir(exist_ok=True)
    stand_in.touch()
    try:
        entry = comfy.history(comfy.queue(graph), 120)  # queue() raises if any part is invalid
    finally:
        stand_in.unlink()
    assert dict(entry["status"]["messages"])["execution_error"]["node_type"] == "CLIPLoader"


def test_a_masked_edit_keeps_every_pixel_outside_the_mask(comfy):
    graph = shrink(read("api/masked_edit"), comfy)
    only(graph, "H3KilnCrop")["margin"] = 20
    result = comfy.run(graph)
    assert "110x110 from x=40, y=20" in result.text
    changed = (np.array(result.images[0]) != np.array(photo())[..., :3]).any(-1)
    left, top, right, bottom = MASK
    assert changed.sum() == changed[top:bottom, left:right].sum() > 0.7 * (right - left) * (bottom - top)


def test_a_retouch_changes_only_the_mask_and_keeps_the_photos_alpha(comfy):
    graph = shrink(read("api/retouch_a_photo"), comfy)
    spot = (140, 30, 200, 90)
    mask = Image.new("L", PHOTO_SIZE)
    mask.paste(255, spot)
    only(graph, "H3KilnLoadPhoto")["mask_file"] = comfy.upload(mask, "template-spot.png")
    (result,) = comfy.run(graph).images
    changed = (np.array(result) != np.array(photo())).any(-1)
    assert changed.sum() == changed[np.array(mask) > 0].sum() > 0.5 * 60 * 60


def test_the_sheet_has_two_prompts_by_three_strengths(comfy):
    graph = shrink(read("api/compare_lora_strengths"), comfy)
    only(graph, "H3KilnSampler").update(width=64, height=64)
    hidden, heads = (MINIATURE[name] for name in ("hidden_size", "num_attention_heads"))
    layer = "transformer.transformer_blocks.0.attn.to_q"
    factors = {"A": (2, hidden), "B": (heads * MINIATURE["attention_head_dim"], 2)}
    path = comfy.base / "models/loras/template.safetensors"
    path.parent.mkdir(exist_ok=True)
    save_file({f"{layer}.lora_{name}.weight": torch.ones(shape) / 4 for name, shape in factors.items()}, path)
    only(graph, "H3KilnLoRA")["lora"] = path.name
    graph["99"] = {"class_type": "H3KilnSave", "inputs": {"filename_prefix": "cell"}}
    graph["99"]["inputs"]["images"] = only(graph, "H3KilnSheet")["images"]
    sheet, *cells = comfy.run(graph).images
    records = [json.loads(cell.info["h3-kiln"]) for cell in cells]
    assert [record["prompt"] for record in records] == [SCENE] * 3 + [PORTRAIT] * 3
    assert len({cell.tobytes() for cell in cells}) == 6 and len({record["seed"] for record in records}) == 1
    assert sheet.width >= 3 * 64 and sheet.height >= 2 * 64


def test_a_masked_edit_without_a_mask_says_how_to_paint_one(comfy):
    graph = shrink(read("api/masked_edit"), comfy)
    only(graph, "LoadImage")["image"] = comfy.upload(photo().convert("RGB"), "template-unmasked.png")
    assert "Open in Mask Editor" in comfy.run(graph).error


def test_size_needs_a_picture_to_follow(comfy):
    graph = shrink(read("api/text_to_image"), comfy)
    only(graph, "H3KilnSize")["ratio"] = "source"
    assert "needs a picture" in comfy.run(graph).error
