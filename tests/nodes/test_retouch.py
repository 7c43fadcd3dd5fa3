"""A retouched photograph through each door, and the nodes that frame and save it."""

import json
import os

import numpy as np
import pytest
import pyvips
from api_tools import command, noise, opened
from browser import find_chromium, open_frontend, press_run
from photos import COPYRIGHT, P3, camera_exif, deep_pixels, deep_tiff, values_of, white_on_black
from PIL import Image
from running import graph, node
from score_miniature import SIZE, as_image
from shapes import Scene

from h3_kiln import Kiln

SPOTS = (8, 8, 40, 40), (330, 60, 370, 90)
CONTROLS = ["--margin", 8, "--grow", 2, "--feather", 3, "--match-colour"]


@pytest.mark.parametrize(
    ("width", "flags"),
    [(384, ["-i", *CONTROLS]), (384, ["--start", *CONTROLS]), (1024, ["--start"])],
    ids=["two cut-outs", "a start", "a start beyond a canvas"],
)
def test_the_command_and_the_routes_give_the_same_whole_photo(served, sharded, tmp_path, capsys, width, flags):
    pixels = deep_pixels(width, 96)
    (tmp_path / "photo.tif").write_bytes(deep_tiff(pixels))
    white_on_black((width, 96), *SPOTS).save(tmp_path / "mask.png")
    asked = ["mend it", flags[0], tmp_path / "photo.tif", *flags[1:], "--mask", tmp_path / "mask.png"]
    asked += ["--min-canvas", 32, "--seed", 1]
    assert command("generate", *asked, "--model", sharded, "--device", "cpu", "-o", tmp_path / "here") == 0
    routed = ["--model", "sharded", "--server", served.url, "--format", "tiff", "-o", tmp_path / "there"]
    assert command("generate", *asked, *routed) == 0
    assert capsys.readouterr().err.count("beyond a canvas") == (2 if width == 1024 else 0)

    here, there = (next((tmp_path / folder).iterdir()).read_bytes() for folder in ("here", "there"))
    assert np.array_equal(values_of(here), values_of(there))
    changed = (values_of(here) != pixels).any(axis=2)
    grown = [(left - 2, top - 2, right + 2, bottom + 2) for left, top, right, bottom in SPOTS]
    assert not changed[np.asarray(white_on_black((width, 96), *grown)) == 0].any()
    assert all(changed[top:bottom, left:right].mean() > 0.99 for left, top, right, bottom in SPOTS)
    assert np.array_equal(values_of(here)[..., 3], pixels[..., 3])
    for file in (here, there):
        assert opened(file).info["icc_profile"] == P3 and COPYRIGHT.encode() in file and b"SECRET" not in file
    assert there in [path.read_bytes() for path in (served.base / "output/h3-kiln").glob("*.tif")]


def test_an_edit_of_the_whole_picture_is_srgb_with_the_sources_credits(served, tmp_path):
    noise().save(tmp_path / "photo.jpg", exif=camera_exif(), icc_profile=P3)
    flags = ["--min-canvas", 32, "--reference-size", 32, "--model", "sharded", "--server", served.url]
    assert command("generate", "at night", "-i", tmp_path / "photo.jpg", *flags, "-o", tmp_path / "made") == 0
    file = next((tmp_path / "made").iterdir()).read_bytes()
    assert opened(file).info["icc_profile"] != P3 and COPYRIGHT.encode() in file and b"SECRET" not in file
    assert json.loads(opened(file).info["prompt"])["size1"]["inputs"]["short_edge"] == 32


def test_keep_unchanged_finds_the_shape_that_the_miniature_recolours(served, tmp_path):
    source = as_image(Scene("circle", "red", "blue"))
    prompt = "make the shape in <Picture 1> green"
    with Kiln("miniature") as kiln:
        (plain,) = kiln.generate(prompt, images=source, seed=3, **SIZE)
        (kept,) = kiln.generate(prompt, images=source, seed=3, keep_unchanged=True, **SIZE)
    before, plain, after = map(np.asarray, (source, plain, kept))
    assert after[128, 128, 1] > 150 and np.array_equal(after[128, 128], plain[128, 128])
    assert np.array_equal(after[:32], before[:32]) and not np.array_equal(plain[:32], before[:32])

    source.save(tmp_path / "circle.png")
    flags = ["--keep-unchanged", "--min-canvas", 32, "--seed", 3, "--model", "miniature", "--server", served.url]
    assert command("generate", prompt, "-i", tmp_path / "circle.png", *flags, "--name", "new", "-o", tmp_path) == 0
    assert np.array_equal(Image.open(tmp_path / "new.png"), after)
    found = np.asarray(Image.open(tmp_path / "new.mask.png"))
    assert found[128, 128] == 255 and not (after != before)[found == 0].any()


def inverting(**photo):
    """A retouch with core's Invert in the model's place."""
    return {
        "1": node("H3KilnLoadPhoto", **photo),
        "2": node("H3KilnCrop", image=["1", 0], mask=["1", 1], margin=8),
        "3": node("ImageInvert", image=["2", 0]),
        "4": node("H3KilnStitch", image=["3", 0], crop=["2", 1]),
        "5": node("H3KilnSave", images=["4", 0], filename_prefix="retouched/", name=["1", 3], photo=["1", 2]),
    }


def test_a_masked_edit_at_a_typed_size_is_the_resized_photo_and_its_graph_says_so(served, tmp_path):
    (served.base / "input/small.tif").write_bytes(deep_tiff(deep_pixels(96, 64)))
    served.upload(white_on_black((96, 64), SPOTS[0]), "small-mask.png")
    flags = ["-i", served.base / "input/small.tif", "--mask", served.base / "input/small-mask.png", "--size", "192x128"]
    flags += ["--min-canvas", 32, "--model", "sharded", "--server", served.url]
    assert command("generate", "mend it", *flags, "--name", "large", "-o", tmp_path) == 0
    file = (tmp_path / "large.png").read_bytes()
    assert values_of(file).shape == (128, 192, 4) and opened(file).info["icc_profile"] == P3
    (again,) = served.run(json.loads(opened(file).info["prompt"])).paths
    assert values_of(again.read_bytes()).shape == (128, 192, 4)


def test_keep_unchanged_shows_the_mask_that_it_found(served):
    source = as_image(Scene("circle", "red", "blue"))
    edit = source.copy()
    edit.paste("white", (10, 10, 40, 40))
    wired = {
        "1": node("H3KilnLoadPhoto", image=served.upload(source, "before.png")),
        "2": node("H3KilnLoadPhoto", image=served.upload(edit, "after.png")),
        "3": node("H3KilnKeepUnchanged", image=["2", 0], source=["1", 0]),
        "4": node("H3KilnSave", images=["3", 0], filename_prefix="kept", photo=["1", 2]),
    }
    result = served.run(wired)
    mask, picture = result.images
    assert picture.tobytes() == edit.tobytes() and "keep_unchanged took" in result.text
    assert mask.convert("L").getpixel((25, 25)) == 255 and mask.convert("L").getpixel((128, 128)) == 0


def test_a_photos_transparency_is_no_mask(served):
    (served.base / "input/clear.tif").write_bytes(deep_tiff(deep_pixels()))
    assert "The mask is empty" in served.run(inverting(image="clear.tif")).error
    assert "is not in ComfyUI's input" in served.run(inverting(image="../comfyui.log")).error


def test_a_list_of_prompts_gives_a_picture_each_or_names_the_switch(served):
    wired = inverting(image=served.upload(noise(384, 96), "spots.png"), mask_file="two.png")
    wired["list"] = node("CreateList", **{f"inputs.input{number}": ["scale", 0] for number in range(3)})
    wired["scale"] = node("PrimitiveFloat", value=1.0)
    wired["3"] = node("ImageScaleBy", image=["2", 0], upscale_method="area", scale_by=["list", 0])
    served.upload(white_on_black((384, 96), *SPOTS), "two.png")
    assert "turn off Crop's separate" in served.run(wired).error
    wired["2"]["inputs"]["separate"] = False
    assert len(served.run(wired).images) == 3


@pytest.mark.skipif(not find_chromium() and not os.environ.get("CI"), reason="needs Chromium")
@pytest.mark.parametrize("nodes_2", [False, True], ids=["classic", "Nodes 2.0"])
def test_painting_a_mask_costs_the_photo_nothing(served, nodes_2):
    ramp = np.linspace(0, 65535, 384).astype(np.uint16)
    stored = np.dstack(
        [*np.broadcast_arrays(ramp[None], ramp[:256, None], ramp[100]), np.full((256, 384), 65535, "u2")]
    )
    stored[:20, :, 3] = 0

    image = pyvips.Image.new_from_array(stored, interpretation="rgb16").copy()
    image.set_type(pyvips.GValue.blob_type, "icc-profile-data", P3)
    image.set_type(pyvips.GValue.gint_type, "orientation", 6)
    image.pngsave(str(served.base / "input/turned.png"))
    with open_frontend(served, nodes_2=nodes_2) as page:
        page.evaluate("(graph) => app.loadApiJson(graph, 'retouch')", inverting(image="turned.png"))
        page.wait_for_function("app.graph.getNodeById(1).imgs?.length")
        page.evaluate("app.canvas.selectItems([app.graph.getNodeById(1)])")
        page.evaluate("app.extensionManager.command.execute('Comfy.MaskEditor.OpenMaskEditor')")
        editor = page.locator("#maskEditorCanvasContainer")
        page.wait_for_function("document.querySelector('#maskEditorCanvasContainer canvas')?.width > 200")
        page.wait_for_timeout(1500)
        area = editor.bounding_box()
        page.mouse.move(area["x"] + area["width"] * 0.2, area["y"] + area["height"] * 0.7)
        page.mouse.down()
        page.mouse.move(area["x"] + area["width"] * 0.3, area["y"] + area["height"] * 0.7, steps=4)
        page.mouse.up()
        page.wait_for_timeout(500)
        page.get_by_role("dialog").get_by_role("button", name="Save").click()
        page.wait_for_function("app.graph.getNodeById(1).widgets[0].value.startsWith('clipspace')")
        page.evaluate("app.loadGraphData(app.graph.serialize())")  # as saving and opening the workflow would
        result = served.wait(press_run(page)["prompt_id"])
    assert result.error is None and result.paths[-1].name.startswith("turned")
    file = result.paths[-1].read_bytes()
    changed = np.rot90((values_of(file) != np.rot90(stored, -1)).any(axis=2))
    assert changed[179, 96] and 0 < changed.mean() < 0.1 and not changed[:100].any()
    assert opened(file).info["icc_profile"] == P3


def test_save_image_makes_a_visible_file_of_any_prefix_or_says_why_not(served):
    def save(prefix, source="sampler"):
        wired = graph("sharded", seed=41, batch_size=2) | {"other": node("ImageInvert", image=["sampler", 0])}
        wired = {name: each for name, each in wired.items() if "Save" not in each["class_type"]}
        wired["save"] = node("H3KilnSave", images=[source, 0], filename_prefix=prefix)
        result = served.run(wired, extra_data={"extra_pnginfo": {"workflow": {"zoom": float("nan")}}})
        for image in result.images:
            assert json.loads(image.info["workflow"], parse_constant=pytest.fail) == {"zoom": None}
        return result.error or [path.relative_to(served.base / "output").as_posix() for path in result.paths]

    assert save("")[0].startswith("h3-kiln_0")
    assert save("shots/") == ["shots/h3-kiln_00001_.png", "shots/h3-kiln_00002_.png"]
    assert save("%width%/seed %seed%") == ["64/seed 41_00001_.png", "64/seed 42_00001_.png"]
    assert "know their seed" in save("%seed%", source="other")
    assert "no file's name can hold" in save("a\0b")
    assert "300 bytes" in save("x" * 300) and "300 bytes" in save("猫" * 100 + "/x")
    assert "inside the output folder" in save("../x")
