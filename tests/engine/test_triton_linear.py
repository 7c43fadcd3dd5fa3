"""The block on the pack's own matmul, run by Triton's interpreter."""

import interpreted
import pytest
from apart import Apart
from kernel_tools import PARTS

from h3_kiln.engine.kernels.trial import TOLERANCE


@pytest.fixture(scope="module")
def apart():
    pytest.importorskip("triton")
    with Apart(TRITON_INTERPRET="1") as process:
        yield process


@pytest.mark.parametrize("precision", ["bf16", "fp8", "int8"])
@pytest.mark.parametrize(
    ("adapted", "side", "chunk", "last", "launches"),
    [((), 12, 5120, False, 4), (PARTS, 4, 5120, False, 8), (("k", "gate"), 5, 20, True, 9)],
)
def test_each_epilogue_gives_diffusers_block(apart, precision, adapted, side, chunk, last, launches):
    error, count = apart(interpreted.block_error, precision, adapted, side, chunk, last)
    assert error < TOLERANCE[precision] and count >= launches and (last or count == launches)


def test_more_than_eight_tiles_of_rows(apart):
    assert apart(interpreted.block_error, "bf16", (), 34, 5120)[0] < TOLERANCE["bf16"]
