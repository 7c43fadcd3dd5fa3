"""Photographs as a retoucher brings them, written and read by other libraries than the pack's where there are any."""

import io

import av
import numpy as np
import pyvips
import tifffile
from PIL import Image
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import IFDRational

P3, CMYK = (bytes(pyvips.Operation.call("profile_load", name)) for name in ("p3", "cmyk"))
COPYRIGHT = "© Zoë Müller"
XMP = b"""<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/" xmlns:exif="http://ns.adobe.com/exif/1.0/"
 xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:GImage="http://ns.google.com/photos/1.0/image/"
 xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/" xmlns:tiff="http://ns.adobe.com/tiff/1.0/"
 photoshop:Credit="North Agency" exif:GPSLatitude="SECRET" GImage:Data="SECRET" tiff:Orientation="6">
<xmp:Thumbnails>SECRET</xmp:Thumbnails>
<Iptc4xmpExt:LocationCreated rdf:parseType="Resource"><exif:GPSLongitude>SECRET</exif:GPSLongitude>
</Iptc4xmpExt:LocationCreated></rdf:Description></rdf:RDF></x:xmpmeta>"""


def camera_exif(orientation=1):
    """All that must not reach a result says SECRET."""
    exif = Image.Exif()
    exif.update({Base.Make: "Nikon", Base.Model: "Z 8", Base.Copyright: COPYRIGHT.encode()})
    exif[Base.Orientation] = orientation
    exif[IFD.Exif] = {Base.ExposureTime: IFDRational(1, 250), Base.LensModel: "50 mm", Base.MakerNote: b"SECRET"}
    exif[IFD.GPSInfo] = {18: "SECRET"}
    return exif


def deep_pixels(width=192, height=128, channels=4):
    """16 bits of noise, so much of it lies outside sRGB."""
    return np.random.default_rng(0).integers(0, 2**16, (height, width, channels), dtype=np.uint16)


def deep_tiff(pixels, profile=P3, **layout):
    credits = [(Base.Copyright, "s", 0, COPYRIGHT.encode(), True), (Base.Model, "s", 0, "Z 8", True)]
    tifffile.imwrite(
        file := io.BytesIO(),
        pixels,
        photometric="rgb",
        extrasamples=["unassalpha"] * (pixels.shape[2] - 3),
        iccprofile=profile,
        resolution=(300, 300),
        metadata=None,
        extratags=[*credits, (Base.XMLPacket, "B", len(XMP), XMP, True)],
        **layout,
    )
    return file.getvalue()


def values_of(file):
    """[height, width, channels] at the file's own depth, by tifffile or FFmpeg."""
    if not file.startswith(b"\x89PNG"):
        return np.atleast_3d(tifffile.imread(io.BytesIO(file)))
    with av.open(io.BytesIO(file)) as container:
        return np.atleast_3d(next(container.decode(video=0)).to_ndarray())


def white_on_black(size, *boxes):
    mask = Image.new("L", size)
    for box in boxes:
        mask.paste(255, box)
    return mask
