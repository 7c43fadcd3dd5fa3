"""XMP: the part of a source's packet that a result keeps, and the packet that a result gets."""

import contextlib
from collections.abc import Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

# Credits, rights, captions and camera data. Other namespaces hold previews, depth maps and develop settings, which
# show the unedited picture or would be applied a second time.
KEPT = {
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "plus": "http://ns.useplus.org/ldf/xmp/1.0/",
    "cc": "http://creativecommons.org/ns#",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "exifEX": "http://cipa.jp/exif/1.0/",
    "aux": "http://ns.adobe.com/exif/1.0/aux/",
}
NAMESPACES = KEPT | {
    "x": "adobe:ns:meta/",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "h3kiln": "urn:h3-kiln:",
}
# Of the kept namespaces: what shows the old picture, or describes the old file.
DROPPED = {
    *("Thumbnails", "DocumentAncestors", "History", "TextLayers", "MakerNote", "DigitalSourceType", "NativeDigest"),
    *("Orientation", "ImageWidth", "ImageLength", "PixelXDimension", "PixelYDimension", "BitsPerSample"),
    *("Compression", "PhotometricInterpretation", "SamplesPerPixel", "XResolution", "YResolution", "ResolutionUnit"),
    *("ColorMode", "ColorSpace", "ICCProfile", "format"),
}
SOURCE_TYPES = "http://cv.iptc.org/newscodes/digitalsourcetype/"
TEXTS = "h3kiln:Texts"  # a TIFF has no other place for the record and the graph
_LISTS = {
    "dc:creator": "Seq",
    "exif:ISOSpeedRatings": "Seq",
    "dc:subject": "Bag",
    "dc:rights": "Alt",
    "dc:description": "Alt",
    "dc:title": "Alt",
}
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_WRAPPER = '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>{}<?xpacket end="w"?>'
DAMAGE = (ElementTree.ParseError, ValueError, LookupError, RecursionError)  # what reading a bad packet raises

for _prefix, _address in NAMESPACES.items():
    ElementTree.register_namespace(_prefix, _address)


def _tag(name: str) -> str:
    prefix, local = name.split(":")
    return f"{{{NAMESPACES[prefix]}}}{local}"


def _is_kept(tag: str) -> bool:
    address, _, local = tag.lstrip("{").rpartition("}")
    return address in KEPT.values() and local not in DROPPED and not _is_position(tag)


def _is_position(tag: str) -> bool:
    return tag.rpartition("}")[2].upper().startswith("GPS")


def _parsed(packet: bytes) -> Element:
    return ElementTree.fromstring(packet.strip(b"\0 \r\n\t"))


def kept_part(packet: bytes) -> bytes:
    """One rdf:Description with the properties that a result keeps."""
    kept = Element(_tag("rdf:Description"))
    for rdf in _parsed(packet).iter(_tag("rdf:RDF")):
        for description in rdf:
            for tag, value in description.items():
                if _is_kept(tag):
                    SubElement(kept, tag).text = value
            kept.extend(child for child in description if _is_kept(child.tag))
    for element in kept.iter():  # IPTC's locations hold positions too
        element[:] = [child for child in element if not _is_position(child.tag)]
        element.attrib = {tag: value for tag, value in element.items() if not _is_position(tag)}
    return ElementTree.tostring(kept)


def packet(kept: bytes | None, properties: Mapping[str, str], composite: bool) -> bytes:
    """Marks the picture as machine-made. `properties`, such as dc:rights, are added where `kept` lacks them."""
    description = _parsed(kept) if kept else Element(_tag("rdf:Description"))
    description.set(_tag("rdf:about"), "")
    source_type = "compositeWithTrainedAlgorithmicMedia" if composite else "trainedAlgorithmicMedia"
    for name, value in {**properties, "Iptc4xmpExt:DigitalSourceType": SOURCE_TYPES + source_type}.items():
        if description.find(_tag(name)) is None:
            _add(description, name, value)
    root = Element(_tag("x:xmpmeta"))
    SubElement(root, _tag("rdf:RDF")).append(description)
    return _WRAPPER.format(ElementTree.tostring(root, "unicode")).encode()


def _add(description: Element, name: str, value: str) -> None:
    element = SubElement(description, _tag(name))
    text = "".join(letter for letter in value if letter >= " " or letter in "\n\t")  # XML holds no others
    kind = _LISTS.get(name)
    if kind is None:
        element.text = text
        return
    items = SubElement(element, _tag(f"rdf:{kind}"))
    language = {_LANGUAGE: "x-default"} if kind == "Alt" else {}
    for item in text.split("; ") if kind == "Bag" else [text]:
        SubElement(items, _tag("rdf:li"), language).text = item


def find(packet: bytes, name: str) -> str | None:
    """The value of a plain property."""
    with contextlib.suppress(*DAMAGE):
        return _parsed(packet).findtext(f".//{_tag(name)}")
    return None
