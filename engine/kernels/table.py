"""Which kernels a device gets. They follow from the device, its libraries and the request, and never from a timing."""

import platform
from dataclasses import dataclass

import torch

from ..formats import FORMATS
from ..weights import TransformerConfig
from .kernel_set import CHOICES, KernelSet
from .tilings import DEFAULT_TILING
from .vae_ops import DecoderShape

# By slot, the candidate that runs anywhere, and that the others are compared with.
PLAIN = {
    "dense": "widened",
    "sdpa": "widened",
    "pointwise": "eager",
    "matmul": "decoded",
    "epilogue": "separate",
    "tiling": DEFAULT_TILING,
    "vae": "eager",
}
NARROWEST_COMPILED = 1024  # a narrower model has too little work to repay compiling
MATMUL_MULTIPLE = 16  # 8-bit and 4-bit matmuls take only widths that this divides
# NVIDIA's compute capabilities.
AMPERE = (8, 0)
GB10 = (12, 1)
FIRST_WITH_MATMUL = {"int8": (7, 5), "fp8": (8, 9), "nvfp4": (10, 0)}
DATA_CENTRE_MAJORS = (9, 10)  # Hopper and Blackwell, whose newer instructions torch's flash attention does not use


@dataclass(frozen=True)
class Target:
    """What kernels are chosen for. Without a transformer, `precision` is that of single linear layers."""

    device: torch.device
    transformer: TransformerConfig | None
    precision: str = "bf16"
    lora: bool = False
    decoder: DecoderShape | None = None
    weighted: bool = False  # whether a prompt has weights, which take other attention kernels

    @property
    def slots(self) -> list[str]:
        """Those that it uses, in the order in which they are chosen."""
        unused = set()
        if self.transformer is None:
            unused |= {"sdpa", "pointwise", "epilogue", "tiling"}
        if self.precision == "bf16":
            unused.add("matmul")
        if self.decoder is None:
            unused.add("vae")
        return [slot for slot in CHOICES if slot not in unused]

    @property
    def is_narrow(self) -> bool:
        return self.transformer is not None and self.transformer.hidden_size < NARROWEST_COMPILED

    @property
    def unchosen(self) -> KernelSet:
        """The kernels before any slot is chosen."""
        return KernelSet(precision=self.precision, device=self.device.type)


def offered(slot: str, target: Target, kernels: KernelSet) -> list[str]:
    """The candidates that should run, given the earlier slots' `kernels`: the likely best first, the plain last."""
    offers = {
        "dense": lambda: ["native"],
        "sdpa": lambda: _attentions(target.device),
        "pointwise": lambda: _pointwise(target),
        "matmul": lambda: _matmuls(target),
        "epilogue": lambda: ["triton"] if _triton_can_run(target, kernels) else [],
        "tiling": lambda: list(CHOICES["tiling"]) if kernels.epilogue == "triton" else [],
        "vae": lambda: ["compiled"] if _decoder_repays_compiling(target) else [],
    }
    faster = [name for name in offers[slot]() if name != PLAIN[slot]]
    return [*faster, PLAIN[slot]]


def preferred(slot: str, target: Target, kernels: KernelSet) -> list[str]:
    """The candidates that are tried by default, in order. Only `h3-kiln tune` would choose the other offered ones."""
    slow_bf16 = target.device.type == "cpu" and not _cpu_has_bf16()
    stays_plain = {
        "dense": slow_bf16,
        "sdpa": slow_bf16 and not target.is_narrow,
        "epilogue": not _triton_is_ahead(target),
        "tiling": True,
    }
    if stays_plain.get(slot):
        return [PLAIN[slot]]
    return offered(slot, target, kernels)


def kitchen_runs_on_cuda() -> bool:
    """Whether comfy-kitchen would use its CUDA kernels. ComfyUI turns them off under a torch for CUDA 12."""
    try:
        import comfy_kitchen
    except ImportError:
        return False
    backend = comfy_kitchen.list_backends().get("cuda")
    return backend is not None and backend["available"] and not backend["disabled"]


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def _is_nvidia_from(device: torch.device, capability: tuple[int, int]) -> bool:
    return _is_nvidia(device) and torch.cuda.get_device_capability(device) >= capability


def _has_kitchen(device: torch.device) -> bool:
    # On some AMD cards comfy-kitchen's Triton kernels hang instead of raising.
    return _is_nvidia(device) and kitchen_runs_on_cuda()


def _onednn_has_bf16() -> bool:
    """This follows ONEDNN_MAX_CPU_ISA. On x86 it is true of any AVX-512, where oneDNN may emulate bf16."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _cpu_has_bf16() -> bool:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return _onednn_has_bf16()
    return _onednn_has_bf16() and torch.cpu._is_avx512_bf16_supported()


def _cpu_has_int8() -> bool:
    """Without AVX-512's VNNI, torch's int8 matmul is a slow loop, or saturates."""
    return _onednn_has_bf16() and torch.cpu._is_vnni_supported()


def _attentions(device: torch.device) -> list[str]:
    if device.type != "cuda":
        return ["sliced"] if device.type == "mps" else ["native"]
    if not _is_nvidia(device):
        return ["flash", "efficient"]
    if not _is_nvidia_from(device, AMPERE):  # none of them takes bf16 there
        return []
    if not torch.backends.cuda.is_flash_attention_available():  # as on Windows
        return ["cudnn", "efficient"]
    if torch.cuda.get_device_capability(device)[0] in DATA_CENTRE_MAJORS:
        return ["cudnn", "flash", "efficient"]
    # Elsewhere the two are reported within 7 % of each other, and cuDNN plans anew for each prompt's length.
    return ["flash", "cudnn", "efficient"]


def _pointwise(target: Target) -> list[str]:
    if target.device.type != "cuda" or target.is_narrow:
        return []
    return ["compiled", "kitchen"] if _has_kitchen(target.device) else ["compiled"]


def _matmuls(target: Target) -> list[str]:
    form = FORMATS[target.precision]
    shapes = target.transformer.matrix_shapes if target.transformer else []
    if not form.matmuls or any(size % MATMUL_MULTIPLE for shape in shapes for size in shape):
        return []
    if target.device.type == "cpu":  # its fp8 matmul is a reference loop that takes minutes
        runs = {"torch": form.activations == "int8" and _cpu_has_int8()}
    elif _is_nvidia(target.device) and not _is_nvidia_from(target.device, FIRST_WITH_MATMUL[form.activations]):
        runs = {}
    else:
        runs = {"kitchen": _has_kitchen(target.device), "torch": target.device.type == "cuda"}
    return [name for name in form.matmuls if runs.get(name)]


def _triton_can_run(target: Target, kernels: KernelSet) -> bool:
    has_matmul = target.precision == "bf16" or (target.precision in ("fp8", "int8") and kernels.matmul != "decoded")
    return has_matmul and kernels.pointwise == "compiled" and _is_nvidia_from(target.device, AMPERE)


def _triton_is_ahead(target: Target) -> bool:
    """Whether the model of a GB10 has the pack's own matmul at least 10 % ahead of the vendors'."""
    on_gb10 = _is_nvidia(target.device) and torch.cuda.get_device_capability(target.device) == GB10
    return on_gb10 and (target.lora or target.precision == "int8")


def _decoder_repays_compiling(target: Target) -> bool:
    return target.device.type == "cuda" and target.decoder is not None and target.decoder.width >= NARROWEST_COMPILED
