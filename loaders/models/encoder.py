"""The text encoder's units, and its folder in the Hub's layout."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoImageProcessor, AutoTokenizer, Qwen3VLConfig, Qwen3VLModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextDecoderLayer, Qwen3VLVisionModel

from ... import libraries
from ...engine.formats import matrix_from
from ...engine.kernels.matmuls import decoded
from ...engine.modules import Call, fill
from ...engine.pictures.references import EdgeLimits
from ...engine.text.encoder import LAYERS, restore_buffers
from ...engine.weights import Tensors
from ...errors import KilnError
from ..component import Component, Tick, Unit, plain_unit
from ..find import INDEX, Location
from ..handles import EncoderHandle
from ..safetensors.header import AGAIN, Catalogue
from ..safetensors.reader import read
from . import nf4
from .checkpoint import Checkpoint, blaming, check_tensors, shapes_of
from .transformer import NONE_STORED, Markers, leaves

TEXT, VISION = "model.language_model.", "model.visual."


def cut(config: Any) -> Any:
    """A Qwen3VLConfig with only the layers that the conditioning needs."""
    config = copy.deepcopy(config)
    config.text_config.num_hidden_layers = LAYERS
    config._attn_implementation = "sdpa"
    return config


def expected_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """For a config that is already cut."""
    with torch.device("meta"):
        shapes = shapes_of(Qwen3VLModel(config), "model.")
    del shapes[f"{TEXT}norm.weight"]
    return shapes


def _layer(config: Any, index: int, tensors: Tensors, linears: dict[str, Callable[[Tensors], Any]]) -> Any:
    with torch.device("meta"):
        layer = Qwen3VLTextDecoderLayer(config.text_config, index)
    rest = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] not in linears}
    return fill(layer, rest, {name: make(leaves(tensors, f"{name}.")) for name, make in linears.items()})


def _stored_linear(tensors: Tensors, marker: Any) -> Call:
    bias = tensors.pop("bias", None)
    matrix = matrix_from(tensors, marker)

    def linear(x: torch.Tensor) -> torch.Tensor:
        y = decoded(x.flatten(0, -2), matrix, x.dtype).unflatten(0, x.shape[:-1])
        return y if bias is None else y.add_(bias)

    return Call(linear)


def _layer_unit(config: Any, index: int, entries: Catalogue, precision: str, stored: Markers) -> Unit:
    makers: dict[str, Callable[[Tensors], Any]] = {
        name: functools.partial(_stored_linear, marker=marker) for name, marker in stored.items()
    }
    assemble = functools.partial(_layer, config, index, linears=makers)
    if precision != "nf4":
        return plain_unit(entries, {n: torch.bfloat16 for n in entries if n.rpartition(".")[0] not in stored}, assemble)
    linears = {name.removesuffix(".weight"): entry for name, entry in entries.items() if len(entry.shape) == 2}
    rest = {name: entry for name, entry in entries.items() if len(entry.shape) != 2}
    makers |= {name: functools.partial(nf4.linear, shape=entry.shape) for name, entry in linears.items()}

    def prepare(device: torch.device, tick: Tick) -> Tensors:
        tensors = read(rest, device, torch.bfloat16)
        for name, entry in linears.items():
            tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in nf4.quantise(entry, device, tick).items()}
        return tensors

    nbytes = sum(map(nf4.nbytes, linears.values())) + sum(2 * entry.count for entry in rest.values())
    # A file that holds the codes is as quick to read as the disk cache.
    slow = nf4.count(linears) < len(linears) or any(
        "nested_absmax" in p.packed.stored for e in linears.values() for p in e.pieces if p.packed
    )
    return Unit(nbytes, prepare, assemble, scratch=max(map(nf4.scratch, linears.values())), prepared=slow)


def _embedding(tensors: Tensors) -> Callable[[torch.Tensor], torch.Tensor]:
    if "weight_scale" not in tensors:
        return lambda ids: tensors["weight"][ids]
    scale = tensors["weight_scale"].reshape(-1, 1).expand(len(tensors["weight"]), 1)
    return lambda ids: (tensors["weight"][ids] * scale[ids]).bfloat16()


def _vision(config: Any, tensors: Tensors) -> Any:
    with torch.device("meta"):
        tower = Qwen3VLVisionModel(config.vision_config)
    return restore_buffers(fill(tower, tensors), tensors["pos_embed.weight"].device)


def encoder_units(config: Any, tensors: Catalogue, precision: str, stored: Markers = NONE_STORED) -> dict[str, Unit]:
    """`tensors` has the Hub's names. `stored` marks, by module name, the linears that come quantised; an int8
    embedding is known by its weight_scale."""
    if precision == "nf4":
        libraries.bitsandbytes()
    table = leaves(tensors, f"{TEXT}embed_tokens.")
    units = {"embedding": plain_unit(table, {} if "weight_scale" in table else torch.bfloat16, _embedding)}
    for i in range(LAYERS):
        prefix = f"{TEXT}layers.{i}."
        units[f"layer.{i}"] = _layer_unit(config, i, leaves(tensors, prefix), precision, leaves(stored, prefix))
    if tower := leaves(tensors, VISION):
        units["vision"] = plain_unit(tower, torch.bfloat16, functools.partial(_vision, config))
    return units


def _is_needed_text(name: str) -> bool:
    layer = re.match(rf"{TEXT}layers\.(\d+)\.", name)
    unused = name in ("lm_head.weight", f"{TEXT}norm.weight") or (layer and int(layer[1]) >= LAYERS)
    return not unused and not name.startswith(VISION)


def _tokenizer(checkpoint: Checkpoint, vocabulary: int) -> Any:
    folder = checkpoint.subfolder("tokenizer", "tokenizer")
    # Without these, transformers would quietly make a tokenizer that knows no word.
    words = "vocab.json" if (folder / "merges.txt").exists() and not (folder / "tokenizer.json").exists() else None
    for name in ("tokenizer_config.json", words or "tokenizer.json"):
        checkpoint.json(folder / name)
    with blaming(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    if tokenizer.vocab_size > vocabulary:
        raise KilnError(f"{folder} has {tokenizer.vocab_size} tokens, but the encoder knows {vocabulary}. {AGAIN}")
    return tokenizer


def open_folder(location: Location, precision: str) -> EncoderHandle:
    checkpoint = Checkpoint(location, "encoder")
    stated = checkpoint.config("qwen3_vl")
    with blaming(checkpoint.folder / "config.json"):
        config = Qwen3VLConfig.from_dict(stated)
        if (layers := config.text_config.num_hidden_layers) < LAYERS:
            raise KilnError(
                f"{checkpoint.folder} has {layers} layers, and the conditioning is the output of layer {LAYERS}. "
                "Use the checkpoint's own Qwen3-VL-32B."
            )
        config = cut(config)
        expected = expected_shapes(config)
    with blaming(checkpoint.folder):
        tensors = nf4.unpacked(checkpoint.tensors("model", _is_needed_text))
    if precision == "bf16" and nf4.count(tensors):
        raise KilnError(f"{checkpoint.folder} is stored in nf4 and cannot run in bf16. Set precision to auto.")
    precision = "nf4" if precision == "auto" else precision
    check_tensors(tensors, {n: shape for n, shape in expected.items() if n.startswith(TEXT)}, checkpoint.folder)
    tokenizer = _tokenizer(checkpoint, config.text_config.vocab_size)
    image_processor = no_vision = None
    try:  # text-to-image works without the vision tower's shard
        tower = nf4.unpacked(checkpoint.tensors("model", lambda name: name.startswith(VISION)))
        check_tensors(tower, {n: shape for n, shape in expected.items() if n.startswith(VISION)}, checkpoint.folder)
        folder = checkpoint.subfolder("processor", "processor")
        for path in sorted(folder.glob("*processor_config.json")):
            checkpoint.json(path)
        with blaming(folder):
            image_processor = AutoImageProcessor.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        tensors |= tower
    except KilnError as error:
        no_vision = str(error)
    with blaming(checkpoint.root / INDEX):
        edges = {f.name: int(checkpoint.index.get(f.name, f.default)) for f in dataclasses.fields(EdgeLimits)}
    units = encoder_units(config, tensors, precision)
    component = Component("encoder", location.name, precision, tuple(checkpoint.files), units)
    return EncoderHandle(
        location, component, config, tokenizer, lambda: image_processor, EdgeLimits(**edges), no_vision
    )
