"""A running ComfyUI or `h3-kiln serve`, through its routes. They delete uploads, and drop the job if we leave."""

import asyncio
import base64
import dataclasses
import json
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import aiohttp

from ...errors import KilnError
from ..order import Order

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

    def call(self, url: str, body: Callable[[], Any] | None = None) -> tuple[int, bool, dict[str, Any]]:
        """The status, whether trying again may help, and the JSON."""

        async def call() -> tuple[int, bool, dict[str, Any]]:
            key = os.environ.get("H3_KILN_API_KEY", "").strip()
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            timeout = aiohttp.ClientTimeout(None if body else 60, sock_connect=30)
            async with (
                aiohttp.ClientSession(headers=headers, timeout=timeout) as session,
                session.request("POST" if body else "GET", url, data=body() if body else None) as response,
            ):
                answer = await response.json() if response.content_type == "application/json" else {}
                return response.status, "Retry-After" in response.headers, answer if isinstance(answer, dict) else {}

        try:
            return asyncio.run(call())
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ServerError(f"No answer from {self.url} ({error}). Check that it runs, and the address.") from error

    def make(self, order: Order, waiting: Callable[[str], None] = lambda _: None) -> tuple[bytes, list[str]]:
        """One picture's PNG, and the warnings. The order's pictures are paths or bytes."""
        fields = dataclasses.asdict(order.request) | {"prompt": order.prompt, "soft_start": order.soft_start}
        fields |= {"n": fields.pop("batch_size"), "models": json.dumps(self._wanted)}
        sources = [("image[]", image) for image in order.images] + [("mask", order.mask)] * (order.mask is not None)
        files = [
            (part, f"{part}.png", source) if isinstance(source, bytes) else (part, *_named(Path(str(source))))
            for part, source in sources
        ]

        def body() -> Any:
            if not files:
                return aiohttp.JsonPayload(fields)
            form = aiohttp.FormData({name: str(value) for name, value in fields.items()}, quote_fields=False)
            for part, name, data in files:
                form.add_field(part, data, filename=name)
            return form

        while True:
            status, retry, answer = self.call(f"{self._base}/images/{'edits' if files else 'generations'}", body)
            if status == 200 and "data" in answer:
                return base64.b64decode(answer["data"][0]["b64_json"]), answer["warnings"]
            error = answer["error"] if isinstance(answer.get("error"), dict) else {}
            message = error.get("message", f"{self.url} answered with status {status}.")
            if not retry:
                shared = status not in (400, 408, 409, 413, 500) or error.get("param") == "models"
                raise (ServerError if shared else KilnError)(message)
            waiting(message)
            time.sleep(RETRY_SECONDS)


def _named(path: Path) -> tuple[str, bytes]:
    try:
        return path.name, path.read_bytes()
    except OSError as error:
        raise KilnError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
