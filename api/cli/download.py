"""`h3-kiln download`."""

import argparse
import sys
from pathlib import Path

from ...errors import KilnError
from ...loaders import published
from ...loaders.comfyui import comfyui_folder
from ...loaders.find import OFFICIAL, SUBFOLDERS

TOKENIZER = "tokenizer"
SETS = {name: f"{published.gigabytes(each.names)} GB, for {each.suits}" for name, each in published.SETS.items()}
SETS[TOKENIZER] = "a few MB, for single files without a ComfyUI"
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
        help=", ".join(f"{name} ({text})" for name, text in SETS.items()) + "; default: official",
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
    for kind in SUBFOLDERS:
        text = f"in place of a set: the {kind} as a workflow's loader names it, {OFFICIAL} or one of Comfy-Org's files"
        parser.add_argument(f"--{kind}", metavar="NAME", help=text)


def run(args: argparse.Namespace) -> int:
    from ...loaders import download, hub

    names = _wanted(args)
    models = _models_folder(args.models_dir, needed=set(names.values()) != {OFFICIAL})
    if names:
        plans = download.plan_models(names, models, args.revision)
    else:
        plans = [download.plan_tokenizer(models, args.revision)]
    for plan in plans:
        if args.dry_run:
            print(*(f"{item.size:>16,}  {item.name}" for item in plan.items), sep="\n")
        source = f"{plan.repository} at {plan.commit[:8]}"
        print(f"{source}: {len(plan.items)} files, {_size(plan.size)}, into {plan.folder}")
    print(f"Still to fetch: {_size(sum(plan.missing for plan in plans))}")
    if OFFICIAL in names.values():
        smaller = [name for name in published.SETS if name != "official"]
        print("Smaller sets:", *(f"  {name}: {SETS[name]}" for name in smaller), sep="\n")
    download.check(plans)
    print(f"\n{NOTICE}\n", flush=True)
    if args.dry_run:
        return 0
    if not args.accept_license and not _confirmed():
        raise KilnError("Nothing was downloaded. To accept the licence, answer yes or pass --accept-license.")
    try:
        for plan in plans:
            download.fetch(plan)
    except KeyboardInterrupt:
        print(f"\nStopped. {hub.RESUME}", file=sys.stderr)
        return 130
    print("Done: every file is there, and has the right checksum.")
    return 0


def _wanted(args: argparse.Namespace) -> dict[str, str]:
    """The models to fetch, by kind. There are none when only the tokenizer is wanted."""
    named = {kind: getattr(args, kind) for kind in SUBFOLDERS if getattr(args, kind) is not None}
    if named and (args.set != "official" or args.only):
        raise KilnError(f"--{min(named)} names a model itself. Leave out the set and --only.")
    if named:
        return named
    if args.set == TOKENIZER:
        if args.only:
            raise KilnError("The tokenizer has no parts. Leave out --only.")
        return {}
    names = published.SETS[args.set].names
    return {kind: names[kind] for kind in args.only or names}


def _models_folder(given: Path | None, needed: bool) -> Path | None:
    """The one that was given or, if one is needed, ComfyUI's."""
    if given:
        return given.expanduser().absolute()
    comfyui = comfyui_folder() if needed else None
    if comfyui is None:
        return None
    if not (comfyui / "models").is_dir():
        raise KilnError(f"{comfyui} has no models folder. Correct COMFYUI_PATH, or pass --models-dir.")
    return comfyui / "models"


def _confirmed() -> bool:
    try:
        return input("Do you accept the licence and want to download? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"
