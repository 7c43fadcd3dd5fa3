"""A request for pictures, as it is understood from its body."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...errors import KilnError
from ...pipeline import record as records
from ...pipeline.pictures import outputs
from ...pipeline.pictures.photo import Photo
from ...pipeline.record import Record
from ...pipeline.request import Request
from .. import fields
from ..labels import Writer
from ..models import Models
from .backend import Backend
from .body import Body, as_object
from .replies import NOTES, Reply

_NOTED = {"mark", "paths"}


@dataclass(frozen=True)
class Order:
    route: str
    models: Models
    request: Request  # its pictures are the uploaded files
    named: Request  # its pictures are the names that the client gave them
    reply: Reply
    notes: Record
    warnings: list[str]
    records: list[Record] = field(default_factory=list)  # of the pictures that have been delivered

    @classmethod
    def of(cls, route: str, body: Body, backend: Backend) -> "Order":
        _check_route(route, body)
        warnings: list[str] = []
        given = fields.present(body.fields)
        models = backend.models(as_object(given.get("models", {}), "models"))
        notes = _notes(given)
        reply = Reply.take(given, models, warnings.append)

        defaults = dict(backend.defaults)
        if body.images or "start" in body.single:  # an edit's size follows its picture
            defaults.pop("size", None)
        if given.get("size") == "auto":
            del given["size"]
        given = fields.with_defaults(defaults, given)
        request = fields.request_from(given, warnings.append, images=body.images, **body.single)
        if not request.follows_picture:
            outputs.check_fits(request.size(None), reply.output_format)
        named = request.with_sources({role: body.names[path] for role, path in request.sources.items()})
        return cls(route, models, request, named, reply, notes, warnings)

    @property
    def expected_steps(self) -> int:
        return math.ceil(self.request.step_count * self.request.denoise)

    def delivery(self, identities: Mapping[str, str]) -> outputs.Delivery:
        """Where the backend puts the pictures."""
        format, quality = self.reply.output_format, self.reply.output_compression
        writer = Writer(self.models, self.named, identities, format, quality, self.warnings.append, self.notes)

        def write(photo: Photo, record: Record) -> bytes:
            self.records.append(record)
            return writer(photo, record)

        return outputs.Delivery(format, write)


def _check_route(route: str, body: Body) -> None:
    if route == "edits" and not body.images and "start" not in body.single:
        raise KilnError(
            "An edit needs a picture. Send files as image or image[] in a form, or data URLs as images in JSON.",
            "image",
        )
    if route == "generations" and body.images:
        raise KilnError("This route takes no pictures. Send them to /v1/images/edits.", "image")


def _notes(given: Mapping[str, Any]) -> Record:
    """What `h3-kiln generate --server` adds to the record, so that the picture is encoded only once."""
    notes = as_object(given.get(NOTES, {}), NOTES)
    if not notes.keys() <= _NOTED:
        raise KilnError(f"{NOTES} may hold only mark and paths. Leave the others out.", NOTES)
    try:
        return records.parse(json.dumps(notes))
    except KilnError as error:
        raise KilnError(f"In {NOTES}, give mark as text, and paths as an object of texts.", NOTES) from error
