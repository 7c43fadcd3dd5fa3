"""A picture's record: the JSON in its file that says how it was made. It is built and read only here."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Strict, ValidationError

from ..engine.conditioning import Conditioning
from ..errors import KilnError
from ..settings import VERSION
from .request import Request

if TYPE_CHECKING:
    from ..loaders.handles import Adapter
    from .job import Job, Result

KEY = "h3-kiln"  # the name of the text that holds it
Record = dict[str, Any]
# On the canvas these belong to other nodes, and the graph has them.
_OUTSIDE_THE_SAMPLER = ("reference_size", "margin", "grow", "feather", "match_colour", "keep_unchanged")
_AS_LIST = Strict(False)  # JSON has no tuples


def of_result(result: "Result") -> list[Record]:
    """One for each picture, with all that the Sampler knows."""
    job = result.job
    used = {"canvas": list(job.canvas), "sigmas": list(job.schedule.sigmas), "kernels": result.kernels}
    if job.outline.references:
        used["references"] = [str(size) for size in job.outline.references]
    shared = {**_settings(job), **_models(job), "version": VERSION, "used": used}
    return [shared | {"seed": seed} for seed in result.seeds]


def _settings(job: "Job") -> Record:
    # The conditioning may come from a file or from ComfyUI's own nodes, so it is asked, and not the request.
    conditioning = job.conditioning
    assert isinstance(conditioning, Conditioning)  # the job has run
    settings = {"prompt": conditioning.prompt, **job.request.settings, "steps": job.plan.steps}
    settings["soft_start"] = any(segment.stop for segment in conditioning.segments)
    settings["prompt_weights"] = conditioning.prompt_weights
    if job.request.sigmas:
        settings["sigmas"] = list(job.request.sigmas)
    return {name: value for name, value in settings.items() if name not in ("batch_size", *_OUTSIDE_THE_SAMPLER)}


def _models(job: "Job") -> Record:
    transformer = job.transformer.component
    encoder = job.outline.encoder
    models = {
        "model": transformer.model,
        "encoder": encoder.model,
        "vae": job.vae.component.model,
        "precision": transformer.precision,
        "encoder_precision": encoder.precision,
        "loras": [_lora(adapter) for adapter in job.transformer.adapters],
    }
    if job.upscaler and job.schedule.draft_steps:
        models["upscaler"] = job.upscaler.model
    return models


def _lora(adapter: "Adapter") -> list[str | float]:
    if adapter.qkv_order == "auto":
        return [adapter.component.model, adapter.strength]
    return [adapter.component.model, adapter.strength, adapter.qkv_order]


def with_request(record: Record, request: Request, identities: Mapping[str, str]) -> Record:
    """Adds what only the command, a route or the class knows, and what it takes to run the same request again.

    The request's pictures are names. `identities` has a digest for each file that went into the picture.
    """
    # The Sampler may have seen only a cut-out, and on ComfyUI's queue its sigmas were rounded to 32 bits.
    asked = {name: getattr(request, name) for name in ("width", "height", *_OUTSIDE_THE_SAMPLER)}
    if request.sigmas:
        asked["sigmas"] = list(request.sigmas)
    pictures = {"images": list(request.images), "start": request.start, "mask": request.mask}
    return {**record, **asked, **pictures, "files": dict(identities)}


def texts(record: Record | None, graph: Mapping[str, object]) -> dict[str, str]:
    """For a picture's file, in ASCII. `graph` has what ComfyUI reads: "prompt", and from the canvas "workflow"."""
    values = {**graph, KEY: record} if record else graph
    return {name: _strict_json(value) for name, value in values.items()}


def _strict_json(value: object) -> str:
    """NaN and infinity become null. ComfyUI leaves NaN in a graph, and only Python reads that."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, allow_nan=False)


class _Stored(BaseModel):
    """The types that readers rely on. Every other entry is a setting, which `Request` checks when it is used."""

    model_config = ConfigDict(strict=True, extra="ignore")

    prompt: str | None = None
    model: str | None = None
    encoder: str | None = None
    vae: str | None = None
    upscaler: str | None = None
    loras: list[Annotated[tuple[str, float], _AS_LIST] | Annotated[tuple[str, float, str], _AS_LIST]] = []
    images: list[str] = []
    start: str | None = None
    mask: str | None = None
    sigmas: list[float] | None = None
    files: dict[str, str] = {}
    paths: dict[str, str] = {}
    mark: str | None = None
    quality: int | None = None
    used: dict[str, object] = {}


def parse(text: str) -> Record:
    """A record of any release. Anyone may have written the file, so its types are checked."""
    try:
        record = json.loads(text)
        _Stored.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{first['loc'][0]} has the wrong type" if first["loc"] else "it is no JSON object"
        raise KilnError(f"Its record cannot be read: {cause}.") from error
    except (ValueError, RecursionError) as error:
        raise KilnError(f"Its record cannot be read: it is not valid JSON ({error}).") from error
    return record
