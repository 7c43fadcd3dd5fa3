"""The OpenAI-style handlers. ComfyUI and `h3-kiln serve` differ only in the backend that makes the pictures."""

import asyncio
import base64
import functools
import hmac
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from aiohttp import web

from ... import settings
from ...engine.kernels.kernel_set import CHOICES
from ...engine.pictures.references import MAX_PICTURES
from ...engine.progress import log
from ...errors import KilnError
from ...memory.weight_cache import CACHE
from ...pipeline.pictures import images, outputs
from ...pipeline.pictures.inputs import MAX_TOTAL_PIXELS
from ...pipeline.request import MAX_STEPS, Request
from .. import fields, identities
from ..models import Models
from .backend import Backend
from .body import MAX_BODY_BYTES, MAX_TEXT_BYTES, as_object, read_body
from .errors import ApiError, client_left, wrong_key
from .links import Links
from .metrics import Metrics
from .order import Order
from .replies import MAX_N, MODEL, REPLY_FIELDS, Stream, payload

QUEUE_DEPTH = 16
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def queue_depth() -> int:
    depth = settings.number("H3_KILN_QUEUE_DEPTH", "a whole number from 1 to 10000", 1, 10_000, whole=True)
    return int(depth or QUEUE_DEPTH)


def check_settings() -> None:
    queue_depth()
    settings.check()
    settings.forced_kernels(CHOICES)


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, KilnError):
        return ApiError.of(error)
    log.error("H3 Kiln: a request failed", exc_info=error)
    return ApiError(500, "internal_error", f"{type(error).__name__}: {error}")


def _has_left(request: web.Request) -> bool:
    return request.transport is None or request.transport.is_closing()


def _is_authorised(request: web.Request) -> bool:
    key = settings.api_key()
    if not key:
        return True
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    same = hmac.compare_digest(given.strip().encode(errors="surrogateescape"), key.encode(errors="surrogateescape"))
    return same and scheme.lower() == "bearer"


class Service:
    def __init__(self, backend: Backend, prefix: str = "") -> None:
        self.backend = backend
        self.prefix = prefix
        self.metrics = Metrics()
        self._started = int(time.time())
        self._links = Links(backend.scratch)

    def routes(self) -> list[web.RouteDef]:
        return [
            self.route("POST", "/v1/images/generations", functools.partial(self._pictures, "generations")),
            self.route("POST", "/v1/images/edits", functools.partial(self._pictures, "edits")),
            self.route("POST", "/v1/unload", self._unload),
            self.route("GET", "/v1/models", self._models),
            self.route("GET", "/v1/models/{name:.+}", self._models),
            self.route("GET", "/v1/config", self._config),
            self.route("*", "/v1/{rest:.*}", self._unknown),
            self.route("GET", "/status", self._status),
            self.route("GET", "/metrics", self._metrics),
            self.route("GET", "/files/{name}", self._file, needs_key=False),  # the name is random
            self.route("GET", "/health", self._health, needs_key=False),
        ]

    def route(self, method: str, path: str, handler: Handler, needs_key: bool = True) -> web.RouteDef:
        """Under the prefix, behind the API key, and with errors in OpenAI's shape."""

        async def guarded(request: web.Request) -> web.StreamResponse:
            try:
                if needs_key and not _is_authorised(request):
                    raise wrong_key()
                response = await handler(request)
            except Exception as error:
                response = _api_error(error).response()
            if path.startswith("/v1/images/"):
                self.metrics.requests.labels(path.rpartition("/")[2], response.status).inc()
            return response

        return web.route(method, self.prefix + path, guarded)

    async def _pictures(self, route: str, request: web.Request) -> web.StreamResponse:
        check_settings()
        depth = queue_depth()
        if self.metrics.in_flight >= depth:
            raise ApiError(429, "queue_full", f"{depth} requests are waiting, the limit. Try again later.", retry=True)
        self.metrics.in_flight += 1
        try:
            started = time.perf_counter()
            with tempfile.TemporaryDirectory(prefix="h3-kiln-", dir=self.backend.scratch()) as folder:
                order = Order.of(route, await read_body(request, Path(folder)), self.backend)
                return await self._answer(request, order, started)
        finally:
            self.metrics.in_flight -= 1

    async def _answer(self, request: web.Request, order: Order, started: float) -> web.StreamResponse:
        files = await asyncio.to_thread(self._identities, order.models)
        files |= await asyncio.to_thread(identities.of_pictures, order.request)
        delivery = order.delivery(files)
        stream = Stream(request, order.route, order.reply, order.expected_steps) if order.reply.stream else None
        preview = stream.preview if stream and order.reply.partial_images else None
        gone = functools.partial(_has_left, request)
        running = asyncio.ensure_future(self.backend.run(order.models, order.request, gone, preview, delivery))
        try:
            if stream:
                await stream.show_previews(running)
            warnings = await running
        except Exception as error:
            if not stream or not stream.response.prepared:
                raise
            await stream.error(_api_error(error))
            return stream.response
        if gone():
            raise client_left()

        seconds = time.perf_counter() - started
        self.metrics.pictures.inc(len(delivery.files))
        self.metrics.seconds.observe(seconds)
        head = _head(order, delivery, warnings, seconds)
        entries = await asyncio.to_thread(_entries, order.request, delivery)
        if stream:
            for entry, file in zip(entries, delivery.files, strict=True):
                await stream.completed(head | entry, file)
            return stream.response
        if order.reply.response_format == "url":
            for entry, file in zip(entries, delivery.files, strict=True):
                name = self._links.add(file, order.reply.output_format)
                entry["url"] = f"{request.scheme}://{request.host}{self.prefix}/files/{name}"
            return web.json_response(head | {"data": entries})
        body = await asyncio.to_thread(payload, head, entries, delivery.files)
        return web.Response(body=body, content_type="application/json")

    def _identities(self, models: Models) -> dict[str, str]:
        try:
            return dict(self.backend.identities(models))
        except (KilnError, OSError):  # the backend reports a missing file when it runs, with the right status
            return {}

    async def _unload(self, _: web.Request) -> web.Response:
        before = CACHE.held()
        await self.backend.unload()
        return web.json_response({"freed_bytes": max(before - CACHE.held(), 0), "resident_bytes": CACHE.held()})

    async def _file(self, request: web.Request) -> web.StreamResponse:
        path = self._links.find(request.match_info["name"])
        if path is None:
            raise ApiError(404, "not_found", "There is no such picture, or its link has expired. Ask for it again.")
        return web.FileResponse(path, headers={"Content-Type": f"image/{path.suffix[1:]}"})

    async def _models(self, request: web.Request) -> web.Response:
        entry = {"id": MODEL, "object": "model", "created": self._started, "owned_by": "MiniMax"}
        name = request.match_info.get("name")
        if name not in (None, MODEL):
            raise ApiError(404, "model_not_found", f"There is no model {name!r:.80}, only {MODEL}.", "model")
        return web.json_response(entry if name else {"object": "list", "data": [entry]})

    async def _config(self, request: web.Request) -> web.Response:
        models = self.backend.models(as_object(request.query.get("models", {}), "models"))
        usual = fields.check_alone(self.backend.defaults)
        limits = {
            "n": MAX_N,
            "steps": MAX_STEPS,
            "images": MAX_PICTURES,
            "json_bytes": MAX_TEXT_BYTES,
            "body_bytes": MAX_BODY_BYTES,
            "image_pixels": images.MAX_PIXELS,
            "total_pixels": MAX_TOTAL_PIXELS,
            "queue_depth": queue_depth(),
        }
        return web.json_response(
            {
                "model": MODEL,
                "params": _params(models, usual.settings) | {"size": str(usual.size(None))},
                "request_fields": [*fields.FIELDS, "start", *REPLY_FIELDS],
                "models": models.described(),
                "files": await asyncio.to_thread(self._identities, models),
                "limits": limits,
            }
        )

    async def _unknown(self, request: web.Request) -> web.Response:
        if request.match_info["rest"] in ("images/generations", "images/edits", "models", "config", "unload"):
            raise ApiError(405, "method_not_allowed", f"This route does not take {request.method}.")
        raise ApiError(404, "not_found", "There is no such route. Use /v1/images/generations or /v1/images/edits.")

    async def _health(self, request: web.Request) -> web.Response:
        try:
            check_settings()
            await self.backend.check()
        except Exception as fault:
            error = _api_error(fault)
            status = "loading" if error.retry else "error"
            if not _is_authorised(request):
                error = ApiError(503, error.code, "It cannot make pictures now. Send the API key to learn why.")
            return web.json_response({"status": status, "model": MODEL, **error.body()}, status=503)
        return web.json_response({"status": "ok", "model": MODEL})

    async def _status(self, _: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(self.backend.status))

    async def _metrics(self, _: web.Request) -> web.Response:
        return self.metrics.response()


def _params(models: Models, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "num_inference_steps": settings["steps"],
        **fields.among(settings, ("draft_steps", "method", "denoise", "min_canvas", "kernels")),
        "guidance": fields.GUIDANCE,
        "text_encoder": models.encoder,
    }


def _head(order: Order, delivery: outputs.Delivery, warnings: list[str], seconds: float) -> dict[str, Any]:
    """All of a reply but its pictures."""
    seed_and_size = {"seed": order.request.seed, "size": str(delivery.size)}
    return {
        "created": int(time.time()),
        "model": MODEL,
        **seed_and_size,
        "elapsed_seconds": round(seconds, 3),
        "output_format": order.reply.output_format,
        "params_used": _params(order.models, order.records[0]) | seed_and_size,
        "warnings": list(dict.fromkeys(order.warnings + warnings)),
    }


def _entries(request: Request, delivery: outputs.Delivery) -> list[dict[str, Any]]:
    """What goes with each picture."""
    entries: list[dict[str, Any]] = [{"seed": seed} for seed in request.seeds]
    for entry, mask in zip(entries, delivery.found_masks, strict=False):
        entry["mask_b64_json"] = base64.b64encode(outputs.write(mask)).decode()
    return entries
