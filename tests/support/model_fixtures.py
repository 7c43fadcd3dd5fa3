"""Two small checkpoints that differ in every way that the pack must read and not assume."""

import pytest

# Small references, so that an edit is quick. `plain` keeps the released limits.
SMALL_EDGES = {
    "reference_min_short_edge": 64,
    "reference_max_short_edge": 128,
    "vision_min_short_edge": 64,
    "vision_max_short_edge": 64,
}


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """One file a component, and the released sigmas and limits."""
    from checkpoints import Recipe, build

    return build(Recipe()).save(tmp_path_factory.mktemp("checkpoints") / "plain")


@pytest.fixture(scope="session")
def sharded(tmp_path_factory):
    """Other widths, depths, sigmas and latent channels, in many shards, with layers past the 50 that count."""
    from checkpoints import Recipe, build

    recipe = Recipe(
        seed=1,
        text={"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 56, "head_dim": 64},
        transformer={
            "hidden_size": 192,
            "num_attention_heads": 4,
            "attention_head_dim": 32,
            "rope_freq_dim": 4,
            "rope_theta": 500.0,
            "ffn_dim": 320,
            "num_layers": 4,
            "num_refiner_layers": 2,
            "norm_eps": 1e-6,
        },
        vae={"latent_channels": 16, "decoder_num_layers": 1, "decoder_num_attention_heads": 3},
        pipeline={"sample_sigmas": [1.0, 0.93, 0.81, 0.6, 0.41, 0.17, 0.0], **SMALL_EDGES},
        shard_size="600KB",
        vision_min_pixels=64 * 64,
    )
    return build(recipe).save(tmp_path_factory.mktemp("checkpoints") / "sharded")


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    from single_files import Files

    return Files(tmp_path_factory.mktemp("single"))


@pytest.fixture(scope="session")
def served(comfy, plain, sharded):
    """The shared server, with the models "plain" and "sharded"."""
    for folder in (plain, sharded):
        link = comfy.base / "models/diffusers" / folder.name
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(folder)
    return comfy


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Nothing resident, remembered or on disk."""
    from h3_kiln.memory.weight_cache import CACHE

    monkeypatch.setenv("H3_KILN_CACHE_DIR", str(tmp_path / "cache"))
    CACHE.release()
    yield CACHE
    CACHE.release()
