"""`h3-kiln download`."""

import argparse
import sys
from pathlib import Path

from ...errors import KilnError
from ...loaders.comfyui import comfyui_folder
from ...loaders.find import OFFICIAL, SUBFOLDERS
from ...loaders.published import COMFY_SETS, OFFICIAL_GB

SETS = {
    "official": f"{OFFICIAL_GB} GB, for a GB10; the default",
    **{name: f"{each.gigabytes} GB, for {each.suits}" for name, each in COMFY_SETS.items()},
    "tokenizer": "a few MB, for single files without a ComfyUI",
}
NOTICE = f"""\
The weights, Comfy-Org's copies included, are under the MiniMax-H3-Image Community License Agreement:
    https://huggingface.co/{OFFICIAL}/blob/main/LICENSE
It reportedly grants no rights in the EU, the UK, South Korea or the USA, and needs MiniMax's written permission
to host the model for others, or above USD 1 million of yearly revenue. Read it before you go on."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "set",
        nargs="?",
        default="official",
        choices=SETS,
        metavar="SET",
        help=", ".join(f"{name} ({text})" for name, text in SETS.items()),
    )
    parser.add_argument("--only", nargs="+", choices=tuple(SUBFOLDERS), help="fetch only these parts")
    parser.add_argument(
        "--models-dir",
        type=Path,
        help="ComfyUI's models folder. By default the official checkpoint goes to the Hugging Face cache, and the "
        "other sets to the ComfyUI that COMFYUI_PATH names or that holds this pack",
    )
    parser.add_argument("--revision", help="a branch, tag or commit of the repository (default: main)")
    parser.add_argument(
        "--accept-license", action="store_true", help="confirm the weights' licence without being asked"
    )
    parser.add_argument("--dry-run", action="store_true", help="list the files and their sizes, and fetch nothing")


def run(args: argparse.Namespace) -> int:
    try:
        return _download(args)
    except KeyboardInterrupt:
        print("\nStopped. Run the command again: the files that are complete are kept.", file=sys.stderr)
        return 130


def _download(args: argparse.Namespace) -> int:
    from ...loaders import download

    if args.only and args.set == "tokenizer":
        raise KilnError("The tokenizer has no parts. Leave out --only.")
    models = args.models_dir.expanduser().absolute() if args.models_dir else None
    comfyui = comfyui_folder() if models is None and args.set != "official" else None
    if comfyui and not (models := comfyui / "models").is_dir():
        raise KilnError(f"{comfyui} has no models folder. Correct COMFYUI_PATH, or pass --models-dir.")
    plan = download.plan(args.set, models, args.only or tuple(SUBFOLDERS), args.revision)
    if args.dry_run:
        for item in plan.items:
            print(f"{item.size:>16,}  {item.name}")
    print(f"{plan.repository} at {plan.commit[:8]}: {len(plan.items)} files, {_size(plan.size)}, into {plan.folder}")
    print(f"Still to fetch: {_size(plan.missing)}")
    if args.set == "official":
        print("Smaller sets:", *(f"  {name}: {SETS[name]}" for name in COMFY_SETS), sep="\n")
    download.check(plan)
    print(f"\n{NOTICE}\n", flush=True)
    if args.dry_run:
        return 0
    if not args.accept_license and not _confirmed():
        raise KilnError("Nothing was downloaded. To accept the licence, answer yes or pass --accept-license.")
    download.fetch(plan)
    print(f"Done: every file in {plan.folder} that this set needs has the right checksum.")
    return 0


def _confirmed() -> bool:
    try:
        return input("Do you accept the licence and want to download? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"
