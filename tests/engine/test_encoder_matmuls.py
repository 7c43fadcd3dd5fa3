"""Comfy-Org's encoders on their quantised matmuls, against the same files decoded."""

import pytest
import torch
from kernel_tools import CPU, use_decoded_nvfp4_matmul, use_portable_matmuls
from oracle import distance
from running import PROMPT, at

from h3_kiln.engine.formats import FORMATS, matrix_from
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.text import linear
from h3_kiln.engine.text.encoder import encode
from h3_kiln.loaders.open import open_encoder

ROUTES = [("int8", "torch"), ("int8", "kitchen"), ("nvfp4", "kitchen")]


@pytest.fixture(autouse=True)
def matmuls_that_a_cpu_has(monkeypatch):
    use_portable_matmuls(monkeypatch)
    use_decoded_nvfp4_matmul(monkeypatch)


def both_ways(precision, matmul, marker):
    """A layer's results for rows like the real encoder's: a first token 57 times the rest, and a few loud channels."""
    random = torch.Generator().manual_seed(0)
    x, weight = torch.randn(1, 21, 1024, generator=random), torch.randn(128, 1024, generator=random)
    x[0, 0] *= 57
    x[..., 5::300] *= 30
    tensors = FORMATS[precision].quantise(weight) | {"pre_quant_scale": torch.linspace(0.5, 2, 1024).bfloat16()}
    layer = linear.QuantisedLinear(matrix_from(tensors, FORMATS[precision].marker(1024) | marker), None)
    decoded = layer(x.bfloat16())[0]
    layer.kernels = KernelSet(precision=precision, matmul=matmul)
    return layer(x.bfloat16())[0], decoded


@pytest.mark.parametrize(("precision", "matmul"), ROUTES)
def test_every_row_of_a_layer_stays_within_about_one_percent(monkeypatch, precision, matmul):
    monkeypatch.setattr(linear, "CHUNK_ROWS", 16)
    found, decoded = both_ways(precision, matmul, {"full_precision_matrix_mult": precision == "nvfp4"})
    errors = [distance(row, expected) for row, expected in zip(found, decoded, strict=True)]
    assert min(errors) > 0.002 and max(errors) < 0.015


@pytest.mark.parametrize(
    ("precision", "marker"), [("int8", {"convrot": False}), ("int8", {"full_precision_matrix_mult": True}), ("fp8", {})]
)
def test_a_layer_whose_matmul_would_be_further_off_is_decoded(precision, marker):
    assert torch.equal(*both_ways(precision, "torch", marker))


class ReadOnce:
    def __init__(self, component):
        self.units = {name: unit.assemble(unit.read(CPU, lambda: None)) for name, unit in component.units.items()}
        self.get = self.units.get

    def stream(self, names):
        return (self.units[name] for name in names)


@pytest.mark.parametrize(("precision", "matmul"), ROUTES[1:])
@torch.inference_mode()
def test_the_state_after_50_layers_stays_within_the_encoders_bound(files, precision, matmul):
    handle = open_encoder(at(files.encoder_as(precision)[0]))
    weights, ids = ReadOnce(handle.component), handle.tokenizer(PROMPT)["input_ids"]
    found, decoded = (
        encode(handle.config, weights, ids, {}, CPU, Progress(), kernels=kernels)
        for kernels in (KernelSet(precision=precision, matmul=matmul), None)
    )
    exact = files.conditioning.segments[0].embeddings
    # The factor that `fast` is held to. The file's own weights are 3 % off in int8, and 20 % in nvfp4.
    assert distance(found, exact) < 1.5 * distance(decoded, exact)
    assert 0 < distance(found, decoded) < 0.05
