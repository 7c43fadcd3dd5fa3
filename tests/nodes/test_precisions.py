"""Every precision through a real ComfyUI."""

import numpy as np
import pytest
from running import graph


def picture(server, precision, **options):
    result = server.run(graph("sharded", precision=precision, width=160, height=96, **options))
    assert result.error is None
    assert f"Transformer {precision}" in result.text
    return np.array(result.images[0]).astype(int)


@pytest.mark.parametrize("precision, limit", [("int8", 0.7), ("fp8", 1.3), ("nvfp4", 4)])
def test_a_quantised_transformer_gives_nearly_bf16s_picture(served, precision, limit):
    def distance(a, b):
        return np.abs(a - b).mean()

    full, other = picture(served, "bf16"), picture(served, "bf16", seed=1)
    fast, reference = picture(served, precision), picture(served, precision, kernels="reference")
    assert 0 < distance(fast, full) < limit < distance(other, full) / 2
    assert distance(fast, reference) < 0.7


def test_lossy_attention_on_a_cpu_is_refused_and_the_next_run_works(served):
    assert "Set attention to exact" in str(served.run(graph("sharded", attention="int8")).error)
    assert served.run(graph("sharded", attention="exact")).error is None
