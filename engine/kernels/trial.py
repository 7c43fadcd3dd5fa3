"""Checking a candidate on the device: it must agree with the plain kernel on random data, and repeat its own result.

The probes make every kind of call that a picture will make, so they also do all the compiling.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from ..blocks.fast_block import FastBlocks
from ..devices import out_of_memory, running_on, synchronize
from ..emphasis import emphasis_of
from ..formats import to_matrix
from ..formats.base import Scaled
from ..layout import Layout
from ..size import Size
from ..weights import Block, TransformerConfig
from . import compiler, weighted_attention
from .kernel_set import KernelSet
from .probes import RandomTensors, relative_error
from .table import NARROWEST_COMPILED, PLAIN, Target
from .vae_ops import DecoderOps, DecoderShape

Tensor = torch.Tensor
# Gives its results by name. It is called once with the plain kernels, and twice with the candidate.
Probe = Callable[[KernelSet], dict[str, Tensor]]

# By the format of the activations: about twice what a sound kernel differs by over a random block.
TOLERANCE = {"bf16": 0.03, "int8": 0.05, "fp8": 0.12, "nvfp4": 0.4}
LOSSY_TOLERANCE = 0.12
LORA_RANK, LORA_SCALE = 32, 0.3
DECODER_ROWS = 8 * 261  # a batch of the released VAE's tiles


class DeviceLostError(Exception):
    """A candidate left the device unusable for the rest of this process."""


class _CancelledError(Exception):
    """Carries what the caller's `tick` raised past the handler for a candidate's own errors."""


class _GraphsLostError(Exception):
    """A graph that was checked would have to be compiled again."""


def find_fault(target: Target, slot: str, candidate: KernelSet, tick: Callable[[], None]) -> str | None:
    """Why `candidate`'s kernel for that slot is unfit, or None. The slot may also be "attention", for the lossy kinds.

    `tick` is called before each probe and each compilation, and may raise to cancel.
    """

    def before_compiling() -> None:
        try:
            tick()
        except Exception as error:
            raise _CancelledError from error

    plain = _plain_beside(slot, candidate)
    with running_on(target.device):
        for probe in _probes(target, slot, candidate):
            tick()
            expected = probe(plain)
            synchronize(target.device)  # from here on, a failure is the candidate's
            try:
                with compiler.checking(before_compiling):
                    fault = _compare(probe, candidate, expected, _tolerance(slot, candidate))
            except _CancelledError as cancel:
                raise cancel.__cause__ or cancel from None
            except Exception as error:  # compilers and extensions raise every kind
                if out_of_memory(error):
                    raise
                fault = _describe(error)
                if not _responds(target.device):
                    raise DeviceLostError(fault) from error
            if fault:
                return fault
    return None


def graphs_are_loaded(target: Target, kernels: KernelSet) -> bool:
    """Whether torch still has the graphs that were checked.

    Another node pack may have reset dynamo, or changed a setting of torch that every graph depends on.
    """

    def refuse() -> None:
        raise _GraphsLostError

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.bfloat16, device=target.device)

    try:
        with running_on(target.device), compiler.checking(refuse):
            if target.transformer and kernels.pointwise == "compiled":
                width = 2 * target.transformer.ffn_dim
                kernels.ops.swiglu(Scaled(zeros(2, width)), gate_first=False, to=None)
            if target.decoder and kernels.vae == "compiled":
                width = 2 * target.decoder.ffn_mult * target.decoder.width
                DecoderOps(compiled=True).gated(zeros(2, width), zeros(width))
    except _GraphsLostError:
        return False
    return True


def _plain_beside(slot: str, candidate: KernelSet) -> KernelSet:
    if slot == "attention":
        return candidate.using("attention", "exact")
    # No compiled kernel takes part, so that a graph which is new in this check is not compared with itself.
    plain = replace(candidate, pointwise="eager", matmul="decoded", epilogue="separate")
    return plain.using(slot, PLAIN[slot])


def _tolerance(slot: str, candidate: KernelSet) -> float:
    if slot == "attention":
        return LOSSY_TOLERANCE
    return TOLERANCE[candidate.activations if slot in ("matmul", "epilogue", "tiling") else "bf16"]


def _compare(probe: Probe, candidate: KernelSet, expected: dict[str, Tensor], tolerance: float) -> str | None:
    found = probe(candidate)
    for name in expected:
        error = relative_error(found[name], expected[name])
        if error > tolerance:
            return f"its {name} differs from the plain one by {error:.1%}"
    again = probe(candidate)
    if not all(torch.equal(found[name], again[name]) for name in found):
        return "it does not repeat its own result"
    return None


def _describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"it raises {type(error).__name__}: {first_line:.200}"


def _responds(device: torch.device) -> bool:
    """After an illegal access or instruction, every further call to CUDA fails too."""
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


def _probes(target: Target, slot: str, candidate: KernelSet) -> Iterator[Probe]:
    make = RandomTensors(target.device)
    if slot == "vae":
        assert target.decoder is not None
        yield decoder_probe(make, target.decoder)
    elif slot == "dense":
        yield _linear_probe(make, "bf16")
    elif target.transformer is None:
        yield _linear_probe(make, target.precision)
    elif slot in ("sdpa", "attention"):
        yield from _attention_probes(make, target, candidate)
    else:
        yield from _block_probes(make, target, slot, candidate)


def _linear_probe(make: RandomTensors, precision: str) -> Probe:
    side = 4096 if make.device.type == "cuda" else 512
    x = make.normal(side // 2, side)
    matrix = to_matrix(make.normal(side, side), precision)
    return lambda kernels: {"result": kernels.project(Scaled(x), matrix).plain()}


def _attention_probes(make: RandomTensors, target: Target, candidate: KernelSet) -> Iterator[Probe]:
    assert target.transformer is not None
    rows, heads = (4100, 16) if make.device.type == "cuda" else (260, 2)
    q, k, v = make.normal(rows, 3, heads, target.transformer.attention_head_dim).unbind(1)
    if candidate.attention != "sol":  # which is always given every row
        q = q[3:]  # the last block has fewer queries than keys
    yield lambda kernels: {"result": kernels.attend(q, k, v)}
    if target.weighted:
        # So large that these few keys get a good share of the attention.
        emphasis = emphasis_of(torch.tensor([1, 4, 3.5, -1, 4]), make.device)
        yield lambda kernels: {"weighted result": weighted_attention.attend(kernels, emphasis, q, k, v.clone())}


def decoder_probe(make: RandomTensors, shape: DecoderShape) -> Probe:
    """Each of the decoder's kernels once."""
    x, y = make.normal(2, DECODER_ROWS, shape.width)
    bias = make.normal(shape.width)
    scale, norm = make.normal(2, shape.width).float()
    up = make.normal(DECODER_ROWS, 2 * shape.ffn_mult * shape.width)
    up_bias = make.normal(up.shape[1])
    cos, sin = make.normal(2, DECODER_ROWS, shape.rotated // 2)

    def run(kernels: KernelSet) -> dict[str, Tensor]:
        ops = DecoderOps(compiled=kernels.vae == "compiled")
        residual = x.float()
        return {
            "norm": ops.add_norm(residual, y, bias, scale, norm, shape.eps),
            "residual": residual,
            "rotary": ops.rotated(y, bias, cos, sin, shape.heads, shape.eps),
            "SwiGLU": ops.gated(up, up_bias),
        }

    return run


def _block_probes(make: RandomTensors, target: Target, slot: str, candidate: KernelSet) -> Iterator[Probe]:
    """A block in each form that takes other kernels."""
    assert target.transformer is not None
    config = target.transformer
    on_gpu = target.device.type == "cuda"
    if not on_gpu and not target.is_narrow and candidate.pointwise != "compiled":
        # The model's own widths would take a CPU many seconds, and only graphs depend on them.
        heads = max(1, NARROWEST_COMPILED // config.attention_head_dim)
        config = replace(config, hidden_size=NARROWEST_COMPILED, num_attention_heads=heads, ffn_dim=NARROWEST_COMPILED)
    side = 32 if on_gpu else 6
    layout = _turned_at_random(make, make.layout(config, 13, Size(side, side), Size(5, 3)))
    modulation = make.modulation(config)
    x = make.normal(layout.rows, config.hidden_size, std=0.1)  # small, so that the block's own work is what shows
    precision = "bf16" if slot == "pointwise" else target.precision
    # Gains this uneven move q and k by more than any tolerance if they are ignored or swapped.
    gain_q, gain_k = make.normal(2, config.attention_head_dim)
    block = replace(make.block(config, precision, shared=True), norm_q=gain_q, norm_k=gain_k)

    blocks = [block]
    if precision == "bf16":  # diffusers' files have the value first, and ComfyUI's the gate
        blocks.append(replace(block, gate_first=True))
    # A quantised matmul with a LoRA makes the calls that a file's unquantised layers make too.
    if slot == "matmul" or (target.lora and slot != "pointwise"):
        lora = make.lora(config, LORA_RANK, LORA_SCALE)
        blocks += [replace(each, branches=lora) for each in blocks]
    for each in blocks:
        yield functools.partial(_run_block, config, layout, x, each, modulation)


def _turned_at_random(make: RandomTensors, layout: Layout) -> Layout:
    """At a small picture's own angles most channels barely turn, which would hide a wrong rotary."""
    angles = make.normal(layout.rows, layout.cos.shape[1] // 2, std=torch.pi).float().repeat(1, 2)
    return replace(layout, cos=angles.cos(), sin=angles.sin())


def _run_block(
    config: TransformerConfig, layout: Layout, x: Tensor, block: Block, modulation: Tensor, kernels: KernelSet
) -> dict[str, Tensor]:
    """q, k and v are compared by themselves, since attention over random rows would average their faults away."""
    results: dict[str, Tensor] = {}

    def note_and_pass_v(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        results.update(q=q, k=k, v=v)
        return v

    results["result"] = FastBlocks(config, layout, kernels)(x.clone(), block, modulation, False, note_and_pass_v)
    return results
