"""The pack's routes on ComfyUI's server: the OpenAI-style ones, and two helpers for the canvas."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from server import PromptServer

from ...api.convert import convert
from ...api.http.body import parse_object
from ...api.http.errors import ApiError
from ...api.http.service import Service
from ...errors import KilnError
from ...loaders.find import SUBFOLDERS
from ...loaders.single_file.parts import installed
from . import folders
from .queue import QueueBackend

PREFIX = "/h3-kiln"
# The canvas has no API key. Its helpers lie beside ComfyUI's own routes, where a proxy for PREFIX does not lead.
CANVAS_PREFIX = "/canvas/h3-kiln"


def _converted(body: bytes, missing: list[str]) -> str:
    """`missing` are the node types that the canvas does not know."""
    conversion = convert(parse_object(body, "The workflow"), folders.model_folders(), missing)
    return json.dumps(vars(conversion))


async def _convert(request: web.Request) -> web.Response:
    try:
        reply = await asyncio.to_thread(_converted, await request.read(), request.query.getall("missing", []))
    except KilnError as error:
        return ApiError.of(error).response()
    return web.json_response(text=reply)


def _missing(chosen: Mapping[str, str]) -> dict[str, Any]:
    """For each loader whose model is not here: how to get all that is missing, and what is here in its place."""
    places = folders.model_folders()
    asked = {kind: chosen[kind] for kind in SUBFOLDERS if kind in chosen}
    missing = {kind: name for kind, name in asked.items() if folders.validate_name(kind, name) is not True}
    if not missing:
        return {}
    advice = places.download_advice(missing)
    return {kind: {"download": advice, "installed": installed(places, kind)} for kind in missing}


async def _missing_models(request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(_missing, request.query))


def add_routes() -> None:
    service = Service(QueueBackend(), PREFIX)
    routes = service.routes()
    for method, path, handler in (("POST", "/convert", _convert), ("GET", "/missing", _missing_models)):
        routes.append(service.route(method, path, handler))
        routes.append(web.route(method, CANVAS_PREFIX + path, handler))
    for route in routes:
        PromptServer.instance.routes.route(route.method, route.path)(route.handler)
