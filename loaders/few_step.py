"""Whether a few-step LoRA has been merged into a transformer.

A merge keeps the base's tensors, and usually its metadata and size too, so the weights do not show it.
"""

import json
import re
from collections.abc import Iterator, Mapping

from ..engine.sampling.schedule import GRID_STEPS, Grid
from .find import Location

UNKNOWN = "unknown"  # in place of a `spacing`
# The published merges and LoRAs, by the `spacing` that each needs. The merges hold the video model's LoRA.
_PUBLISHED = {
    "pdmd_video": re.compile(r"minimax[-_]h3[-_]image[-_]pdmd[-_](2step(?!s)|merged)|pdmd[-_]2nfe", re.IGNORECASE),
    "pdmd_image": re.compile(r"minimax[-_]h3[-_]image[-_]pdmd[-_]2steps", re.IGNORECASE),
}
# Six steps are the base model's own.
_FEW_STEPS = re.compile(r"dmd|turbo|lightning|lightx2v|(?<![a-z0-9])[1-578][-_ ]?(steps?|nfe)(?![a-z])", re.IGNORECASE)
_TITLES = ("name", "ss_output_name", "modelspec.title", "modelspec.merged_from", "general.name")
_SAVE_NODES = ("ModelSave", "CheckpointSave")


def titles(metadata: Mapping[str, str]) -> list[str]:
    """What a file's metadata calls it."""
    return [metadata[key] for key in _TITLES if key in metadata]


def sounds_few_step(name: str) -> bool:
    """Whether a name or title has a word that few-step models use."""
    return _FEW_STEPS.search(name) is not None


def published_as(title: str) -> str | None:
    """The `spacing` of the published LoRA or merge that has this name. A style trained on top of one has another."""
    return next((spacing for spacing, pattern in _PUBLISHED.items() if pattern.search(title)), None)


def merged_into(location: Location, grid: Grid, metadata: Mapping[str, str]) -> str | None:
    """The `spacing` of the LoRA that the transformer is known to hold, or UNKNOWN if it only sounds like one."""
    if grid.steps != GRID_STEPS:  # it states its own schedule
        return None
    # What the metadata says comes before the name, which anyone may have changed.
    clues = [*_loras_saved_in(metadata), *titles(metadata), location.path.name]
    for clue in clues:
        if spacing := published_as(clue):
            return spacing
    return UNKNOWN if any(map(sounds_few_step, clues)) else None


def _loras_saved_in(metadata: Mapping[str, str]) -> Iterator[str]:
    """The LoRAs on the way to ComfyUI's save node, which writes its graph into the file."""
    try:
        graph = json.loads(metadata["prompt"])
        node = next(node for node in graph.values() if node["class_type"] in _SAVE_NODES)
        for _ in graph:  # no way is longer, unless it is a loop
            source, _slot = node["inputs"]["model"]
            node = graph[source]
            if "lora_name" in node["inputs"] and node["inputs"].get("strength_model"):
                yield str(node["inputs"]["lora_name"])
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError):
        return  # the way ends at the loader, or this is no such graph
