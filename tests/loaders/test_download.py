import errno
import io
import json
import random
import shlex
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
from api_tools import command
from huggingface_hub import constants, file_download, scan_cache_dir
from stand_in_hub import COMMIT, Hub

from h3_kiln.errors import KilnError
from h3_kiln.loaders import comfyui, download, partial
from h3_kiln.loaders.find import OFFICIAL, ModelFolders

DIT = "transformer_diffusers/diffusion_pytorch_model-00001-of-00001.safetensors"
SIZE = 40_000


def shard(number):
    return f"model-{number:05}-of-00014.safetensors"


def official():
    # As published: shard 1 ends in layer 3, each later one adds five layers, and shard 14 has the vision tower.
    shards = {f"model.language_model.layers.{i}.mlp.up_proj.weight": shard((i + 1) // 5 + 1) for i in range(64)}
    shards |= {"model.language_model.embed_tokens.weight": shard(1), "model.visual.pos_embed.weight": shard(14)}
    needed = [DIT, "vae_diffusers/diffusion_pytorch_model.safetensors", "modular_model_index.json", "LICENSE"]
    needed += ["scheduler/scheduler_config.json", "tokenizer/vocab.json", "processor/preprocessor_config.json"]
    needed += [f"text_encoder/{shard(n)}" for n in (*range(1, 12), 14)]
    spare = [f"text_encoder/{shard(n)}" for n in (12, 13)]
    spare += ["transformer/model.safetensors", "vae/diffusion_pytorch_model.safetensors", "pdd_fused_heads.safetensors"]
    files = {name: random.Random(name).randbytes(SIZE) for name in needed + spare}
    files["text_encoder/model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    return files, set(files) - set(spare)


FILES, NEEDED = official()
SINGLES = [
    "diffusion_models/minimax_h3_image_pruned_w4a8.safetensors",
    "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors",
    "vae/minimax_h3_image_vae_fp16.safetensors",
    "diffusion_models/minimax_h3_image_pruned_int8_convrot.safetensors",
    "text_encoders/qwen3vl_32b_minimax_h3_int8_convrot.safetensors",
]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    singles = {name: random.Random(name).randbytes(SIZE) for name in SINGLES}
    server = Hub({OFFICIAL: dict(FILES), download.COMFY_ORG: singles})
    settings = {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path / "hub")}
    settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True, "DOWNLOAD_CHUNK_SIZE": 1000}
    # huggingface_hub makes this from the endpoint when it is imported.
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    connect = socket.create_connection

    def only_to_the_stand_in(address, *args, **kwargs):
        if tuple(address) != server.server_address:
            pytest.fail(f"A download test tried to reach {address}.")
        return connect(address, *args, **kwargs)

    monkeypatch.setattr(socket, "create_connection", only_to_the_stand_in)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr("h3_kiln.loaders.hub.PAUSES", (0, 0, 0))
    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    monkeypatch.setattr(comfyui, "__file__", str(tmp_path / "pack/loaders/comfyui.py"))
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def run(hub, capsys):
    def run(*words, accept=True):
        status = command("download", *words, *(["--accept-license"] if accept else []))
        return status, "".join(capsys.readouterr())

    return run


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weights_sent(hub):
    return [request for request in hub.requests if request[0].endswith(".safetensors")]


def test_the_official_set_is_only_what_is_needed_and_the_loaders_find_it(run, hub, tmp_path):
    status, said = run()
    assert status == 0 and f"{len(NEEDED)} files, 0.77 MB" in said and f"Fetching {DIT}" in said
    assert contents(ModelFolders().find("encoder", OFFICIAL).path) == {name: FILES[name] for name in NEEDED}
    (repository,) = scan_cache_dir(tmp_path / "hub").repos
    assert repository.refs["main"].commit_hash == COMMIT and repository.nb_files == len(NEEDED)
    hub.requests.clear()
    status, said = run()
    assert status == 0 and "Still to fetch: 0.00 MB" in said and not weights_sent(hub)


def test_without_symbolic_links_each_file_is_stored_once(run, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("h3_kiln.loaders.download.are_symlinks_supported", lambda folder: False)
    assert run()[0] == 0
    assert contents(ModelFolders().find("encoder", OFFICIAL).path) == {name: FILES[name] for name in NEEDED}
    assert not list(tmp_path.rglob("blobs/*"))


def test_one_part_goes_into_a_models_folder(run, tmp_path):
    assert run("--only", "transformer", "--models-dir", tmp_path / "models")[0] == 0
    found = ModelFolders({"diffusers": [tmp_path / "models/diffusers"]}).find("transformer", OFFICIAL).path
    assert set(contents(found)) == {DIT, "modular_model_index.json", "LICENSE", "scheduler/scheduler_config.json"}


@pytest.mark.parametrize(("choice", "names"), [("comfy-small", SINGLES[:3]), ("comfy-int8", SINGLES[2:])])
def test_single_files_go_to_the_comfyui_that_holds_the_pack(run, hub, tmp_path, choice, names):
    status, said = run(choice)
    assert status == 1 and "--models-dir" in said
    for folder in ("models", "custom_nodes"):
        (tmp_path / folder).mkdir()
    assert run(choice)[0] == 0
    assert contents(tmp_path / "models") == {name: hub.repositories[download.COMFY_ORG][name] for name in names}


def test_the_tokenizer_goes_beside_the_encoders(run, tmp_path, monkeypatch):
    (tmp_path / "ComfyUI/models").mkdir(parents=True)
    monkeypatch.setenv("COMFYUI_PATH", str(tmp_path / "ComfyUI"))
    assert run("tokenizer")[0] == 0
    assert list(contents(tmp_path / "ComfyUI/models")) == ["text_encoders/minimax_h3_tokenizer/vocab.json"]


@pytest.mark.parametrize(("typed", "fetches"), [("yes\n", True), ("n\n", False), ("\n", False), ("", False)])
def test_the_size_and_the_licence_come_before_any_weights(run, hub, monkeypatch, tmp_path, typed, fetches):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    status, said = run("--only", "vae", accept=False)
    assert said.index("Still to fetch") < said.index("South Korea") < said.index("[y/N]")
    assert (status == 0) == bool(weights_sent(hub)) == (tmp_path / "hub").exists() == fetches


def test_a_dry_run_lists_and_writes_nothing(run, hub, tmp_path):
    status, said = run("--dry-run", accept=False)
    assert status == 0 and all(name in said for name in NEEDED) and shard(12) not in said
    assert not weights_sent(hub) and not any(tmp_path.iterdir())


VAE = "vae_diffusers/diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize("flags", [(), ("--models-dir", "models")], ids=["cache", "folder"])
def test_an_interrupted_file_carries_on(run, hub, tmp_path, flags):
    folders, words = ModelFolders({"diffusers": [tmp_path / "models/diffusers"]}), ("--only", "transformer", "vae")
    hub.cut[VAE] = 25_000
    status, said = run(*words, *flags)
    assert status == 1 and "carries on" in said and hub.requests.count((VAE, 0)) == 1  # the retries kept its start too
    assert not (folders.find("vae", OFFICIAL).path / VAE).exists()

    hub.cut, hub.requests = {}, []
    status, said = run(*words, *flags)
    assert status == 0 and "Still to fetch: 0.01 MB" in said and hub.requests == [(VAE, 25_000)]
    assert (folders.find("vae", OFFICIAL).path / VAE).read_bytes() == FILES[VAE]
    assert not list(tmp_path.rglob("*.incomplete*"))


@pytest.mark.parametrize("trouble", ["the server ignores ranges", "the file has changed", "the part is damaged"])
def test_a_part_that_cannot_be_carried_on_never_spoils_the_file(run, hub, tmp_path, trouble):
    words, name = ("comfy-small", "--only", "vae", "--models-dir", tmp_path), SINGLES[2]
    hub.cut[name] = 25_000
    assert run(*words)[0] == 1
    hub.cut.clear()
    if trouble == "the server ignores ranges":
        hub.ignores_ranges = True
    elif trouble == "the file has changed":
        hub.repositories[download.COMFY_ORG][name] = bytes(SIZE)
    else:
        next(tmp_path.glob("vae/*.incomplete")).write_bytes(bytes(100))
        assert "wrong checksum and was discarded" in run(*words)[1]
    assert run(*words)[0] == 0 and (tmp_path / name).read_bytes() == hub.repositories[download.COMFY_ORG][name]
    assert list((tmp_path / "vae").iterdir()) == [tmp_path / name]


def test_two_commands_do_not_write_one_file(run, hub, tmp_path):
    words = ("comfy-small", "--only", "vae", "--models-dir", tmp_path)
    hub.cut[SINGLES[2]] = 25_000
    run(*words)
    with partial.writing(next(tmp_path.glob("vae/*.incomplete"))):
        status, said = run(*words)
    assert status == 1 and "Another command is writing" in said


@pytest.mark.parametrize(
    ("encoder", "transformer", "vae"),
    [
        (OFFICIAL, OFFICIAL, OFFICIAL),
        (Path(SINGLES[4]).name, "My H3\\" + Path(SINGLES[0]).name.upper(), OFFICIAL),
        (None, OFFICIAL, None),
    ],
)
def test_the_one_advised_command_fetches_what_a_workflows_loaders_are_missing(run, tmp_path, encoder, transformer, vae):
    folders = comfyui.model_folders(tmp_path / "my models")
    missing = {
        kind: name for kind, name in {"encoder": encoder, "transformer": transformer, "vae": vae}.items() if name
    }
    (advice,) = folders.download_advice(missing).splitlines()
    _python, _pack, verb, *flags = shlex.split(advice.partition("run: ")[2])
    assert verb == "download" and run(*flags)[0] == 0
    found = {kind: folders.find(kind, name).path for kind, name in missing.items()}
    assert len(list(found["transformer"].parent.iterdir())) == 1
    assert not (found["transformer"] / "text_encoder").exists() or encoder == OFFICIAL


def test_a_file_that_cannot_be_fetched_is_named_with_its_folder(run, tmp_path):
    folders = comfyui.model_folders(tmp_path)
    fetch, other = folders.download_advice({"transformer": "mine.gguf", "vae": Path(SINGLES[2]).name}).splitlines()
    assert "(1 GB), run: " in fetch and f"mine.gguf: put it in {tmp_path / 'diffusion_models'}" in other
    for name in ("mine.gguf", f"../{Path(SINGLES[0]).name}"):
        status, said = run("--transformer", name, "--models-dir", tmp_path)
        assert status == 1 and "cannot fetch. Choose one of" in said
    for kind, folder in (("lora", "loras"), ("upscaler", "latent_upscale_models")):
        with pytest.raises(KilnError, match=f"No {kind} is chosen. Put a .* in {tmp_path / folder}."):
            folders.find(kind, "")


def test_a_busy_hub_is_tried_again(run, hub):
    hub.busy[DIT] = 2
    status, said = run("--only", "transformer")
    assert status == 0 and said.count("The Hub failed (503)") == 2


def test_each_set_is_offered_with_its_size_and_card(run):
    said = run("--dry-run")[1]
    assert "comfy-small: 29 GB, for a card of 12 or 16 GB" in said and "comfy-bf16: 69 GB" in said


@pytest.mark.parametrize("name", [DIT, "scheduler/scheduler_config.json"])
def test_a_wrong_checksum_never_gets_the_files_name(run, hub, tmp_path, name):
    hub.corrupt.add(name)
    status, said = run("--only", "transformer", "--models-dir", tmp_path)
    assert status == 1 and f"{name} arrived with a wrong checksum" in said
    assert not (tmp_path / "diffusers" / OFFICIAL / name).exists()
    hub.corrupt.clear()
    assert run("--only", "transformer", "--models-dir", tmp_path)[0] == 0


@pytest.mark.parametrize("size", [10, SIZE])
def test_the_users_own_file_is_never_replaced(run, tmp_path, size):
    (tmp_path / "vae").mkdir()
    (tmp_path / SINGLES[2]).write_bytes(bytes(size))
    status, said = run("comfy-small", "--only", "vae", "--models-dir", tmp_path)
    assert status == 1 and "left as it is" in said and (tmp_path / SINGLES[2]).read_bytes() == bytes(size)


def test_refusals_name_their_remedy(run, hub, monkeypatch):
    hub.refuse[DIT] = 403
    status, said = run("--only", "transformer")
    assert status == 1 and "403" in said and "hf auth login" in said
    hub.error_code = "GatedRepo"
    for hub.refuse[DIT], words in ((401, "then run `hf auth login`"), (403, "wait until the access is granted")):
        assert all(each in run("--only", "transformer")[1] for each in ("is gated. Accept its terms", words))
    assert "Check --revision" in run("--revision", "nothing")[1]
    hub.repositories[OFFICIAL]["vae_diffusers/../../elsewhere.json"] = b"{}"
    assert "not safe to save" in run("--only", "vae")[1]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in run()[1]


def test_a_small_disk_is_refused_before_anything_is_fetched(run, hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**28 + SIZE))
    status, said = run()
    assert status == 1 and "Make room" in said and not weights_sent(hub)


def test_a_disk_that_fills_on_the_way_is_named(run, monkeypatch, tmp_path):
    class Filling(io.FileIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    words, real = ("comfy-small", "--only", "vae", "--models-dir", tmp_path), Path.open
    with monkeypatch.context() as patch:
        patch.setattr(
            Path,
            "open",
            lambda path, mode="r", *a, **k: Filling(path, mode) if mode == "ab" else real(path, mode, *a, **k),
        )
        status, said = run(*words)
    assert status == 1 and "The disk is full" in said and run(*words)[0] == 0
