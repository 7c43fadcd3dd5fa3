import pytest


@pytest.fixture(autouse=True)
def own_stores(monkeypatch):
    """A test of `serve` in this process may have switched the prompts off."""
    from h3_kiln.memory import encoding_cache
    from h3_kiln.memory.disk_cache import ENCODINGS

    monkeypatch.setitem(encoding_cache._STORES, "prompt", ENCODINGS)
