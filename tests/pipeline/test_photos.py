"""A photograph comes back whole: its bits, its profile and its credits."""

import contextlib
import io
import json
import pickle
import random
import struct
import time
import zlib

import numpy as np
import pytest
import tifffile
from api_tools import noise, opened, saved
from photos import CMYK, COPYRIGHT, P3, XMP, camera_exif, deep_pixels, deep_tiff, values_of, white_on_black
from PIL import Image, ImageCms
from PIL.ExifTags import IFD, Base
from PIL.PngImagePlugin import PngInfo, putchunk
from skimage import data

from h3_kiln.api import runner
from h3_kiln.api.models import Models
from h3_kiln.engine.pictures.cutouts import Box
from h3_kiln.engine.progress import Progress
from h3_kiln.errors import KilnError
from h3_kiln.pipeline.pictures import images, outputs
from h3_kiln.pipeline.pictures.inputs import read_inputs
from h3_kiln.pipeline.pictures.painted import Painting
from h3_kiln.pipeline.pictures.photo import Patch, Photo
from h3_kiln.pipeline.request import Request

BOX = Box(16, 8, 48, 40)
RECORD = {"prompt": "a café, 猫", "seed": 7, "steps": 6, "method": "euler", "model": "a:b", "version": "1"}
TEXTS = {"prompt": json.dumps({"save": {}}), "h3-kiln": json.dumps(RECORD)}


def read(file):
    return images.read(file, "It", pytest.fail)


def painted(photo, colour):
    return photo.retouched([Patch(BOX, np.full((32, 32, 3), colour, np.uint8))])


def outside(values):
    return np.delete(values, BOX.index[0], 0), np.delete(values, BOX.index[1], 1)


def assert_kept(new, old):
    assert new.dtype.itemsize == old.dtype.itemsize
    assert all(np.array_equal(*pair) for pair in zip(outside(new), outside(old), strict=True))


def seen(file):
    """The patch's middle in sRGB, by Pillow."""
    image = opened(file)
    profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
    return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB").getpixel(
        (30, 20)
    )


@pytest.mark.parametrize("format", ["png", "tiff"])
def test_a_wide_gamut_photo_keeps_16_bits_alpha_profile_and_dpi(format):
    pixels = deep_pixels()
    file = outputs.write(painted(read(deep_tiff(pixels)), (40, 180, 90)), format, texts=TEXTS, warn=pytest.fail)
    assert_kept(values_of(file), pixels)
    assert np.array_equal(values_of(file)[..., 3], pixels[..., 3])
    info = opened(file).info
    assert info["icc_profile"] == P3 and info["dpi"] == pytest.approx((300, 300), abs=0.01)
    assert seen(file) == pytest.approx((40, 180, 90), abs=3)
    assert np.array_equal(read(file).pixels, values_of(file)) and read(file).metadata.dpi == (300, 300)
    assert outputs.texts_of(file).items() >= TEXTS.items()


def test_a_faint_change_does_not_clip_a_colour_to_srgb():
    pixels = np.full((64, 64, 3), (0, 60000, 0), np.uint16)
    photo = read(deep_tiff(pixels))
    faint = photo.srgb(BOX) + np.array([1, 0, 1], np.uint8)
    assert np.abs(photo.retouched([Patch(BOX, faint)]).pixels.astype(int) - pixels).max() < 4 * 257
    assert np.array_equal(photo.retouched([Patch(Box.whole(photo.size), photo.srgb())]).pixels, pixels)


def test_an_edit_looks_the_same_in_the_photos_profile():
    photo = read(deep_tiff(np.zeros((64, 96, 3), np.uint16)))
    edit = np.asarray(noise())
    error = np.abs(photo.holding(Photo.of(edit), pytest.fail).srgb().astype(int) - edit)
    assert error.mean() < 0.2 and error[edit > 32].max() <= 1  # a saturated colour's darkest channel is less exact


@pytest.mark.parametrize("source", ["jpeg", "png", "webp", "tiff", "deep"])
@pytest.mark.parametrize("format", ["jpeg", "png", "webp", "tiff"])
def test_credits_stay_and_the_position_and_previews_go(source, format):
    exif, info = camera_exif(orientation=6), PngInfo()
    info.add_itxt("XML:com.adobe.xmp", XMP)
    tags = {"tiffinfo": {**exif, Base.XMLPacket: XMP}} if source == "tiff" else {"exif": exif, "xmp": XMP}
    given = saved(noise(), "png" if source == "deep" else source, pnginfo=info, icc_profile=P3, **tags)
    photo = read(deep_tiff(deep_pixels(channels=3)) if source == "deep" else given)
    assert b"SECRET" in given
    # Twice, as an edit of an edit is: the first one's record must not pass for camera data.
    first = outputs.write(painted(photo, 0), format, texts={"h3-kiln": '{"seed": 1234567}'})
    file = outputs.write(read(first), format, texts=TEXTS, warn=pytest.fail)
    result = opened(file)
    packet = result.info["xmp"].decode()
    assert b"SECRET" not in file and b"1234567" not in file and "Orientation" not in packet
    assert all(text in packet for text in ("North Agency", COPYRIGHT, "Z 8", "compositeWithTrainedAlgorithmicMedia"))
    assert result.size == photo.size and result.getexif().get(Base.Orientation, 1) == 1
    assert result.info["icc_profile"] == P3 and json.loads(outputs.texts_of(file)["h3-kiln"]) == RECORD
    if (source, format) != ("deep", "tiff"):
        tags = Image.open(io.BytesIO(file)).getexif()
        assert tags[Base.Copyright].encode("latin-1").decode() == COPYRIGHT and tags[Base.Model] == "Z 8"
        assert source == "deep" or tags.get_ifd(IFD.Exif)[Base.LensModel] == "50 mm"


def test_a_credit_in_iptc_or_in_a_pngs_text_is_kept():
    iptc = b"\x1c\x02\x6e" + struct.pack(">H", 6) + b"Agency"
    block = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + struct.pack(">I", len(iptc)) + iptc + b"\0"
    jpeg = saved(noise(), "jpeg", extra=b"\xff\xed" + struct.pack(">H", len(block) + 2) + block)
    assert b"<photoshop:Credit>Agency<" in outputs.write(read(jpeg))
    (info := PngInfo()).add_text("Copyright", COPYRIGHT)
    assert COPYRIGHT.encode() in outputs.write(read(saved(noise(), pnginfo=info)), "jpeg")


@pytest.mark.parametrize("format", outputs.FORMATS)
def test_a_new_picture_is_tagged_srgb_and_marked_as_machine_made(format, tmp_path):
    file = outputs.write(Photo.of(noise()), format, texts=TEXTS)
    info = opened(file).info
    assert "sRGB" in ImageCms.getProfileDescription(io.BytesIO(info["icc_profile"]))
    assert b"digitalsourcetype/trainedAlgorithmicMedia<" in info["xmp"]
    for whole in (file, outputs.write(read(deep_tiff(deep_pixels(channels=3))), format, texts=TEXTS)):
        for kept in (len(whole), len(whole) - 3, len(whole) // 2, 20):
            (path := tmp_path / "picture").write_bytes(whole[:kept])
            assert outputs.is_whole(path) == (kept == len(whole))


@pytest.mark.parametrize("shape", [(1, 1, 3), (65, 7, 4), (130, 3, 1), (128, 9, 2)])
@pytest.mark.parametrize("format", ["png", "tiff"])
def test_any_shape_is_written_exactly(shape, format):
    pixels = (deep_pixels(shape[1], shape[0], shape[2]) >> 8).astype(np.uint8)
    assert np.array_equal(np.atleast_3d(opened(outputs.write(Photo.of(pixels), format))), pixels)


def test_galleries_find_the_settings():
    assert opened(outputs.write(Photo.of(noise()), texts=TEXTS)).info["parameters"] == (
        'a café, 猫\nSteps: 6, Sampler: Euler, CFG scale: 1, Seed: 7, Size: 96x64, Model: "a:b", Version: H3 Kiln 1'
    )


def test_cmyk_keeps_its_inks_where_the_format_holds_them():
    inks = Image.fromarray((deep_pixels(96, 64) >> 9).astype(np.uint8)).tobytes()
    given = saved(Image.frombytes("CMYK", (96, 64), inks), "tiff", icc_profile=CMYK)
    result = painted(read(given), (150, 110, 90))
    file = outputs.write(result, "tiff", warn=pytest.fail)
    assert_kept(values_of(file), values_of(given))
    assert seen(file) == pytest.approx((150, 110, 90), abs=12)
    assert seen(outputs.write(result, "jpeg", warn=pytest.fail)) == pytest.approx(seen(file), abs=3)
    assert seen(outputs.write(result, "png", warn=(said := []).append)) == pytest.approx(seen(file), abs=3)
    assert "holds no CMYK" in said[0]


def test_a_grey_photo_stays_grey_unless_the_edit_is_in_colour():
    grey = deep_pixels(channels=1)
    photo = read(saved(Image.fromarray(grey[..., 0])))
    assert_kept(values_of(outputs.write(painted(photo, (90, 92, 95)))), grey)
    coloured = values_of(outputs.write(painted(photo, (200, 20, 20))))
    assert_kept(coloured, grey.repeat(3, 2))
    assert coloured[20, 30] // 257 == pytest.approx((200, 20, 20), abs=1)
    assert "edit is in colour" in photo.obstacle([Patch(BOX, np.full((32, 32, 3), (200, 20, 20), np.uint8))])


@pytest.mark.parametrize("format", ["png", "jpeg", "tiff"])
@pytest.mark.parametrize("profile", [P3[:200], b"rubbish" * 40, CMYK[:60000]], ids=["cut", "rubbish", "of inks"])
def test_a_damaged_profile_is_named_and_the_values_stay(format, profile):
    given = saved(noise(), format, icc_profile=profile)
    photo = images.read(given, "It", (said := []).append)
    assert ["colour profile of It" in text for text in said] == [True]
    assert_kept(values_of(outputs.write(painted(photo, 9))), np.asarray(opened(given)))


def test_a_jpeg_says_what_it_cannot_hold():
    long = {"h3-kiln": json.dumps(RECORD | {"prompt": "猫" * 20000})}
    file = outputs.write(read(deep_tiff(deep_pixels())), "jpeg", texts=long, warn=(said := []).append)
    assert "no transparency" in said[0] and "too long" in said[1]
    assert json.loads(outputs.texts_of(file)["h3-kiln"])["seed"] == 7


def test_an_enlarged_picture_goes_into_its_photo_and_another_shape_keeps_the_credits():
    photo = read(deep_tiff(deep_pixels(96, 64)))
    large = photo.holding(Photo.of(noise(192, 128)), pytest.fail)
    assert large.pixels.shape == (128, 192, 4) and large.pixels.dtype == np.uint16 and large.colours.profile == P3
    other = photo.holding(Photo.of(noise(64, 64)), (said := []).append)
    assert "another shape" in said[0] and COPYRIGHT.encode() in outputs.write(other)


@pytest.mark.parametrize("format", outputs.FORMATS)
def test_the_classs_image_saves_its_profile_credits_and_record(format):
    photo = read(deep_tiff(pixels := deep_pixels()))
    image = pickle.loads(pickle.dumps(outputs.LabelledImage.of(photo, TEXTS | {"seed": 7})))
    assert np.array_equal(image, pixels >> 8) and image.info["seed"] == 7
    for file in (saved(image, format), saved(image, format, compression="tiff_lzw", optimize=True)):
        assert opened(file).info["icc_profile"] == P3 and COPYRIGHT.encode() in file
        assert json.loads(outputs.texts_of(file)["h3-kiln"]) == RECORD


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("editor_turns", [False, True])
def test_a_painted_mask_is_upright_and_leaves_out_the_photos_transparency(orientation, editor_turns):
    stored = np.dstack([data.astronaut()[:256, :384], np.full((256, 384), 255, np.uint8)])
    stored[:40, :, 3], stored[40:80, :, 3] = 0, 128
    photo = read(saved(Image.fromarray(stored), exif=camera_exif(orientation)))
    copy, expected = stored.copy(), np.zeros((256, 384), np.uint8)
    copy[60:120, 10:50, 3], expected[60:120, 10:50] = 0, 255
    copy = Photo.of(images.upright(copy, orientation) if editor_turns else copy)
    assert np.array_equal(Painting(photo, copy, "It").mask(), images.upright(expected, orientation))
    with pytest.raises(KilnError, match="painted on another picture"):
        Painting(photo, Photo.of(255 - copy.pixels), "It").mask()


def test_the_texts_of_a_196_mp_png_are_read_from_its_header():
    file = outputs.write(Photo.of(noise()), texts=TEXTS)
    header = b"IHDR" + struct.pack(">II", 14000, 14000) + file[24:29]
    huge = file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    assert outputs.texts_of(huge)["h3-kiln"] == TEXTS["h3-kiln"]


@pytest.mark.parametrize("format", outputs.FORMATS)
def test_damaged_metadata_gives_a_result_or_a_clear_error(format):
    photo = read(saved(noise(8, 8), "jpeg", exif=camera_exif(), xmp=XMP, icc_profile=P3, dpi=(300, 300)))
    chance, whole, outcomes = random.Random(0), outputs.write(photo, format, texts=TEXTS), set()
    for _ in range(150):
        file = bytearray(whole)
        for _ in range(2):
            file[chance.randrange(len(file))] = chance.randrange(256)
        with contextlib.suppress(KilnError):
            assert all(isinstance(text, str) for text in outputs.texts_of(bytes(file)).values())
        try:
            damaged = images.read(bytes(file), "It", lambda _: None)
        except KilnError:
            outcomes.add("refused")
        else:
            outcomes.add(len(outputs.write(damaged, chance.choice([*outputs.FORMATS]))) > 0)
    assert outcomes == {"refused", True}


def test_a_png_takes_under_a_third_of_pillows_time():
    grain = np.random.default_rng(0).normal(0, 2, (1024, 1024, 3))
    picture = (np.asarray(Image.fromarray(data.astronaut()).resize((1024, 1024), 1)) + grain).clip(0, 255).astype("u1")
    writers = {"ours": lambda: outputs.write(Photo.of(picture)), "Pillow": lambda: saved(Image.fromarray(picture))}
    seconds, sizes = {name: [] for name in writers}, {}
    for name, write in [*writers.items()] * 3:
        started = time.process_time()
        sizes[name] = len(write())
        seconds[name].append(time.process_time() - started)
    assert min(seconds["ours"]) < min(seconds["Pillow"]) / 3 and sizes["ours"] < 1.05 * sizes["Pillow"]


@pytest.mark.parametrize(
    "layout",
    [{"bigtiff": True}, {"byteorder": ">"}, {"compression": "zlib", "predictor": True}, {"tile": (32, 32)}],
    ids=lambda layout: next(iter(layout)),
)
def test_each_layout_of_a_tiff_gives_the_same_photo(layout):
    pixels = deep_pixels(96, 64)
    photo = read(deep_tiff(pixels, **layout))
    assert np.array_equal(photo.pixels, pixels) and photo.metadata.properties()["dc:rights"] == COPYRIGHT


def test_a_cameras_jpeg_in_adobe_rgb_without_a_profile_is_read_as_that():
    exif = camera_exif()
    exif[IFD.Exif] |= {Base.ColorSpace: 0xFFFF, IFD.Interop: {1: "R03"}}
    photo = read(saved(Image.new("RGB", (64, 64), (100, 150, 80)), "jpeg", exif=exif, quality=100))
    # By the two spaces' published matrices and curves.
    assert np.abs(photo.srgb()[0, 0] - np.array([66, 151, 75])).max() <= 3
    result = Image.open(io.BytesIO(outputs.write(painted(photo, 0))))
    assert "Adobe RGB" in ImageCms.getProfileDescription(io.BytesIO(result.info["icc_profile"]))


def test_an_erased_area_is_filled_and_another_mask_leaves_the_alpha():
    photo = noise().convert("RGBA")
    photo.paste((0, 0, 0, 0), (8, 8, 24, 24))
    file, warnings = saved(photo), []
    assert read_inputs(Request(prompt="a", images=(file,), mask=file), pytest.fail).photo.alpha is None
    inside = Request(prompt="a", images=(file,), mask=white_on_black(photo.size, (8, 8, 16, 16)))
    assert read_inputs(inside, warnings.append).photo.transparent and "stays hidden" in warnings[0]


def test_a_tiff_with_layers_and_a_saved_selection_is_opaque():
    pixels, warnings = deep_pixels(), []
    layers = (37724, 7, 30 * 10**6, bytes(30 * 10**6), True)
    tifffile.imwrite(file := io.BytesIO(), pixels, photometric="rgb", extrasamples=[0], extratags=[layers])
    assert np.array_equal(images.read(file.getvalue(), "It", warnings.append).pixels, pixels[..., :3])
    assert "saved selections" in warnings[0]


@pytest.mark.parametrize(("mode", "compression"), [("LAB", None), ("YCbCr", None), ("RGB", "zstd")])
def test_tiffs_that_libvips_misreads(mode, compression):
    cat = Image.fromarray(data.chelsea())
    file = saved(cat.convert(mode), "tiff", compression=compression)
    assert np.abs(read(file).srgb() - np.array(cat, int)).mean() < 2


def test_a_pngs_exif_after_its_pixels_and_its_raw_profile_are_read():
    """As ImageMagick writes them."""
    (info := PngInfo()).add_text("Raw profile type xmp", f"\nxmp\n{len(XMP):8}\n{XMP.hex()}\n", zip=True)
    png, exif = saved(noise(96, 64), pnginfo=info), io.BytesIO()
    putchunk(exif, b"eXIf", camera_exif(orientation=6).tobytes().removeprefix(b"Exif\0\0"))
    photo = read(png[:-12] + exif.getvalue() + png[-12:])
    assert photo.size == (64, 96)
    assert COPYRIGHT.encode() in outputs.write(photo) and b"North Agency" in outputs.write(photo)


def test_credits_outlast_a_second_edit_in_the_class_and_the_record_is_no_caption():
    first = outputs.LabelledImage.of(read(saved(noise(), "jpeg", exif=camera_exif())), {})
    result = outputs.write(read(first), "jpeg", texts=TEXTS)
    assert COPYRIGHT.encode() in result and outputs.texts_of(result)["h3-kiln"] == TEXTS["h3-kiln"]
    assert Base.ImageDescription not in Image.open(io.BytesIO(result)).getexif()


def test_a_list_holds_few_photos_and_keeps_its_order(sharded, monkeypatch):
    monkeypatch.setattr(runner, "FRAME_BYTES", 200_000)
    mask = white_on_black((384, 96), (8, 8, 40, 40), (330, 60, 370, 90))
    sources = [noise(384, 96, seed) for seed in range(5)]
    sources.insert(2, b"no picture")
    asked = []

    def requests():
        for source in sources:
            asked.append(source)
            yield Request(prompt="mend it", images=(source,), mask=mask, margin=8, min_canvas=32, steps=1)

    outcomes = runner.Runner(Models.choose(model=sharded), "cpu").make(requests(), Progress())
    for index, (source, made) in enumerate(zip(sources, outcomes, strict=True)):
        assert len(asked) - index <= 3
        if isinstance(source, bytes):
            assert isinstance(made, KilnError)
        else:
            assert len(made.results) == 2
            assert np.array_equal((made.picture(0).pixels != source).any(axis=2), np.asarray(mask) > 0)
