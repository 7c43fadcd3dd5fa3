"""The measurements behind `h3-kiln bench`."""

import functools
import importlib.metadata
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import torch

from ...engine.blocks.fast_block import FastBlocks
from ...engine.devices import running_on
from ...engine.formats import matrix_bytes, to_matrix
from ...engine.kernels.kernel_set import ATTENTIONS, KernelSet
from ...engine.kernels.probes import RandomTensors, relative_error, seconds
from ...engine.kernels.trial import LORA_RANK, LORA_SCALE, TOLERANCE
from ...engine.layout import MODALITIES
from ...engine.progress import Progress
from ...engine.size import Size
from ...engine.weights import RELEASED, Block
from ...errors import KilnError, NoRoomError
from ...memory.budget import budget, gigabytes, release_unused
from ...memory.kernel_cache import choose_kernels, survey
from ...memory.kernel_settings import device_name, versions
from . import baselines
from .baselines import Case, Step

FORMAT = 2  # of the report
# How far one block may be off diffusers'. Quantising the weights adds as much error as quantising the activations.
LIMITS = {
    "ours bf16": TOLERANCE["bf16"],
    **{f"ours {precision}": math.sqrt(2) * TOLERANCE[precision] for precision in ("int8", "fp8", "nvfp4")},
}
MAY_FAIL = ("ComfyUI", "floor int8", "floor fp8")  # they are left out where they cannot run
MOST_GPU_LAYERS = 4
Say = Callable[[str], None]


@dataclass(frozen=True)
class Check:
    kernel: str
    verdict: str


@dataclass(frozen=True)
class Timing:
    seconds: float  # for one block
    error: float | None  # against diffusers' block


@dataclass(frozen=True)
class CaseReport:
    rows: int
    floor: str  # the fastest one
    results: dict[str, Timing]


@dataclass(frozen=True)
class Report:
    format: int
    device: str
    threads: int
    versions: dict[str, str]
    layers: int
    rounds: int
    checks: list[Check]
    kernels: dict[str, dict[str, str]]  # by precision
    cases: dict[str, CaseReport]
    wrong: list[str]
    notes: list[str]


def _layers(device: torch.device, wanted: int | None, precisions: Sequence[str], rows: int, widened: bool) -> int:
    """How many blocks to run."""
    config = RELEASED
    values = sum(map(math.prod, config.matrix_shapes))
    layer = 3 * values  # the bf16 block, and ComfyUI's reordered `up`
    if widened:
        layer += 4 * values  # the floor's fp32 copy
    for precision in set(precisions) - {"bf16"}:
        layer += sum(matrix_bytes(shape, precision) for shape in config.matrix_shapes)
    # diffusers' AdaLN, the floors' inputs and the largest baseline's temporaries.
    rest = 18 * config.hidden_size**2 + rows * (24 * config.hidden_size + 26 * config.inner_dim + 16 * config.ffn_dim)
    room = budget(device).device
    most = MOST_GPU_LAYERS if device.type == "cuda" else 1
    layers = wanted or max(1, min(most, (room - rest) // layer))
    if rest + layers * layer > room:
        raise NoRoomError(
            f"The benchmark needs {gigabytes(rest + layers * layer)} and {gigabytes(room)} is available. "
            "Ask for fewer --layers or --precisions, or for smaller --cases."
        )
    return layers


def _checks(device: torch.device, precisions: Sequence[str]) -> list[Check]:
    """Every candidate that the device is offered, against the plain one."""
    verdicts = {}
    for precision in precisions:
        for found in survey(device, RELEASED, precision, Progress()):
            kernel = f"{found.slot}={found.name}"
            if found.slot not in ("dense", "sdpa", "pointwise"):
                kernel = f"{precision} {kernel}"
            verdicts[kernel] = found.fault or ("agrees; in use" if found.in_use else "agrees")
    if device.type == "cuda":
        for name in ATTENTIONS[1:]:
            try:
                choose_kernels(device, RELEASED, "bf16", name, Progress())
                verdicts[f"attention={name}"] = "agrees, lossy"
            except KilnError as error:
                verdicts[f"attention={name}"] = str(error)
    return [Check(kernel, verdict) for kernel, verdict in verdicts.items()]


def _quantised(block: Block, precision: str, make: RandomTensors) -> Block:
    if precision == "bf16":
        return block
    if precision == "w4a8":  # it only comes from files, so these weights are not the others'
        return make.block(RELEASED, precision)
    weights = block.qkv.dense(), block.out.dense(), baselines.gate_first(block.up.dense()), block.down.dense()
    qkv, out, up, down = (to_matrix(weight, precision) for weight in weights)
    return replace(block, qkv=qkv, out=out, up=up, down=down, gate_first=True)


def _ours(case: Case, blocks: Sequence[Block], precision: str, lora: bool) -> list[Step]:
    device = case.modulation.device
    runner = FastBlocks(
        RELEASED, case.layout, choose_kernels(device, RELEASED, precision, "exact", Progress(), lora=lora)
    )
    if lora:
        branches = RandomTensors(device).lora(RELEASED, LORA_RANK, LORA_SCALE)
        blocks = [replace(block, branches=branches) for block in blocks]
    return [functools.partial(runner, block=block, modulation=case.modulation, last=False) for block in blocks]


def _builders(
    case: Case, blocks: Mapping[str, list[Block]], chosen: Mapping[str, KernelSet], core: ModuleType | None
) -> dict[str, Callable[[], Sequence[Step]]]:
    """By name, what makes each contender other than diffusers' block."""
    builders: dict[str, Callable[[], Sequence[Step]]] = {}
    for precision in chosen:
        builders[f"ours {precision}"] = functools.partial(_ours, case, blocks[precision], precision, lora=False)
        builders[f"ours {precision} + LoRA"] = functools.partial(_ours, case, blocks[precision], precision, lora=True)
    if core:
        builders["ComfyUI"] = functools.partial(baselines.core, core, case, blocks["bf16"])
    builders["floor bf16"] = functools.partial(baselines.floor, case, blocks["bf16"])
    for precision in ("int8", "fp8"):
        if precision in chosen and chosen[precision].matmul != "decoded":
            builders[f"floor {precision}"] = functools.partial(baselines.floor, case, blocks[precision])
    return builders


def _time(contenders: Mapping[str, Sequence[Step]], x: torch.Tensor, rounds: int, say: Say) -> dict[str, float]:
    """Each one's best time for a block."""

    def run(steps: Sequence[Step], y: torch.Tensor) -> None:
        for step in steps:
            y = step(y)

    times: dict[str, list[float]] = {who: [] for who in contenders}
    for number in range(1, rounds + 1):
        say(f"  round {number} of {rounds}")
        for who, steps in contenders.items():
            times[who].append(seconds(functools.partial(run, steps, x.clone()), x.device) / len(steps))
    return {who: min(own) for who, own in times.items()}


def _case(
    case: Case,
    stock: Sequence[Step],
    builders: Mapping[str, Callable[[], Sequence[Step]]],
    rounds: int,
    notes: list[str],
    say: Say,
) -> CaseReport:
    x = RandomTensors(case.modulation.device).normal(case.layout.rows, RELEASED.hidden_size, std=0.1)
    contenders = {"stock": stock}
    expected = stock[0](x)
    errors = {}
    for who, build in builders.items():
        say(f"  checking {who}")
        try:
            steps = build()
            found = steps[0](x.clone())
        except Exception as error:
            if who not in MAY_FAIL:
                raise
            notes.append(f"{who} is left out at {len(x)} rows: it raises {error!r}.")
            continue
        contenders[who] = steps
        if who in LIMITS or who == "ComfyUI":
            errors[who] = relative_error(found, expected)
    times = _time(contenders, x, rounds, say)
    floors = [who for who in times if who.startswith("floor")]
    results = {who: Timing(time, errors.get(who)) for who, time in times.items()}
    return CaseReport(len(x), min(floors, key=times.__getitem__), results)


def _wrong(cases: Mapping[str, CaseReport]) -> list[str]:
    lines = []
    for name, case in cases.items():
        for who, limit in LIMITS.items():
            error = case.results[who].error if who in case.results else None
            if error is not None and error > limit:
                lines.append(f"{who} is WRONG in {name}: {error:.1%} off stock, where {limit:.0%} is the limit.")
    return lines


def measure(
    device: torch.device,
    cases: Mapping[str, Sequence[int]],
    precisions: Sequence[str],
    layers: int | None,
    rounds: int,
    comfyui: Path | None,
    say: Say,
) -> Report:
    """Each case is its text rows, and then the picture's and each reference's side in rows."""
    with running_on(device):
        notes = []
        try:
            core: ModuleType | None = baselines.find_core(comfyui, device)
        except baselines.NoCoreError as error:
            core = None
            notes.append(f"ComfyUI's block is left out: {error}.")
        plain = choose_kernels(device, RELEASED, "bf16", "exact", Progress())
        rows = max(text + sum(side * side for side in sides) for text, *sides in cases.values())
        layers = _layers(device, layers, precisions, rows, plain.dense == "widened")
        say("Checking the kernels")
        chosen = {each: choose_kernels(device, RELEASED, each, "exact", Progress()) for each in precisions}
        checks = _checks(device, precisions)

        say(f"Making the weights of {layers} of {RELEASED.num_layers} layers")
        make = RandomTensors(device)
        blocks = {"bf16": [make.block(RELEASED, "bf16") for _ in range(layers)]}
        for precision in precisions:
            blocks[precision] = [_quantised(block, precision, make) for block in blocks["bf16"]]
        modulation = make.modulation(RELEASED)[:MODALITIES].repeat(2, 1, 1)
        results = {}
        for name, (text, *sides) in cases.items():
            say(f"Timing {name}")
            layout = make.layout(RELEASED, text, *(Size(side, side) for side in sides))
            case = Case(RELEASED, layout, plain, modulation)
            builders = _builders(case, blocks, chosen, core)
            results[name] = _case(case, baselines.stock(case, blocks["bf16"]), builders, rounds, notes, say)
            release_unused(device)
    wrong = _wrong(results)
    return Report(
        format=FORMAT,
        device=device_name(device),
        threads=torch.get_num_threads(),
        versions=versions() | {"diffusers": importlib.metadata.version("diffusers")},
        layers=layers,
        rounds=rounds,
        checks=checks,
        kernels={precision: kernels.describe() for precision, kernels in chosen.items()},
        cases=results,
        wrong=wrong,
        notes=notes + wrong,
    )
