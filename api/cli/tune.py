"""`h3-kiln tune`: times the kernels' candidates on this device, and keeps the winners as the user's own setting."""

import argparse
import os
from typing import TYPE_CHECKING

from ... import libraries
from ...errors import KilnError
from . import options

if TYPE_CHECKING:
    from ..diagnostics.tuning import Race

ROUNDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--reset", action="store_true", help="forget all that was tuned, and the kernels that crashed, and stop")
    add("--device", help="cuda, cuda:N, mps or cpu (default: the first of these that exists)")
    add("--size", metavar="WxH", default="2048x2048", help="of the canvas that you sample (default: %(default)s)")
    options.add_models(parser)


def _lines(race: "Race") -> list[str]:
    lines = []
    for name, seconds in race.seconds.items():
        line = f"{race.slot + '=' + name:28} {seconds * 1e3:9.2f} ms"
        if name == race.default:
            line += "  default"
        if name == race.winner:
            line += "  chosen"
        lines.append(line)
    return lines + [f"{race.slot + '=' + name:28} is unfit: {fault}" for name, fault in race.faults.items()]


def run(args: argparse.Namespace) -> int:
    libraries.require()
    from ...memory import kernel_cache, kernel_settings

    if args.reset:
        deleted = kernel_settings.reset()
        print(f"Deleted {kernel_settings.path()}." if deleted else "Nothing was tuned.")
        return 0

    from ...engine.devices import find_device
    from ...engine.kernels.table import Target
    from ...engine.kernels.vae_ops import DecoderShape
    from ...engine.progress import Progress
    from ...engine.size import Size
    from ...loaders.comfyui import locate
    from ..diagnostics.tuning import Tuner
    from ..fields import request_from
    from ..models import Models

    request = request_from({"prompt": "tune", "size": args.size}, print)
    if not request.width or not request.height:
        raise KilnError(f"--size is {args.size!r}. Give both sides, such as 2048x2048.")
    device = find_device(args.device)
    models = Models.choose(**options.models(args)).open(locate)
    handle = models.transformer
    target = Target(
        device, handle.config, handle.component.precision, bool(handle.adapters), DecoderShape.of(models.vae.config)
    )
    kernel_settings.tuned(target)  # a damaged file is refused before the races, not after them
    _, high, wide = handle.config.patch_size
    latent = Size(request.width, request.height).divided(models.vae.ratio)
    tuner = Tuner(target, Size(max(latent.width // wide, 1), max(latent.height // high, 1)), ROUNDS, Progress())
    print(f"Tuning {target.precision} on {kernel_settings.device_name(device)}, at {tuner.rows} rows", flush=True)
    races = []
    for race in tuner.races():
        print("", *_lines(race), sep="\n", flush=True)
        races.append(race)
    # A default is not kept, so that a candidate which is unfit today takes over once it is mended.
    winners = {race.slot: None if race.winner == race.default else race.winner for race in races}
    kernel_settings.keep_tuned(target, winners)

    print(f"\nKept in {kernel_settings.path()}. `h3-kiln tune --reset` undoes that.")
    if any(winners.values()):
        print("Other kernels round differently, so a seed's picture may differ from before.")
    elif any(race.faults for race in races):
        print("Of the fit kernels, the defaults were the fastest. Mend the unfit ones, and tune again.")
    else:
        print("The defaults were already the fastest.")
    if os.environ.get(kernel_cache.SETTING):
        print(f"{kernel_cache.SETTING} is set, and still goes first for the slots that it names.")
    return 0
