"""Text as a picture. Pango wraps it, shapes any script, and finds each letter in whichever installed font has it."""

import functools
import html
import re
import tempfile
from pathlib import Path

from PIL import Image, ImageFont

PAPER = "white"


@functools.cache
def _spare_font() -> "tempfile.TemporaryDirectory[str]":
    """A folder with Pillow's built-in Latin font, for a container that has no fonts at all."""
    folder = tempfile.TemporaryDirectory(prefix="h3-kiln-font-")
    font = ImageFont.load_default(1)
    assert isinstance(font, ImageFont.FreeTypeFont)
    Path(folder.name, "spare.ttf").write_bytes(font.font_bytes)
    return folder


def lettered(text: str, width: int, pixels: int, colour: str = "black", bold: bool = False) -> Image.Image:
    """That wide, and as high as its lines need. `pixels` is the size of the type."""
    import pyvips

    printable = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", " ", text)
    weight = "Bold" if bold else "Regular"
    drawn = pyvips.Image.text(
        # libvips trims text to its ink, and refuses text with none. An invisible bar keeps the last line's height.
        f'{html.escape(printable)}<span alpha="1">|</span>',
        font=f"sans-serif {weight} {pixels}",
        fontfile=str(Path(_spare_font().name, "spare.ttf")),
        dpi=72,
        width=width,
        wrap="word-char",
        spacing=pixels // 6,
    )
    ink = Image.fromarray(drawn.numpy())
    image = Image.new("RGB", (width, ink.height), PAPER)
    image.paste(colour, (0, 0), ink)
    return image
