"""The one decoder, on files as phones and editors save them."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from api_tools import noise, opened, pixels, saved, soft_mask
from PIL import Image, ImageCms, ImageOps

from h3_kiln.errors import KilnError, TooLargeError
from h3_kiln.pipeline.pictures.images import decode, with_text
from h3_kiln.pipeline.pictures.inputs import decode_pictures
from h3_kiln.pipeline.request import Request


def read(source):
    return decode(source, "It", pytest.fail)


@pytest.mark.parametrize("format", ["png", "jpeg", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_upright_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(noise(), format, exif=exif)
    expected = pixels(ImageOps.exif_transpose(opened(file)))
    assert expected[0] == ((64, 96) if orientation > 4 else (96, 64))
    given = opened(file)
    assert pixels(read(file)) == pixels(read(given)) == pixels(read(read(file))) == expected
    assert given.size == (96, 64) and given.getexif()[0x0112] == orientation


def test_broken_exif_does_not_cost_the_picture():
    assert read(saved(noise(), "webp", exif=b"Exif\0\0rubbish")).size == (96, 64)


def rgb16(colour):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)]
    chunks += [b"IDAT" + zlib.compress(b"\0" + struct.pack(">3H", *colour)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def palette(**options):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return saved(image, **options)


GREY16 = Image.fromarray(np.full((4, 4), 100 * 257, np.uint16))


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (saved(GREY16), (100, 100, 100)),
        (saved(GREY16, transparency=100 * 257), (100, 100, 100, 0)),
        (rgb16((257, 100 * 257, 65535)), (1, 100, 255)),
        (palette(), (10, 20, 30)),
        (palette(transparency=1), (10, 20, 30, 0)),
        (palette(transparency=b"\xff\x40"), (10, 20, 30, 64)),
        (saved(Image.new("RGB", (4, 4), (1, 2, 3)), transparency=(1, 2, 3)), (1, 2, 3, 0)),
        (saved(Image.new("LA", (4, 4), (7, 9))), (7, 7, 7, 9)),
        (saved(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "jpeg", quality=100), (255, 0, 0)),
        (saved(Image.new("RGBA", (4, 4), (1, 2, 3, 4)), "webp", lossless=True), (1, 2, 3, 4)),
        (saved(Image.new("RGB", (8, 8), "white"), "mpo", save_all=True, append_images=[noise(8, 8)]), (255, 255, 255)),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else str(value),
)
def test_every_mode_gives_its_colour(file, colour):
    assert read(file).getpixel((0, 0)) == colour


def test_colour_profiles_are_honoured():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert pixels(read(saved(noise(), icc_profile=srgb))) == pixels(noise())
    # The same profile under another name, with its red and blue primaries exchanged.
    other = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    red = Image.new("RGB", (4, 4), "red")
    other = other.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert read(saved(red, icc_profile=other)).getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=2)
    warnings = []
    assert pixels(decode(saved(red, icc_profile=b"rubbish"), "It", warnings.append)) == pixels(red)
    assert "cannot be used" in warnings[0]


def test_an_animation_is_pointed_out():
    warnings = []
    image = decode(saved(noise(), save_all=True, append_images=[noise(seed=1)]), "It", warnings.append)
    assert pixels(image) == pixels(noise()) and "animated" in warnings[0]


def test_paths_and_open_files_are_read_alike(tmp_path):
    noise().save(path := tmp_path / "not really.jpg", "png")
    for source in (path, str(path), io.BytesIO(path.read_bytes())):
        assert pixels(read(source)) == pixels(noise())


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (b"", "not a PNG"),
        (saved(noise(), "tiff"), "not a PNG"),
        (saved(noise(), "jpeg")[:-900], "cut short"),
        ("no/such.png", "Check the path"),
        (np.zeros((4, 4, 3)), "ndarray"),
        (Image.new("F", (4, 4)), "floats"),
    ],
    ids=range(6),
)
def test_what_is_no_picture_is_refused(source, reason):
    with pytest.raises(KilnError, match=reason):
        read(source)


def test_a_huge_picture_is_refused_from_its_header():
    with pytest.raises(TooLargeError):
        read(saved(Image.new("1", (9000, 9000)))[:100])


@pytest.mark.parametrize("format", ["png", "jpeg", "webp"])
def test_damage_gives_a_picture_or_a_clear_error(format):
    chance, whole, refused = random.Random(0), saved(noise(32, 32), format), 0
    for _ in range(200):
        file = bytearray(whole)
        for _ in range(3):
            file[chance.randrange(200)] = chance.randrange(256)
        try:
            assert decode(bytes(file), "It", print).mode in ("RGB", "RGBA")
        except KilnError:
            refused += 1
    assert refused


def test_texts_are_replaced_and_pixels_kept():
    image = opened(with_text(with_text(saved(noise()), {"old": "1"}), {"new": "2"}))
    assert image.info == {"new": "2"} and pixels(image) == pixels(noise())


def test_a_masked_edit_takes_another_size_but_not_another_shape():
    def decoded(width, height):
        mask = soft_mask((96, 64), (0, 0, 32, 32))
        return decode_pictures(
            Request(prompt="x", width=width, height=height, images=(noise(),), mask=mask), pytest.fail
        )

    larger = decoded(192, 128)
    assert larger.images[0].size == larger.mask.size == (192, 128)
    assert [larger.mask.getpixel((x, 40))[3] for x in (63, 64)] == [0, 255]
    with pytest.raises(KilnError, match="keeps the shape"):
        decoded(128, 128)
