"""The memory status, as a node and at /h3-kiln/status."""

import asyncio
from typing import Any

from aiohttp import web
from comfy_api.latest import io
from server import PromptServer

from ..engine.errors import KilnError
from ..loaders.status import as_text, status
from . import host
from .sockets import CATEGORY


class H3KilnStatus(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnStatus",
            display_name="H3 Kiln Status",
            category=CATEGORY,
            description="What is resident, the memory budget, and the last run's time and peak memory by stage.",
            inputs=[io.AnyType.Input("after", optional=True, tooltip="Connect the Sampler's image to report its run.")],
            outputs=[io.String.Output(display_name="status", tooltip="The text that the node shows.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float:
        return float("nan")  # never from ComfyUI's cache

    @classmethod
    def execute(cls, after: Any = None) -> io.NodeOutput:
        text = as_text(status(host.device()))
        return io.NodeOutput(text, ui={"text": [text]})


async def _status(_: web.Request) -> web.Response:
    try:
        return web.json_response(await asyncio.to_thread(status, host.device()))
    except KilnError as error:
        return web.json_response({"error": {"message": str(error)}}, status=500)


def add_route() -> None:
    PromptServer.instance.routes.get("/h3-kiln/status")(_status)


NODES = [H3KilnStatus]
