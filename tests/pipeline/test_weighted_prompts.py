"""Prompt weights, against diffusers with the rule in an attention processor."""

import contextlib
import json

import oracle
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_minimax_h3_image import _apply_rotary_emb
from PIL import Image
from running import CPU, PROMPT, at, graph, make, node
from safetensors import safe_open
from skimage import data

from h3_kiln.engine.pictures.references import Picture
from h3_kiln.engine.progress import Progress
from h3_kiln.loaders import conditioning_file
from h3_kiln.loaders.open import open_encoder
from h3_kiln.pipeline.encoding import Encoding
from h3_kiln.pipeline.executor import LocalExecutor

WEIGHTED = "a (red circle:3) on a (blue:-4) background"


class WeightedAttention:
    """Above 1, twice the excess is added to a token's logits. Otherwise its value is multiplied by the weight."""

    def __init__(self, weights):
        self.weights = weights

    def __call__(self, attn, hidden_states, rotary_emb=None, attention_mask=None):
        q, k, v = (each(hidden_states).unflatten(-1, (-1, attn.head_dim)) for each in (attn.to_q, attn.to_k, attn.to_v))
        q, k = _apply_rotary_emb(attn.norm_q(q), *rotary_emb), _apply_rotary_emb(attn.norm_k(k), *rotary_emb)
        bias, gain = torch.zeros(1, k.shape[1]), torch.ones(k.shape[1], 1, 1)
        for row, weight in self.weights.items():
            if weight > 1:
                bias[0, row] = 2 * (weight - 1)
            else:
                gain[row] = weight
        heads = (each.float().transpose(1, 2) for each in (q, k, v * gain))
        attended = F.scaled_dot_product_attention(*heads, attn_mask=bias).transpose(1, 2)
        return attn.to_out[0](attended.flatten(2).type_as(q))


@contextlib.contextmanager
def weighting(pipe, weights):
    layers = [block.attn for block in pipe.transformer.transformer_blocks]
    own = [layer.processor for layer in layers]
    for layer in layers:
        layer.set_processor(WeightedAttention(weights))
    try:
        yield pipe
    finally:
        for layer, processor in zip(layers, own, strict=True):
            layer.set_processor(processor)


def rows_of(pipe, phrase, before):
    """Found by decoding the tokens, where the pack goes by their character offsets."""
    ids = pipe.tokenizer(PROMPT, add_special_tokens=False)["input_ids"]
    ends = [len(pipe.tokenizer.decode(ids[: count + 1])) for count in range(len(ids))]
    start = PROMPT.index(phrase)
    return [before + row for row, end in enumerate(ends) if start < end <= start + len(phrase)]


def encode(folder, prompt, images=(), soft_start=False, prompt_weights=True):
    encoding = Encoding(open_encoder(at(folder), "bf16"), prompt, [*map(Picture, images)], soft_start, prompt_weights)
    return LocalExecutor(CPU).encode(encoding, Progress())


def change(folder, prompt, images=(), soft_start=False, **request):
    """What the weights do to the latent."""
    weighted, plain = (encode(folder, text, images, soft_start) for text in (prompt, PROMPT))
    return make(folder, conditioning=weighted, **request).latents - make(folder, conditioning=plain, **request).latents


@pytest.mark.parametrize("kernels", ["fast", "reference"])
@pytest.mark.parametrize(("phrase", "weight", "pictures"), [("red circle", 3, 0), ("blue", -4, 0), ("circle", 4, 1)])
def test_a_weight_changes_the_latent_as_the_rule_does_in_diffusers(sharded, kernels, phrase, weight, pictures):
    images = [Image.fromarray(data.coffee()).resize((96, 64))] * pictures
    pipe = oracle.stock(sharded)
    before = encode(sharded, PROMPT, images).tokens - encode(sharded, PROMPT).tokens
    rows = rows_of(pipe, phrase, before)

    def theirs(weighted_rows):
        with weighting(pipe, dict.fromkeys(weighted_rows, weight)):
            return oracle.run(pipe, PROMPT, images=images)[1]

    plain = theirs([])
    ours = change(sharded, PROMPT.replace(phrase, f"({phrase}:{weight})"), images, kernels=kernels)
    assert oracle.distance(ours, theirs(rows) - plain) < 0.1
    assert oracle.distance(ours, theirs(row + 1 for row in rows) - plain) > 0.2


@pytest.mark.parametrize("kernels", ["fast", "reference"])
def test_a_weight_of_1_gives_the_plain_bytes_and_off_the_prompt_is_verbatim(plain, kernels):
    prompt = PROMPT.replace("red", "(red:1.0)")
    usual = make(plain, kernels=kernels).pixels
    assert torch.equal(make(plain, conditioning=encode(plain, prompt), kernels=kernels).pixels, usual)
    verbatim = encode(plain, prompt, prompt_weights=False)
    assert verbatim.tokens > encode(plain, prompt).tokens and verbatim.segments[0].weights is None


@pytest.mark.parametrize("precision", ["int8", "fp8", "nvfp4"])
def test_weights_act_in_every_precision_with_a_soft_start_and_drafts(sharded, precision):
    asked = {"soft_start": True, "draft_steps": 2, "width": 128, "height": 128}
    found, expected = (change(sharded, WEIGHTED, precision=each, **asked) for each in (precision, "bf16"))
    assert F.cosine_similarity(found.flatten(), expected.flatten(), dim=0) > 0.8


def test_saved_conditioning_keeps_its_weights_and_without_any_stays_format_1(plain, tmp_path):
    for prompt, version in ((WEIGHTED, 2), (PROMPT, 1)):
        conditioning = encode(plain, prompt, soft_start=True)
        conditioning_file.save(conditioning, tmp_path / "saved")
        with safe_open(tmp_path / "saved", "pt") as file:
            assert json.loads(file.metadata()["h3_kiln_conditioning"])["version"] == version
        loaded = conditioning_file.load(tmp_path / "saved")
        assert torch.equal(make(plain, conditioning=loaded).pixels, make(plain, conditioning=conditioning).pixels)


def test_encode_shows_the_weights_that_it_read_or_names_the_switch(served, plain):
    nodes = graph(prompt=WEIGHTED, encoder="bf16")
    assert "turn on prompt_weights" in served.run(nodes).text
    nodes["encode"] = node("H3KilnEncode", encoder=["encoder", 0], prompt=WEIGHTED, prompt_weights=True)
    result = served.run(nodes)
    assert "Weight 3: red circle\nWeight -4: blue" in result.text and "Warning" not in result.text
    assert result.images[0].tobytes() == make(plain, conditioning=encode(plain, WEIGHTED)).images[0].tobytes()
