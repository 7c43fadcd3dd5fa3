"""The pack's socket types, and the widgets that are made from `Request`."""

from typing import Any

import torch
from comfy_api.latest import io

from ..pipeline.request import Request

CATEGORY = "H3 Kiln"
EncoderType = io.Custom("H3KILN_ENCODER")
TransformerType = io.Custom("H3KILN_TRANSFORMER")
ConditioningType = io.Custom("H3KILN_CONDITIONING")
ClusterType = io.Custom("H3KILN_CLUSTER")
ScheduleType = io.Custom("H3KILN_SCHEDULE")
UpscalerType = io.Custom("H3KILN_UPSCALER")
ReferenceType = io.Custom("H3KILN_REFERENCE")


def setting(name: str, **options: Any) -> io.Input:
    """A widget for one of `Request`'s settings."""
    schema = Request.described()[name]
    options |= {"default": schema["default"], "tooltip": schema["description"]}
    if "enum" in schema:
        return io.Combo.Input(name, schema["enum"], **options)
    if schema["type"] == "boolean":
        return io.Boolean.Input(name, **options)
    kind = io.Int if schema["type"] == "integer" else io.Float
    return kind.Input(name, min=schema["minimum"], max=schema["maximum"], **options)


def with_provenance(images: torch.Tensor, records: list[dict[str, Any]]) -> torch.Tensor:
    """An IMAGE is a bare tensor, so the records ride on the object, and end where another node makes a new one."""
    vars(images)["h3_kiln_provenance"] = records
    return images


def provenance_of(images: torch.Tensor) -> list[dict[str, Any]]:
    """Each picture's record, which is empty if it has none."""
    return getattr(images, "h3_kiln_provenance", None) or [{} for _ in images]
