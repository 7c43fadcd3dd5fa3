"""Fetching the weights from the Hugging Face Hub. Only `h3-kiln download` comes here."""

import contextlib
import errno
import hashlib
import json
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

from huggingface_hub import HfApi, RepoFile, constants, hf_hub_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, OfflineModeIsEnabled
from tqdm import tqdm

from ..errors import KilnError
from . import checksums
from .find import INDEX, OFFICIAL, SINGLE_FILE_FOLDERS, SUBFOLDERS
from .published import COMFY_SETS
from .single_file.tokenizer import TOKENIZER_FOLDER

COMFY_ORG = "Comfy-Org/MiniMax-H3-Image"
COMPANIONS = {"encoder": ("tokenizer", "processor"), "transformer": ("scheduler",), "vae": ()}
ENCODER_LAYERS = 50
SPARE_BYTES = 2**28
RESUME = "Run the command again: the files that are complete are kept."
PAUSES = (1, 2, 4, 8, 16, 30, 30, 30)  # seconds before each further try of a request
T = TypeVar("T")


@dataclass(frozen=True)
class Item:
    name: str  # its path in the repository
    size: int
    checksum: str  # SHA-256 for a large file, git's object id for a small one
    large: bool
    path: Path

    @property
    def missing(self) -> int:
        return 0 if self.path.exists() else self.size


@dataclass(frozen=True)
class Plan:
    repository: str
    commit: str
    folder: Path
    items: tuple[Item, ...]
    cached: bool  # in the Hugging Face cache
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
        commit = str(_patiently(lambda: api.model_info(repository, revision=revision)).sha)
        tree = _patiently(lambda: list(api.list_repo_tree(repository, revision=commit, recursive=True)))
        files = {file.path: file for file in tree if isinstance(file, RepoFile)}
        if choice in COMFY_SETS:
            names = [f"{SINGLE_FILE_FOLDERS[kind]}/{COMFY_SETS[choice].files[kind]}.safetensors" for kind in only]
        elif choice == "tokenizer":
            names = _inside(files, "tokenizer")
        else:
            names = [INDEX, *(name for name in ("LICENSE", "NOTICE") if name in files)]
            for kind in only:
                names += [name for folder in (SUBFOLDERS[kind], *COMPANIONS[kind]) for name in _inside(files, folder)]
            if (index := f"{SUBFOLDERS['encoder']}/model.safetensors.index.json") in names:
                unused = _unused_shards(index, commit)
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
        if not (file := files.get(name)):
            raise KilnError(f"{repository} has no {name} at {commit[:8]}. Choose another --revision.")
        checksum = file.lfs.sha256 if file.lfs else file.blob_id
        if not re.fullmatch(r"[0-9a-f]+", commit + checksum) or re.search(r"(^|/)\.\.(/|$)|[\\:]", name):
            raise KilnError(f"{api.endpoint} lists {name!r} in a form that is not safe to save. Check HF_ENDPOINT.")
        path = folder / (name.removeprefix("tokenizer/") if choice == "tokenizer" else name)
        items.append(Item(name, file.size, checksum, file.lfs is not None, path))
    ref = cache / "refs" / "main" if models is None and revision in (None, "main") else None
    return Plan(repository, commit, folder, tuple(items), models is None, ref)


def _inside(files: Collection[str], folder: str) -> list[str]:
    names = sorted(name for name in files if name.startswith(f"{folder}/"))
    if not names:
        raise KilnError(f"{OFFICIAL} has no {folder}/ at this revision. Choose another --revision.")
    return names


def _unused_shards(index: str, commit: str) -> set[str]:
    """The encoder's shards that hold only layers past the one that the model reads."""
    with tempfile.TemporaryDirectory() as folder:
        text = Path(
            _patiently(lambda: hf_hub_download(OFFICIAL, index, revision=commit, local_dir=folder))
        ).read_bytes()
    try:
        shards = dict(json.loads(text)["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise KilnError(f"{index} is not an index of shards. Check HF_ENDPOINT and any proxy.") from error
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
    """A file is kept only if its checksum is right. Files already there are checked, never replaced."""
    check(plan)
    with _explained(plan.repository):
        for item in _small_first(plan.items):
            if not item.path.exists():
                _transfer(plan, item)
            elif not _is_intact(item, item.path):
                raise _in_the_way(item)
        if plan.ref:
            plan.ref.parent.mkdir(exist_ok=True)
            plan.ref.write_text(plan.commit)


def _small_first(items: Sequence[Item]) -> list[Item]:
    # A refusal then shows at once, and the loaders can say which shard is still missing.
    return sorted(items, key=lambda item: item.large)


def _patiently(request: Callable[[], T]) -> T:
    """huggingface_hub resumes a dropped connection, but gives up at the first 5xx during a transfer."""
    for pause in PAUSES:
        try:
            return request()
        except (KilnError, OfflineModeIsEnabled):
            raise
        except Exception as error:  # its transports, HTTP and Xet, raise their own kinds
            status = _status(error)
            if (status and status < 500 and status not in (408, 429)) or getattr(error, "errno", None):
                raise
            print(f"The Hub failed ({status or type(error).__name__}). Trying again in {pause} s.", file=sys.stderr)
            time.sleep(pause)
    return request()


def _status(error: BaseException | None) -> int | None:
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def _transfer(plan: Plan, item: Item) -> None:
    # Beside its place, since users link single model folders to other disks. Loaders do not list hidden folders.
    staging = None if plan.cached else item.path.parent / ".h3-kiln-download"
    print(f"Fetching {item.name}", file=sys.stderr, flush=True)
    path = Path(
        _patiently(lambda: hf_hub_download(plan.repository, item.name, revision=plan.commit, local_dir=staging))
    )
    if not _is_intact(item, path):
        for each in (path.resolve(), path):
            each.unlink(missing_ok=True)
        raise KilnError(f"{item.name} arrived with a wrong checksum and was discarded. Run the command again.")
    if staging:
        path.replace(item.path)
        shutil.rmtree(staging, ignore_errors=True)


def _is_intact(item: Item, path: Path) -> bool:
    if item.large:
        digest = hashlib.sha256()
    else:
        digest = hashlib.new("sha1" if len(item.checksum) == 40 else "sha256", b"blob %d\0" % item.size)
    with tqdm(desc=f"Checking {item.name}", total=item.size, unit="B", unit_scale=True, disable=not item.large) as bar:
        return checksums.measure(path, digest, bar.update) == item.checksum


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
    except KilnError:
        raise
    except Exception as error:
        raise KilnError(_explanation(error, repository)) from error


def _explanation(error: Exception, repository: str) -> str:
    status, page = _status(error), f"https://huggingface.co/{repository}"
    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        login = "run `hf auth login` or set HF_TOKEN" if status == 401 else "wait until the access is granted"
        return f"{repository} is gated. Accept its terms at {page} with your account, then {login}."
    if status:
        remedies = {
            401: "Your token is missing or no longer valid: run `hf auth login`, or set HF_TOKEN.",
            403: f"Your token may not read it, or it is closed to your region. See {page}, and run `hf auth login`.",
            404: "Check --revision.",
            451: "It is closed to your region.",
        }
        return f"The Hub answered {status} for {repository}. {remedies.get(status, RESUME)}"
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full. Make room. {RESUME}"
    return f"The download from {constants.ENDPOINT} stopped ({error!s:.300}). {RESUME}"
