"""A GGUF file's header, in the terms of a safetensors one. The gguf package parses it, and no weight is touched."""

import json
import math

import torch

from ...engine.formats.gguf import decoders
from ...errors import KilnError
from ..safetensors.header import AGAIN, MAX_TENSORS, Entry, File, Header, Packed, Piece
from .layers import decoded

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64, "I8": torch.int8}
_PLAIN |= {"I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
MAX_FIELDS = 10_000


def read_gguf(file: File) -> Header:
    from gguf import GGML_QUANT_SIZES, GGUFReader

    with file.path.open("rb") as stream:
        start = stream.read(24)
    if int.from_bytes(start[8:16], "little") > MAX_TENSORS or int.from_bytes(start[16:], "little") > MAX_FIELDS:
        raise KilnError(
            f"{file.path} lists over {MAX_TENSORS:,} tensors or {MAX_FIELDS:,} fields. Choose another file."
        )
    try:
        reader = GGUFReader(file.path)
    except (ValueError, LookupError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error) or "version" in str(error):
            raise KilnError(f"{file.path} is too new for the gguf package ({error}). Upgrade that.") from error
        raise KilnError(f"{file.path} is cut off or damaged ({error!s:.200}). {AGAIN}") from error
    tensors, markers = {}, {}
    for tensor in reader.tensors:
        name, kind, count = tensor.name, tensor.tensor_type.name, int(tensor.n_elements)
        original = reader.get_field(f"comfy.gguf.orig_shape.{name}")
        shape = tuple(
            map(int, original.contents() if original else tensor.shape[::-1])
        )  # GGUF lists the sides reversed
        if tensor.data_offset + tensor.n_bytes > file.size or math.prod(shape) != count:
            raise KilnError(f"{file.path} is cut off or damaged at {name:.100}. {AGAIN}")
        if kind in _PLAIN:
            tensors[name] = Entry(shape, (Piece(file, int(tensor.data_offset), count, _PLAIN[kind]),))
            continue
        if kind not in decoders():
            known = ", ".join(decoders())
            raise KilnError(f"{file.path} stores {name:.100} as {kind}. H3 Kiln decodes {known}: use a file in those.")
        marker = {"format": "gguf", "type": kind, "block": GGML_QUANT_SIZES[tensor.tensor_type]}
        values, nbytes = GGML_QUANT_SIZES[tensor.tensor_type]
        piece = Piece(file, int(tensor.data_offset), int(tensor.n_bytes), torch.uint8)
        if len(shape) == 2 and shape[1] % values == 0 and name.endswith(".weight"):
            tensors[name] = Entry((shape[0], shape[1] // values * nbytes), (piece,))
            markers[name.removesuffix(".weight")] = marker
        else:  # its blocks run across its rows
            blocks = {"weight": Entry((count // values, nbytes), (piece,))}
            tensors[name] = Packed(blocks, decoded(marker), count).entry(shape)
    config = reader.get_field("config")
    metadata = {"config": str(config.contents())} if config else {}
    return Header(file, tensors, metadata | {"_quantization_metadata": json.dumps({"layers": markers})})
