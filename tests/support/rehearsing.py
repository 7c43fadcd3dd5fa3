"""The whole job at the released shapes on fake CUDA tensors. Call these in a process of their own."""

import contextlib
import dataclasses
import functools
import os
import random
import shutil
import string
from unittest import mock

import comfy_files
import fake_cuda
import full_size
import torch
from checkpoints import build
from comfy_files import save
from PIL import Image
from running import at

from h3_kiln import libraries
from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.kernels import compiler
from h3_kiln.engine.kernels.probes import RandomTensors
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.size import Size
from h3_kiln.engine.weights import RELEASED
from h3_kiln.loaders.handles import Handles
from h3_kiln.loaders.lora.adapter import with_lora
from h3_kiln.loaders.open import open_encoder, open_transformer, open_vae
from h3_kiln.memory import process_claims
from h3_kiln.memory.kernel_cache import choose_kernels
from h3_kiln.memory.stage_stats import STAGE_STATS
from h3_kiln.memory.weight_cache import CACHE
from h3_kiln.pipeline.executor import LocalExecutor
from h3_kiln.pipeline.planning import Planner
from h3_kiln.pipeline.request import Request

PROMPT_TOKENS = 200
STEPS = "steps"  # the part of sampling between the first block and the last
MIDDLE = "middle blocks"  # taken out of that: the blocks between a step's first and last, which are all alike
CHECKS = "checking kernels"
PICTURE_STAGES = ("encoding", "encoding pictures", "sampling", STEPS, MIDDLE, "decoding")
LORA_LAYERS = {"q": "attn.to_q", "k": "attn.to_k", "v": "attn.to_v", "out": "attn.to_out.0", "down": "ff.net.2"}


def write(folder, layers, decoder_layers=1):
    """Sparse files, with a LoRA of rank 32 on every layer. A whole decoder takes ten seconds a picture to rehearse."""
    transformer = full_size.TRANSFORMER | {"num_layers": layers}
    vae = full_size.VAE | {"decoder_num_layers": decoder_layers}
    full_size.write(folder, dataclasses.replace(full_size.RELEASED, transformer=transformer, vae=vae))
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


class Following(Progress):
    wants_preview = True

    def __init__(self, layers):
        self.layers = layers

    def update(self, stage, done, total):
        if stage == "sampling" and 0 < done < total:
            gpu().stage = MIDDLE if 0 < done % self.layers < self.layers - 1 else STEPS
        elif stage in ("sampling", CHECKS):
            gpu().stage = stage


@dataclasses.dataclass
class Report:
    tallies: dict
    faults: list
    events: dict
    compiled: list  # (stage, name) of each new graph or Triton kernel
    misses: dict  # calls that no graph fitted, by function
    kernels: dict
    predicted: dict  # the memory plan, by stage
    resident: dict  # bytes, by component
    streamed: dict  # bytes that were not resident, by component
    operations: float  # the blocks' floor
    warnings: list

    def total(self, what, *stages):
        return sum(getattr(self.tallies[stage], what) for stage in stages if stage in self.tallies)

    @property
    def sampling_seconds(self):
        return self.total("seconds", "sampling", STEPS, MIDDLE)

    @property
    def seconds(self):
        """Modelled, for one picture with the weights loaded."""
        return self.total("seconds", *PICTURE_STAGES)


def new_prompt(tokens=PROMPT_TOKENS):
    """The tokenizer knows few words, so each of these characters is a token."""
    return "".join(random.choices(string.ascii_uppercase, k=tokens))


def rehearse(
    folder,
    card=fake_cuda.GB10,
    precision="bf16",
    encoder=None,
    lora=False,
    references=(),
    device=0,
    taken=0,
    prompt=None,
    cold=False,
    forced="",
    **asked,
):
    """`references` are the sides of square pictures, and `forced` is a value for H3_KILN_KERNELS."""
    device, fake = torch.device("cuda", device), gpu()
    card = dataclasses.replace(card, memory=card.memory - taken)
    with fake.active():
        CACHE.release(1e30 if cold else taken)
    fake.card, fake.capacity = card, card.memory
    transformer = open_transformer(at(folder), precision)
    if lora:
        transformer = with_lora(transformer, at(folder / "lora.safetensors"), 1.0)
    models = Handles(open_encoder(at(encoder or folder)), transformer, open_vae(at(folder)))
    images = tuple(Image.new("RGB", (side, side), tuple(random.randbytes(3))) for side in references)
    (job,) = Planner().plan(models, Request(prompt=prompt or new_prompt(), images=images, **asked)).jobs
    fake.restart()
    compiler.misses.clear()
    with fake.active(), mock.patch.dict(os.environ, H3_KILN_KERNELS=forced):
        (result,) = LocalExecutor(device).run([job], Following(transformer.config.num_layers))
    held = CACHE.describe()
    return Report(
        tallies=dict(fake.tallies),
        faults=fake.faults,
        events=dict(fake.events),
        compiled=fake.compiled,
        misses=dict(compiler.misses),
        kernels=result.kernels,
        predicted={stage.name: stage.predicted_bytes for stage in result.stages},
        resident={part["kind"]: part["resident_bytes"] for part in held},
        streamed={part["kind"]: part["total_bytes"] - part["resident_bytes"] for part in held},
        operations=job.operations,
        warnings=result.warnings,
    )


def block_seconds(precision, lora, epilogue):
    """Of one block at 2048x2048 on a GB10, with that epilogue or the default one."""
    device, fake = torch.device("cuda", 0), gpu()
    fake.card, fake.capacity = fake_cuda.GB10, fake_cuda.GB10.memory
    with fake.active(), torch.inference_mode():
        forced = {"epilogue": epilogue} if epilogue else {}
        kernels = choose_kernels(device, RELEASED, precision, "exact", Progress(), forced, lora=lora)
        make = RandomTensors(device)
        layout = make.layout(RELEASED, PROMPT_TOKENS, Size(64, 64))
        block = make.block(RELEASED, precision)
        if lora:
            block = dataclasses.replace(block, branches=make.lora(RELEASED, 32, 1.0))
        x, modulation = make.normal(layout.rows, RELEASED.hidden_size), make.modulation(RELEASED)
        runner = FastBlocks(RELEASED, layout, kernels)
        fake.restart()
        runner(x, block, modulation, False)
    return fake.tally.seconds


def write_comfy_encoder(folder, kind):
    """A sparse file in the form of Comfy-Org's int8 or nvfp4 encoder, beside the checkpoint in `folder`."""
    shutil.copytree(folder / "tokenizer", folder.parent / "minimax_h3_tokenizer", dirs_exist_ok=True)
    tensors = comfy_files.encoder(build(full_size.RELEASED, "meta").encoder)
    return save(folder.parent / f"encoder_{kind}.safetensors", comfy_files.quantised_encoder(tensors, kind)[0])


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
