"""The cache among ComfyUI's other models."""

import pytest
from comfy_host import Comfy
from running import graph, node

# Loads a model of its own as core's loaders do on a GPU, where they first ask for room. The readings are a GB10's.
OTHER_MODEL = """
import comfy.model_management as management, comfy.model_patcher, psutil, torch

real = psutil.virtual_memory
cpu = torch.device("cpu")
patcher = comfy.model_patcher.ModelPatcher(torch.nn.Linear(64, 64), cpu, cpu)


class OtherModel:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    INPUT_TYPES = classmethod(lambda cls: {"required": {"gb": ("FLOAT", {"max": 1000}), "turn": ("INT", {})}})

    def run(self, gb, turn):
        free = management.get_free_memory
        management.get_free_memory = lambda device, torch_free_too=False: (3e9, 0) if torch_free_too else 3e9
        psutil.virtual_memory = lambda: real()._replace(total=128 * 10**9, available=115 * 10**9)
        try:
            management.free_memory(gb * 1e9, cpu)
        finally:
            management.get_free_memory, psutil.virtual_memory = free, real
        management.load_models_gpu([patcher])
        return ()


NODE_CLASS_MAPPINGS = {"OtherModel": OtherModel}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, plain, sharded):
    base = tmp_path_factory.mktemp("host")
    (base / "models").mkdir()
    (base / "models/diffusers").mkdir()
    for folder in (plain, sharded):
        (base / "models/diffusers" / folder.name).symlink_to(folder)
    with Comfy(base, ["--cache-none"], extra_nodes={"other_model.py": OTHER_MODEL}) as started:
        yield started


def components(server):
    """Through a prompt, since ComfyUI acts on Unload Models between prompts."""
    server.run({"status": node("H3KilnStatus")})
    return sorted(
        (p["kind"], p["model"], p["resident_bytes"], p["units_read"])
        for p in server.get("/h3-kiln/status")["components"]
    )


def other(gb, turn=0):
    return {"other": node("OtherModel", gb=gb, turn=turn)}


def test_ten_rounds_beside_other_models_reload_nothing_and_hold_one_copy(server):
    seen = []
    for turn in range(10):
        # By CUDA's figure of 3 GB, both of these would need our room.
        for wired in (graph(prompt=f"round {turn}"), other(3.001, turn), graph("sharded"), other(15, turn)):
            assert server.run(wired).error is None
        seen.append(components(server))
    assert seen == [seen[0]] * 10
    assert len({part[:2] for part in seen[0]}) == len(seen[0]) >= 5


def test_a_model_that_really_needs_the_room_gets_it(server):
    assert server.run(graph()).error is None
    assert components(server)
    assert server.run(other(114)).error is None
    assert components(server) == []


def test_unload_models_frees_everything_and_the_next_run_reloads(server):
    first = server.run(graph())
    for _ in range(2):
        assert components(server)
        server.post("/free", {"unload_models": True})
        server.run(other(0))
        assert components(server) == []
        assert server.run(graph()).images[0].tobytes() == first.images[0].tobytes()


def test_the_status_shows_each_stage_predicted_beside_measured(server):
    result = server.run(graph(prompt="for the status") | {"status": node("H3KilnStatus", after=["sampler", 0])})
    assert "transformer plain (bf16)" in result.text
    assert "Last run: path fast" in result.text
    facts = server.get("/h3-kiln/status")
    stages = {stage["name"]: stage for stage in facts["last_run"]["stages"]}
    for name in ("encoding", "sampling", "decoding"):
        assert f"  {name}: " in result.text
        assert stages[name]["seconds"] > 0
        assert 0 < stages[name]["peak_bytes"] <= stages[name]["predicted_bytes"] <= facts["budget_bytes"]
