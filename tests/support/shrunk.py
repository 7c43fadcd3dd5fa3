"""Templates cut down to the miniature: its name for the model, small canvases, and small photographs."""

import json

from install import ROOT
from PIL import Image
from skimage import data
from template_graphs import TEMPLATES

API_GRAPHS = sorted(path.stem for path in (ROOT / "workflows/api").glob("*.json"))
GRAPHS = ROOT / "tests/frozen/graphs"
PHOTO_SIZE = (226, 150)
MASK = (60, 40, 130, 110)
# What each API graph saves once it is cut down. Those that need a language model or a LoRA have tests of their own.
SIZES = {
    "batch": [(320, 224)] * 4,
    **dict.fromkeys(("edit", "edit_a_folder", "inpaint", "picture_to_picture"), [PHOTO_SIZE]),
    **dict.fromkeys(("edit_a_whole_folder", "retouch_a_photo"), [PHOTO_SIZE]),
    "enlarge_for_print": [(452, 300)],
    **dict.fromkeys(("fast_draft", "ksampler", "small_card"), [(256, 256)]),
    "outpaint": [(290, 150)],
    "two_pass_upscale": [(512, 512)],
    "upscale_and_refine": [(452, 300)],
    "masked_edit": [PHOTO_SIZE],
    "miniature_demo": [(256, 256)],
    "second_pass": [(288, 224), (576, 448)],
    "several_references": [PHOTO_SIZE],
    "text_to_image": [(256, 256)],
}


def read(name):
    """An API graph as "api/NAME", or the template of that name."""
    stem = name if name.startswith("api/") else TEMPLATES[name].title
    return json.loads((ROOT / "workflows" / f"{stem}.json").read_text())


def photo():
    """Chelsea, with a hole in her alpha as ComfyUI's mask editor leaves one."""
    picture = Image.fromarray(data.chelsea()).resize(PHOTO_SIZE)
    alpha = Image.new("L", PHOTO_SIZE, 255)
    alpha.paste(0, MASK)
    picture.putalpha(alpha)
    return picture


def folder_with_a_photo(comfy, name):
    (comfy.base / "input" / name).mkdir(exist_ok=True)
    comfy.upload(photo(), f"{name}/cat.png")
    return name


def changes(graph, comfy):
    """(node id, input, value) for an API graph."""
    smaller = {
        "model": lambda _: "miniature",
        "min_canvas": lambda _: 32,
        "megapixels": lambda value: value / 64,
        "short_edge": lambda value: value // 8,
        **dict.fromkeys(("left", "right"), lambda value: value // 8),
        **dict.fromkeys(("width", "height"), lambda value: min(value, 256)),
        "tile_size": lambda value: value // 8,
        "folder": lambda name: folder_with_a_photo(comfy, name),
        "image": lambda _: comfy.upload(photo(), "template-photo.png"),
    }
    return [
        (node, name, smaller[name](value))
        for node in graph
        for name, value in graph[node]["inputs"].items()
        if name in smaller and not isinstance(value, list)
    ]


def shrink(graph, comfy):
    for node, name, value in changes(graph, comfy):
        graph[node]["inputs"][name] = value
    return graph
