"""The templates' API forms, and the framing nodes, through real ComfyUI."""

import numpy as np
import pytest
from shrunk import MASK, SIZES, TEMPLATES, photo, read, shrink


def only(graph, kind):
    (node,) = (node for node in graph.values() if node["class_type"] == kind)
    return node["inputs"]


def test_comfyui_lists_every_template_with_a_thumbnail(comfy):
    assert (
        sorted(comfy.get("/workflow_templates")["h3-kiln"])
        == TEMPLATES
        == sorted([*SIZES, "expand_prompt", "expand_edit"])
    )
    for name in TEMPLATES:
        assert comfy.get(f"/api/workflow_templates/h3-kiln/{name}.jpg").startswith(b"\xff\xd8")


@pytest.mark.parametrize("name", SIZES)
def test_a_template_runs(comfy, name):
    result = comfy.run(shrink(read(f"api/{name}"), comfy))
    assert result.error is None
    assert [image.size for image in result.images] == SIZES[name]
    assert len({image.tobytes() for image in result.images}) == len(result.images)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_names_a_portable_model_and_never_reuses_a_seed(name):
    inputs = [node["inputs"] for node in read(f"api/{name}").values()]
    model = "miniature" if name == "miniature_demo" else "MiniMaxAI/MiniMax-H3-Image"
    models = [each["model"] for each in inputs if isinstance(each.get("model"), str)]
    linked = [link["name"] for node in read(name)["nodes"] for link in node["properties"].get("models", ())]
    assert models == (linked if name == "small_card" else [model] * 3) and (len(linked) >= 3 or model == "miniature")
    seeds = [each["seed"] for each in inputs if "seed" in each]
    others = [
        node["inputs"].get("seed") for other in TEMPLATES if other != name for node in read(f"api/{other}").values()
    ]
    assert len(set(seeds) - set(others)) == len(seeds) > 0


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


def test_a_masked_edit_without_a_mask_says_how_to_paint_one(comfy):
    graph = shrink(read("api/masked_edit"), comfy)
    only(graph, "LoadImage")["image"] = comfy.upload(photo().convert("RGB"), "template-unmasked.png")
    assert "Open in Mask Editor" in comfy.run(graph).error


def test_size_needs_a_picture_to_follow(comfy):
    graph = shrink(read("api/text_to_image"), comfy)
    only(graph, "H3KilnSize")["ratio"] = "source"
    assert "needs a picture" in comfy.run(graph).error
