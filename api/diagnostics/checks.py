"""What `h3-kiln doctor` looks at. Any library may be the broken one, so each check imports its own."""

import importlib.util
import os
import platform
import shutil
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ... import libraries, settings
from ...errors import KilnError
from ...loaders.comfyui import locate, model_folders
from ...loaders.find import MINIATURE, OFFICIAL, SUBFOLDERS
from ...loaders.open import TRANSFORMER_PRECISIONS, open_encoder, open_transformer, open_vae
from ..models import Models
from .findings import NOTE, OK, PROBLEM, WARNING, Finding, Findings, guarded

if TYPE_CHECKING:
    import torch

    from ...engine.weights import TransformerConfig
    from ...loaders.handles import TransformerHandle
    from ...memory.placement import Needs

PRECISIONS = TRANSFORMER_PRECISIONS[1:]
SIDES = (1024, 2048, 4096)
PROMPT_TOKENS = 200
REQUIRED: tuple[str, ...] = ("torch", "torchvision", *libraries.LOWEST, "safetensors", "huggingface_hub")
REQUIRED += ("aiohttp", "cachetools", "charset-normalizer", "httpx2", "prometheus-client", "pydantic")
OPTIONAL = ("triton", "comfy-kitchen", "sageattention", "ray")


def examine(
    device_name: str | None, wanted: Mapping[str, Any], server: str | None, kernels: bool
) -> Iterator[tuple[str, Findings]]:
    found = list(guarded(check_libraries))
    yield "Libraries", iter(found)
    if any(finding.level == PROBLEM for finding in found):
        yield "Device, models and kernels", iter([Finding(NOTE, "Not checked until the libraries work.")])
    else:
        from ...engine.devices import find_device

        device = find_device(device_name)
        yield "Device", guarded(lambda: check_device(device))
        yield "Caches", guarded(check_cache)
        yield "Models", guarded(lambda: check_models(wanted))
        yield "What fits", guarded(lambda: check_fit(device, wanted))
        yield "bitsandbytes", guarded(lambda: check_nf4(device))
        if kernels:
            yield "Kernels", guarded(lambda: check_kernels(device, wanted))
    if server:
        from .server_checks import check_comfyui

        yield "ComfyUI", guarded(lambda: check_comfyui(server))


def check_libraries() -> Findings:
    yield Finding(OK, f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    versions = {name: libraries.version(name) for name in REQUIRED}
    missing = [name for name, version in versions.items() if version == "not installed"]
    yield Finding(OK, ", ".join(f"{name} {version}" for name, version in versions.items() if name not in missing))
    for name in missing:
        how = "the build for your device, from pytorch.org" if name.startswith("torch") else f"it: pip install {name}"
        level = WARNING if name == "bitsandbytes" else PROBLEM  # only nf4 needs it, and that has a check of its own
        yield Finding(level, f"{name} is not installed. Install {how}.")
    yield Finding(NOTE, "Optional: " + ", ".join(f"{name} {libraries.version(name)}" for name in OPTIONAL))
    if "torch" not in missing:
        libraries.require()


def check_device(device: "torch.device") -> Findings:
    import psutil
    import torch

    from ...memory import budget, process_claims
    from ...memory.kernel_cache import device_name
    from ...memory.weight_cache import CACHE

    limits, readings, size = CACHE.budget(device), budget.read_memory(device), budget.gigabytes
    unified, cuda = limits.ram is None, device.type == "cuda"
    yield Finding(OK, f"{device}: {device_name(device)}, with {'unified' if unified else 'its own'} memory")
    capped = " (H3_KILN_MEMORY_GB)" if limits.device == limits.cap else ""
    host = f"{size(readings.ram_available)} of the host's {size(readings.ram_total)} is available"
    yield Finding(OK, f"Budget: {size(limits.device)}{capped}; {host}")
    if device.type == "cpu" and not torch.cuda.is_available() and shutil.which("nvidia-smi"):
        yield Finding(
            WARNING,
            f"An NVIDIA driver is installed, but torch {torch.__version__} sees no GPU. Install a CUDA build of torch "
            "(CUDA 13 on a GB10), and check CUDA_VISIBLE_DEVICES.",
        )
    for claim in process_claims.others(budget.pool_name(device)):
        yield Finding(
            WARNING if claim.held + claim.working > readings.ram_total // 20 else NOTE,
            f"Another {claim} holds {size(claim.held + claim.working)}. Share it with `generate --server`, or stop it.",
        )
    if cuda:
        yield from check_compiler()
    if cuda and unified:
        yield from gb10_traps(psutil.swap_memory().total, psutil.virtual_memory(), os.environ)


def check_compiler() -> Findings:
    """Triton builds a launcher in C for each kernel."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    present = {"Triton": importlib.util.find_spec("triton"), "a C compiler": compiler, "Python's headers": headers}
    if missing := [name for name, found in present.items() if not found]:
        yield Finding(
            WARNING,
            f"The fused kernels cannot be compiled without {' and '.join(missing)}, so sampling is slower, and fp8 "
            "slower than bf16. On Ubuntu: apt install build-essential python3-dev, and pip install triton.",
        )
    else:
        yield Finding(OK, "Triton, a C compiler and Python's headers are there for the fused kernels")


def gb10_traps(swap: int, memory: Any, environment: Mapping[str, str]) -> Findings:
    if swap:
        yield Finding(
            WARNING,
            f"{swap / 1e9:.0f} GB of swap is on. On unified memory, running short then stalls for minutes or freezes "
            "the machine. Run `sudo swapoff -a`, and take the swap out of /etc/fstab.",
        )
    allocator = "".join(environment.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    if "expandable_segments:True" not in allocator.replace(" ", "") and "cudaMallocAsync" not in allocator:
        yield Finding(
            WARNING,
            "CUDA's allocator may keep idle memory from the rest of the machine. Start with "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        )
    if memory.free < memory.total // 10 and memory.available > memory.total // 2:
        yield Finding(
            WARNING,
            f"Only {memory.free / 1e9:.0f} GB is free, the rest being page cache, and CUDA can fail before Linux "
            "reclaims it. If it does, run `sync; echo 1 | sudo tee /proc/sys/vm/drop_caches`.",
        )


def check_cache() -> Findings:
    folder, bound = settings.cache_dir(), settings.cache_bound()
    there = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(there).free
    used = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    text = f"{folder} holds {used / 1e9:.1f} of at most {bound / 1e9:g} GB, and its disk has {free / 1e9:.0f} GB free."
    if not there.is_dir() or not os.access(there, os.W_OK):
        yield Finding(
            WARNING, f"{folder} cannot be written, so every start prepares the weights. Set H3_KILN_CACHE_DIR."
        )
    elif used + free < bound:
        yield Finding(WARNING, f"{text} Lower H3_KILN_CACHE_GB, or set H3_KILN_CACHE_DIR to a larger disk.")
    else:
        yield Finding(OK, text)


def check_models(wanted: Mapping[str, Any]) -> Findings:
    """Whole means that every tensor is there, with its shape and all its bytes. Only `download` checks sums."""
    from ...loaders.single_file.parts import holds
    from ...memory.budget import gigabytes

    places, chosen = model_folders(), Models.choose(**wanted)
    if places.comfyui is None:
        yield Finding(NOTE, "No ComfyUI was found, so its model folders were not searched. COMFYUI_PATH names one.")
    openers: dict[str, Callable[..., Any]] = {"encoder": open_encoder, "transformer": open_transformer, "vae": open_vae}
    in_use = dict(zip(SUBFOLDERS, (chosen.encoder, chosen.model, chosen.vae), strict=True))
    absent, others = False, 0
    for kind, opener in openers.items():
        for name in dict.fromkeys([in_use[kind], *places.names(kind)]):
            used, place = name == in_use[kind], None
            try:
                place = locate(kind, name) if used else places.find(kind, name)
                # ComfyUI's folders hold other models too.
                ours = used or "h3" in name.lower() or name == MINIATURE
                if not ours and place.path.is_dir():
                    ours = (place.path / SUBFOLDERS["transformer"]).exists()
                elif not ours:
                    ours = holds(place, kind)
                if not ours:
                    others += 1
                    continue
                part = opener(place).component
                size = gigabytes(sum(unit.nbytes for unit in part.units.values()))
                yield Finding(OK, f"The {kind} {name} is whole: {size} as {part.precision}, from {place.path}")
            except KilnError as error:
                if place is None and name == OFFICIAL:
                    absent = absent or used
                else:
                    yield Finding(PROBLEM if used else WARNING, f"{kind} {name}: {error}")
    if others:
        yield Finding(NOTE, f"{others} files and folders belong to other models.")
    if absent:
        level = PROBLEM if OFFICIAL in wanted.values() else WARNING
        yield Finding(level, f"{OFFICIAL} is not on this machine. Run `h3-kiln download`, or choose a --model.")
    elif chosen.loras or (chosen.precision, chosen.encoder_precision) != ("auto", "auto"):
        yield from (Finding(WARNING, text) for text in chosen.open(locate).warnings)


def _transformers(wanted: Mapping[str, Any]) -> dict[str, "TransformerHandle"]:
    """The chosen model in each precision that it offers. Empty if it cannot be opened, which Models reports."""
    handles = {}
    for precision in (*PRECISIONS, "auto"):
        try:
            handle = open_transformer(locate("transformer", Models.choose(**wanted).model), precision)
            handles[handle.component.precision] = handle
        except KilnError:
            continue
    return handles


def _released_needs(precision: str, side: int, device: "torch.device") -> "Needs":
    """From the published shapes alone, for before the download."""
    from ...engine.formats import matrix_bytes
    from ...engine.kernels.kernel_set import KernelSet
    from ...engine.weights import RELEASED
    from ...loaders.component import Component, Unit
    from ...memory import estimates
    from ...memory.placement import Needs

    precisions = dict.fromkeys(RELEASED.block_units, precision) | dict.fromkeys(RELEASED.refiner_units, "bf16")
    sizes = {
        name: sum(matrix_bytes(shape, each) for shape in RELEASED.matrix_shapes) for name, each in precisions.items()
    }
    units = {name: Unit(size, lambda *_: {}) for name, size in sizes.items()}
    work = estimates.sampling(RELEASED, PROMPT_TOKENS + (side // 32) ** 2, precision, KernelSet(), device)
    return Needs("sampling", Component("transformer", OFFICIAL, precision, (), units), [], list(units), work)


def check_fit(device: "torch.device", wanted: Mapping[str, Any]) -> Findings:
    from ...engine.conditioning import EncoderIdentity, Outline
    from ...engine.kernels.kernel_set import KernelSet
    from ...memory.budget import gigabytes
    from ...memory.weight_cache import CACHE
    from ...pipeline.job import Job
    from ...pipeline.needs import of_sampling
    from ...pipeline.request import Request

    room, chosen = CACHE.budget(device).device, Models.choose(**wanted)
    try:
        vae, handles = open_vae(locate("vae", chosen.vae)), _transformers(wanted)
    except KilnError:
        handles = {}

    def needs(precision: str, side: int) -> "Needs":
        if not handles:
            return _released_needs(precision, side, device)
        outline = Outline(EncoderIdentity("", "", handles[precision].config.text_dim), PROMPT_TOKENS)
        job = Job(handles[precision], vae, outline, Request(width=side, height=side, min_canvas=32))
        return of_sampling(job, KernelSet(), device)

    rows, any_runs = [["", *(f"{side}x{side}" for side in SIDES)]], False
    for precision in handles or PRECISIONS:
        rows.append([precision])
        for stage in (needs(precision, side) for side in SIDES):
            whole, least = stage.whole(device), stage.least(device)
            verdict = "resident" if whole <= room else "streamed" if least <= room else "too large"
            rows[-1].append(f"{verdict} ({gigabytes(whole if least <= room else least)})")
            any_runs |= least <= room
    what = chosen.model if handles else f"{OFFICIAL}, estimated from its published shapes"
    table = "\n".join(row[0].ljust(7) + "".join(cell.ljust(23) for cell in row[1:]).rstrip() for row in rows)
    key = "Figures are for all weights resident; for too large, the least. Streamed reads the rest on each step."
    yield Finding(NOTE, f"Sampling within {gigabytes(room)}, for {what}:\n{table}\n{key}")
    if not any_runs:
        yield Finding(PROBLEM, "None of these fits. Close other programs, or raise H3_KILN_MEMORY_GB if it is set.")


def check_nf4(device: "torch.device") -> Findings:
    import torch

    from ...engine.kernels.probes import RandomTensors, relative_error
    from ...loaders.models import nf4

    remedy = "Until then, set the encoder's precision to bf16, or use a quantised single file."
    try:
        make = RandomTensors(device)
        x, weight = make.normal(16, 256), make.normal(128, 256)
        codes, state = libraries.bitsandbytes().functional.quantize_4bit(weight, blocksize=nf4.BLOCK, quant_type="nf4")
        with torch.inference_mode():
            layer = nf4.linear({"weight": codes, "absmax": state.absmax, "code": state.code}, (128, 256)).eval()
            error = relative_error(layer(x), x.float() @ weight.float().T)
    except KilnError as fault:
        yield Finding(PROBLEM, f"{fault} {remedy}")
    except Exception as fault:
        yield Finding(PROBLEM, f"nf4 fails on {device} ({fault}). Upgrade bitsandbytes. {remedy}")
    else:
        if error < 0.2:  # nf4 itself loses about 9 %
            yield Finding(OK, f"nf4 works on {device}")
        else:
            yield Finding(PROBLEM, f"nf4 is off by {error:.0%} on {device}. Upgrade bitsandbytes. {remedy}")


def check_kernels(device: "torch.device", wanted: Mapping[str, Any]) -> Findings:
    """Each candidate against the plain one, afresh. `h3-kiln bench` times them."""

    from ...engine.kernels.trial import Trial
    from ...engine.progress import Progress
    from ...engine.weights import RELEASED
    from ...memory.kernel_cache import choose_kernels

    configs: dict[str, TransformerConfig] = {name: handle.config for name, handle in _transformers(wanted).items()}
    seen = set()
    for precision, config in (configs or dict.fromkeys(PRECISIONS, RELEASED)).items():
        kernels = choose_kernels(device, config, precision, "exact", Progress())
        trial = Trial(device, config, precision, Progress())
        for slot in trial.slots:
            label = f"{precision} {slot}" if slot == "matmul" else slot
            names = trial.candidates(slot, kernels)[:-1]
            if label in seen or not names:
                continue
            seen.add(label)
            faults = trial.contest(slot, kernels, names, timed=False).faults
            for name in names:
                if name not in faults:
                    yield Finding(OK, f"{label}={name} works")
                else:
                    needs = {"kitchen": "comfy-kitchen", "compiled": "triton, a C compiler and Python's headers"}.get(
                        name, "a newer torch"
                    )
                    yield Finding(WARNING, f"{label}={name}: {faults[name]}. The next one is used; this needs {needs}.")
        described = ", ".join(f"{slot}={name}" for slot, name in kernels.describe().items())
        yield Finding(OK, f"{precision} uses {described}")
        if device.type == "cuda" and precision == "bf16":
            for attention in ("int8", "sage", "sol"):
                try:
                    choose_kernels(device, config, precision, attention, Progress())
                    yield Finding(OK, f"attention={attention} works")
                except KilnError as error:
                    yield Finding(NOTE, str(error))
