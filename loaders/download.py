"""Fetching the weights from the Hugging Face Hub. Only `h3-kiln download` comes here."""

import glob
import hashlib
import json
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, constants, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import are_symlinks_supported, http_get
from huggingface_hub.utils import build_hf_headers
from tqdm import tqdm

from ..engine.text.depth import ENCODER_LAYERS
from ..errors import KilnError
from . import checksums, partial
from .find import CACHE_FOLDER, INDEX, SINGLE_FILE_FOLDERS, SUBFOLDERS, TOKENIZER_FOLDER, relative_parts
from .hub import explained, patiently
from .published import COMFY_FILES, COMFY_ORG, OFFICIAL, comfy_file

COMPANIONS = {"encoder": ("tokenizer", "processor"), "transformer": ("scheduler",), "vae": ()}
_SHARD_INDEX = f"{SUBFOLDERS['encoder']}/model.safetensors.index.json"


@dataclass(frozen=True)
class Item:
    """A file to fetch."""

    name: str  # its path in the repository
    size: int
    checksum: str  # SHA-256 for a large file, git's object id for a small one
    large: bool
    path: Path  # where the loaders find it
    blob: Path | None  # in the Hugging Face cache, where its bytes go. `path` is then a link to that.

    @property
    def stored_at(self) -> Path:
        return self.blob or self.path

    @property
    def partial(self) -> Path:
        """Where it grows. The name has its checksum, so that another version is never carried on."""
        name = self.checksum if self.blob else f"{self.path.name}.{self.checksum[:8]}"
        return self.stored_at.with_name(name + partial.SUFFIX)

    @property
    def missing(self) -> int:
        """Bytes still to fetch."""
        if self.path.exists() or self.stored_at.exists():
            return 0
        return max(self.size - partial.size_of(self.partial), 0)


@dataclass(frozen=True)
class Plan:
    """What is fetched from one repository, and where it goes. Making one writes nothing."""

    repository: str
    commit: str
    folder: Path
    items: tuple[Item, ...]
    ref: Path | None = None  # the cache's note of what `main` is

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    @property
    def missing(self) -> int:
        return sum(item.missing for item in self.items)


class _Repository:
    """The files of a repository at one commit."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        api = HfApi()
        with explained(name):
            self.commit = str(patiently(lambda: api.model_info(name, revision=revision)).sha)
            tree = patiently(lambda: list(api.list_repo_tree(name, revision=self.commit, recursive=True)))
        self.files = {file.path: file for file in tree if isinstance(file, RepoFile)}

    def inside(self, folder: str) -> list[str]:
        names = sorted(name for name in self.files if name.startswith(f"{folder}/"))
        if not names:
            raise KilnError(f"{self.name} has no {folder}/ at this revision. Choose another --revision.")
        return names

    def item(self, name: str, path: Path, blobs: Path | None = None) -> Item:
        if name not in self.files:
            raise KilnError(f"{self.name} has no {name} at {self.commit[:8]}. Choose another --revision.")
        file = self.files[name]
        checksum = file.lfs.sha256 if file.lfs else file.blob_id
        if not re.fullmatch(r"[0-9a-f]+", self.commit + checksum) or re.search(r"(^|/)\.\.(/|$)|[\\:]", name):
            raise KilnError(
                f"{constants.ENDPOINT} lists {name!r} in a form that is not safe to save. Check HF_ENDPOINT."
            )
        return Item(name, file.size, checksum, file.lfs is not None, path, blobs / checksum if blobs else None)


def plan_models(names: Mapping[str, str], models: Path | None, revision: str | None) -> list[Plan]:
    """For the loaders' names, by kind. With no `models` folder, the official checkpoint goes to the Hub's cache."""
    official = [kind for kind, name in names.items() if name == OFFICIAL]
    singles = {kind: name for kind, name in names.items() if name != OFFICIAL}
    if official and singles and revision:
        raise KilnError("--revision names a version of one repository, and these come from two. Fetch them one by one.")
    plans = []
    if singles:
        plans.append(_plan_singles(singles, _needed(models), revision))
    if official:
        plans.append(_plan_official(official, models, revision))
    return plans


def plan_tokenizer(models: Path | None, revision: str | None) -> Plan:
    """For the official tokenizer, in the place where single-file encoders look for it."""
    folder = _needed(models) / SINGLE_FILE_FOLDERS["encoder"] / TOKENIZER_FOLDER
    source = _Repository(OFFICIAL, revision)
    items = [source.item(name, folder / name.removeprefix("tokenizer/")) for name in source.inside("tokenizer")]
    return Plan(OFFICIAL, source.commit, folder, tuple(items))


def _needed(models: Path | None) -> Path:
    if models is None:
        raise KilnError("These files go into ComfyUI's models folder, and none was found. Name it with --models-dir.")
    return models


def _plan_singles(names: Mapping[str, str], models: Path, revision: str | None) -> Plan:
    paths = {}
    for kind, name in names.items():
        file = comfy_file(kind, name)
        if not file or not relative_parts(name):
            known = ", ".join([OFFICIAL, *COMFY_FILES[kind]])
            raise KilnError(f"--{kind} is {name!r:.200}, which H3 Kiln cannot fetch. Choose one of {known}.")
        folder = SINGLE_FILE_FOLDERS[kind]
        paths[f"{folder}/{file}"] = models.joinpath(folder, *relative_parts(name))
    source = _Repository(COMFY_ORG, revision)
    return Plan(COMFY_ORG, source.commit, models, tuple(source.item(name, path) for name, path in paths.items()))


def _plan_official(kinds: Collection[str], models: Path | None, revision: str | None) -> Plan:
    source = _Repository(OFFICIAL, revision)
    names = [INDEX, *(name for name in ("LICENSE", "NOTICE") if name in source.files)]
    for kind in kinds:
        for part in (SUBFOLDERS[kind], *COMPANIONS[kind]):
            names += source.inside(part)
    if _SHARD_INDEX in names:
        unused = _unused_shards(source.commit)
        names = [name for name in names if name not in unused]

    if models:
        folder = models / "diffusers" / OFFICIAL
        return Plan(OFFICIAL, source.commit, folder, tuple(source.item(name, folder / name) for name in names))
    cache = Path(constants.HF_HUB_CACHE) / CACHE_FOLDER
    folder = cache / "snapshots" / source.commit
    items = tuple(source.item(name, folder / name, cache / "blobs") for name in names)
    ref = cache / "refs" / "main" if revision in (None, "main") else None
    return Plan(OFFICIAL, source.commit, folder, items, ref)


def _unused_shards(commit: str) -> set[str]:
    """The encoder's shards that hold only layers past the one that the model reads."""
    with explained(OFFICIAL), tempfile.TemporaryDirectory() as folder:
        path = patiently(lambda: hf_hub_download(OFFICIAL, _SHARD_INDEX, revision=commit, local_dir=folder))
        text = Path(path).read_bytes()
    try:
        shards = dict(json.loads(text)["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise KilnError(f"{_SHARD_INDEX} is not an index of shards. Check HF_ENDPOINT and any proxy.") from error
    used = set()
    for name, shard in shards.items():
        layer = re.search(r"\.layers\.(\d+)\.", name)
        if not layer or int(layer[1]) < ENCODER_LAYERS:
            used.add(shard)
    return {f"{SUBFOLDERS['encoder']}/{shard}" for shard in shards.values() if shard not in used}


def check(plans: Sequence[Plan]) -> None:
    """Refuse what would fail later: a disk too small, or another file in the way."""
    folders: dict[int, Path] = {}  # one on each disk, since users link single model folders to other disks
    needs: Counter[int] = Counter()
    for item in (item for plan in plans for item in plan.items):
        if item.path.exists() and item.path.stat().st_size != item.size:
            raise _in_the_way(item)
        above = next(folder for folder in item.stored_at.parents if folder.exists())
        disk = above.stat().st_dev
        folders.setdefault(disk, above)
        needs[disk] += item.missing
    for disk, folder in folders.items():
        free = shutil.disk_usage(folder).free
        needed = needs[disk] + partial.SPARE_BYTES
        if needs[disk] and needed > free:
            raise KilnError(
                f"The download needs {needed / 1e9:.2f} GB in {folder}, and {free / 1e9:.2f} GB is free. Make room, or "
                "name a folder on another disk with --models-dir."
            )


def fetch(plan: Plan) -> None:
    """Get the files. One is kept only if its checksum is right. Those already there are checked, not replaced."""
    with explained(plan.repository):
        # With the small ones first, a refusal shows at once, and the loaders can say which shard is still missing.
        for item in sorted(plan.items, key=lambda item: item.large):
            present = item.path if item.path.exists() else item.stored_at
            if not present.exists():
                _transfer(plan, item)
            elif not _is_intact(item, present):
                raise _in_the_way(item)
            if not item.path.exists():  # the library finds the blob, and links it in its own way
                _link(plan, item)
        if plan.ref:
            plan.ref.parent.mkdir(exist_ok=True)
            plan.ref.write_text(plan.commit)


def _link(plan: Plan, item: Item) -> None:
    if are_symlinks_supported(item.stored_at.parent.parent):
        patiently(lambda: hf_hub_download(plan.repository, item.name, revision=plan.commit))
    else:  # as on Windows by default, where the library would copy the file and so need twice the room
        item.path.parent.mkdir(parents=True, exist_ok=True)
        item.stored_at.replace(item.path)


def _transfer(plan: Plan, item: Item) -> None:
    """Add the missing bytes to the item's partial file, check it and give it its name.

    hf_hub_download would throw the partial file away at any failure, so this calls the function beneath it.
    """
    url = hf_hub_url(plan.repository, item.name, revision=plan.commit)

    def carry_on() -> None:
        with item.partial.open("ab") as file:
            if file.tell() < item.size:
                headers = build_hf_headers()
                http_get(url, file, resume_size=file.tell(), headers=headers, expected_size=item.size)

    with partial.writing(item.partial):
        done = partial.size_of(item.partial)
        print(f"Fetching {item.name}" + (f", from byte {done:,}" if done else ""), file=sys.stderr, flush=True)
        patiently(carry_on)
        if not _is_intact(item, item.partial):
            item.partial.unlink()
            raise KilnError(f"{item.name} arrived with a wrong checksum and was discarded. Run the command again.")
        item.partial.replace(item.stored_at)
    for outdated in item.path.parent.glob(f"{glob.escape(item.path.name)}.????????{partial.SUFFIX}"):
        outdated.unlink()  # the start of another version of this file


def _is_intact(item: Item, path: Path) -> bool:
    if item.large:
        digest = hashlib.sha256()
    else:
        digest = hashlib.new("sha1" if len(item.checksum) == 40 else "sha256", b"blob %d\0" % item.size)
    with tqdm(desc=f"Checking {item.name}", total=item.size, unit="B", unit_scale=True, disable=not item.large) as bar:
        return checksums.measure(path, digest, bar.update) == item.checksum


def _in_the_way(item: Item) -> KilnError:
    present = item.path.resolve() if item.path.exists() else item.stored_at
    return KilnError(
        f"{present} is not the Hub's {item.name}: it is damaged, or another version. It was left as it is. Move or "
        "delete it, and run the command again."
    )
