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

# A small machine with unified memory, as the pack reads it.
# A model of ComfyUI's has pinned some of its RAM, as dynamic VRAM does.
MACHINE = """
import sys, comfy.model_management as management, comfy.model_patcher, torch

cpu = torch.device("cpu")
undo = []


class Pinning(comfy.model_patcher.ModelPatcher):
    pinned_bytes = 0
    is_dynamic = lambda self: self.pinned_bytes > 0
    loaded_ram_size = lambda self: self.pinned_bytes

    def partially_unload_ram(self, nbytes, subsets=()):
        freed = min(nbytes, self.pinned_bytes)
        self.pinned_bytes -= freed
        return freed


patcher = Pinning(torch.nn.Linear(1, 1), cpu, cpu)
patcher.model.dynamic_pins = {cpu: {"active": False, "current_prompt": False}}


def replace(owner, name, value):
    undo.append((owner, name, getattr(owner, name)))
    setattr(owner, name, value)


class Machine:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    INPUT_TYPES = classmethod(lambda cls: {"required": {"state": ("STRING", {}), "pinned_gb": ("INT", {})}})

    def run(self, state, pinned_gb):
        left, patcher.pinned_bytes = patcher.pinned_bytes, 0
        while undo:
            setattr(*undo.pop())
        if state == "on":
            (budget,) = [module for name, module in sys.modules.items() if name.endswith(".memory.budget")]
            replace(sys.modules[budget.__package__ + ".process_claims"], "others", lambda pool: [])
            management.load_models_gpu([patcher])
            patcher.pinned_bytes = pinned_gb * 10**9
            replace(budget, "read_memory", lambda _: budget.Readings(10**10, 9 * 10**9 - patcher.pinned_bytes))
        if state == "gpu only":  # the meta device stands in for a GPU
            replace(management, "intermediate_device", lambda: torch.device("meta"))
        return {"ui": {"text": [str(left)]}}


class Device:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    INPUT_TYPES = classmethod(lambda cls: {"required": {"value": ("*", {})}})

    def run(self, value):
        tensor = value["samples"] if isinstance(value, dict) else value[0][0] if isinstance(value, list) else value
        return {"ui": {"device": [tensor.device.type]}}


NODE_CLASS_MAPPINGS = {"Machine": Machine, "Device": Device}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, plain, sharded):
    base = tmp_path_factory.mktemp("host")
    (base / "models").mkdir()
    (base / "models/diffusers").mkdir()
    for folder in (plain, sharded):
        (base / "models/diffusers" / folder.name).symlink_to(folder)
    flags = ["--cache-none", "--reserve-vram", "0.5", "--vram-headroom", "0.25"]
    with Comfy(base, flags, extra_nodes={"other_model.py": OTHER_MODEL, "machine.py": MACHINE}) as started:
        yield started


@pytest.fixture
def machine(server):
    """Sets the made-up machine's state, and gives the bytes that were pinned until then."""

    def set_state(state, pinned_gb=0):
        return int(server.run({"machine": node("Machine", state=state, pinned_gb=pinned_gb)}).text)

    yield set_state
    set_state("off")


def components(server):
    """Through a prompt, since ComfyUI acts on Unload Models between prompts."""
    server.run({"status": node("H3KilnStatus")})
    return sorted(
        (p["kind"], p["model"], p["resident_bytes"], p["units_read"])
        for p in server.get("/h3-kiln/status")["components"]
    )


def other(gb, turn=0):
    return {"other": node("OtherModel", gb=gb, turn=turn)}


def test_the_budget_leaves_free_what_comfyuis_flags_ask_for(server, machine):
    machine("on")
    facts = server.get("/h3-kiln/status")
    held = facts["resident_bytes"] + facts["encodings_bytes"]
    assert facts["budget_bytes"] - held == 9 * 10**9 - 0.75 * 2**30


def test_comfyuis_pinned_ram_counts_as_room_and_is_asked_for_as_far_as_needed(server, machine):
    machine("on", pinned_gb=9)
    assert server.run(graph(prompt="beside pinned RAM")).error is None
    free = 9 * 10**9 - machine("off")
    assert 0.7 * 2**30 < free < 1.5 * 2**30


def test_outputs_are_on_comfyuis_intermediate_device(server, machine):
    machine("gpu only")
    wired = graph()
    del wired["save"]
    wired["core"] = node("H3KilnToConditioning", conditioning=["encode", 0])
    wired["clip"] = node("H3KilnToClip", encoder=["encoder", 0])
    wired["twin"] = node("H3KilnImageConditioning", clip=["clip", 0], prompt="a circle", width=0, height=0)
    outputs = [(name, slot) for name in ("sampler", "core", "twin") for slot in (0, 1)]
    result = server.run(wired | {f"{name} {slot}": node("Device", value=[name, slot]) for name, slot in outputs})
    assert result.error is None
    devices = {name: output["device"] for name, output in result.outputs.items() if "device" in output}
    assert devices == {f"{name} {slot}": ["meta"] for name, slot in outputs}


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
