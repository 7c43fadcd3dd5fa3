"""The one decoder, on files as phones and editors save them."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from api_tools import noise, opened, pixels, saved, soft_mask
from PIL import Image, ImageCms, ImageOps
from PIL.PngImagePlugin import PngInfo
from pillow_heif import register_heif_opener
from skimage import data

from h3_kiln.engine.text.prompt import foreign_syntax
from h3_kiln.errors import KilnError, TooLargeError
from h3_kiln.pipeline.pictures import images
from h3_kiln.pipeline.pictures.inputs import read_inputs, read_mask
from h3_kiln.pipeline.request import Request


def decode(source, name, warn):
    """As the model sees it, and with its alpha."""
    return Image.fromarray(images.read(source, name, warn).in_srgb().in_eight_bits().pixels)


def read(source):
    return decode(source, "It", pytest.fail)


@pytest.mark.parametrize("format", ["png", "jpeg", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_upright_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(noise(), format, exif=exif)
    expected = pixels(ImageOps.exif_transpose(opened(file)))
    assert expected[0] == ((64, 96) if orientation > 4 else (96, 64))
    given = opened(file)
    assert pixels(read(file)) == pixels(read(given)) == pixels(read(read(file))) == expected
    if format != "tiff":  # which Pillow turns as it loads it
        assert given.size == (96, 64) and given.getexif()[0x0112] == orientation


def test_broken_exif_does_not_cost_the_picture():
    assert decode(saved(noise(), "webp", exif=b"Exif\0\0rubbish"), "It", (said := []).append).size == (96, 64)
    assert "EXIF data of It is damaged" in said[0]


def png_row(width, bits, colour_type, row, *more):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, 1, bits, colour_type, 0, 0, 0)
    chunks = [header, *more, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"]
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
        (png_row(1, 16, 2, struct.pack(">3H", 257, 100 * 257, 65535)), (1, 100, 255)),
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
        (saved(noise(), "ppm"), "not a PNG"),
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
        read(saved(Image.new("1", (13000, 12400)))[:100])


@pytest.mark.parametrize("format", ["png", "jpeg", "webp", "tiff"])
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


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
def test_a_grey_mask_with_a_transparent_level_is_the_same_as_in_rgba(bits):
    clear, other = (1, 0) if bits == 1 else (2, 3)
    levels = [clear] * 3 + [other] * 5
    row = int("".join(f"{level:0{bits}b}" for level in levels), 2).to_bytes(bits, "big")
    mask = read_mask(png_row(8, bits, 0, row, b"tRNS" + struct.pack(">H", clear)), pytest.fail)
    assert mask.tolist() == [[255] * 3 + [0] * 5]


def test_a_masked_edit_takes_another_size_and_keeps_its_shape():
    def inputs(width, height, warn=pytest.fail):
        mask = soft_mask((96, 64), (0, 0, 32, 32))
        return read_inputs(Request(prompt="x", width=width, height=height, images=(noise(),), mask=mask), warn)

    larger = inputs(192, 128)
    assert larger.photo.size == (192, 128) and larger.mask[40, 63:65].tolist() == [255, 0]
    assert inputs(128, 128, (warnings := []).append).photo.size == (96, 64) and "not 128x128" in warnings[0]


def changed_profile(gamma, red=(0.4361, 0.2225, 0.0139)):
    """Pillow's sRGB profile, which keeps its name, with another curve or another red."""
    data = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    tags = {
        data[at : at + 4].decode(): struct.unpack_from(">I", data, at + 4)[0]
        for at in range(132, 132 + 12 * data[131], 12)
    }
    struct.pack_into(">3i", data, tags["rXYZ"] + 8, *(round(65536 * value) for value in red))
    if gamma:
        struct.pack_into(">4s4xIH", data, tags["rTRC"], b"curv", 1, round(256 * gamma))
    return bytes(data)


def test_colour_follows_the_profile_and_not_its_name():
    def colour(icc):
        return read(saved(Image.new("RGB", (4, 4), (200, 64, 64)), icc_profile=icc)).getpixel((0, 0))

    assert pixels(read(saved(noise(), icc_profile=changed_profile(None)))) == pixels(noise())
    assert colour(changed_profile(1.0)) == pytest.approx((229, 137, 137), abs=2)
    assert colour(changed_profile(None, (0.5151, 0.2412, -0.0011)))[0] > 210  # Display P3's red


@pytest.mark.parametrize("format", ["heif", "avif", "tiff", "bmp", "gif"])
def test_other_formats_are_read(format):
    register_heif_opener()
    photo = Image.fromarray(data.chelsea())
    assert np.abs(np.array(read(saved(photo, format)), int) - np.array(photo)).mean() < 6


@pytest.mark.parametrize("packed", [False, True])
def test_a_png_with_3_mb_of_xmp_is_read(packed):
    (info := PngInfo()).add_itxt("XML:com.adobe.xmp", "<x>" + " " * 3_000_000 + "</x>", zip=packed)
    assert pixels(read(saved(noise(), pnginfo=info))) == pixels(noise())


def test_a_thread_of_a_picture_is_refused_from_its_header():
    header = struct.pack(">4sIIBBBBB", b"IHDR", 1, 900_000, 1, 0, 0, 0, 0)
    png = saved(Image.new("1", (1, 1)))
    with pytest.raises(TooLargeError, match="1x900000, and a side is at most"):
        read(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


@pytest.mark.parametrize("form", ["1", "L", "RGB", "opaque alpha", "faint grey", "faint alpha"])
def test_each_way_of_saving_a_mask_means_the_same_corner(form):
    grey = Image.new("L", (640, 640), int("faint" in form))
    grey.paste(255, (0, 0, 40, 40))
    mask = grey.convert({"opaque alpha": "RGBA", "faint grey": "L", "faint alpha": "RGB"}.get(form, form))
    if form == "faint alpha":
        mask.putalpha(ImageOps.invert(grey))
    found = read_mask(saved(mask), pytest.fail)
    assert (found[:40, :40] == 255).all() and found.count_nonzero() == 1600


@pytest.mark.parametrize(
    ("prompt", "remedy"),
    [
        *(
            (text, "prompt_weights")
            for text in ("(red hat:1.4)", "a ((cat):2)", "(blur:.5)", "(red hat: 1.2)", "(4k:-1)")
        ),
        ("<lora:x:1>", "LoRA node"),
        ("Embedding:easy_negative", "no embeddings"),
        *((text, "write <Picture 1>") for text in ("<picture 1>", "<Image 1>", "<image_2>", "<Picture1>")),
        *(
            (text, None)
            for text in ("(at 10:30)", "(16:9)", "(John 3:16)", "(price: 4.99)", "a (red) hat", "<Picture 1>")
        ),
        ("(" * 200_000, None),
    ],
    ids=range(18),
)
def test_other_programs_syntax_gets_a_warning_and_ordinary_brackets_none(prompt, remedy):
    assert [remedy in warning for warning in foreign_syntax(prompt)] == [True] * bool(remedy)
