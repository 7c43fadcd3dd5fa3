"""A running ComfyUI or `h3-kiln serve`, through its routes. They delete uploads, and drop the job if we leave."""

import base64
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import httpx2

from ... import settings
from ...errors import KilnError
from ...pipeline.request import Request
from .replies import NOTES

RETRY_SECONDS = 2
_ONE_PICTURES_FAULT = (400, 408, 409, 413, 500)


class ServerError(KilnError):
    """The server is at fault, so the next picture would fail too."""


class Response(NamedTuple):
    status: int
    retry: bool  # whether trying again may help
    body: dict[str, Any]


class Answer(NamedTuple):
    picture: bytes
    warnings: list[str]
    found_mask: bytes | None


class Remote:
    def __init__(self, url: str, models: Mapping[str, Any]) -> None:
        """`models` are names on the server. Without any, it uses those that it serves."""
        if "://" not in url:
            url = f"http://{url}"
        self.url = url.rstrip("/").removesuffix("/v1").removesuffix("/h3-kiln")
        self._wanted = dict(models)
        self._identities: dict[str, dict[str, str]] = {}
        for prefix in ("/h3-kiln", ""):
            self._base = f"{self.url}{prefix}/v1"
            config = self.call(f"{self._base}/config")
            if config.status not in (404, 405):
                break
        if config.status == 401:
            raise ServerError(f"{self.url} needs an API key. Set H3_KILN_API_KEY to the server's.")
        if "request_fields" not in config.body and config.status != 503:
            raise ServerError(
                f"{self.url} has no H3 Kiln routes. Install the pack in that ComfyUI and restart it; if it is "
                "installed, ComfyUI's log says why it did not load."
            )
        if config.status == 200 and NOTES not in config.body["request_fields"]:
            raise ServerError(
                f"{self.url} runs an older H3 Kiln than this command. Update it."
            )
        self.served = config.body.get("models")
        self._usual_steps = config.body.get("params", {}).get("num_inference_steps")

    def call(self, url: str, **body: Any) -> Response:
        """A POST if there is a body, and else a GET."""
        key = settings.api_key()
        headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
        method = "POST" if body else "GET"
        timeout = httpx2.Timeout(None, connect=30) if body else 60
        try:
            response = httpx2.request(
                method, url, headers=headers, timeout=timeout, trust_env=False, follow_redirects=True, **body
            )
            answer = response.json() if "json" in response.headers.get("Content-Type", "") else {}
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            raise ServerError(f"No answer from {self.url} ({error}). Check that it runs, and the address.") from error
        return Response(
            response.status_code, "Retry-After" in response.headers, answer if isinstance(answer, dict) else {}
        )

    def identities(self, choices: Mapping[str, Any]) -> dict[str, str]:
        """Of the model files there. Empty if it does not have them, which `make` then reports."""
        query = urlencode({"models": json.dumps(self._wanted | dict(choices))})
        if query not in self._identities:
            self._identities[query] = self.call(f"{self._base}/config?{query}").body.get("files", {})
        return self._identities[query]

    def make(
        self,
        request: Request,
        waiting: Callable[[str], None] = lambda _: None,
        choices: Mapping[str, Any] | None = None,
        reply: Mapping[str, Any] | None = None,
    ) -> Answer:
        """One picture. The request's own are paths or bytes. `choices` replace some models, for this one alone."""
        fields = {**_fields(request, self._usual_steps), **(reply or {}), "models": self._wanted | dict(choices or {})}
        if uploads := _uploads(request):
            form = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
            route, body = "edits", {"data": form, "files": uploads}
        else:
            route, body = "generations", {"json": fields}
        while True:
            response = self.call(f"{self._base}/images/{route}", **body)
            if response.status == 200 and "data" in response.body:
                return _answer(response.body)
            error = response.body["error"] if isinstance(response.body.get("error"), dict) else {}
            message = error.get("message", f"{self.url} answered with status {response.status}.")
            if not response.retry:
                about_shared_models = error.get("param") == "models" and not choices
                if about_shared_models or response.status not in _ONE_PICTURES_FAULT:
                    raise ServerError(message)
                raise KilnError(message)
            waiting(message)
            time.sleep(RETRY_SECONDS)


def _fields(request: Request, usual_steps: int | None) -> dict[str, Any]:
    """Defaults too, since the server may have others. Where it has not, a few-step LoRA may choose the steps."""
    fields = request.settings | {"prompt": request.prompt}
    fields["n"] = fields.pop("batch_size")
    if request.sigmas:
        fields["sigmas"] = request.sigmas
    if request.sigmas or (not request.chooses_steps and usual_steps in (None, request.steps)):
        del fields["steps"]
    return fields


def _uploads(request: Request) -> list[tuple[str, tuple[str, bytes]]]:
    sources = [("image[]", image) for image in request.images]
    sources += [("start", request.start), ("mask", request.mask)]
    return [(part, _named(part, source)) for part, source in sources if source is not None]


def _named(part: str, source: Path | bytes) -> tuple[str, bytes]:
    if isinstance(source, bytes):
        return f"{part}.png", source
    try:
        return source.name, source.read_bytes()
    except OSError as error:
        raise KilnError(f"{source} cannot be read ({error.strerror}). Check the path.") from error


def _answer(body: Mapping[str, Any]) -> Answer:
    entry = body["data"][0]
    found_mask = base64.b64decode(entry["mask_b64_json"]) if "mask_b64_json" in entry else None
    return Answer(base64.b64decode(entry["b64_json"]), body["warnings"], found_mask)
