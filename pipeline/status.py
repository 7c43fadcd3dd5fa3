"""What is resident, the budget and the last run. It takes no lock, so it answers while a picture is being made."""

import dataclasses
from typing import Any

import torch

from .. import settings
from ..memory.budget import gigabytes
from ..memory.disk_cache import ENCODINGS, PREPARED
from ..memory.encoding_cache import IN_MEMORY
from ..memory.stage_stats import STAGE_STATS
from ..memory.weight_cache import CACHE


def status(device: torch.device) -> dict[str, Any]:
    budget = CACHE.budget(device)
    return {
        "device": str(device),
        "unified": budget.ram is None,
        "budget_bytes": budget.device,
        "host_budget_bytes": budget.ram,
        "cap_bytes": budget.cap,
        "resident_bytes": CACHE.held(),
        "components": CACHE.describe(),
        "encodings_bytes": IN_MEMORY.nbytes,
        "disk_cache_bytes": sum(sum(store.groups().values()) for store in (PREPARED, ENCODINGS)),
        "disk_cache_bound_bytes": settings.cache_bound(),
        "last_run": {
            **STAGE_STATS.last_picture,
            "stages": [dataclasses.asdict(stage) for stage in STAGE_STATS.last_run],
        },
    }


def as_text(facts: dict[str, Any]) -> str:
    memory = "unified memory" if facts["unified"] else f"and {gigabytes(facts['host_budget_bytes'])} on the host"
    lines = [f"Budget: {gigabytes(facts['budget_bytes'])} on {facts['device']}, {memory}"]
    lines += [f"Resident: {gigabytes(facts['resident_bytes'])}"]
    for part in facts["components"]:
        sizes = f"{gigabytes(part['resident_bytes'])} of {gigabytes(part['total_bytes'])}"
        lines.append(f"  {part['kind']} {part['model']} ({part['precision']}): {sizes}")
    if kernels := facts["last_run"].get("kernels"):
        lines.append("Last run: " + ", ".join(f"{name} {choice}" for name, choice in kernels.items()))
    for stage in facts["last_run"]["stages"]:
        peak = "not measured" if stage["peak_bytes"] is None else gigabytes(stage["peak_bytes"])
        predicted = gigabytes(stage["predicted_bytes"])
        lines.append(f"  {stage['name']}: {stage['seconds']:.2f} s, peak {peak} (predicted {predicted})")
    return "\n".join(lines)
