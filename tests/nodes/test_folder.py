"""A whole folder in one Run, through real ComfyUI."""

import time

import pytest
from comfy_host import Comfy
from PIL import Image
from running import node

from h3_kiln.api.lists.folder_run import entries


def fill(folder, names):
    folder.mkdir(parents=True)
    for name in names:
        Image.new("RGB", (8, 8), "red").save(folder / name)


def copying(name):
    """A graph that saves the pictures of input/NAME in output/NAME."""
    return {
        "each": node("H3KilnLoadFromFolder", folder=name, number=7, whole_folder=True),
        "save": node("H3KilnSave", images=["each", 0], name=["each", 1], filename_prefix=f"{name}/"),
    }


def report(comfy: Comfy):
    """What Load From Folder says once the queue is empty."""
    while comfy.get("/prompt")["exec_info"]["queue_remaining"]:
        time.sleep(0.05)
    (entry,) = comfy.get("/history?max_items=1").values()
    return entry["outputs"]["each"]["text"][0]


def results(comfy, name):
    return sorted(path.name for path in (comfy.base / "output" / name).iterdir())


def test_of_3000_pictures_those_without_a_result_are_done_once_however_often_run_is_pressed(comfy):
    names = [f"IMG_{number}.png" for number in range(3000)]
    fill(comfy.base / "input/many", names)
    fill(comfy.base / "output/many", [name.lower() for name in names[2:-2]])
    comfy.queue(copying("many"))
    comfy.queue(copying("many"))
    assert report(comfy).startswith("Nothing to do.")
    assert [name for name in results(comfy, "many") if name.startswith("IMG")] == [*names[:2], *names[-2:]]


def test_pictures_that_share_a_name_each_get_a_result_of_their_own(comfy):
    fill(comfy.base / "input/twins", ["cat.jpg", "Cat.png", "dog.png"])
    comfy.queue(copying("twins"))
    assert report(comfy) == "Done. Made 3 of 3."
    assert results(comfy, "twins") == ["Cat-png.png", "cat-jpg.png", "dog.png"]


@pytest.mark.parametrize(
    "names", [["a:b.png", "a?b.png"], ["x" * 220 + "1.png", "x" * 220 + "2.png"], ["a.jpg", "a.png", "a-jpg.png"]]
)
def test_names_that_would_be_saved_alike_stay_apart(names, tmp_path):
    fill(tmp_path / "alike", names)
    assert len({entry.name for entry in entries("alike", [tmp_path / "alike" / name for name in names])}) == len(names)


def test_a_result_counts_only_for_the_picture_that_it_was_made_from(comfy):
    fill(comfy.base / "input/monday", ["cat.png"])
    fill(comfy.base / "input/tuesday", ["cat.png", "cat-2.png"])
    twice = copying("monday") | {"two": node("RepeatImageBatch", image=["each", 0], amount=2)}
    twice["save"]["inputs"]["images"] = ["two", 0]
    comfy.queue(twice)
    assert report(comfy) == "Done. Made 1 of 1."
    assert results(comfy, "monday") == ["cat-2.png", "cat.png"]

    other = copying("tuesday") | {"save": copying("monday")["save"]}
    comfy.queue(other)
    assert report(comfy) == "Done. Made 2 of 2."
    comfy.queue(other)
    assert report(comfy).startswith("Nothing to do.")


def test_a_graph_out_of_a_result_does_the_whole_folder(comfy):
    fill(comfy.base / "input/again", ["a.png", "b.png", "c.png"])
    graph = copying("again")
    graph["each"]["is_changed"] = ["as ComfyUI left it in the picture"]
    comfy.queue(graph)
    assert report(comfy) == "Done. Made 3 of 3."


def test_a_fault_of_the_graph_is_not_tried_on_every_picture(comfy):
    fill(comfy.base / "input/faulty", [f"{number}.png" for number in range(12)])
    graph = copying("faulty")
    graph["no_mask"] = node("SolidMask", value=0, width=8, height=8)
    graph["crop"] = node("H3KilnCrop", image=["each", 0], mask=["no_mask", 0], margin=0)
    graph["save"]["inputs"]["images"] = ["crop", 0]
    comfy.queue(graph)
    status, failure = report(comfy).splitlines()
    assert status.startswith("Stopped, because 10 in a row failed")
    assert "0.png, 1.png" in failure and "9.png: " in failure and "mask" in failure


def test_cancel_stops_the_run_and_run_carries_on(comfy):
    fill(comfy.base / "input/cancelled", [f"{number}.png" for number in range(40)])
    graph = copying("cancelled")
    graph["slow"] = node(
        "ImageScale", image=["each", 0], upscale_method="lanczos", width=900, height=900, crop="disabled"
    )
    graph["save"]["inputs"]["images"] = ["slow", 0]
    comfy.history(comfy.queue(graph))
    while comfy.get("/prompt")["exec_info"]["queue_remaining"]:
        comfy.post("/interrupt")  # until one lands inside a job, since ComfyUI forgets those between two
        time.sleep(0.1)
    made = len(results(comfy, "cancelled"))
    assert 0 < made < 40
    comfy.queue(copying("cancelled"))
    assert report(comfy) == f"Done. Made {40 - made} of {40 - made}. {made} had a result already."


def test_where_results_cannot_be_found_every_picture_is_done_and_the_node_says_why(comfy):
    fill(comfy.base / "input/unnamed", ["a.png", "b.png"])
    comfy.queue(copying("unnamed") | {"save": node("SaveImage", images=["each", 0], filename_prefix="unnamed/x")})
    assert "connect name straight to" in report(comfy)
    assert len(results(comfy, "unnamed")) == 2


def test_two_whole_folders_in_one_graph_are_refused(comfy):
    fill(comfy.base / "input/left", ["a.png", "b.png"])
    fill(comfy.base / "input/right", ["a.png", "b.png"])
    graph = copying("left") | {"other": copying("right")["each"]}
    graph["save"]["inputs"]["images"] = ["other", 0]
    assert "one whole folder" in comfy.run(graph).error
    assert comfy.get("/prompt")["exec_info"]["queue_remaining"] == 0
