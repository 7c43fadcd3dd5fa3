"""The whole job at the released shapes on fake CUDA tensors. Call these in a process of their own."""

import contextlib
import dataclasses
import functools
import os
import shutil
import uuid
from unittest import mock

import fake_cuda
import full_size
import torch
from comfy_files import save
from PIL import Image
from running import at

from h3_kiln import libraries, settings
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.weights import RELEASED
from h3_kiln.loaders.handles import Handles
from h3_kiln.loaders.lora.adapter import with_lora
from h3_kiln.loaders.open import open_encoder, open_transformer, open_vae
from h3_kiln.memory import kernel_cache, process_claims
from h3_kiln.memory.stage_stats import STAGE_STATS
from h3_kiln.memory.weight_cache import CACHE
from h3_kiln.pipeline.encoding import Encoding
from h3_kiln.pipeline.executor import LocalExecutor
from h3_kiln.pipeline.planning import Planner
from h3_kiln.pipeline.request import Request

PROMPT_TOKENS = 200
STEPS = "steps"  # the part of sampling between the first block and the last
LORA_LAYERS = {"q": "attn.to_q", "k": "attn.to_k", "v": "attn.to_v", "out": "attn.to_out.0", "down": "ff.net.2"}


def write(folder, layers):
    """Sparse files, with a LoRA of rank 32 on every layer."""
    transformer = full_size.TRANSFORMER | {"num_layers": layers}
    full_size.write(folder, dataclasses.replace(full_size.RELEASED, transformer=transformer))
    shapes = {name: RELEASED.part_shapes[part] for part, name in LORA_LAYERS.items()}
    shapes["ff.net.0.proj"], tensors = RELEASED.matrix_shapes[2], {}
    for block in range(layers):
        for name, (rows, columns) in shapes.items():
            for side, shape in (("A", (32, columns)), ("B", (rows, 32))):
                key = f"transformer_blocks.{block}.{name}.lora_{side}.weight"
                tensors[key] = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    save(folder / "lora.safetensors", tensors)
    return folder


@functools.cache
def gpu():
    libraries.require()
    os.environ["H3_KILN_CACHE_GB"] = "0"  # there are no values to keep
    process_claims.FOLDER = process_claims.Path(os.environ["H3_KILN_CACHE_DIR"], "processes")
    fake, stage = fake_cuda.install("h3_kiln"), STAGE_STATS.stage

    @contextlib.contextmanager
    def named(name, *args):
        fake.stage = name
        with stage(name, *args):
            yield
        fake.stage = ""

    STAGE_STATS.stage = named
    return fake


def set_triton_speed(share):
    """Of the ceiling. The kernels are then tried afresh."""
    if gpu().triton_speed != share:
        gpu().triton_speed = share
        kernel_cache._chosen.clear()
        shutil.rmtree(settings.cache_dir() / "kernels", ignore_errors=True)


class Following(Progress):
    wants_preview = True

    def update(self, stage, done, total):
        if stage == "sampling":
            gpu().stage = STEPS if 0 < done < total else stage


@dataclasses.dataclass
class Report:
    tallies: dict
    faults: list
    events: dict
    kernels: dict
    predicted: dict  # the memory plan, by stage
    streamed: dict  # units that were not resident, by component
    operations: float  # the blocks' floor
    warnings: list

    def total(self, what, *stages):
        return sum(getattr(self.tallies[stage], what) for stage in stages if stage in self.tallies)

    @property
    def seconds(self):
        """Modelled, for one picture with the weights loaded."""
        return self.total("seconds", "encoding", "encoding pictures", "sampling", STEPS, "decoding")


def rehearse(
    folder,
    card=fake_cuda.GB10,
    precision="bf16",
    lora=False,
    edit=False,
    device=0,
    taken=0,
    prompt=None,
    cold=False,
    **asked,
):
    device, fake = torch.device("cuda", device), gpu()
    card = dataclasses.replace(card, memory=card.memory - taken)
    with fake.active():
        CACHE.release(1e30 if cold else taken)
    fake.card, fake.capacity = card, card.memory
    transformer = open_transformer(at(folder), precision)
    if lora:
        transformer = with_lora(transformer, at(folder / "lora.safetensors"), 1.0)
    models = Handles(open_encoder(at(folder)), transformer, open_vae(at(folder)))
    # The tokenizer knows few words, so each of these characters is a token. A new prompt runs the encoder.
    prompt = prompt or (uuid.uuid4().hex * 7).upper()[:PROMPT_TOKENS]
    images = (Image.new("RGB", (2048, 2048), f"#{uuid.uuid4().hex[:6]}"),) * edit
    job = Planner()(models, Request(prompt=prompt, images=images, **asked))
    fake.restart()
    with fake.active():
        (result,) = LocalExecutor(device).run([job], Following())
    predicted = {stage.name: stage.predicted_bytes for stage in result.stages}
    streamed = {part["kind"]: part["total_bytes"] - part["resident_bytes"] for part in CACHE.describe()}
    return Report(
        dict(fake.tallies),
        fake.faults,
        dict(fake.events),
        result.kernels,
        predicted,
        streamed,
        job.operations,
        result.warnings,
    )


def with_mistake(name, *args, **options):
    """A rehearsal with one safeguard taken out, to show that its fault would be noticed."""
    target, stand_in = {
        "side stream": ("memory.transfers.on_default_stream", lambda device: contextlib.nullcontext()),
        "current device": ("engine.devices.selected", lambda device: contextlib.nullcontext()),
        "read back": (
            "engine.sampling.solvers.euler",
            lambda x, velocity, *_, **__: x + velocity * velocity.max().item(),
        ),
    }[name]
    gpu()
    with mock.patch(f"h3_kiln.{target}", stand_in):
        return rehearse(*args, **options)


def launches_for_a_prompt(path):
    """Of an encoder whose weights are loaded."""
    fake, executor = gpu(), LocalExecutor(torch.device("cuda", 0))
    fake.card, fake.capacity = fake_cuda.GB10, fake_cuda.GB10.memory
    fake.restart()
    with fake.active():
        executor.encode(Encoding(open_encoder(at(path)), "X" * PROMPT_TOKENS, [], False), Progress())
    return fake.tallies["encoding"].launches, fake.faults
