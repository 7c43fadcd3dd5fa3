"""One small model as a checkpoint folder and in Comfy-Org's formats."""

import contextlib
import copy
import functools
import shutil

import comfy_files
import oracle
from checkpoints import Recipe, build
from comfy_files import DIT_METADATA, save
from running import CPU, PROMPT, SMALL, at, encode, generate

from h3_kiln.engine.progress import Progress
from h3_kiln.loaders.open import open_transformer, open_vae
from h3_kiln.loaders.single_file.vae import LATENTS_MEAN, LATENTS_STD
from h3_kiln.memory.placement import Placement
from h3_kiln.memory.weight_cache import CACHE
from h3_kiln.pipeline.request import Request

# Small, but as released in all that a single file cannot state, and as wide as the rotations need.
RECIPE = Recipe(
    seed=2,
    text={"hidden_size": 256, "intermediate_size": 256, "head_dim": 128},
    vision={"depth": 27, "hidden_size": 64, "num_heads": 16, "deepstack_visual_indexes": [8, 16, 24]},
    transformer={"hidden_size": 256, "num_attention_heads": 4, "ffn_dim": 512, "num_layers": 2, "rope_theta": 300.0},
    vae={"block_out_channels": (32, 32, 32, 32, 64, 32), "norm_num_groups": 32, "decoder_attention_head_dim": 64}
    | {"decoder_ffn_mult": 4, "latents_mean": LATENTS_MEAN, "latents_std": LATENTS_STD},
)


@contextlib.contextmanager
def streaming(monkeypatch):
    """With no weights resident."""
    CACHE.release()
    with monkeypatch.context() as patch:
        patch.setattr("h3_kiln.memory.placement.Needs.place", lambda self, *_: Placement([], True, 0))
        yield


class Files:
    def __init__(self, root):
        self.root, self.folder = root, build(RECIPE).save(root / "hub")
        self.stock = oracle.stock(self.folder)
        exact = copy.deepcopy(self.stock.transformer).float()
        self.dit, self.encoder = comfy_files.pruned_dit(exact), comfy_files.encoder(self.stock.text_encoder)
        self.whole_dit = comfy_files.whole_dit(exact)
        weights = type(self.stock.vae).from_pretrained(self.folder / "vae_diffusers")
        self.vae = save(root / "vae.safetensors", comfy_files.vae(weights))
        shutil.copytree(self.folder / "tokenizer", root / "minimax_h3_tokenizer")
        self.pixels, self.latent = oracle.run(self.stock, PROMPT)
        self.conditioning = encode(self.folder)
        self.dit_as, self.encoder_as = functools.cache(self._dit_as), functools.cache(self._encoder_as)

    def _dit_as(self, kind):
        stored, decoded = comfy_files.quantised_dit(self.dit, kind)
        return save(self.root / f"dit_{kind}.safetensors", stored, DIT_METADATA), decoded

    def _encoder_as(self, kind):
        stored, decoded = comfy_files.quantised_encoder(self.encoder, kind)
        return save(self.root / f"encoder_{kind}.safetensors", stored), decoded

    def make(self, dit=None, precision="auto", vae=None, conditioning=None, kernels="reference"):
        models = open_transformer(at(dit or self.folder), precision), open_vae(at(vae or self.folder))
        return generate(*models, conditioning or self.conditioning, Request(**SMALL, kernels=kernels), CPU, Progress())

    def stock_with(self, name, weights):
        """Stock's latent with some of one component's weights replaced."""
        original = getattr(self.stock, name)
        changed = copy.deepcopy(original)
        assert not changed.load_state_dict(weights, strict=False).unexpected_keys
        self.stock.update_components(**{name: changed})
        try:
            return oracle.run(self.stock, PROMPT)[1]
        finally:
            self.stock.update_components(**{name: original})
