"""The OpenAI-style handlers. ComfyUI and `h3-kiln serve` differ only in the backend that makes the pictures."""

import asyncio
import base64
import functools
import hmac
import io
import json
import secrets
import struct
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from aiohttp import web
from PIL import Image
from pydantic import Field

from ... import settings
from ...engine.pictures.references import MAX_PICTURES
from ...engine.progress import log
from ...errors import KilnError
from ...pipeline import images
from ...pipeline.fields import Fields
from ...pipeline.pictures import decode_pictures
from ...pipeline.request import MAX_TOTAL_PIXELS, Request
from .. import fields
from ..graph import labelled
from ..models import Models
from . import body as http_body
from .body import Body
from .errors import ApiError, client_left
from .metrics import Metrics

MODEL = "minimax-h3-image"
MAX_N = 10
QUEUE_DEPTH = 16
KEPT_FILES, KEPT_SECONDS = 200, 3600  # for response_format=url
REPLY_FIELDS = ("model", "models", "output_format", "output_compression", "response_format")
# Other engines' fields, and the values of them that ask for nothing else than what happens anyway.
_HARMLESS = {"quality": "auto", "background": "opaque", "moderation": "auto", "generator_device": "cpu"}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@dataclass(frozen=True)
class Finished:
    pngs: list[bytes]
    warnings: list[str]


class Backend(Protocol):
    def models(self, wanted: Mapping[str, Any]) -> Models:
        """The served ones, or those that a request names."""

    def status(self) -> dict[str, Any]: ...

    def scratch(self) -> Path | None:
        """Where uploads and linked pictures may lie. None is the system's temporary folder."""

    async def check(self) -> None:
        """Raises an ApiError if no picture could be made now."""

    async def run(self, models: Models, request: Request, gone: Callable[[], bool]) -> Finished:
        """The request's pictures are PNG files by now. `gone` tells whether its client has disconnected."""


def queue_depth() -> int:
    try:
        return int(
            settings.number("H3_KILN_QUEUE_DEPTH", "a whole number from 1 to 10000", 1, 10_000, True) or QUEUE_DEPTH
        )
    except KilnError as error:
        raise ApiError(503, "bad_setting", str(error)) from error


def _authorise(request: web.Request) -> None:
    if key := settings.api_key():
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        same = hmac.compare_digest(*(text.encode(errors="surrogateescape") for text in (given.strip(), key)))
        if scheme.lower() != "bearer" or not same:
            raise ApiError(401, "invalid_api_key", "The API key is missing or wrong. Send it as a bearer token.")


class _Reply(Fields):
    """How the client wants its pictures."""

    n: int = Field(default=1, ge=1, le=MAX_N)
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(default=95, ge=0, le=100)
    response_format: Literal["b64_json", "url"] = "b64_json"
    stream: bool = False

    @classmethod
    def take(cls, given: dict[str, Any], served: Models, warn: images.Warn) -> "_Reply":
        """Removes the fields that only a route has."""
        if given.get("output_format") == "jpg":
            given["output_format"] = "jpeg"
        reply = cls(**fields.among(given, cls.described()))
        for name, asked in (("stream", reply.stream), ("background", given.get("background") == "transparent")):
            if asked:
                raise KilnError(f"{name} is {given[name]}, but pictures come whole and opaque. Leave it out.", name)
        if str(given.get("model", MODEL)).lower() not in (MODEL, served.model.lower()):
            warn(f"There is no model {given['model']!r:.80} here. The picture is from {MODEL}.")
        harmless = [name for name, value in _HARMLESS.items() if given.get(name) in (value, "auto")]
        for name in (*REPLY_FIELDS, *harmless, "stream", "user", "safety_identifier"):
            given.pop(name, None)
        return reply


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
        table: list[tuple[str, str, Handler]] = [
            ("POST", "/v1/images/generations", functools.partial(self._pictures, "generations")),
            ("POST", "/v1/images/edits", functools.partial(self._pictures, "edits")),
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{name:.+}", self._models),
            ("GET", "/v1/config", self._config),
            ("*", "/v1/{rest:.*}", self._unknown),
            ("GET", "/files/{name}", self._file),
            ("GET", "/health", self._health),
            ("GET", "/status", self._status),
            ("GET", "/metrics", self._metrics),
        ]
        return [web.route(method, self.prefix + path, self._guarded(path, handler)) for method, path, handler in table]

    def _guarded(self, path: str, handler: Handler) -> Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            try:
                if path.startswith("/v1/"):
                    _authorise(request)
                response = await handler(request)
            except ApiError as error:
                response = error.response()
            except KilnError as error:
                response = ApiError.of(error).response()
            except Exception as error:
                log.exception("H3 Kiln: %s failed", path)
                response = ApiError(500, "internal_error", f"{type(error).__name__}: {error}").response()
            if path.startswith("/v1/images/"):
                self.metrics.requests.labels(path.rpartition("/")[2], response.status).inc()
            return response

        return guarded

    async def _pictures(self, route: str, request: web.Request) -> web.Response:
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

    async def _answer(self, route: str, request: web.Request, body: Body, folder: Path, started: float) -> web.Response:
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
        reply = _Reply.take(given, models, warnings.append)
        asked = runnable = fields.request_from(given, warnings.append, images=body.images, **body.single)
        if asked.sources:
            async with self._decoding:
                runnable = await asyncio.to_thread(_normalised, asked, folder, warnings.append)

        def gone() -> bool:
            return request.transport is None or request.transport.is_closing()

        finished = await self.backend.run(models, runnable, gone)
        if gone():
            raise client_left()
        named = asked.with_sources({name: body.names[path] for name, path in asked.sources.items()})
        files, as_url = (
            await asyncio.to_thread(_files, finished.pngs, reply, models, named),
            reply.response_format == "url",
        )
        data = [
            {"seed": seed} | ({"url": self._keep(request, file, reply.output_format)} if as_url else {})
            for file, seed in zip(files, asked.seeds, strict=True)
        ]
        size = "{}x{}".format(*struct.unpack_from(">II", finished.pngs[0], 16))
        head = {
            "created": int(time.time()),
            "model": MODEL,
            "seed": asked.seed,
            "elapsed_seconds": round(time.perf_counter() - started, 3),
            "output_format": reply.output_format,
            "params_used": _params(models, asked) | {"size": size, "seed": asked.seed},
            "warnings": warnings + finished.warnings,
        }
        payload = await asyncio.to_thread(_payload, head, data, [] if as_url else files)
        self.metrics.pictures.inc(len(files))
        self.metrics.seconds.observe(time.perf_counter() - started)
        return web.Response(body=payload, content_type="application/json")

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
        models = self.backend.models({})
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
                "params": _params(models, Request()) | {"size": "{}x{}".format(*Request().size(None))},
                "request_fields": [*fields.FIELDS, "start", *REPLY_FIELDS],
                "models": models.described(),
                "limits": limits,
            }
        )

    async def _unknown(self, request: web.Request) -> web.Response:
        if request.match_info["rest"] in ("images/generations", "images/edits", "models", "config"):
            raise ApiError(405, "method_not_allowed", f"This route does not take {request.method}.")
        raise ApiError(404, "not_found", "There is no such route. Use /v1/images/generations or /v1/images/edits.")

    async def _health(self, _: web.Request) -> web.Response:
        try:
            queue_depth()
            await self.backend.check()
        except ApiError as error:
            status = "loading" if error.retry else "error"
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


def _files(pngs: Sequence[bytes], reply: _Reply, models: Models, request: Request) -> list[bytes]:
    if reply.output_format == "png":
        return [labelled(png, models, request.single(seed)) for png, seed in zip(pngs, request.seeds, strict=True)]
    return [images.encode(Image.open(io.BytesIO(png)), reply.output_format, reply.output_compression) for png in pngs]


def _payload(head: Mapping[str, Any], data: Sequence[Mapping[str, Any]], files: Sequence[bytes]) -> bytes:
    """Base64 needs no escaping, and json.dumps would hold up every other request while it scanned 40 MB a picture."""
    if not files:
        return json.dumps({**head, "data": data}).encode()
    parts = [json.dumps(head).encode()[:-1], b', "data": [']
    for entry, file in zip(data, files, strict=True):
        parts += [json.dumps(entry).encode()[:-1], b', "b64_json": "', base64.b64encode(file), b'"}', b", "]
    return b"".join([*parts[:-1], b"]}"])
