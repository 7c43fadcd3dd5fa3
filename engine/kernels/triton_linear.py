"""The pack's own matmul in bf16, fp8 or int8, with the scales, a LoRA and an epilogue before the only rounding."""

from dataclasses import dataclass, replace

import torch

from ..adapters import RANK_MULTIPLE
from ..formats.base import Scaled
from .tilings import DEFAULT_TILING, TILINGS, Tiling

Tensor = torch.Tensor
Arguments = dict[str, Tensor | int | float | None]


@dataclass(frozen=True)
class NormAndRotary:
    """The epilogue of the matmul that gives q, k and v. It leaves v as it is."""

    norms: Tensor  # [2, head dim]: q's gains and k's
    cos: Tensor  # as `Eager.rotary` gives them
    sin: Tensor
    half: int  # of the rotated channels
    eps: float


@dataclass(frozen=True)
class SwiGlu:
    """The epilogue that gates one half of the columns with the other."""

    gate_first: bool


@dataclass(frozen=True)
class GatedAdd:
    """The epilogue that adds the result to `out`, each row times the gate of its kind."""

    gates: Tensor  # [kinds, columns]
    kinds: Tensor  # [rows]


Epilogue = NormAndRotary | SwiGlu | GatedAdd


@dataclass(frozen=True)
class HalfLora:
    """A LoRA whose first matmul is done."""

    low: Tensor  # x @ down.T
    up: Tensor


def half_lora(x: Scaled, down: Tensor, up: Tensor) -> HalfLora:
    """Its tiles are as narrow as the least rank, so that one compiled kernel serves every rank."""
    low = down.new_empty(len(x.values), len(down))
    linear(x, down, low, replace(TILINGS[DEFAULT_TILING], columns=RANK_MULTIPLE))
    return HalfLora(low, up)


def linear(
    x: Scaled,
    weight: Tensor,
    out: Tensor,
    tiling: Tiling,
    epilogue: Epilogue | None = None,
    weight_scales: Tensor | None = None,
    lora: HalfLora | None = None,
) -> None:
    """Writes x @ weight.T to `out`. `weight_scales` has one for each of the weight's rows."""
    values = x.values.contiguous()
    outputs, inputs = weight.shape
    width = _tile_width(outputs, tiling, epilogue)
    step = tiling.depth_bytes // weight.element_size()
    if outputs % width or inputs % step or not weight.is_contiguous():
        raise ValueError(f"a weight of {outputs} x {inputs} is not made of whole tiles")
    arguments: Arguments = {
        "x": values,
        "w": weight,
        "out": out,
        "x_scale": x.rows,
        "w_scale": weight_scales,
        "M": len(values),
        "N": outputs,
        "K": inputs,
        "out_stride": out.stride(0),
        "BM": tiling.rows,
        "BN": width,
        "BK": step,
        "PERSISTENT": tiling.persistent,
    }
    if lora is None:
        # Rank 0 reads neither tensor, and so needs no kernel of its own.
        arguments |= {"low": out, "up": out, "rank": 0}
    else:
        arguments |= {"low": lora.low, "up": lora.up, "rank": lora.up.shape[1]}
    programs = -(-len(values) // tiling.rows) * (outputs // width)
    if tiling.persistent:
        programs = min(programs, multiprocessors(out.device))
    launch(programs, tiling, arguments | _epilogue_arguments(epilogue))


def _tile_width(outputs: int, tiling: Tiling, epilogue: Epilogue | None) -> int:
    if isinstance(epilogue, NormAndRotary):
        return epilogue.norms.shape[1]
    power_of_two = outputs & -outputs  # the largest that divides them
    return min(tiling.columns, power_of_two)


def _epilogue_arguments(epilogue: Epilogue | None) -> Arguments:
    arguments: Arguments = {"norms": None, "cos": None, "sin": None, "HALF": 0, "eps": 0.0}
    arguments |= {"SWIGLU": False, "gate_half": 0, "gates": None, "kinds": None, "gate_stride": 0}
    match epilogue:
        case NormAndRotary(norms, cos, sin, half, eps):
            arguments |= {"norms": norms, "cos": cos, "sin": sin, "HALF": half, "eps": eps}
        case SwiGlu(gate_first):
            arguments |= {"SWIGLU": True, "gate_half": 0 if gate_first else 1}
        case GatedAdd(gates, kinds):
            arguments |= {"gates": gates, "kinds": kinds, "gate_stride": gates.stride(0)}
    return arguments


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def launch(programs: int, tiling: Tiling, arguments: Arguments) -> None:
    """Triton is imported here, since only a GPU has it."""
    from .triton_matmul import kernel

    kernel[(programs,)](**arguments, num_warps=tiling.warps, num_stages=tiling.stages)
