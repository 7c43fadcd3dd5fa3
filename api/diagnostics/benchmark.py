"""The measurements behind `h3-kiln bench`."""

import functools
import importlib.metadata
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...engine.blocks.fast_block import FastBlocks
from ...engine.formats import matrix_bytes, to_matrix
from ...engine.kernels.kernel_set import ATTENTIONS, KernelSet
from ...engine.kernels.probes import RandomTensors, relative_error, seconds
from ...engine.kernels.trial import LORA_RANK, Trial
from ...engine.layout import MODALITIES
from ...engine.progress import Progress
from ...engine.weights import RELEASED, Block
from ...errors import NoRoomError
from ...memory.budget import budget, gigabytes, release_unused
from ...memory.kernel_cache import choose_kernels, device_name, versions
from . import baselines
from .baselines import Case, Step

# How far one block may be off stock's, with weights and activations both quantised.
LIMITS = {"ours bf16": 0.03, "ours int8": 0.07, "ours fp8": 0.17, "ours nvfp4": 0.55}
Say = Callable[[str], None]


def _layers(device: torch.device, wanted: int | None, precisions: Sequence[str], rows: int, widened: bool) -> int:
    c = RELEASED
    # The bf16 blocks, ComfyUI's reordered `up`, the quantised ones and the floor's fp32 copy.
    layer = sum(map(math.prod, c.matrix_shapes)) * (3 + 4 * widened)
    layer += sum(matrix_bytes(shape, p) for shape in c.matrix_shapes for p in precisions if p != "bf16")
    # Stock's AdaLN, the floors' inputs and the largest baseline's temporaries.
    rest = 18 * c.hidden_size**2 + rows * (24 * c.hidden_size + 26 * c.inner_dim + 16 * c.ffn_dim)
    room = budget(device).device
    layers = wanted or max(1, min(4 if device.type == "cuda" else 1, int((room - rest) // layer)))
    if rest + layers * layer > room:
        raise NoRoomError(
            f"The benchmark needs {gigabytes(rest + layers * layer)} and {gigabytes(room)} is available. "
            "Ask for fewer --layers or --precisions, or for smaller --cases."
        )
    return layers


def _checks(device: torch.device, chosen: Mapping[str, KernelSet]) -> list[dict[str, Any]]:
    """Every candidate against the plain one, afresh, whatever is remembered."""
    checks: dict[str, dict[str, Any]] = {}
    for precision, kernels in chosen.items():
        trial = Trial(device, RELEASED, precision, Progress())
        for slot in trial.slots:
            prefix = f"{precision} {slot}" if slot in ("pointwise", "matmul") else slot
            names = trial.candidates(slot, kernels)
            if len(names) == 1 or f"{prefix}={names[0]}" in checks:
                continue
            tried = trial.contest(slot, kernels, names, timed=True)
            for name in names:
                verdict = tried.faults.get(name, "agrees") + "; in use" * (getattr(kernels, slot) == name)
                checks[f"{prefix}={name}"] = {"seconds": tried.seconds.get(name), "verdict": verdict}
    for name in ATTENTIONS[1:] if device.type == "cuda" else ():
        tried = trial.contest("attention", kernels, [name], timed=True)
        checks[f"attention={name}"] = {
            "seconds": tried.seconds.get(name),
            "verdict": tried.faults.get(name, "agrees, lossy"),
        }
    return [{"kernel": name, **check} for name, check in checks.items()]


def _quantised(block: Block, precision: str, make: RandomTensors) -> Block:
    if precision == "bf16":
        return block
    if precision == "w4a8":  # it only comes from files, so these weights are not the others'
        return make.block(RELEASED, precision)
    weights = block.qkv.dense(), block.out.dense(), baselines.gate_first(block.up.dense()), block.down.dense()
    qkv, out, up, down = (to_matrix(weight, precision) for weight in weights)
    return replace(block, qkv=qkv, out=out, up=up, down=down, gate_first=True)


def _time(contenders: Mapping[str, Sequence[Step]], x: torch.Tensor, rounds: int, say: Say) -> dict[str, float]:
    def run(steps: Sequence[Step], y: torch.Tensor) -> None:
        for step in steps:
            y = step(y)

    best = dict.fromkeys(contenders, math.inf)
    for number in range(1, rounds + 1):
        say(f"  round {number} of {rounds}")
        for who, steps in contenders.items():
            best[who] = min(best[who], seconds(functools.partial(run, steps, x.clone()), x.device) / len(steps))
    return best


def _case(
    case: Case,
    blocks: Mapping[str, list[Block]],
    chosen: Mapping[str, KernelSet],
    core: Any,
    rounds: int,
    notes: list[str],
    say: Say,
) -> dict[str, Any]:
    x = RandomTensors(case.modulation.device).normal(case.layout.rows, RELEASED.hidden_size, std=0.1)
    builders: dict[str, Callable[[], Sequence[Step]]] = {}

    def ours(precision: str, lora: bool) -> Sequence[Step]:
        kernels = choose_kernels(x.device, RELEASED, precision, "exact", Progress(), lora=lora)
        runner, branches = (
            FastBlocks(RELEASED, case.layout, kernels),
            RandomTensors(x.device).lora(RELEASED, LORA_RANK, 0.3),
        )
        adapted = (replace(block, branches=branches if lora else {}) for block in blocks[precision])
        return [functools.partial(runner, block=block, modulation=case.modulation, last=False) for block in adapted]

    builders |= {
        f"ours {p}{' + LoRA' * lora}": functools.partial(ours, p, lora) for p in chosen for lora in (False, True)
    }
    if not isinstance(core, str):
        builders["ComfyUI"] = functools.partial(baselines.core, core, case, blocks["bf16"])
    for kind in ("bf16", *(p for p in ("int8", "fp8") if p in chosen and chosen[p].matmul != "decoded")):
        builders[f"floor {kind}"] = functools.partial(baselines.floor, case, blocks[kind])
    contenders: dict[str, Sequence[Step]] = {"stock": baselines.stock(case, blocks["bf16"])}
    expected, errors = contenders["stock"][0](x), {}
    for who, build in builders.items():
        say(f"  checking {who}")
        try:
            steps = build()
            found = steps[0](x.clone())
        except Exception as error:
            if who not in ("ComfyUI", "floor int8", "floor fp8"):
                raise
            notes.append(f"{who} is left out at {len(x)} rows: it raises {error!r}.")
            continue
        contenders[who] = steps
        if who in LIMITS or who == "ComfyUI":
            errors[who] = relative_error(found, expected)
    times = _time(contenders, x, rounds, say)
    return {
        "rows": len(x),
        "floor": min((who for who in times if who.startswith("floor")), key=times.__getitem__),
        "results": {who: {"seconds": time, "error": errors.get(who)} for who, time in times.items()},
    }


@torch.inference_mode()
def measure(
    device: torch.device,
    cases: Mapping[str, Sequence[int]],
    precisions: Sequence[str],
    layers: int | None,
    rounds: int,
    comfyui: Path | None,
    say: Say,
) -> dict[str, Any]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    core = baselines.find_core(comfyui, device)
    notes = [f"ComfyUI's block is left out: {core}."] if isinstance(core, str) else []
    plain = choose_kernels(device, RELEASED, "bf16", "exact", Progress())
    rows = max(text + sum(side * side for side in sides) for text, *sides in cases.values())
    layers = _layers(device, layers, precisions, rows, plain.dense == "widened")
    say("Checking the kernels")
    chosen = {precision: choose_kernels(device, RELEASED, precision, "exact", Progress()) for precision in precisions}
    checks = _checks(device, chosen)

    say(f"Making the weights of {layers} of {RELEASED.num_layers} layers")
    make = RandomTensors(device)
    blocks = {"bf16": [make.block(RELEASED, "bf16") for _ in range(layers)]}
    blocks |= {precision: [_quantised(block, precision, make) for block in blocks["bf16"]] for precision in precisions}
    modulation = make.modulation(RELEASED)[:MODALITIES].repeat(2, 1, 1)
    results = {}
    for name, (text, *sides) in cases.items():
        say(f"Timing {name}")
        layout = make.layout(RELEASED, text, *((side, side) for side in sides))
        results[name] = _case(Case(RELEASED, layout, plain, modulation), blocks, chosen, core, rounds, notes, say)
        release_unused(device)
    wrong = [
        f"{who} is WRONG in {name}: {result['error']:.1%} off stock, where {LIMITS[who]:.0%} is the limit."
        for name, case in results.items()
        for who, result in case["results"].items()
        if who in LIMITS and result["error"] > LIMITS[who]
    ]
    return {
        "format": 1,
        "device": device_name(device),
        "threads": torch.get_num_threads(),
        "versions": versions() | {"diffusers": importlib.metadata.version("diffusers")},
        "layers": layers,
        "rounds": rounds,
        "checks": checks,
        "kernels": {precision: kernels.describe() for precision, kernels in chosen.items()},
        "cases": results,
        "wrong": wrong,
        "notes": notes + wrong,
    }
