"""Fetching the weights from the Hugging Face Hub. Only `h3-kiln download` comes here.

huggingface_hub lists, authenticates and transfers. Its `hf_hub_download` is not used, because it throws a partial
file away when it stops and checks only the size of a whole one.
"""

import contextlib
import errno
import hashlib
import io
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import httpx2
from filelock import FileLock, Timeout
from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.file_download import http_get
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers
from tqdm import tqdm

from ..errors import KilnError
from . import checksums
from .find import INDEX, OFFICIAL, SINGLE_FILE_FOLDERS, SUBFOLDERS
from .single_file.tokenizer import TOKENIZER_FOLDER

COMFY_ORG = "Comfy-Org/MiniMax-H3-Image"
COMFY_SETS = {
    "comfy-small": {
        "encoder": "qwen3vl_32b_minimax_h3_nvfp4_awq",
        "transformer": "minimax_h3_image_pruned_w4a8",
        "vae": "minimax_h3_image_vae_fp16",
    },
    "comfy-int8": {
        "encoder": "qwen3vl_32b_minimax_h3_int8_convrot",
        "transformer": "minimax_h3_image_pruned_int8_convrot",
        "vae": "minimax_h3_image_vae_fp16",
    },
}
COMPANIONS = {"encoder": ("tokenizer", "processor"), "transformer": ("scheduler",), "vae": ()}
ENCODER_LAYERS = 50
SPARE_BYTES = 2**28
RESUME = "Run the command again: it carries on where it stopped."


@dataclass(frozen=True)
class Item:
    url: str
    name: str  # its path in the repository
    size: int
    checksum: str  # SHA-256 for a large file, git's object id for a small one
    large: bool
    path: Path
    link: Path | None = None  # in the Hugging Face cache, the snapshot's name for the blob

    @property
    def partial(self) -> Path:
        return self.path.with_name(f".{self.checksum}.partial")

    @property
    def missing(self) -> int:
        if self.path.exists():
            return 0
        return max(self.size - (self.partial.stat().st_size if self.partial.exists() else 0), 0)


@dataclass(frozen=True)
class Plan:
    repository: str
    commit: str
    folder: Path
    items: tuple[Item, ...]
    ref: Path | None = None

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    @property
    def missing(self) -> int:
        return sum(item.missing for item in self.items)


def plan(
    choice: str, models: Path | None, only: Collection[str] = tuple(SUBFOLDERS), revision: str | None = None
) -> Plan:
    """What a set needs and where it goes. Nothing is written. With no `models`, the Hugging Face cache is used."""
    if models is None and choice != "official":
        raise KilnError(f"{choice} goes into ComfyUI's models folder, and none was found. Name it with --models-dir.")
    repository = COMFY_ORG if choice in COMFY_SETS else OFFICIAL
    api = HfApi()
    with _explained(repository):
        commit = str(api.model_info(repository, revision=revision).sha)
        tree = api.list_repo_tree(repository, revision=commit, recursive=True)
        files = {file.path: file for file in tree if isinstance(file, RepoFile)}

        def url(name: str) -> str:
            if name not in files:
                raise KilnError(f"{repository} has no {name} at {commit[:8]}. Choose another --revision.")
            return hf_hub_url(repository, name, revision=commit)

        if choice in COMFY_SETS:
            names = [f"{SINGLE_FILE_FOLDERS[kind]}/{COMFY_SETS[choice][kind]}.safetensors" for kind in only]
        elif choice == "tokenizer":
            names = _inside(files, "tokenizer")
        else:
            names = [INDEX, *(name for name in ("LICENSE", "NOTICE") if name in files)]
            for kind in only:
                names += [name for folder in (SUBFOLDERS[kind], *COMPANIONS[kind]) for name in _inside(files, folder)]
            if (index := f"{SUBFOLDERS['encoder']}/model.safetensors.index.json") in names:
                unused = _unused_shards(url(index))
                names = [name for name in names if name not in unused]

    cache = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    if models is None:
        folder = cache / "snapshots" / commit
    elif choice == "tokenizer":
        folder = models / SINGLE_FILE_FOLDERS["encoder"] / TOKENIZER_FOLDER
    else:
        folder = models / "diffusers" / OFFICIAL if choice == "official" else models
    items = []
    for name in dict.fromkeys(names):
        source, file = url(name), files[name]
        checksum = file.lfs.sha256 if file.lfs else file.blob_id
        if not re.fullmatch(r"[0-9a-f]+", commit + checksum) or re.search(r"(^|/)\.\.(/|$)|[\\:]", name):
            raise KilnError(f"{api.endpoint} lists {name!r} in a form that is not safe to save. Check HF_ENDPOINT.")
        path = folder / (name.removeprefix("tokenizer/") if choice == "tokenizer" else name)
        where = (path, None) if models or path.exists() else (cache / "blobs" / checksum, path)
        items.append(Item(source, name, file.size, checksum, file.lfs is not None, *where))
    ref = cache / "refs" / "main" if models is None and revision in (None, "main") else None
    return Plan(repository, commit, folder, tuple(items), ref)


def _inside(files: Collection[str], folder: str) -> list[str]:
    names = sorted(name for name in files if name.startswith(f"{folder}/"))
    if not names:
        raise KilnError(f"{OFFICIAL} has no {folder}/ at this revision. Choose another --revision.")
    return names


def _unused_shards(url: str) -> set[str]:
    """The encoder's shards that hold only layers past the one that the model reads."""
    text = io.BytesIO()
    with tqdm(disable=True) as quiet:
        http_get(url, text, headers=build_hf_headers(), _tqdm_bar=quiet)  # type: ignore[arg-type]
    try:
        shards = dict(json.loads(text.getvalue())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise KilnError(f"{url} is not an index of shards. Check HF_ENDPOINT and any proxy.") from error
    late = {name for name in shards if (m := re.search(r"\.layers\.(\d+)\.", name)) and int(m[1]) >= ENCODER_LAYERS}
    unused = set(shards.values()) - {shard for name, shard in shards.items() if name not in late}
    return {str(PurePosixPath(SUBFOLDERS["encoder"], shard)) for shard in unused}


def check(plan: Plan) -> None:
    """Refuse what would fail later: a disk too small, or another file in the way."""
    disks: dict[int, tuple[Path, int]] = {}
    for item in plan.items:
        if item.path.exists() and item.path.stat().st_size != item.size:
            raise _in_the_way(item)
        # Users link single model folders to other disks.
        above = next(folder for folder in item.path.parents if folder.exists())
        folder, needed = disks.get(above.stat().st_dev, (above, 0))
        disks[above.stat().st_dev] = folder, needed + item.missing
    for folder, needed in disks.values():
        free = shutil.disk_usage(folder).free
        if needed and needed + SPARE_BYTES > free:
            raise KilnError(
                f"The download needs {(needed + SPARE_BYTES) / 1e9:.2f} GB in {folder}, and {free / 1e9:.2f} GB is "
                "free. Make room, or name a folder on another disk with --models-dir."
            )


def fetch(plan: Plan) -> None:
    """A file gets its name only once its checksum is right. Files already there are checked, never replaced."""
    check(plan)
    with _explained(plan.repository):
        for item in _small_first(plan.items):
            item.path.parent.mkdir(parents=True, exist_ok=True)
            if item.path.exists():
                if not _is_intact(item, item.path):
                    raise _in_the_way(item)
            else:
                _transfer(item)
            if item.link:
                _link(item.path, item.link)
        if plan.ref:
            plan.ref.parent.mkdir(exist_ok=True)
            plan.ref.write_text(plan.commit)


def _small_first(items: Sequence[Item]) -> list[Item]:
    # A refusal then shows at once, and the loaders can say which shard is still missing.
    return sorted(items, key=lambda item: item.large)


def _transfer(item: Item) -> None:
    lock = item.partial.with_suffix(".lock")
    try:
        with FileLock(lock, timeout=0):
            if item.partial.exists() and item.partial.stat().st_size > item.size:
                item.partial.unlink()
            done = item.size - item.missing
            # Ranges count bytes as sent, so nothing may be compressed on the way.
            headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
            with item.partial.open("ab") as out, _bar(item, "Fetching", done) as bar:
                http_get(item.url, out, resume_size=done, headers=headers, expected_size=item.size, _tqdm_bar=bar)  # type: ignore[arg-type]
                out.flush()
                os.fsync(out.fileno())
            if not _is_intact(item, item.partial):
                item.partial.unlink()
                raise KilnError(f"{item.name} arrived with a wrong checksum and was discarded. Run the command again.")
            item.partial.replace(item.path)
    except Timeout as error:
        raise KilnError(f"Another download is fetching {item.name}. Let it finish.") from error
    lock.unlink(missing_ok=True)


def _bar(item: Item, verb: str, done: int = 0) -> tqdm:
    label = f"{verb} {item.name}"
    return tqdm(desc=label, total=item.size, initial=done, unit="B", unit_scale=True, disable=not item.large)


def _is_intact(item: Item, path: Path) -> bool:
    if item.large:
        digest = hashlib.sha256()
    else:
        digest = hashlib.new("sha1" if len(item.checksum) == 40 else "sha256", b"blob %d\0" % item.size)
    with _bar(item, "Checking") as bar:
        return checksums.measure(path, digest, bar.update) == item.checksum


def _link(blob: Path, name: Path) -> None:
    name.parent.mkdir(parents=True, exist_ok=True)
    name.unlink(missing_ok=True)  # at most a link to a blob that was deleted
    try:
        name.symlink_to(os.path.relpath(blob, name.parent))
    except OSError:
        blob.replace(name)  # as huggingface_hub does where there are no links


def _in_the_way(item: Item) -> KilnError:
    return KilnError(
        f"{item.path.resolve()} is not the Hub's {item.name}: it is damaged, or another version. "
        "It was left as it is. Move or delete it, and run the command again."
    )


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except OfflineModeIsEnabled as error:
        raise KilnError("HF_HUB_OFFLINE is set, so nothing can be downloaded. Unset it for this command.") from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 451):
            remedy = (
                f"Accept its terms at https://huggingface.co/{repository}, then run `hf auth login` or set HF_TOKEN. "
                "It may also be closed to your region."
            )
        else:
            remedy = "Check --revision." if status == 404 else RESUME
        raise KilnError(f"The Hub answered {status} for {repository}. {remedy}") from error
    except httpx2.HTTPError as error:
        raise KilnError(f"The connection to {constants.ENDPOINT} failed ({error}). {RESUME}") from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise KilnError(f"The disk is full. Make room. {RESUME}") from error
        where = f" at {error.filename}" if error.filename else ""
        why = error.strerror or "a file came with the wrong length"
        raise KilnError(f"The download stopped{where}: {why}. {RESUME}") from error
