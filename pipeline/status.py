"""What is resident, the budget and the last run. It takes no lock, so it answers while a picture is being made."""

import dataclasses
from typing import Any, TypedDict

import torch

from .. import settings
from ..memory.budget import gigabytes
from ..memory.disk_cache import ENCODINGS, PREPARED
from ..memory.encoding_cache import IN_MEMORY
from ..memory.stage_stats import STAGE_STATS, Stage
from ..memory.weight_cache import CACHE, ComponentStatus


class Status(TypedDict):
    """As the route sends it."""

    device: str
    unified: bool
    budget_bytes: int
    host_budget_bytes: int | None
    cap_bytes: int | None
    resident_bytes: int
    components: list[ComponentStatus]
    encodings_bytes: int
    disk_cache_bytes: int
    disk_cache_bound_bytes: int
    last_run: dict[str, Any]  # its canvas, tokens, precision and kernels, if there has been one, and its stages


def status(device: torch.device) -> Status:
    budget = CACHE.budget(device)
    stages = [dataclasses.asdict(stage) for stage in STAGE_STATS.last_run]
    return Status(
        device=str(device),
        unified=budget.ram is None,
        budget_bytes=budget.device,
        host_budget_bytes=budget.ram,
        cap_bytes=budget.cap,
        resident_bytes=CACHE.held(),
        components=CACHE.describe(),
        encodings_bytes=IN_MEMORY.nbytes,
        disk_cache_bytes=sum(sum(store.groups().values()) for store in (PREPARED, ENCODINGS)),
        disk_cache_bound_bytes=settings.cache_bound(),
        last_run={**STAGE_STATS.last_picture, "stages": stages},
    )


def describe_stage(stage: Stage) -> str:
    peak = "not measured" if stage.peak_bytes is None else gigabytes(stage.peak_bytes)
    return f"{stage.name}: {stage.seconds:.2f} s, peak {peak} (predicted {gigabytes(stage.predicted_bytes)})"


def as_text(facts: Status) -> str:
    ram = facts["host_budget_bytes"]
    memory = "unified memory" if ram is None else f"and {gigabytes(ram)} on the host"
    lines = [
        f"Budget: {gigabytes(facts['budget_bytes'])} on {facts['device']}, {memory}",
        f"Resident: {gigabytes(facts['resident_bytes'])}",
    ]
    for part in facts["components"]:
        sizes = f"{gigabytes(part['resident_bytes'])} of {gigabytes(part['total_bytes'])}"
        lines.append(f"  {part['kind']} {part['model']} ({part['precision']}): {sizes}")
    kernels = facts["last_run"].get("kernels")
    if kernels:
        lines.append("Last run: " + ", ".join(f"{name} {choice}" for name, choice in kernels.items()))
    lines += [f"  {describe_stage(Stage(**stage))}" for stage in facts["last_run"]["stages"]]
    return "\n".join(lines)
