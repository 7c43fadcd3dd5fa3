"""An adapter's tensors and header, whether they lie in a file or a ComfyUI node has already read them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch

from ...engine.weights import Tensors
from ..safetensors.header import Entry, File, read_header
from ..safetensors.reader import read

Stored = Entry | torch.Tensor


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    tensors: Mapping[str, Stored] = field(repr=False)
    metadata: Mapping[str, str] = field(repr=False)
    file: File | None = None  # where the tensors come from, if that is known

    @classmethod
    def of_file(cls, name: str, path: Path) -> Self:
        header = read_header(path)
        return cls(name, header.tensors, header.metadata, header.file)


def read_stored(stored: Mapping[str, Stored], device: torch.device, dtypes: Mapping[str, torch.dtype]) -> Tensors:
    """New tensors on that device, each in the dtype given for its name."""
    entries = {name: each for name, each in stored.items() if isinstance(each, Entry)}
    tensors = read(entries, device, dtypes)
    for name, each in stored.items():
        if isinstance(each, torch.Tensor):
            tensors[name] = each.detach().to(device, dtypes[name], copy=True, memory_format=torch.contiguous_format)
    return tensors


def read_on_cpu(stored: Mapping[str, Stored], dtype: torch.dtype = torch.float32) -> Tensors:
    return read_stored(stored, torch.device("cpu"), dict.fromkeys(stored, dtype))
