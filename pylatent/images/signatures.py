"""Recognising image files by their names and their first bytes."""

import re

# JPEG XL cannot be read, but such a photo must fail by name and not be skipped.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jfi", ".jif", ".pjpeg", ".pjp", ".mpo"),
    *(".png", ".apng", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".jxl"),
    *(".bmp", ".dib", ".tga", ".pcx", ".qoi", ".pbm", ".pgm", ".pnm", ".ppm"),
)
HEAD_BYTES = 64

_JPEG = rb"\xff\xd8\xff"
_PNG = rb"\x89PNG\r\n\x1a\n"
_TIFF = rb"II[*+]\x00|MM\x00[*+]"
_HEIF = rb"....ftyp(?:hei[cxms]|hev[cxms]|mif[12]|msf1)"
# An AVIF file may name its own brand only after a general one.
_AVIF = rb"....ftyp(?:(?:mif1|msf1)(?:....){1,8})?avi[fs]"
_PNM_NUMBER = rb"(?:\s|#[^\r\n]*[\r\n])+[1-9]\d*"
# TGA and DIB have no signature. Where one could also start a text, more of the header is matched.
_SIGNATURES = (
    *(_JPEG, _PNG, _TIFF, _HEIF, _AVIF),
    rb"GIF8[79]a(?=.*\x00)",
    rb"RIFF....WEBPVP8",
    rb"\x00\x00\x00\x0cjP  \r\n\x87\n....ftypjp[2x] |\xff\x4f\xff\x51",
    rb"\x00\x00\x00\x0cJXL \r\n\x87\n|\xff\x0a",
    rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00",
    rb"\x0a[\x00\x02-\x05]\x01[\x01\x02\x04\x08]\x00\x00\x00\x00",
    rb"qoif.{8}[\x03\x04][\x00\x01]",
    rb"P1(?:%b){2}\s[01\s]*\Z" % _PNM_NUMBER,
    rb"P[23](?:%b){3}\s[\d\s]*\Z" % _PNM_NUMBER,
    rb"P4(?:%b){2}\s|P[56](?:%b){3}\s" % (_PNM_NUMBER, _PNM_NUMBER),
)
_IMAGE = re.compile(b"|".join(_SIGNATURES), re.DOTALL)
_CODEC = re.compile(
    rb"(?P<jpeg>%b)|(?P<png>%b)|(?P<tiff>%b|II\x00\*|MM\*\x00)|(?P<heic>(?!%b)%b)"
    % (_JPEG, _PNG, _TIFF, _AVIF, _HEIF),
    re.DOTALL,
)


def looks_like_image(head: bytes) -> bool:
    """Return whether the first `HEAD_BYTES` of a file hold an image format's signature."""
    return _IMAGE.match(head[:HEAD_BYTES]) is not None


def codec_of(data: bytes) -> str | None:
    """Return "jpeg", "png", "tiff" or "heic", the formats with a reader of their own, or None."""
    match = _CODEC.match(data)
    return match.lastgroup if match else None
