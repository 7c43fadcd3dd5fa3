"""A PNG from the command line opens in ComfyUI's real frontend."""

import json
import os

import pytest
from api_tools import command, noise, opened, pixels, soft_mask
from browser import find_chromium, open_frontend

DROP = """async (bytes) => {
  await app.handleFile(new File([new Uint8Array(bytes)], "made.png", {type: "image/png"}));
}"""


@pytest.mark.skipif(not find_chromium() and not os.environ.get("CI"), reason="needs Chromium")
def test_the_workflow_in_a_png_gives_that_picture_again(served, sharded, tmp_path):
    given = {"png-a.png": noise(), "png-b.png": noise(seed=1), "png-mask.png": soft_mask((96, 64), (8, 8, 40, 40))}
    first, second, mask = (served.base / "input" / served.upload(image, name) for name, image in given.items())
    flags = ["-i", first, "-i", second, "--mask", mask, "--min-canvas", 32, "--model", sharded, "--device", "cpu"]
    assert command("generate", "naïve {a|b}, like <Picture 2>", *flags, "-o", tmp_path) == 0
    (path,) = tmp_path.glob("*.png")
    with open_frontend(served) as page:
        page.evaluate(DROP, list(path.read_bytes()))
        page.wait_for_function("app.graph.nodes.some((node) => node.type === 'H3KilnStitch')")
        graph = json.loads(page.evaluate("async () => JSON.stringify((await app.graphToPrompt()).output)"))
        if folder := os.environ.get("SCREENSHOTS"):
            page.wait_for_timeout(1000)
            page.screenshot(path=f"{folder}/png_workflow.png")
    result = served.run(graph)
    assert result.error is None
    assert [pixels(image) for image in result.images] == [pixels(opened(path.read_bytes()))]
