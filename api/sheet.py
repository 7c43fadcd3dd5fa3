"""A sheet that sets pictures side by side, labelled by what differs between them."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageOps

from ..engine.size import Size
from .lettering import PAPER, lettered

MAX_PICTURES = 256
IDENTICAL = 100.0  # in dB, since JSON has no infinity
SUBJECT = ("seed", "picture", "prompt")  # pictures that agree in these are compared with each other
GAP = 16
_WIDE_CELL, _NARROW_CELL = 480, 320
_FILE_CHARACTERS, _LABEL_CHARACTERS, _HEADING_CHARACTERS = 30, 120, 300
_GREY = "#555555"
_YARDSTICK = "two valid bf16 runs: 20-29 dB, edits 34-39"
_FOOTNOTE = (
    "dB is the PSNR against the first picture of its group; higher is closer. Others measured two valid bf16 runs of "
    "the real model 20 to 29 dB apart, and edits 34 to 39 dB, so a low figure need not mean a worse picture."
)


@dataclass(frozen=True)
class Entry:
    settings: Mapping[str, object]
    load: Callable[[], Image.Image]  # RGB. Only two pictures are held at a time
    seconds: float | None = None


@dataclass(frozen=True)
class Sheet:
    image: Image.Image
    psnr: list[float | None]  # of each entry; None for the first of a group, and for one of another size


@dataclass(frozen=True)
class _Cell:
    view: Image.Image
    psnr: float | None
    figures: str


def draw(entries: Sequence[Entry], columns: int = 0) -> Sheet:
    """With 0 columns, their number follows the pictures'."""
    is_small = len(entries) > MAX_PICTURES // 4 or entries[0].load().width <= _NARROW_CELL
    width = _NARROW_CELL if is_small else _WIDE_CELL
    groups = _groups(entries)
    cells: dict[int, _Cell] = {}
    for group in groups:
        cells |= dict(zip(group, _cells([entries[index] for index in group], width), strict=True))

    names = list(dict.fromkeys([*SUBJECT, *(name for entry in entries for name in entry.settings)]))
    if len(groups) == len(entries):  # nothing is compared, so they need no rows of their own
        groups = [list(range(len(entries)))]
    in_labels = [name for name in names if _differs_within(name, entries, groups)]
    in_headings = [name for name in names if name not in in_labels and (name in SUBJECT or _differs(name, entries))]
    labels = _captions(entries, in_labels, _LABEL_CHARACTERS)
    headings = _captions(entries, in_headings, _HEADING_CHARACTERS)
    if not any(labels):
        labels = [f"Picture {number}" for number in range(1, len(entries) + 1)]

    sections = []
    for group in groups:
        grid = _grid(_labelled([cells[i] for i in group], [labels[i] for i in group]), columns or _columns(len(group)))
        heading = headings[group[0]].replace("\n", "   ·   ")
        sections.append(_stack([lettered(heading, grid.width, 22), grid], GAP // 2) if heading else grid)
    psnr = [cells[index].psnr for index in range(len(entries))]
    return Sheet(_page(sections, footnote=any(value is not None for value in psnr)), psnr)


def _groups(entries: Sequence[Entry]) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for index, entry in enumerate(entries):
        subject = [entry.settings.get(name) for name in SUBJECT]
        key = repr(subject) if entry.settings else str(index)  # of a picture with no record nothing is known
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _differs(name: str, entries: Sequence[Entry]) -> bool:
    return any(entry.settings.get(name) != entries[0].settings.get(name) for entry in entries)


def _differs_within(name: str, entries: Sequence[Entry], groups: Sequence[Sequence[int]]) -> bool:
    return any(_differs(name, [entries[index] for index in group]) for group in groups)


def _captions(entries: Sequence[Entry], names: Sequence[str], limit: int) -> list[str]:
    """For each entry, a line for each of those settings that it has."""
    lines: list[list[str]] = [[] for _ in entries]
    for name in names:
        values = {index: entry.settings[name] for index, entry in enumerate(entries) if name in entry.settings}
        texts = _of_loras(list(values.values())) if name == "loras" else [*map(_as_text, values.values())]
        for index, text in zip(values, _shortened(texts, limit), strict=True):
            lines[index].append(text if name in ("prompt", "loras", "picture") else f"{name} {text}")
    return ["\n".join(each) for each in lines]


def _of_loras(chains: Sequence[Any]) -> list[str]:
    """Each chain is a record's list of [file, strength] or [file, strength, qkv_order]."""
    files = sorted({lora[0] for chain in chains for lora in chain})
    stems = [PurePath(file).stem for file in files]
    if len(set(stems)) < len(stems):  # only their folders tell them apart
        stems = [str(PurePath(file).with_suffix("")) for file in files]
    short = dict(zip(files, _shortened(stems, _FILE_CHARACTERS), strict=True))
    return [" + ".join(f"{short[file]} at {_as_text(rest)}" for file, *rest in chain) or "no LoRA" for chain in chains]


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(_as_text(each) for each in value)
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:.4g}"
    return " ".join(str(value).split())


def _shortened(texts: Sequence[str], limit: int) -> list[str]:
    """Long texts lose what they all begin with, and then their middle, so that what differs stays in sight."""
    shared = len(os.path.commonprefix(list(texts))) if len(set(texts)) > 1 else 0
    start = shared - limit // 4
    shortened = []
    for text in texts:
        if len(text) > limit and start > 0:
            text = f"…{text[start:]}"
        if len(text) > limit:
            text = f"{text[: limit // 2]}…{text[-limit // 2 :]}"
        shortened.append(text)
    return shortened


def _cells(group: Sequence[Entry], width: int) -> list[_Cell]:
    first = group[0].load()
    spot = _busiest_spot(first)
    cells = []
    for index, entry in enumerate(group):
        picture = entry.load() if index else first
        likeness = psnr(first, picture) if index and picture.size == first.size else None
        figures = [] if entry.seconds is None else [f"{entry.seconds:.2f} s"]
        if index and entry.seconds and group[0].seconds:
            figures[0] += f" ({entry.seconds / group[0].seconds:.2f}x)"
        if likeness is not None:
            figures.append("identical" if likeness == IDENTICAL else f"{likeness:.1f} dB")
        elif index:
            figures.append("another size")
        elif len(group) > 1:
            figures.append("the first")
        cells.append(_Cell(_view(picture, spot, width), likeness, "  ·  ".join(figures)))
    return cells


def psnr(one: Image.Image, other: Image.Image) -> float:
    """In dB, of two 8-bit pictures of one size."""
    counts = np.reshape(ImageChops.difference(one, other).histogram(), (-1, 256)).sum(0)
    mean_square = np.average(np.arange(256) ** 2, weights=counts)
    if not mean_square:
        return IDENTICAL
    return round(min(10 * math.log10(255**2 / mean_square), IDENTICAL - 1), 2)


def _busiest_spot(picture: Image.Image) -> tuple[float, float]:
    """Where there is most texture, away from the border, as shares of the width and the height."""
    squares = 10
    edges = picture.resize((640, 640), Image.Resampling.BOX).convert("L").filter(ImageFilter.FIND_EDGES)
    inner = np.asarray(edges.resize((squares, squares), Image.Resampling.BOX))[1:-1, 1:-1]
    row, column = np.unravel_index(inner.argmax(), inner.shape)
    return (int(column) + 1.5) / squares, (int(row) + 1.5) / squares


def _view(picture: Image.Image, spot: tuple[float, float], width: int) -> Image.Image:
    """The whole picture and, if that had to be shrunk, a part of it at full size."""
    scale = min(width / picture.width, 1.25 * width / picture.height)
    if scale >= 1:
        return _stack([picture], 0, width)
    small = Size(max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    whole = picture.resize(small, Image.Resampling.LANCZOS, reducing_gap=3)
    crop = Size(min(width, picture.width), min(width // 2, picture.height))
    left = int(np.clip(spot[0] * picture.width - crop.width / 2, 0, picture.width - crop.width))
    top = int(np.clip(spot[1] * picture.height - crop.height / 2, 0, picture.height - crop.height))
    box = (left, top, left + crop.width, top + crop.height)
    ImageDraw.Draw(whole).rectangle([edge * scale for edge in box], outline=PAPER)
    return _stack([whole, picture.crop(box)], 4, width)


def _labelled(cells: Sequence[_Cell], labels: Sequence[str]) -> list[Image.Image]:
    width = cells[0].view.width
    titles = [lettered(label or "as given", width, 19, bold=True) for label in labels]
    tallest = max(title.height for title in titles)
    labelled = []
    for cell, title in zip(cells, titles, strict=True):
        padded = Image.new("RGB", (width, tallest), PAPER)  # so that the pictures line up
        padded.paste(title, (0, tallest - title.height))
        parts = [padded, cell.view]
        if cell.figures:
            parts.append(lettered(cell.figures, width, 19))
        if cell.psnr not in (None, IDENTICAL):
            parts.append(lettered(_YARDSTICK, width, 13, _GREY))
        labelled.append(_stack(parts, 6))
    return labelled


def _columns(count: int) -> int:
    return count if count <= 5 else math.ceil(math.sqrt(1.5 * count))


def _page(sections: Sequence[Image.Image], footnote: bool) -> Image.Image:
    """Many sections stand side by side, so that the sheet is not a ribbon."""
    tallness = sum(section.height for section in sections) / max(section.width for section in sections)
    body = _grid(sections, max(1, int(math.sqrt(tallness))), 3 * GAP)
    if footnote:
        body = _stack([body, lettered(_FOOTNOTE, body.width, 15, _GREY)], 2 * GAP)
    return ImageOps.expand(body, 2 * GAP, PAPER)


def _stack(parts: Sequence[Image.Image], gap: int, width: int = 0) -> Image.Image:
    """One below the other."""
    width = max(width, *(part.width for part in parts))
    image = Image.new("RGB", (width, sum(part.height + gap for part in parts) - gap), PAPER)
    top = 0
    for part in parts:
        image.paste(part, (0, top))
        top += part.height + gap
    return image


def _grid(parts: Sequence[Image.Image], columns: int, gap: int = GAP) -> Image.Image:
    pitch = max(part.width for part in parts) + gap
    rows = []
    for start in range(0, len(parts), columns):
        own = parts[start : start + columns]
        row = Image.new("RGB", (pitch * len(own) - gap, max(part.height for part in own)), PAPER)
        for index, part in enumerate(own):
            row.paste(part, (index * pitch, 0))
        rows.append(row)
    return _stack(rows, gap)
