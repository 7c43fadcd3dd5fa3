"""ComfyUI's frontend in the system's Chromium, for the browser tests and for making the templates."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Page, sync_playwright
from server import Server

SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Graph.CanvasInfo": False,
    "LiteGraph.Canvas.MaximumFps": 5,  # drawn in software, on the cores that the model needs
}
# Presses Run, and gives the message that ends the run.
QUEUE = """() => new Promise((resolve, reject) => {
  for (const end of ["execution_success", "execution_error"])
    app.api.addEventListener(end, (event) => resolve(event.detail), {once: true});
  setTimeout(() => reject(Error("the graph did not finish")), 180000);
  app.queuePrompt(0);
})"""


def find_chromium() -> str | None:
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def open_frontend(server: Server, width: int = 1440, height: int = 900, nodes_2: bool = False) -> Iterator[Page]:
    server.post("/settings", SETTINGS | {"Comfy.VueNodes.Enabled": nodes_2})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": width, "height": height})
        page.route(lambda url: url.startswith("http") and not url.startswith(server.url), lambda route: route.abort())
        page.set_default_timeout(180_000)
        page.goto(server.url)
        page.wait_for_function(
            "window.app?.extensionManager?.workflow?.activeWorkflow && !app.extensionManager.spinner"
        )
        yield page
        browser.close()
