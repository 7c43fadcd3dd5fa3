"""The one-pass int8 quantiser: its results in Triton's interpreter, and its build for a GB10."""

import pytest
import quantiser_tools
from apart import Apart

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def interpreter():
    with Apart(TRITON_INTERPRET="1") as process:
        yield process


@pytest.mark.parametrize("width", [256, 768, 5376])
@pytest.mark.parametrize("modulated", [False, True])
def test_it_gives_the_codes_of_the_three_passes(interpreter, width, modulated):
    codes_off, share_off, scales_off = interpreter(quantiser_tools.against_three_passes, width, modulated)
    # The three passes round to bf16 in between, which moves a code that lies near a half.
    assert codes_off <= 1 and share_off < 0.15 and scales_off < 0.01


def test_a_row_of_zeros_stays_zero_and_a_nan_is_not_lost(interpreter):
    assert interpreter(quantiser_tools.odd_rows) == {"zeros": True, "NaN": True, "others": True}


@pytest.mark.parametrize(("width", "modulated"), [(5376, True), (7168, False), (14336, False)])
def test_it_builds_for_a_gb10_without_spills(width, modulated):
    assert quantiser_tools.spills(width, modulated) == 0
