"""A running ComfyUI or `h3-kiln serve`, through its routes. They delete uploads, and drop the job if we leave."""

import base64
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import httpx2

from ... import settings
from ...errors import KilnError
from ...pipeline.request import Request

RETRY_SECONDS = 2


class ServerError(KilnError):
    """The server is at fault, so the next picture would fail too."""


class Remote:
    def __init__(self, url: str, models: Mapping[str, Any]) -> None:
        """`models` are names on the server. Without any, it uses those that it serves."""
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1").removesuffix("/h3-kiln")
        self._wanted = dict(models)
        for prefix in ("/h3-kiln", ""):
            self._base = f"{self.url}{prefix}/v1"
            status, _, config = self.call(f"{self._base}/config")
            if status not in (404, 405):
                break
        if status == 401:
            raise ServerError(f"{self.url} needs an API key. Set H3_KILN_API_KEY to the server's.")
        if "request_fields" not in config and status != 503:
            raise ServerError(
                f"{self.url} has no H3 Kiln routes. Install the pack in that ComfyUI and restart it; if it is "
                "installed, ComfyUI's log says why it did not load."
            )
        self.served = config.get("models")

    def call(self, url: str, **body: Any) -> tuple[int, bool, dict[str, Any]]:
        """The status, whether trying again may help, and the JSON."""
        headers = {b"Authorization": f"Bearer {key}".encode()} if (key := settings.api_key()) else {}
        method, timeout = ("POST", httpx2.Timeout(None, connect=30)) if body else ("GET", 60)
        try:
            response = httpx2.request(
                method, url, headers=headers, timeout=timeout, trust_env=False, follow_redirects=True, **body
            )
            answer = response.json() if "json" in response.headers.get("Content-Type", "") else {}
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            raise ServerError(f"No answer from {self.url} ({error}). Check that it runs, and the address.") from error
        return response.status_code, "Retry-After" in response.headers, answer if isinstance(answer, dict) else {}

    def make(
        self, request: Request, waiting: Callable[[str], None] = lambda _: None, loras: Any = None
    ) -> tuple[bytes, list[str]]:
        """One picture's PNG, and the warnings. The request's pictures are paths or bytes."""
        models = self._wanted if loras is None else self._wanted | {"loras": loras}
        fields = request.settings | {"prompt": request.prompt, "models": json.dumps(models)}
        fields["n"] = fields.pop("batch_size")
        sources = [*(("image[]", image) for image in request.images), ("start", request.start), ("mask", request.mask)]
        files = [(part, _named(part, source)) for part, source in sources if source is not None]
        body = {"data": fields, "files": files} if files else {"json": fields}
        while True:
            status, retry, answer = self.call(f"{self._base}/images/{'edits' if files else 'generations'}", **body)
            if status == 200 and "data" in answer:
                return base64.b64decode(answer["data"][0]["b64_json"]), answer["warnings"]
            error = answer["error"] if isinstance(answer.get("error"), dict) else {}
            message = error.get("message", f"{self.url} answered with status {status}.")
            if not retry:
                shared = status not in (400, 408, 409, 413, 500) or (error.get("param") == "models" and loras is None)
                raise (ServerError if shared else KilnError)(message)
            waiting(message)
            time.sleep(RETRY_SECONDS)


def _named(part: str, path: Path | bytes) -> tuple[str, bytes]:
    if isinstance(path, bytes):
        return f"{part}.png", path
    try:
        return path.name, path.read_bytes()
    except OSError as error:
        raise KilnError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
