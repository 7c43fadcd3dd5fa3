"""Saved workflows keep working. Files in tests/frozen/graphs are never edited or removed, only added."""

import copy
import json

import pytest
import reference
from shrunk import GRAPHS, SIZES, photo, shrink

REMEDY = "run .venv/bin/python scripts/reference.py"


@pytest.fixture(scope="module")
def nodes(comfy):
    return reference.ours(comfy.get("/object_info"))


@pytest.fixture
def frozen():
    return json.loads(reference.RECORD.read_text())


def test_the_nodes_only_grow_and_all_of_them_is_on_record(nodes, frozen):
    current = {name: reference.record(node) for name, node in nodes.items()}
    assert reference.breaks(frozen, current) == []
    assert current == frozen, REMEDY


@pytest.mark.parametrize(
    "change",
    [
        lambda node: node.clear(),
        lambda node: node["outputs"].reverse(),
        lambda node: node["inputs"].pop(),
        lambda node: node["inputs"].insert(3, node["inputs"].pop(4)),
        lambda node: node["inputs"][3].update(default=1024),
        lambda node: node["inputs"][3].update(max=4096),
        lambda node: node["inputs"][5].pop("control_after_generate"),
        lambda node: node["inputs"][8]["options"].pop(),
        lambda node: node["inputs"][-1].update(optional=False),
        lambda node: node["inputs"].append({"name": "new", "type": "INT", "optional": False, "default": 1}),
        lambda node: node["inputs"].append({"name": "new", "type": "INT", "optional": True}),
    ],
)
def test_each_kind_of_break_is_noticed(frozen, change):
    current = copy.deepcopy(frozen)
    change(current["H3KilnSampler"])
    assert reference.breaks(frozen, current)


def test_growth_at_the_end_is_allowed(frozen):
    current = copy.deepcopy(frozen)
    current["H3KilnSampler"]["inputs"].append({"name": "new", "type": "INT", "optional": True, "default": 1})
    current["H3KilnSampler"]["inputs"][8]["options"].append("faster")
    current["H3KilnSampler"]["outputs"].append("STRING")
    assert reference.breaks(frozen, current | {"H3KilnNew": {}}) == []


@pytest.mark.parametrize("path", sorted(GRAPHS.glob("*.api.json")), ids=lambda path: path.name)
def test_a_frozen_graph_runs(comfy, path):
    comfy.upload(photo(), "template-photo.png")
    frozen = json.loads(path.read_text())
    result = comfy.run(frozen["graph"])
    assert result.error is None
    assert [list(image.size) for image in result.images] == frozen["sizes"]


def test_every_node_has_a_current_help_page(comfy, nodes):
    for path, text in reference.pages(nodes).items():
        assert path.exists() and path.read_text() == text, f"{path.name} is out of date: {REMEDY}"
    for name, node in nodes.items():
        assert node["description"] in comfy.get(f"/extensions/h3-kiln/docs/{name}.md").decode()
        assert all(entry.get("tooltip") for entry in reference.inputs(node)), name


@pytest.mark.parametrize("name", ["text_to_image", "masked_edit", "second_pass", "several_references"])
def test_a_released_template_runs(comfy, name):
    graph = json.loads((GRAPHS.parent / f"0.1/templates/api/{name}.json").read_text())
    assert [image.size for image in comfy.run(shrink(graph, comfy)).images] == SIZES[name]
