"""The text encoder's units, and its folder in the Hub's layout."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from transformers import AutoImageProcessor, AutoTokenizer, Qwen3VLConfig, Qwen3VLModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextDecoderLayer, Qwen3VLVisionModel

from ... import libraries
from ...engine.formats import Marker, matrix_from
from ...engine.modules import fill
from ...engine.pictures.references import EdgeLimits
from ...engine.text.depth import ENCODER_LAYERS
from ...engine.text.encoder import LAYER_UNITS, restore_buffers
from ...engine.text.linear import QuantisedLinear
from ...engine.weights import Tensors
from ...errors import KilnError
from ..component import Component, Tick, Unit, plain_unit
from ..find import CONFIG, INDEX, Location
from ..handles import EncoderHandle
from ..safetensors.header import AGAIN, Catalogue
from ..safetensors.reader import read
from . import nf4
from .blocks import NONE_STORED, Markers, leaves
from .checkpoint import Checkpoint, blaming, check_tensors, shapes_of

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedTokenizerBase

TEXT = "model.language_model."
VISION = "model.visual."
EMBEDDING = f"{TEXT}embed_tokens"

MakeLinear = Callable[[Tensors], torch.nn.Module]


def cut(config: Qwen3VLConfig) -> Qwen3VLConfig:
    """The config with only the layers that the conditioning needs."""
    config = copy.deepcopy(config)
    config.text_config.num_hidden_layers = ENCODER_LAYERS
    config._attn_implementation = "sdpa"
    return config


def expected_shapes(config: Qwen3VLConfig) -> dict[str, tuple[int, ...]]:
    """The tensors that are read, for a config that is already cut."""
    with torch.device("meta"):
        shapes = shapes_of(Qwen3VLModel(config), "model.")
    del shapes[f"{TEXT}norm.weight"]
    return shapes


def is_unused(name: str) -> bool:
    """Whether the tensor comes after the layer that gives the conditioning."""
    if layer := re.match(rf"{TEXT}layers\.(\d+)\.", name):
        return int(layer[1]) >= ENCODER_LAYERS
    return name.startswith(("lm_head.", f"{TEXT}norm."))


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _layer(config: Qwen3VLConfig, index: int, makers: Mapping[str, MakeLinear], tensors: Tensors) -> torch.nn.Module:
    """transformers' layer over these tensors. `makers` give the linears that are quantised."""
    with torch.device("meta"):
        layer = Qwen3VLTextDecoderLayer(config.text_config, index)
    plain = {name: tensor for name, tensor in tensors.items() if _owner(name) not in makers}
    linears = {name: make(leaves(tensors, f"{name}.")) for name, make in makers.items()}
    return fill(layer, plain, linears)


def _stored_linear(tensors: Tensors, marker: Marker) -> QuantisedLinear:
    bias = tensors.pop("bias", None)
    return QuantisedLinear(matrix_from(tensors, marker), bias)


def _layer_unit(config: Qwen3VLConfig, index: int, entries: Catalogue, precision: str, stored: Markers) -> Unit:
    """One language layer. With nf4, the linears that are not stored in another format are quantised to it."""
    to_nf4 = {}
    if precision == "nf4":
        matrices = {name: entry for name, entry in entries.items() if len(entry.shape) == 2}
        to_nf4 = {name: entry for name, entry in matrices.items() if _owner(name) not in stored}
    makers: dict[str, MakeLinear] = {}
    for name, marker in stored.items():
        makers[name] = functools.partial(_stored_linear, marker=marker)
    for name, entry in to_nf4.items():
        makers[_owner(name)] = functools.partial(nf4.linear, shape=entry.shape)

    rest = {name: entry for name, entry in entries.items() if name not in to_nf4}
    dtypes = {name: torch.bfloat16 for name in rest if _owner(name) not in stored}
    unit = plain_unit(rest, dtypes, functools.partial(_layer, config, index, makers))
    if not to_nf4:
        return unit

    def prepare(device: torch.device, tick: Tick) -> Tensors:
        tensors = read(rest, device, dtypes)
        for name, entry in to_nf4.items():
            quantised = nf4.quantise(entry, device, tick)
            tensors |= {f"{_owner(name)}.{leaf}": tensor for leaf, tensor in quantised.items()}
        return tensors

    nbytes = unit.nbytes + sum(map(nf4.nbytes, to_nf4.values()))
    scratch = max(map(nf4.scratch, to_nf4.values()))
    # A file that holds the codes is as quick to read as the disk cache.
    slow = not all(map(nf4.is_ready, to_nf4.values()))
    return Unit(nbytes, prepare, unit.assemble, scratch, prepared=slow)


def _embedding(tensors: Tensors) -> Callable[[torch.Tensor], torch.Tensor]:
    """The look-up from token ids. Of an int8 table, only the rows that are asked for are decoded."""
    table = tensors["weight"]
    if "weight_scale" not in tensors:
        return lambda ids: table[ids]
    scale = tensors["weight_scale"].reshape(-1, 1).expand(len(table), 1)
    return lambda ids: (table[ids] * scale[ids]).bfloat16()


def _vision(config: Qwen3VLConfig, tensors: Tensors) -> Qwen3VLVisionModel:
    with torch.device("meta"):
        tower = Qwen3VLVisionModel(config.vision_config)
    return restore_buffers(fill(tower, tensors), tensors["pos_embed.weight"].device)


def encoder_units(
    config: Qwen3VLConfig, tensors: Catalogue, precision: str, stored: Markers = NONE_STORED
) -> dict[str, Unit]:
    """The encoder's units, from tensors with the Hub's names. `stored` marks the layers that come quantised."""
    if precision == "nf4":
        libraries.bitsandbytes()  # so that a broken one is named by the loader
    table = leaves(tensors, f"{EMBEDDING}.")
    units = {"embedding": plain_unit(table, None if EMBEDDING in stored else torch.bfloat16, _embedding)}
    for index, name in enumerate(LAYER_UNITS):
        prefix = f"{TEXT}layers.{index}."
        units[name] = _layer_unit(config, index, leaves(tensors, prefix), precision, leaves(stored, prefix))
    if tower := leaves(tensors, VISION):
        units["vision"] = plain_unit(tower, torch.bfloat16, functools.partial(_vision, config))
    return units


def open_folder(location: Location, precision: str) -> EncoderHandle:
    """The encoder of a checkpoint folder, with its configs and headers checked."""
    checkpoint = Checkpoint(location, "encoder")
    config = _config(checkpoint)
    with blaming(checkpoint.folder / CONFIG):
        expected = expected_shapes(config)
    tensors = _checked_part(checkpoint, expected, lambda name: not name.startswith(VISION) and not is_unused(name))
    if precision == "bf16" and nf4.count(tensors):
        raise KilnError(f"{checkpoint.folder} is stored in nf4 and cannot run in bf16. Set precision to auto.")
    if precision == "auto":
        precision = "nf4"
    tokenizer = _tokenizer(checkpoint, config.text_config.vocab_size)

    processor = None
    no_vision = None
    try:
        tower = _checked_part(checkpoint, expected, lambda name: name.startswith(VISION))
        processor = _image_processor(checkpoint)
        tensors |= tower
    except KilnError as error:  # text-to-image works without the vision tower's shard
        no_vision = str(error)

    with blaming(checkpoint.root / INDEX):
        stated = [field.name for field in dataclasses.fields(EdgeLimits) if field.name in checkpoint.index]
        limits = EdgeLimits(**{name: int(checkpoint.index[name]) for name in stated})
    units = encoder_units(config, tensors, precision)
    component = Component("encoder", location.name, precision, tuple(checkpoint.files), units)
    return EncoderHandle(location, component, config, tokenizer, lambda: processor, limits, no_vision)


def _config(checkpoint: Checkpoint) -> Qwen3VLConfig:
    stated = checkpoint.config("qwen3_vl")
    if checkpoint.bare:
        raise KilnError(
            f"{checkpoint.folder} is a Qwen3-VL encoder alone, without MiniMax's tokenizer and limits on pictures. Put "
            f"it as text_encoder/ beside the official {INDEX}, tokenizer/ and processor/, and choose that folder."
        )
    with blaming(checkpoint.folder / CONFIG):
        config = Qwen3VLConfig.from_dict(stated)
        layers = config.text_config.num_hidden_layers
        if layers < ENCODER_LAYERS:
            raise KilnError(
                f"{checkpoint.folder} has {layers} layers, and the conditioning is the output of layer "
                f"{ENCODER_LAYERS}. Use the checkpoint's own Qwen3-VL-32B."
            )
        return cut(config)


def _checked_part(
    checkpoint: Checkpoint, expected: Mapping[str, tuple[int, ...]], wanted: Callable[[str], bool]
) -> Catalogue:
    with blaming(checkpoint.folder):
        tensors = nf4.unpacked(checkpoint.tensors("model", wanted))
    check_tensors(tensors, {name: shape for name, shape in expected.items() if wanted(name)}, checkpoint.folder)
    return tensors


def _tokenizer(checkpoint: Checkpoint, vocabulary: int) -> "PreTrainedTokenizerBase":
    folder = checkpoint.subfolder("tokenizer", "tokenizer")
    # Without these files, transformers would quietly make a tokenizer that knows no word.
    older_form = (folder / "merges.txt").exists() and not (folder / "tokenizer.json").exists()
    checkpoint.json(folder / "tokenizer_config.json")
    checkpoint.json(folder / ("vocab.json" if older_form else "tokenizer.json"))
    with blaming(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    if tokenizer.vocab_size > vocabulary:
        raise KilnError(f"{folder} has {tokenizer.vocab_size} tokens, but the encoder knows {vocabulary}. {AGAIN}")
    return tokenizer


def _image_processor(checkpoint: Checkpoint) -> "BaseImageProcessor":
    folder = checkpoint.subfolder("processor", "processor")
    for path in sorted(folder.glob("*processor_config.json")):
        checkpoint.json(path)
    with blaming(folder):
        return AutoImageProcessor.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
