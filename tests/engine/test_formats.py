"""The quantised formats, against comfy-kitchen's or gguf's reading of the same bytes and against their known errors."""

import comfy_kitchen
import gguf
import numpy as np
import pytest
import torch
from comfy_kitchen.backends.eager import convrot_w4a4, w4a8_int8
from kernel_tools import CPU, ERRORS, peak_bytes, project, quantised, use_decoded_nvfp4_matmul, use_portable_matmuls

from h3_kiln.engine.formats import FORMATS, matrix_bytes, matrix_from
from h3_kiln.engine.formats.base import FP8, decoding_bytes, scratch_bytes
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.probes import RandomTensors, relative_error
from h3_kiln.errors import KilnError

each_precision = pytest.mark.parametrize("precision", ERRORS)


def quantise(weight, precision):
    return FORMATS[precision].quantise(weight)


def marker_for(precision, columns):
    return FORMATS[precision].marker(columns)


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    use_portable_matmuls(monkeypatch)


@each_precision
@pytest.mark.parametrize("dense", ["native", "widened"])
def test_error_with_only_the_weights_quantised(precision, dense):
    make = RandomTensors(CPU)
    x, weight = make.normal(16, 5376), make.normal(300, 5376)
    found = project(KernelSet(dense, precision=precision), x, quantised(weight, precision))
    assert relative_error(found, x.float() @ weight.float().T) == pytest.approx(ERRORS[precision][0], rel=0.12)


@pytest.mark.parametrize("precision, matmul", [("int8", "torch"), ("int8", "kitchen"), ("fp8", "torch")])
def test_error_with_activations_quantised_too(precision, matmul):
    make = RandomTensors(CPU)
    x, weight = make.normal(24, 5376), make.normal(32, 5376)
    found = project(KernelSet(matmul=matmul, precision=precision), x, quantised(weight, precision))
    assert relative_error(found, x.float() @ weight.float().T) == pytest.approx(ERRORS[precision][1], rel=0.12)


def test_nvfp4_hands_kitchen_the_right_operands(monkeypatch):
    use_decoded_nvfp4_matmul(monkeypatch)
    make = RandomTensors(CPU)
    x, weight = make.normal(37, 1024, std=300), make.normal(160, 1024)
    found = project(KernelSet(matmul="kitchen", precision="nvfp4"), x, quantised(weight, "nvfp4"))
    assert relative_error(found, x.float() @ weight.float().T) == pytest.approx(ERRORS["nvfp4"][1], rel=0.12)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("in_weight", [False, True])
def test_outlier_channels_and_rows_cost_no_accuracy(precision, in_weight):
    make = RandomTensors(CPU)
    x, weight = make.normal(16, 1024), make.normal(64, 1024)
    (weight if in_weight else x)[:, 5::200] *= 60
    x[0] *= 1e5
    expected, kernels = x.float() @ weight.float().T, KernelSet(matmul="torch", precision=precision)
    found = project(kernels, x, quantised(weight, precision))
    assert relative_error(found[1:], expected[1:]) < 1.5 * ERRORS[precision][1]
    assert relative_error(found[0], expected[0]) < 1.5 * ERRORS[precision][1]
    if precision == "int8":  # it is the rotation that does it
        scale = weight.float().abs().amax(1, keepdim=True) / 127
        tensors = {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}
        unrotated = project(kernels, x, matrix_from(tensors, {"format": "int8_tensorwise"}))
        assert 2 * ERRORS["int8"][1] < relative_error(unrotated[1:], expected[1:]) < 0.2


def test_nvfp4_confines_an_outlier_to_its_block():
    weight = RandomTensors(CPU).normal(64, 1024)
    weight[:, 3] *= 60
    assert relative_error(quantised(weight, "nvfp4").dense()[:, 16:], weight[:, 16:]) < 0.1


@pytest.mark.parametrize("shape", [(16, 16), (144, 80), (1200, 2048)])
def test_nvfp4_is_kitchens_byte_for_byte(shape):
    weight = RandomTensors(CPU).normal(*shape)
    made = quantise(weight, "nvfp4")
    codes, blocks = comfy_kitchen.quantize_nvfp4(weight, made["weight_scale_2"])
    assert torch.equal(made["weight"], codes)
    assert torch.equal(made["weight_scale"].view(torch.uint8), blocks.view(torch.uint8))
    expected = comfy_kitchen.dequantize_nvfp4(codes, made["weight_scale_2"], blocks, torch.float32)
    assert torch.equal(matrix_from(made, {"format": "nvfp4"}).dense(), expected.bfloat16())


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("w3a8", {"bits": 3}),
        ("w3a8", {"bits": 3, "group_size": 32}),
        ("w4a8", {}),
        ("w4a8", {"codebook": False}),
        ("w4a8", {"group_size": 8, "scale_dtype": torch.float32}),
        ("w5a8", {"bits": 5}),
        ("w6a8", {"bits": 6, "group_size": 64, "convrot_groupsize": 64}),
    ],
)
def test_three_to_six_bits_decode_and_multiply_as_kitchen_does(precision, options):
    make = RandomTensors(CPU)
    x, weight = make.normal(5, 512), make.normal(144, 512)
    codes, blocks, channels, _, codebook = w4a8_int8.quantize_w4a8_int8_weight(weight, **options)
    tensors = {"weight": codes, "weight_s_rel": blocks, "weight_s_channel": channels}
    if codebook is not None:
        tensors["weight_codebook"] = codebook
    sizes = {name: size for name, size in options.items() if name.endswith("size")}
    expected = w4a8_int8.dequantize_w4a8_int8_weight(
        codes, blocks, channels, codebook, output_dtype=torch.float32, **sizes
    )
    matrix = matrix_from(tensors, {"format": "asym_w4a8_int8", **sizes})
    assert matrix.format == precision and relative_error(matrix.dense(), expected.bfloat16()) < 1e-4
    for matmul in ("kitchen", "torch"):
        found = project(KernelSet(matmul=matmul, precision=precision), x, matrix)
        assert relative_error(found, x.float() @ expected.T) < 0.012


def test_w4a4_decodes_as_kitchen_does_and_keeps_eight_bits_of_activations():
    make = RandomTensors(CPU)
    x, weight = make.normal(5, 512), make.normal(144, 512).float()
    codes, scales = convrot_w4a4.quantize_convrot_w4a4_weight(weight)
    expected = convrot_w4a4.dequantize_convrot_w4a4_weight(codes, scales)
    matrix = matrix_from({"weight": codes, "weight_scale": scales}, {"format": "convrot_w4a4"})
    assert relative_error(matrix.dense(), expected.bfloat16()) < 1e-4
    for matmul in ("kitchen", "torch"):
        found = project(KernelSet(matmul=matmul, precision="w4a4"), x, matrix)
        assert relative_error(found, x.float() @ expected.T) < 0.012


@pytest.mark.parametrize("shape", [(32, 32), (160, 96), (1216, 2048)])
def test_mxfp8_is_kitchens_byte_for_byte(shape):
    make = RandomTensors(CPU)
    weight = make.normal(*shape) * 2 ** make.normal(shape[0], shape[1] // 32, std=4).repeat_interleave(32, dim=1)
    codes, blocks = comfy_kitchen.quantize_mxfp8(weight)
    made = quantise(weight, "mxfp8")
    assert torch.equal(made["weight"].view(torch.uint8), codes.view(torch.uint8))
    assert torch.equal(made["weight_scale"], blocks.view(torch.uint8))
    matrix = matrix_from({"weight": codes, "weight_scale": blocks}, {"format": "mxfp8"})
    assert torch.equal(matrix.dense(), comfy_kitchen.dequantize_mxfp8(codes, blocks))


@pytest.mark.parametrize(
    ("precision", "error"), [("w3a8", 0.2), ("w4a8", 0.1), ("w5a8", 0.05), ("w6a8", 0.03), ("w4a4", 0.15)]
)
def test_the_low_bit_weights_that_kernels_are_checked_with_are_sound(precision, error):
    weight = RandomTensors(CPU).normal(144, 512)
    matrix = quantised(weight, precision)
    assert matrix.format == precision and error / 2 < relative_error(matrix.dense(), weight) < error


def random_blocks(kind, rows, columns):
    """Any bytes are a GGUF matrix. The gguf package decodes them, and says which blocks have moderate scales."""
    values, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = np.random.default_rng(0).integers(0, 256, (16 * rows * columns // values, nbytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        decoded = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    largest = np.abs(decoded).max(1)
    sound = np.flatnonzero((largest > 0.01) & (largest < 1000))[: rows * columns // values]
    weight = torch.from_numpy(blocks[sound]).view(rows, -1)
    matrix = matrix_from({"weight": weight}, {"format": "gguf", "type": kind, "block": (values, nbytes)})
    return matrix, torch.from_numpy(decoded[sound]).view(rows, columns)


IQ_GRIDS = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
OTHER_GGUF = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS"]


@pytest.mark.parametrize("kind", IQ_GRIDS + OTHER_GGUF)
def test_every_gguf_type_decodes_as_the_gguf_package_does(kind):
    matrix, expected = random_blocks(kind, 130, 512)
    found = torch.empty_like(expected)
    matrix.decode_slice(slice(0, 130), found)
    # diffusers' decoders compute in fp16.
    assert torch.equal(found, expected) if kind in IQ_GRIDS else relative_error(found, expected) < 1e-3


@pytest.mark.parametrize("precision", ["w3a8", "w4a8", "w5a8", "w6a8", "w4a4", "mxfp8", *IQ_GRIDS])
def test_decoding_takes_no_more_memory_than_is_planned(precision):
    shape = (256, 1024)
    if precision in IQ_GRIDS:
        matrix, _ = random_blocks(precision, *shape)
    else:
        matrix = quantised(RandomTensors(CPU).normal(*shape), precision)
    out = torch.empty(shape, dtype=torch.bfloat16)
    matrix.decode_slice(slice(0, 256), out)  # its tables are made once
    assert peak_bytes(lambda: matrix.decode_slice(slice(0, 256), out)) <= decoding_bytes(shape, "cpu")


def test_every_fp8_code_decodes_as_torch_does():
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)[None]
    matrix = matrix_from({"weight": codes, "weight_scale": torch.tensor(0.5)}, {"format": "float8_e4m3fn"})
    assert torch.equal(matrix.dense(), codes.view(FP8).bfloat16() / 2)


@pytest.mark.parametrize("columns, group", [(5376, 256), (320, 64), (96, 16), (20, 4), (7, 1)])
def test_int8_rotates_in_the_largest_group_that_fits(columns, group):
    weight = RandomTensors(CPU).normal(33, columns)
    matrix = quantised(weight, "int8")
    assert matrix.group == group
    assert relative_error(matrix.dense(), weight) < 0.011


@each_precision
def test_an_input_scale_is_applied_once(precision):
    make = RandomTensors(CPU)
    x, weight, scale = make.normal(8, 256), make.normal(32, 256), make.normal(256, mean=2, std=0.5)
    matrix = matrix_from(quantise(weight, precision) | {"pre_quant_scale": scale}, marker_for(precision, 256))
    assert relative_error(matrix.dense(), quantised(weight, precision).dense() * scale) < 0.005
    assert relative_error(project(KernelSet(precision=precision), x, matrix), x @ matrix.dense().T) < 0.008


def test_a_file_can_ask_for_unquantised_activations():
    make = RandomTensors(CPU)
    x, tensors = make.normal(4, 32), quantise(make.normal(16, 32), "fp8")
    marker = marker_for("fp8", 32)
    fast, plain = KernelSet(matmul="torch", precision="fp8"), KernelSet(precision="fp8")
    asked = matrix_from(tensors, marker | {"full_precision_matrix_mult": True})
    assert torch.equal(project(fast, x, asked), project(plain, x, asked))
    assert not torch.equal(project(fast, x, matrix_from(tensors, marker)), project(plain, x, asked))


@each_precision
def test_zeros_stay_zero_and_nan_stays_visible(precision):
    weight = torch.zeros(32, 64)
    assert not quantised(weight, precision).dense().any()
    weight[3, 4] = torch.nan
    before = weight.clone()
    assert quantised(weight, precision).dense().isnan().any()
    torch.testing.assert_close(weight, before, equal_nan=True)


@each_precision
@pytest.mark.parametrize("shape", [(48, 64), (1500, 2048), (260, 25600)])
def test_sizes_and_scratch_are_as_promised(precision, shape):
    weight, made = RandomTensors(CPU).normal(*shape), {}
    peak = peak_bytes(lambda: made.update(quantise(weight, precision)))
    assert sum(tensor.nbytes for tensor in made.values()) == matrix_bytes(shape, precision)
    assert peak - matrix_bytes(shape, precision) <= scratch_bytes(shape)
    assert peak_bytes(matrix_from(made, marker_for(precision, shape[1])).dense) - weight.nbytes <= scratch_bytes(shape)


@pytest.mark.parametrize(
    "precision, change, marker, words",
    [
        ("int8", {}, {"format": "mxfp4"}, "'mxfp4' is not supported"),
        ("int8", {}, {"format": ["int8"]}, "is not supported"),
        ("int8", {"weight_scale": None}, {}, "has no weight_scale"),
        ("int8", {"weight_scale": torch.ones(5)}, {}, "5 values in weight_scale"),
        ("int8", {"weight": torch.ones(32, 64)}, {}, "weight of torch.float32"),
        ("int8", {}, {"convrot_groupsize": 32}, "groups of 32"),
        ("int8", {}, {"convrot_groupsize": 256}, "64 columns"),
        ("fp8", {"pre_quant_scale": torch.ones(3)}, {}, "pre_quant_scale"),
        ("w4a8", {}, {"group_size": 4}, "not 3 to 6 bits"),
        ("w4a8", {"weight_correction": torch.ones(4, 32)}, {}, "zero points"),
        ("w3a8", {"weight_codebook": None}, {}, "has no weight_codebook"),
        ("w6a8", {"weight_codebook": torch.ones(64)}, {}, "codebook for 6 bits"),
        ("mxfp8", {"weight_scale": torch.ones(128, 4)}, {}, "block scales of torch.float32"),
        ("nvfp4", {"weight_scale": torch.ones(32, 4).to(FP8)}, {}, "where 512 belong"),
    ],
)
def test_a_malformed_layer_is_refused(precision, change, marker, words):
    tensors = {name: t for name, t in (quantise(torch.ones(32, 64), precision) | change).items() if t is not None}
    with pytest.raises(KilnError, match=words):
        matrix_from(tensors, marker_for(precision, 64) | marker)


def test_nvfp4_refuses_a_width_that_its_blocks_do_not_divide():
    with pytest.raises(KilnError, match="Choose int8 or fp8"):
        quantise(torch.ones(16, 24), "nvfp4")
