"""Writes workflows/: each template as ComfyUI's own frontend saves it, its API form and its thumbnail. Then retakes
the README's screenshot. The API graphs that have no template are left as they are.

.venv/bin/python scripts/templates.py
"""

import dataclasses
import json
import tempfile
from pathlib import Path

from browser import open_frontend, press_run
from install import ROOT, comfyui_for_tests
from playwright.sync_api import Page
from server import Server, link
from template_graphs import TEMPLATES
from thumbnails import thumbnails

FOLDER = ROOT / "workflows"
BUILD = Path(__file__).with_name("build_template.js")


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def write_templates(page: Page) -> None:
    pictures = thumbnails()
    for name, template in TEMPLATES.items():
        graph = json.loads(json.dumps(dataclasses.asdict(template.graph())))
        saved = json.loads(page.evaluate(BUILD.read_text(), graph))
        write_json(FOLDER / f"{template.title}.json", saved["workflow"])
        write_json(FOLDER / f"api/{name}.json", saved["output"])
        pictures[name].save(FOLDER / f"{template.title}.jpg", quality=88)


def take_screenshot(page: Page) -> None:
    workflow = json.loads((FOLDER / f"{TEMPLATES['miniature_demo'].title}.json").read_text())
    page.evaluate("(workflow) => app.loadGraphData(workflow)", workflow)
    page.evaluate("app.graph.nodes.flatMap((n) => n.widgets).find((w) => w.value === 'randomize').value = 'fixed'")
    press_run(page)
    page.get_by_text("Job completed").wait_for()
    page.get_by_text("Job completed").wait_for(state="hidden")
    page.screenshot(path=ROOT / "docs/images/graph.png", clip={"x": 64, "y": 100, "width": 1264, "height": 742})


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        base = Path(name)
        link(base / "custom_nodes/h3-kiln", ROOT)
        server = Server(comfyui_for_tests(), base, ["--cpu"], {"H3_KILN_CACHE_DIR": str(base / "cache")})
        with server, open_frontend(server) as page:
            write_templates(page)
            take_screenshot(page)


if __name__ == "__main__":
    main()
