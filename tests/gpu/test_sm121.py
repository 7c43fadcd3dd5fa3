"""All that the default kernels compile builds for a GB10. This needs Triton, and no GPU."""

import pytest
from apart import Apart

pytest.importorskip("triton")
import sm121

SHARED_BYTES = 101_376  # the most that a block of threads may have on sm_121


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    with Apart(H3_KILN_CACHE_DIR=str(tmp_path_factory.mktemp("cache")), CUDA_VISIBLE_DEVICES="") as process:
        yield process


@pytest.mark.parametrize(
    ("precision", "lora", "epilogue"),
    [("bf16", False, "separate"), ("fp8", False, "separate"), ("int8", True, "triton")],
)
def test_every_kernel_compiles_for_sm_121(apart, precision, lora, epilogue):
    made = apart(sm121.compile_for, precision, lora)
    assert made.notes == ()
    assert (made.kernels["pointwise"], made.kernels["vae"]) == ("compiled", "compiled")
    assert made.kernels["epilogue"] == epilogue
    assert len(made.shared_bytes) >= max(made.graphs, 4)
    assert max(made.shared_bytes.values()) <= SHARED_BYTES
