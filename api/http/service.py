"""The OpenAI-style handlers. ComfyUI and `h3-kiln serve` differ only in the backend that makes the pictures."""

import asyncio
import functools
import hmac
import json
import math
import secrets
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from aiohttp import web
from PIL import Image

from ... import settings
from ...engine.kernels.kernel_set import CHOICES
from ...engine.pictures.references import MAX_PICTURES
from ...engine.progress import log
from ...errors import KilnError
from ...memory.weight_cache import CACHE
from ...pipeline.pictures import images, png
from ...pipeline.pictures.inputs import decode_pictures
from ...pipeline.request import MAX_TOTAL_PIXELS, Request
from .. import fields
from ..graph import texts
from ..models import Models
from . import body as http_body
from .body import Body
from .errors import ApiError, client_left, wrong_key
from .metrics import Metrics
from .replies import MAX_N, MODEL, REPLY_FIELDS, Reply, Stream, payload

QUEUE_DEPTH = 16
KEPT_FILES, KEPT_SECONDS = 200, 3600  # for response_format=url
# OpenAI's events must have this. Nothing is charged for.
_NO_USAGE = {
    "input_tokens": 0,
    "output_tokens": 0,
    "total_tokens": 0,
    "input_tokens_details": {"text_tokens": 0, "image_tokens": 0},
}
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@dataclass(frozen=True)
class Finished:
    pngs: list[bytes]
    provenance: list[dict[str, Any]]
    warnings: list[str]


Preview = Callable[[Image.Image], None]


class Backend(Protocol):
    defaults: Mapping[str, Any]  # fields that a request need not give

    def models(self, wanted: Mapping[str, Any]) -> Models:
        """The served ones, or those that a request names."""

    def status(self) -> dict[str, Any]: ...

    def scratch(self) -> Path | None:
        """Where uploads and linked pictures may lie. None is the system's temporary folder."""

    async def check(self) -> None:
        """Raises an ApiError if no picture could be made now."""

    async def unload(self) -> None:
        """Frees the weights, once the picture that is being made is done."""

    async def run(
        self, models: Models, request: Request, gone: Callable[[], bool], preview: Preview | None
    ) -> Finished:
        """The request's pictures are PNG files by now. `gone` tells whether its client has disconnected."""


def queue_depth() -> int:
    return int(settings.number("H3_KILN_QUEUE_DEPTH", "a whole number from 1 to 10000", 1, 10_000, True) or QUEUE_DEPTH)


def check_settings() -> None:
    queue_depth()
    settings.check()
    settings.forced_kernels(CHOICES)


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError | KilnError):
        return error if isinstance(error, ApiError) else ApiError.of(error)
    log.error("H3 Kiln: a request failed", exc_info=error)
    return ApiError(500, "internal_error", f"{type(error).__name__}: {error}")


def _is_authorised(request: web.Request) -> bool:
    key = settings.api_key()
    if not key:
        return True
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    same = hmac.compare_digest(given.strip().encode(errors="surrogateescape"), key.encode(errors="surrogateescape"))
    return same and scheme.lower() == "bearer"


def _normalised(request: Request, folder: Path, warn: images.Warn) -> Request:
    """With each upload decoded and written as a plain PNG, which every reader takes the same way."""
    decoded, paths = decode_pictures(request, warn), {}
    for number, (name, image) in enumerate(decoded.sources.items(), 1):
        paths[name] = folder / f"{number}.png"
        image.save(paths[name], compress_level=0)
    return decoded.with_sources(paths)


class Service:
    def __init__(self, backend: Backend, prefix: str = "") -> None:
        self.backend, self.prefix, self.metrics = backend, prefix, Metrics()
        self._started = int(time.time())
        self._decoding = asyncio.Lock()  # one request's pictures in memory at a time
        self._kept: dict[str, float] = {}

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
        if self.metrics.in_flight >= (depth := queue_depth()):
            raise ApiError(429, "queue_full", f"{depth} requests are waiting, the limit. Try again later.", retry=True)
        self.metrics.in_flight += 1
        try:
            started = time.perf_counter()
            with tempfile.TemporaryDirectory(prefix="h3-kiln-", dir=self.backend.scratch()) as folder:
                body = await http_body.read_body(request, Path(folder))
                return await self._answer(route, request, body, Path(folder), started)
        finally:
            self.metrics.in_flight -= 1

    async def _answer(
        self, route: str, request: web.Request, body: Body, folder: Path, started: float
    ) -> web.StreamResponse:
        given, warnings = fields.present(body.fields), list[str]()
        if route == "edits" and not body.images and "start" not in body.single:
            raise KilnError(
                "An edit needs a picture. Send files as image or image[] in a form, or data URLs as images in JSON.",
                "image",
            )
        if route == "generations" and body.images:
            raise KilnError("This route takes no pictures. Send them to /v1/images/edits.", "image")
        wanted = given.get("models", {})
        models = self.backend.models(
            wanted if isinstance(wanted, dict) else http_body.parse_object(str(wanted), "models")
        )
        reply = Reply.take(given, models, warnings.append)
        # An edit's size follows its picture.
        sized = "start" in body.single or body.images
        defaults = {name: value for name, value in self.backend.defaults.items() if name != "size" or not sized}
        given = fields.with_defaults(defaults, {name: v for name, v in given.items() if (name, v) != ("size", "auto")})
        asked = runnable = fields.request_from(given, warnings.append, images=body.images, **body.single)
        if asked.sources:
            async with self._decoding:
                runnable = await asyncio.to_thread(_normalised, asked, folder, warnings.append)

        def gone() -> bool:
            return request.transport is None or request.transport.is_closing()

        stream = Stream(request, route, reply, math.ceil(asked.steps * asked.denoise)) if reply.stream else None
        preview = stream.preview if stream and reply.partial_images else None
        running = asyncio.ensure_future(self.backend.run(models, runnable, gone, preview))
        try:
            if stream:
                await stream.show_previews(running)
            finished = await running
        except Exception as error:
            if not stream or not stream.response.prepared:
                raise
            await stream.send("error", json.dumps({"type": "error", **_api_error(error).body()}).encode())
            return stream.response
        if gone():
            raise client_left()
        named = asked.with_sources({name: body.names[path] for name, path in asked.sources.items()})
        labels = [texts(models, named.single(record["seed"]), record) for record in finished.provenance]
        files = await asyncio.to_thread(lambda: [*map(reply.file, finished.pngs, labels)])
        size = "{}x{}".format(*png.size(finished.pngs[0]))
        head = {
            "created": int(time.time()),
            "model": MODEL,
            "seed": asked.seed,
            "size": size,
            "elapsed_seconds": round(time.perf_counter() - started, 3),
            "output_format": reply.output_format,
            "params_used": _params(models, asked) | {"size": size, "seed": asked.seed},
            "warnings": warnings + finished.warnings,
        }
        self.metrics.pictures.inc(len(files))
        self.metrics.seconds.observe(time.perf_counter() - started)
        if stream:
            for file, seed in zip(files, asked.seeds, strict=True):
                await stream.picture("completed", head | {"seed": seed, "usage": _NO_USAGE}, file)
            return stream.response
        data: list[dict[str, Any]] = [{"seed": seed} for seed in asked.seeds]
        if reply.response_format == "url":
            for entry in data:
                entry["url"] = self._keep(request, files.pop(0), reply.output_format)
        return web.Response(body=await asyncio.to_thread(payload, head, data, files), content_type="application/json")

    async def _unload(self, _: web.Request) -> web.Response:
        before = CACHE.held()
        await self.backend.unload()
        return web.json_response({"freed_bytes": max(before - CACHE.held(), 0), "resident_bytes": CACHE.held()})

    @functools.cached_property
    def _links(self) -> "tempfile.TemporaryDirectory[str]":
        # ComfyUI runs no clean-up when it is terminated, but it empties its own temporary folder at the next start.
        return tempfile.TemporaryDirectory(prefix="h3-kiln-files-", dir=self.backend.scratch())

    def _forget(self) -> None:
        for name, made in list(self._kept.items()):
            if len(self._kept) > KEPT_FILES or time.monotonic() - made > KEPT_SECONDS:
                del self._kept[name]
                Path(self._links.name, name).unlink(missing_ok=True)

    def _keep(self, request: web.Request, file: bytes, format: str) -> str:
        name = f"{secrets.token_hex(16)}.{format}"
        Path(self._links.name).mkdir(0o700, parents=True, exist_ok=True)  # a cleaner of temporary files may have been
        Path(self._links.name, name).write_bytes(file)
        self._kept[name] = time.monotonic()
        self._forget()
        return f"{request.scheme}://{request.host}{self.prefix}/files/{name}"

    async def _file(self, request: web.Request) -> web.StreamResponse:
        self._forget()
        if (name := request.match_info["name"]) not in self._kept or not Path(self._links.name, name).exists():
            raise ApiError(404, "not_found", "There is no such picture, or its link has expired. Ask for it again.")
        return web.FileResponse(Path(self._links.name, name), headers={"Content-Type": f"image/{name.split('.')[1]}"})

    async def _models(self, request: web.Request) -> web.Response:
        entry = {"id": MODEL, "object": "model", "created": self._started, "owned_by": "MiniMax"}
        if (name := request.match_info.get("name")) not in (None, MODEL):
            raise ApiError(404, "model_not_found", f"There is no model {name!r:.80}, only {MODEL}.", "model")
        return web.json_response(entry if name else {"object": "list", "data": [entry]})

    async def _config(self, _: web.Request) -> web.Response:
        models, usual = self.backend.models({}), fields.request_from({"prompt": "-", **self.backend.defaults}, print)
        limits = {
            "n": MAX_N,
            "steps": Request.described()["steps"]["maximum"],
            "images": MAX_PICTURES,
            "json_bytes": http_body.MAX_TEXT_BYTES,
            "body_bytes": http_body.MAX_BODY_BYTES,
            "image_pixels": images.MAX_PIXELS,
            "total_pixels": MAX_TOTAL_PIXELS,
            "queue_depth": queue_depth(),
        }
        return web.json_response(
            {
                "model": MODEL,
                "params": _params(models, usual) | {"size": "{}x{}".format(*usual.size(None))},
                "request_fields": [*fields.FIELDS, "start", *REPLY_FIELDS],
                "models": models.described(),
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
        try:
            return web.json_response(await asyncio.to_thread(self.backend.status))
        except KilnError as error:
            raise ApiError(500, "bad_setting", str(error)) from error

    async def _metrics(self, _: web.Request) -> web.Response:
        return self.metrics.response()


def _params(models: Models, request: Request) -> dict[str, Any]:
    return {
        "num_inference_steps": request.steps,
        **fields.among(request.settings, ("draft_steps", "method", "denoise")),
        "guidance": fields.GUIDANCE,
        "text_encoder": models.encoder,
        "min_canvas": request.min_canvas,
        "kernels": request.kernels,
    }
