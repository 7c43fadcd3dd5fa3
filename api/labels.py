"""What the command, the routes and the class write into a picture: its record, and a graph that makes it again."""

from collections.abc import Mapping

from ..pipeline import record as records
from ..pipeline.record import Record
from ..pipeline.request import Request
from .graph import by_file_name, graph
from .models import Models


def labels(models: Models, request: Request, record: Record, identities: Mapping[str, str]) -> dict[str, str]:
    """The texts for the picture of `request` that `record` belongs to. `models` have names, and no paths."""
    named = by_file_name(request.single(record["seed"]))
    return records.texts(records.with_request(record, named, identities), {"prompt": graph(models, named)})
