"""From an image file's bytes to the right pixels, or to a failure by name."""

import io
import itertools
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
from helpers import assert_same_array, random_images
from PIL import Image, ImageFile, ImageOps
from sources import decoded, encoded, tar, write, write_files

from pylatent import PylatentError, open_dataset
from pylatent.images.batch import Encoded, decode_batch
from pylatent.images.codecs.bitmap import BadImage
from pylatent.images.decode import decode as decode_with_pillow
from pylatent.images.decode import looks_like_mask
from pylatent.images.fit import Fitting
from pylatent.images.signatures import HEAD_BYTES, looks_like_image

RGBA = random_images(20, 37, 4)
RGB, GREY, ALPHA = RGBA[..., :3], RGBA[..., 0], RGBA[..., 3]
PHOTO = np.asarray(Image.fromarray(random_images(24, 30, 3)).resize((123, 99)))
END = b"\xff\xd9"


def decode(data, fitting, pixel_range):
    """Decode as a batch does, and check that Pillow alone gives the same pixels or also fails."""
    frames, errors, *_ = decode_batch(Encoded([data], pixel_range), fitting)
    if errors:
        with pytest.raises(BadImage):
            decode_with_pillow(data, fitting, pixel_range)
        raise errors[0]
    assert_same_array(frames[0], decode_with_pillow(data, fitting, pixel_range)[0])
    return frames[0]


@pytest.fixture
def read(tmp_path):
    def read(data, background="white", **options):
        dataset = open_dataset(write(tmp_path / "a.png", data), **options)
        return dataset.fitted_to(Fitting(background=background))[0]

    return read


@pytest.fixture(params=[False, True], ids=["strict", "lenient"])
def any_pillow(request, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)
    yield
    assert ImageFile.LOAD_TRUNCATED_IMAGES is request.param


def as_rgb(values):
    return values if values.ndim == 3 else np.dstack([values] * 3)


def over(background, colour, alpha):
    layer = Image.fromarray(np.dstack([as_rgb(colour), alpha.astype(np.uint8)]))
    composite = Image.alpha_composite(Image.new("RGBA", layer.size, background), layer)
    return np.asarray(composite)[..., :3]


def widened(values):
    """16-bit values with these top bytes, and unrelated low ones."""
    return values.astype(np.uint16) << 8 | random_images(*values.shape, seed=1)


def chunk(kind, body):
    return struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", zlib.crc32(kind + body))


def png(values, bits, before=b"", after=b""):
    values = np.atleast_3d(values)
    height, width, channels = values.shape
    all_bits = np.unpackbits(values.astype(">u2")[..., None].view(np.uint8), axis=3)
    rows = np.packbits(all_bits[..., -bits:].reshape(height, -1), axis=1)
    header = struct.pack(">IIBBxxx", width, height, bits, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    pixels = chunk(b"IDAT", zlib.compress(np.pad(rows, ((0, 0), (1, 0))).tobytes()))
    chunks = [chunk(b"IHDR", header), before, pixels, after, chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def tiff(values, **options):
    if options.get("planarconfig") == "separate":
        values = np.moveaxis(values, 2, 0)
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def heic(*images, **options):
    file = pillow_heif.HeifFile()
    for image in images:
        file.add_from_pillow(Image.fromarray(image))
    file.save(buffer := io.BytesIO(), quality=-1, chroma=444, matrix_coefficients=0, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("white", ["White", "#fff", "255,255,255", (255, 255, 255), "#ffffffff"]),
        ("black", ["rgb(0, 0, 0)", "0, 0, 0", np.zeros(3), [0, 0, 0]]),
        ("#ff0000", ["red", "#F00", "255,0,0", "hsl(0, 100%, 50%)"]),
        ("none", ["none", "None"]),
    ],
)
def test_equal_backgrounds_compare_equal(name, spellings):
    assert {Fitting(background=spelling).background for spelling in spellings} == {name}


@pytest.mark.parametrize(
    "colour",
    ["", "whit", "#ffffff80", "1,2", "0,0,256", "rgb(300,0,0)", (0.5, 0.5, 0.5), (1, 2), 7, None],
)
def test_a_background_is_an_opaque_colour(colour):
    with pytest.raises(PylatentError, match="`background` is"):
        Fitting(background=colour)


def transparent_files():
    """Each file, with its colour and its alpha."""
    palette = Image.fromarray(RGB).quantize(16)
    indices, colours = np.asarray(palette), np.asarray(palette.convert("RGB"))
    with_alpha = palette.convert("PA")
    with_alpha.putalpha(Image.fromarray(ALPHA))
    files = {
        format: (encoded(RGBA, format, lossless=True, exact=True), RGB, ALPHA)
        for format in ("PNG", "WEBP", "TIFF", "TGA", "JPEG2000")
    } | {
        "HEIC": (heic(RGBA), RGB, ALPHA),
        "LA": (encoded(RGBA[..., ::3]), GREY, ALPHA),
        "PA": (encoded(with_alpha, "TIFF"), colours, ALPHA),
        "palette": (encoded(palette, transparency=bytes(range(0, 256, 17))), colours, indices * 17),
        "GIF": (encoded(palette, "GIF", transparency=3), colours, (indices != 3) * 255),
        "16-bit RGBA": (png(widened(RGBA), 16), RGB, ALPHA),
        "16-bit LA": (png(widened(RGBA[..., ::3]), 16), GREY, ALPHA),
    }
    for bits, stored in itertools.product((1, 2, 4, 8, 16), (GREY, RGB)):
        if bits >= 8 or stored is GREY:
            values = widened(stored) >> (16 - bits)
            values[1, 1] = values[0, 0] ^ 1  # all but the lowest bit of the key
            key = chunk(b"tRNS", np.array(values[0, 0], ">u2").tobytes())
            colour = values >> 8 if bits == 16 else values * (255 // (2**bits - 1))
            alpha = np.atleast_3d(values != values[0, 0]).any(2) * 255
            data = png(values, bits, key)
            files[f"key {bits} {stored.ndim}"] = data, colour.astype(np.uint8), alpha
    return files


TRANSPARENT = transparent_files()


@pytest.mark.parametrize("kind", TRANSPARENT)
def test_transparency_is_laid_over_the_background(read, kind):
    data, colour, alpha = TRANSPARENT[kind]
    for background in "white", "#20c0f0":
        assert_same_array(read(data, background), over(background, colour, alpha))
    assert_same_array(read(data, "none"), as_rgb(colour))


def test_the_background_comes_after_scaling_and_before_resizing(read):
    mask = encoded(np.dstack([GREY % 2, ALPHA]))
    expected = Image.fromarray(over("teal", GREY % 2 * 255, ALPHA)).convert("L")
    frame = read(mask, "teal", pixel_range="0,1", size=8, channels=1)
    assert_same_array(frame[..., 0], np.asarray(expected.resize((8, 8), Image.Resampling.BILINEAR)))


def test_the_background_is_white_in_shards_too_and_arrays_have_none(tmp_path):
    shard = write(tmp_path / "a.tar", tar({"a.png": encoded(RGBA)}))
    assert_same_array(open_dataset(shard)[0], over("white", RGB, ALPHA))
    assert_same_array(open_dataset(RGBA[None])[0], RGBA)


def test_the_unused_alpha_of_a_tga_is_not_transparency(read):
    unused = np.dstack([RGB, ALPHA * 0])
    assert_same_array(read(encoded(unused, "TGA")), RGB)
    assert_same_array(read(encoded(unused, "PNG")), np.full_like(RGB, 255))


TIFF_STORAGE = [
    {"byteorder": order, "planarconfig": planes, **parts, **compression}
    for order in "<>"
    for planes in ("contig", "separate")
    for parts in ({}, {"rowsperstrip": 7}, {"tile": (16, 16)})
    for compression in ({}, {"compression": "zlib"}, {"compression": "lzma", "predictor": True})
]


def stored_as(values, dtype):
    """Values of this type that stand for these bytes, and the range that says so."""
    if dtype == "u1":
        return values, None
    if dtype == "u2":
        return widened(values), None
    if dtype[0] == "f":
        return (values / 255).astype(dtype), None
    limits = np.iinfo(dtype)
    scaled = values.astype(np.int64) * ((limits.max - limits.min) // 255) + limits.min
    return scaled.astype(dtype), (limits.min, limits.max)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "i1", "i2", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite", "rgb"])
@pytest.mark.parametrize("extra", [None, "unassalpha", "unspecified"])
def test_tiffs_are_read_however_their_samples_are_stored(dtype, photometric, extra):
    colour = RGB if photometric == "rgb" else GREY
    values, pixel_range = stored_as(np.dstack([colour, ALPHA]) if extra else colour, dtype)
    expected = as_rgb(255 - colour if photometric == "miniswhite" else colour)
    expected = over("white", expected, ALPHA) if extra == "unassalpha" else expected
    for storage in TIFF_STORAGE:
        options = storage | {"photometric": photometric, "extrasamples": extra and [extra]}
        if values.ndim == 2:
            del options["planarconfig"]
        if dtype[0] == "f":  # tifffile cannot write their predictor by itself
            options.pop("predictor", None)
        data = tiff(values, **options)
        if dtype[0] == "i" and extra == "unassalpha":
            with pytest.raises(BadImage, match="kind of TIFF that cannot be read"):
                decode(data, Fitting(), pixel_range)
        else:
            np.testing.assert_array_equal(decode(data, Fitting(), pixel_range), expected, options)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("colour", [GREY, RGB], ids=["minisblack", "rgb"])
def test_premultiplied_alpha_is_not_applied_twice(colour, dtype):
    multiplied = (np.atleast_3d(colour) * (ALPHA[..., None] / 255)).round().astype(np.uint8)
    values = np.dstack([multiplied, ALPHA]).astype(dtype) * (257 if dtype == "u2" else 1)
    expected = np.broadcast_to(multiplied + (255 - ALPHA[..., None]), RGB.shape)
    photometric = "rgb" if colour is RGB else "minisblack"
    for storage in TIFF_STORAGE:
        data = tiff(values, photometric=photometric, extrasamples=["assocalpha"], **storage)
        np.testing.assert_allclose(decode(data, Fitting(), None), expected, atol=1)


def test_bilevel_palette_and_cmyk_tiffs():
    colours = random_images(256, 3)
    cmyk = np.asarray(Image.frombytes("CMYK", (37, 20), RGBA.tobytes()).convert("RGB"))
    for storage in TIFF_STORAGE:
        single = {k: v for k, v in storage.items() if k not in ("planarconfig", "predictor")}
        palette = {"photometric": "palette", "colormap": colours.T.astype(np.uint16) * 257}
        for data, expected in [
            (tiff(GREY > 127, photometric="minisblack", **single), (GREY > 127) * 255),
            (tiff(GREY > 127, photometric="miniswhite", **single), (GREY <= 127) * 255),
            (tiff(GREY, **palette, **single), colours[GREY]),
            (tiff(RGBA, photometric="separated", **storage), cmyk),
        ]:
            np.testing.assert_array_equal(decode(data, Fitting(), None), as_rgb(expected), storage)


def retagged(data, **tags):
    with tifffile.TiffFile(buffer := io.BytesIO(data)) as file:
        for name, value in tags.items():
            file.pages[0].tags[name].overwrite(value)
    return buffer.getvalue()


@pytest.mark.parametrize("bits", [2, 4, 12])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_tiffs_of_packed_bits(read, bits, compression):
    values = widened(GREY) >> (16 - bits)
    all_bits = np.unpackbits(values.astype(">u2")[..., None].view(np.uint8), axis=2)
    rows = np.packbits(all_bits[..., -bits:].reshape(20, -1), axis=1)
    data = retagged(tiff(rows, compression=compression), ImageWidth=37, BitsPerSample=bits)
    expected = as_rgb(GREY if bits == 12 else (values * (255 // (2**bits - 1))).astype(np.uint8))
    assert_same_array(read(data), expected)
    negative = retagged(data, PhotometricInterpretation=0)
    if bits == 12:
        with pytest.raises(PylatentError, match=r"a\.png: is a kind of TIFF .*12 bits"):
            read(negative)
    else:
        assert_same_array(read(negative), 255 - expected)


@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "tiff_adobe_deflate"])
def test_tiffs_that_libtiff_compressed(read, compression):
    data = encoded(RGBA[..., ::3], "TIFF", compression=compression, tiffinfo={317: 1})
    assert_same_array(read(data), over("white", GREY, ALPHA))
    predictor = {317: 1 if compression == "packbits" else 3}
    data = encoded(GREY / np.float32(255), "TIFF", compression=compression, tiffinfo=predictor)
    assert_same_array(read(retagged(data, PhotometricInterpretation=0)), as_rgb(255 - GREY))


def test_tiffs_that_would_be_misread_fail_by_name(read):
    with tifffile.TiffWriter(raw_photo := io.BytesIO()) as writer:
        writer.write(RGB[::2, ::2], subfiletype=1, subifds=1)
        writer.write(RGB)
    strips = tiff(GREY, rowsperstrip=10)
    for data, message in [
        (tiff(RGB, photometric="minisblack", planarconfig="separate"), "has 3 bands"),
        (tiff(RGB, photometric="ycbcr", subsampling=(1, 1)), "is a kind of TIFF"),
        (tiff(GREY.astype(np.complex64)), "is a kind of TIFF"),
        (raw_photo.getvalue(), "starts with a preview"),
        (retagged(strips, ImageLength=30), "is damaged .*missing"),
    ]:
        with pytest.raises(PylatentError, match=rf"a\.png: {message}"):
            read(data)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_reader_turns_its_image_upright(read, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = encoded(RGBA, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    expected = over("white", upright[..., :3], upright[..., 3])
    tag = {"extratags": [(0x0112, "H", 1, orientation)], "photometric": "rgb"}
    assert_same_array(read(data), expected)
    assert_same_array(read(heic(RGBA, exif=exif.tobytes())), expected)
    for planes in "contig", "separate":
        assert_same_array(read(tiff(RGBA, planarconfig=planes, **tag)), expected)


JPEG_OPTIONS = {
    "baseline": {},
    "optimised": {"optimize": True, "subsampling": 0},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_blocks": 3},
    "optimised rows": {"restart_marker_rows": 4, "optimize": True},
    "progressive restarts": {"progressive": True, "restart_marker_blocks": 1},
}


@pytest.fixture(params=JPEG_OPTIONS)
def jpeg(request):
    return lambda image, **more: encoded(image, "JPEG", **JPEG_OPTIONS[request.param], **more)


def test_whole_jpegs_give_pillows_pixels_whatever_follows_them(jpeg, any_pillow):
    flat = np.full((256, 512, 3), 128, np.uint8)
    framed = np.pad(PHOTO, ((200, 300), (150, 150), (0, 0)), constant_values=255)
    cmyk = Image.fromarray(PHOTO).convert("CMYK")
    for image in PHOTO, PHOTO[..., 0], PHOTO[:1, :1], cmyk, flat, flat[..., 0], flat // 3, framed:
        data = jpeg(image, comment=END + bytes(99))
        video = b"\0\0\0\x18ftypmp42" + RGBA.tobytes()
        for variant in data, data[:-2], data[:-1], data + bytes(999), data + video, data + data:
            assert_same_array(decode(variant, Fitting(), None), decoded(data))


def test_padding_before_a_jpegs_end_marker_is_harmless(jpeg):
    data = jpeg(PHOTO)
    for ending in bytes(5) + END, bytes(999) + END, b"\xff" * 9 + END, b"x" * 99 + END, bytes(999):
        assert_same_array(decode(data[:-2] + ending, Fitting(), None), decoded(data))
    grey = encoded(np.full((64, 64, 3), 128, np.uint8), "JPEG")
    assert grey.endswith(b"\0" + END)
    assert_same_array(decode(grey[:-2] + bytes(999) + END, Fitting(), None), decoded(grey))


def test_a_jpeg_that_lacks_data_fails_wherever_it_is_cut(jpeg, any_pillow):
    data = jpeg(PHOTO, quality=90)
    for cut in range(3, len(data) - 40, 29):
        zeros = bytes(len(data) - cut)
        for ending in b"", END, zeros, END + b"a trailer" * 999 + END:
            with pytest.raises(BadImage):
                decode(data[:cut] + ending, Fitting(), None)


def test_a_jpeg_without_its_last_bytes_is_never_misread(jpeg):
    data, refused = jpeg(PHOTO), 0
    for cut in range(3, 40):
        for ending in b"", bytes(cut):
            try:
                assert_same_array(decode(data[:-cut] + ending, Fitting(), None), decoded(data))
            except BadImage:
                refused += 1
    assert refused > 60


def test_zeros_in_place_of_a_jpegs_data_fail_by_name(jpeg, read):
    data = jpeg(np.tile(PHOTO, (4, 4, 1)))
    half = len(data) // 2
    for stop in half + 4096, len(data) - 2, len(data):
        with pytest.raises(PylatentError, match=r"a\.png: is damaged"):
            read(data[:half] + bytes(stop - half) + data[stop:])


FORMATS = {
    "PNG": ".apng",
    "MPO": ".MPO",
    "GIF": ".gif",
    "BMP": ".bmp",
    "DIB": ".dib",
    "TGA": ".tga",
    "PCX": ".pcx",
    "QOI": ".qoi",
    "PPM": ".ppm",
    "TIFF": ".tif",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "JPEG2000": ".j2k",
    "HEIF": ".hif",
}


def example(format):
    if format == "HEIF":
        return heic(PHOTO), PHOTO
    data = encoded(PHOTO[:, :122], format)
    return data, decoded(data)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read_whole_or_not_at_all(tmp_path, format, any_pillow):
    data, expected = example(format)
    cuts = {f"cut {tenths}": data[: len(data) * tenths // 10] for tenths in (2, 5, 9)}
    files = {name + FORMATS[format]: part for name, part in {"all": data, **cuts}.items()}
    write_files(tmp_path, files)
    dataset = open_dataset(tmp_path)
    assert_same_array(dataset[0], expected)
    for row, name in enumerate(cuts, 1):
        with pytest.raises(PylatentError, match=name):
            dataset[row]
    assert looks_like_image(data[:HEAD_BYTES]) == (format not in ("TGA", "DIB"))


@pytest.mark.parametrize(
    "head",
    [
        b"",
        b"BMW,Audi,Mercedes,Volkswagen,Porsche\n1,2,3,4,5\n",
        b"P1 is the first priority",
        b"P1 10 20 30 40\n",
        b"P2 7.2e+02 0.0 6.0e+02",
        b"GIF89a is the version of GIF with animations",
        b"\n\n\n\n",
        b"\0\0\0\x18ftypmp42\0\0\0\0isommp42",
        b"\0\0\0\x14ftypqt  \0\0\0\0qt  ",
        b"RIFF\x24\0\0\0WAVEfmt ",
    ],
)
def test_text_and_video_do_not_look_like_images(head):
    assert not looks_like_image(head)


def test_a_png_whose_pixel_data_is_overwritten_fails_by_name(read, any_pillow):
    data = encoded(PHOTO, compress_level=0)
    with pytest.raises(PylatentError, match=r"a\.png: is damaged .*checksum"):
        read(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_png_with_megabytes_of_metadata_is_read_upright(read, place):
    xmp = zlib.compress(b'<x tiff:Orientation="6"/>' + b" " * (5 << 20))
    profile = chunk(b"iCCP", b"icc\0\0" + xmp)
    for text in (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0"), (b"zTXt", b"XML:com.adobe.xmp\0\0"):
        data = png(RGB, 8, **{place: profile + chunk(text[0], text[1] + xmp)})
        assert_same_array(read(data), np.rot90(RGB, -1))


def test_heic_leaves_pillow_as_it_was_and_names_its_extra(read, monkeypatch):
    data = heic(RGB)
    assert_same_array(read(data), RGB)
    assert "HEIF" not in Image.OPEN
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(PylatentError, match=r"a\.png: is a HEIC image.*\[heic\]"):
        read(data)


def test_dark_images_of_16_bits_are_black_only_if_they_are(read):
    for channels in 1, 2, 3, 4:
        assert_same_array(read(png(RGBA[..., :channels] * 0, 16), "none"), RGB * 0)
        with pytest.raises(PylatentError, match="has 16 bits"):
            read(png(RGBA[..., :channels], 16))
    for compression in None, "zlib":
        black, dark = (tiff(RGB * np.uint16(n), compression=compression) for n in (0, 1))
        assert_same_array(read(black), RGB * 0)
        with pytest.raises(PylatentError, match="has 16 bits"):
            read(dark)


def test_what_looks_like_a_mask():
    masks = [encoded(GREY % 2), encoded(RGB % 2, "BMP"), encoded(np.dstack([GREY % 2, ALPHA]))]
    others = [encoded(GREY % 3), encoded(GREY % 2, "JPEG")[:9], png(GREY % 2, 16)]
    others.append(png((RGB % 2).astype(np.uint16) << 8, 16))
    unknown = [encoded(GREY * 0), png(RGB * 0, 16), encoded(GREY > 9), masks[0][:99], b""]
    for files, expected in (masks, True), (others, False), (unknown, None):
        assert [looks_like_mask(data) for data in files] == [expected] * len(files)


def test_frames_that_are_not_read_are_reported():
    def count(data, expected=None):
        frames, _, animated, *_ = decode_batch(Encoded([data]), Fitting())
        assert_same_array(frames[0], decoded(data) if expected is None else expected)
        return len(animated)

    def pages(second, **options):
        with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
            writer.write(RGB)
            writer.write(second, **options)
        return buffer.getvalue()

    more = {"save_all": True, "append_images": [Image.fromarray(255 - RGB)]}
    for format in "GIF", "PNG", "WEBP", "TIFF", "AVIF":
        assert (count(encoded(RGB, format)), count(encoded(RGB, format, **more))) == (0, 1), format
    assert count(encoded(RGB, "MPO", **more)) == 0
    assert (count(heic(RGB, thumbnails=[16]), RGB), count(heic(RGB, 255 - RGB), RGB)) == (0, 1)
    small = RGB[::2, ::2]
    assert count(pages(small)) == 1
    assert count(pages(small, subfiletype=1)) == count(pages(small, tile=(16, 16))) == 0
