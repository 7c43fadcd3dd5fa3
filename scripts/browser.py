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
READY = "window.app?.extensionManager?.workflow?.activeWorkflow && !app.extensionManager.spinner"
AWAIT_ENDING = """() => {
  window.ending = undefined;
  for (const event of ["execution_success", "execution_error"])
    app.api.addEventListener(event, ({detail}) => (window.ending ??= {...detail}), {once: true});
}"""


def find_chromium() -> str | None:
    for name in (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"):
        if path := shutil.which(name):
            return path
    return None


def click_run(page: Page) -> None:
    page.get_by_test_id("queue-button").first.click()


def press_run(page: Page) -> dict:
    """Click Run, and return the server's message that ends the job."""
    page.evaluate(AWAIT_ENDING)
    click_run(page)
    return page.wait_for_function("window.ending", timeout=180_000).json_value()


@contextmanager
def open_frontend(server: Server, width: int = 1440, height: int = 900, nodes_2: bool = False) -> Iterator[Page]:
    """A page with ComfyUI ready in it. It can reach nothing but the server."""
    server.post("/settings", SETTINGS | {"Comfy.VueNodes.Enabled": nodes_2})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": width, "height": height})
        page.route(lambda url: url.startswith("http") and not url.startswith(server.url), lambda route: route.abort())
        page.set_default_timeout(180_000)
        page.goto(server.url)
        page.wait_for_function(READY)
        yield page
        browser.close()
