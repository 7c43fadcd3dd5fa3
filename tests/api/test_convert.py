"""Bringing a built-in workflow along. tests/nodes/test_canvas.py does it from the menu."""

import json

import builtin_workflow as builtin
import numpy as np
import pytest
from api_tools import command, noise
from PIL.PngImagePlugin import PngInfo
from running import PROMPT

from h3_kiln import Kiln
from h3_kiln.api.convert import convert
from h3_kiln.errors import KilnError


def test_a_pngs_graph_runs_on_the_packs_loaders_with_its_values(served, files, tmp_path, capsys):
    dit, encoder, vae = builtin.install(served, files)
    (info := PngInfo()).add_text("prompt", json.dumps(builtin.api(edit=False)))
    noise().save(tmp_path / "made.png", pnginfo=info)
    assert command("convert", tmp_path / "made.png") == 0
    assert "Left as they were: ConditioningZeroOut, KSampler, LoadImage, LoraLoaderModelOnly" in capsys.readouterr().out
    (found,) = served.run(json.loads((tmp_path / "made.h3-kiln.json").read_text())).images
    kiln = Kiln(dit, encoder=encoder, vae=vae, loras={served.base / "models/loras" / builtin.LORA: 0.5}, device="cpu")
    same, other = kiln.generate(PROMPT, seed=11, batch_size=2, width=96, height=64, min_canvas=32)
    assert (
        np.abs(np.array(found, int) - np.array(same)).mean() < 1 < np.abs(np.array(found, int) - np.array(other)).mean()
    )
    assert command("convert", tmp_path / "made.png") == 1


def test_pictures_keep_their_order_and_a_subgraphs_loaders_are_found():
    converted = convert(builtin.api())[0]
    assert converted["6"]["class_type"] == "H3KilnEncode" and converted["6"]["inputs"]["images.image_1"] == ["5", 0]
    inner = builtin.canvas(builtin.api())
    keys = "id", "origin_id", "origin_slot", "target_id", "target_slot", "type"
    inner |= {"id": "inner", "state": {}, "links": [dict(zip(keys, link, strict=True)) for link in inner["links"]]}
    outer = {"id": 50, "type": "inner", "properties": {"proxyWidgets": [["1", "unet_name"], ["8", "seed"]]}}
    workflow, _ = convert({"nodes": [outer], "links": [], "definitions": {"subgraphs": [inner]}})
    kinds = {each["type"] for each in workflow["definitions"]["subgraphs"][0]["nodes"]}
    assert {"H3KilnToModel", "H3KilnEncoderLoader"} <= kinds and "UNETLoader" not in kinds
    assert workflow["nodes"][0]["properties"]["proxyWidgets"] == [["1", "model"], ["8", "seed"]]


@pytest.mark.parametrize(
    ("workflow", "words"),
    [({"nodes": 3}, "not a ComfyUI workflow"), ({"10": builtin.api()["10"]}, "nothing to convert")],
)
def test_another_file_is_refused(workflow, words):
    with pytest.raises(KilnError, match=words):
        convert(workflow)
