"""The native JPEG path: Pillow's bytes from any valid file, and a failed row from a damaged one."""

import io
import os
import struct
import threading
from concurrent.futures import CancelledError
from queue import SimpleQueue

import cv2
import numpy as np
import pytest
import xxhash
from helpers import assert_same_array
from PIL import Image, ImageOps
from sources import encoded, write
from torchvision.transforms import functional

from pylatent.common.threads import Stages
from pylatent.images import batch
from pylatent.images.batch import Encoded, decode_batch
from pylatent.images.crops import Crops
from pylatent.images.files import read_file
from pylatent.images.fit import FILTERS, Fitting
from pylatent.io.files import Stamp

END = b"\xff\xd9"
SAMPLINGS = {"444": 0x111111, "422": 0x211111, "420": 0x221111, "440": 0x121111, "411": 0x411111}


@pytest.fixture
def natively(monkeypatch):
    """Make Pillow's path fail the test, so that only the native one can pass it."""
    if not batch.libjpeg_version and not os.environ.get("PYLATENT_TEST_REQUIRE_TOOLS"):
        pytest.skip("pylatent was built without libjpeg-turbo")
    monkeypatch.setattr(batch, "decode", lambda *_: pytest.fail("it was left to Pillow"))


def picture(rng, rows, columns):
    """Smooth colours with noise of some strength, which gives long and short codes."""
    coarse = Image.fromarray(rng.integers(0, 256, (rows // 9 + 1, columns // 9 + 1, 3), np.uint8))
    noise = rng.normal(0, rng.choice([0, 4, 90]), (rows, columns, 3))
    return (coarse.resize((columns, rows)) + noise).clip(0, 255).astype(np.uint8)


def with_segment(data, body):
    return data[:2] + b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body + data[2:]


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian, tags[0x010F], tags[0x0112] = endian, "A maker of cameras", orientation
    return tags.tobytes()


def random_jpeg(rng, sampling, is_progressive, orientation=1, longest=150):
    pixels = picture(rng, *rng.integers(1, rng.choice([20, longest]), 2))
    options = {
        cv2.IMWRITE_JPEG_QUALITY: rng.choice([5, 50, 75, 95, 100]),
        cv2.IMWRITE_JPEG_PROGRESSIVE: is_progressive,
        cv2.IMWRITE_JPEG_OPTIMIZE: rng.integers(2),
        cv2.IMWRITE_JPEG_RST_INTERVAL: rng.choice([0, 0, 1, 7]),
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: SAMPLINGS.get(sampling, SAMPLINGS["444"]),
    }
    pixels = pixels[..., 0] if sampling == "grey" else pixels
    data = cv2.imencode(".jpg", pixels, [int(x) for pair in options.items() for x in pair])[1]
    return with_segment(data.tobytes(), exif(orientation, rng.choice(["<", ">"])))


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def fitted_by_pillow(image, fitting):
    size, filter = (fitting.height, fitting.width), Image.Resampling[fitting.resize.upper()]
    if fitting.channel_order == "bgr":
        image = Image.merge("RGB", image.split()[::-1])
    image = image.convert("L") if fitting.channels == 1 else image
    tall, wide = (int(side / fitting.crop_fraction) for side in size)
    if fitting.fit == "top-left":
        image = image.crop((0, 0, *size[::-1]))
    elif fitting.fit == "crop":
        image = functional.center_crop(image, min(image.size)).resize(size[::-1], filter)
    elif fitting.fit == "squash":
        image = functional.center_crop(image.resize((wide, tall), filter), size)
    else:
        short = min(image.size)
        image = image.resize([int(tall * side / short) for side in image.size], filter)
        image = functional.center_crop(image, size)
    return np.atleast_3d(image)


def random_fitting(rng, rows, columns):
    fit = rng.choice(["squash", "crop", "resize-crop", "top-left"])
    height, width = rng.integers(1, [rows + 1, columns + 1] if fit == "top-left" else [70, 70])
    return Fitting(
        height=int(height),
        width=int(width if fit in ("squash", "top-left") else height),
        channels=int(rng.choice([1, 3, 3])),
        fit=fit,
        resize=rng.choice(FILTERS),
        crop_fraction=rng.choice([1, 0.875, 0.4]),
        channel_order=rng.choice(["rgb", "rgb", "bgr"]),
    )


def decoded_alone(data, fitting, crops=None):
    frames, errors, *_ = decode_batch(Encoded([data]), fitting, crops)
    assert not errors
    return frames[0]


@pytest.mark.parametrize("is_progressive", [False, True], ids=["baseline", "progressive"])
@pytest.mark.parametrize("sampling", [*SAMPLINGS, "grey"])
def test_any_file_crop_and_fit_gives_pillows_bytes(natively, sampling, is_progressive):
    rng = np.random.default_rng([is_progressive, *sampling.encode()])
    for trial in range(int(os.environ.get("PYLATENT_TEST_TRIALS", 160))):
        data = random_jpeg(rng, sampling, is_progressive, orientation=trial % 8 + 1)
        image, crops = upright(data), None
        assert_same_array(decoded_alone(data, Fitting()), np.asarray(image))
        if trial % 3:
            (left, right), (top, bottom) = (
                np.sort(rng.choice(side + 1, 2, replace=False)) for side in image.size
            )
            image = image.crop((left, top, right, bottom))
            crops = Crops(np.array([[top, left, bottom, right]]))
        fitting = random_fitting(rng, image.height, image.width)
        assert_same_array(decoded_alone(data, fitting, crops), fitted_by_pillow(image, fitting))


def test_a_batch_of_mixed_files_is_each_alone(natively, set_threads):
    rng, fitting = np.random.default_rng(0), Fitting(24, 24, 3, "resize-crop", "bicubic", 0.875)
    files = [random_jpeg(rng, kind, n % 5 == 0, n % 8 + 1) for n in range(20) for kind in SAMPLINGS]
    expected = np.stack([fitted_by_pillow(upright(data), fitting) for data in files])
    for threads in 1, 3:
        set_threads(threads)
        assert_same_array(decode_batch(Encoded(files), fitting).frames, expected)


def test_real_photos_give_torchvisions_bytes(natively, real_data):
    paths = sorted((real_data / "photos").glob("*.jpg"))
    fitting = Fitting(224, 224, 3, "resize-crop", crop_fraction=0.875)
    images = (functional.resize(upright(path.read_bytes()), 256) for path in paths)
    expected = np.stack([functional.center_crop(image, 224) for image in images])
    assert_same_array(decode_batch(Encoded(list(map(str, paths))), fitting).frames, expected)


PHOTO = picture(np.random.default_rng(1), 90, 120)
PLAIN = encoded(PHOTO, "JPEG", quality=90)
XMP = b"http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation"


def without_huffman_tables(data):
    """As a webcam saves its frames, which use the standard's example tables."""
    while (at := data.find(b"\xff\xc4")) >= 0:
        data = data[:at] + data[at + 2 + int.from_bytes(data[at + 2 : at + 4]) :]
    return data


@pytest.mark.parametrize(
    "data",
    [
        without_huffman_tables(PLAIN),
        encoded(PHOTO, "JPEG", keep_rgb=True, subsampling=0),
        encoded(np.pad(PHOTO, ((300, 300), (0, 0), (0, 0))), "JPEG", optimize=True),
        encoded(PHOTO, "MPO", save_all=True, append_images=[Image.fromarray(255 - PHOTO)]),
        PLAIN[:-2] + bytes(999) + b"\xff\xff" + END + b"a trailer",
        with_segment(PLAIN, XMP + b'="1"/>'),
        with_segment(with_segment(PLAIN, XMP + b'="3"/>'), exif(6)),
        with_segment(PLAIN, exif(0)),
    ],
    ids=["no tables", "RGB", "flat", "MPO", "padded", "XMP", "XMP and EXIF", "orientation 0"],
)
def test_common_oddities_stay_native(natively, data):
    assert_same_array(decoded_alone(data, Fitting()), np.asarray(upright(data)))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_any_metadata_turns_an_image_as_pillow_does():
    rng, segments = np.random.default_rng(0), [XMP + b'="6"/>', XMP + b">8</", exif(6)[:30]]
    for _ in range(600):
        mutated = bytearray(exif(6, rng.choice(["<", ">"])))
        mutated[rng.integers(6, len(mutated))] = rng.choice([0, 1, 3, 4, 18, 255])
        segments.append(bytes(mutated))
    files = [with_segment(PLAIN, segment) for segment in segments]
    for data in *files, with_segment(with_segment(PLAIN, exif(3)), exif(6)):
        expected = batch.decode(data, Fitting(), None).frame
        assert_same_array(decoded_alone(data, Fitting()), expected)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_damage_fails_its_row_even_outside_the_crop(natively, options):
    whole = encoded(PHOTO, "JPEG", quality=90, **options)
    late = len(whole) - 150
    damaged = [whole[:late] + END, whole[:-5] + END, whole[:late] + b"\xff\0" * 20 + whole[late:]]
    frames, errors, *_ = decode_batch(
        Encoded([whole, *damaged, whole]), Fitting(8, 8, 3, "top-left")
    )
    assert_same_array(frames, np.stack([np.asarray(upright(whole))[:8, :8]] * 2))
    assert list(errors) == [1, 2, 3]
    assert all(str(error).startswith("is damaged") for error in errors.values())


def test_a_missing_restart_marker_fails_the_row(natively):
    data = encoded(PHOTO, "JPEG", restart_marker_rows=1)
    lost = data[: data.index(b"\xff\xd1")] + data[data.index(b"\xff\xd2") :]
    assert "damaged" in str(decode_batch(Encoded([lost]), Fitting(8, 8)).errors[0])


@pytest.mark.parametrize("is_progressive", [False, True])
def test_a_mutated_file_fails_or_gives_what_pillow_gives(is_progressive):
    rng, failures = np.random.default_rng(is_progressive), 0
    for _ in range(300):
        data = bytearray(random_jpeg(rng, rng.choice([*SAMPLINGS]), is_progressive, longest=60))
        data[rng.integers(data.index(b"\xff\xda"), len(data) - 2)] = rng.integers(256)
        frames, errors, *_ = decode_batch(Encoded([bytes(data)]), Fitting())
        failures += len(errors)
        if not errors:
            assert_same_array(frames[0], np.asarray(upright(data)))
    assert 50 < failures < 290


def test_a_header_of_too_many_pixels_is_refused():
    at = PLAIN.index(b"\xff\xc0") + 5
    data = PLAIN[:at] + struct.pack(">HH", 60_000, 60_000) + PLAIN[at + 4 :]
    for fitting in Fitting(), Fitting(8, 8):
        assert "over the limit" in str(decode_batch(Encoded([data]), fitting).errors[0])


@pytest.mark.parametrize("first", ["damaged", "JPEG", "PNG"])
def test_one_large_image_does_not_size_a_batch_of_small_ones(first):
    at, small = PLAIN.index(b"\xff\xc0") + 5, encoded(PHOTO[:8, :8], "JPEG")
    damaged = PLAIN[:at] + struct.pack(">HH", 9000, 9000) + PLAIN[at + 4 :]
    large = damaged if first == "damaged" else encoded(np.zeros((4000, 4000), np.uint8), first)
    frames, errors, *_ = decode_batch(Encoded([large] + [small] * 5000), Fitting())
    assert len(frames) + len(errors) == 5001
    assert ("is damaged" if first == "damaged" else "Give a `size`") in str(errors[min(errors)])


def test_a_file_of_endless_scans_is_refused():
    data = encoded(PHOTO, "JPEG", progressive=True)
    start = data.index(b"\xff\xda")
    stop = data.index(b"\xff\xc4", start)
    endless = data[:start] + data[start:stop] * 1100 + data[stop:]
    assert "limit of 1,000 scans" in str(decode_batch(Encoded([endless]), Fitting()).errors[0])


@pytest.mark.parametrize("data", [PLAIN, encoded(PHOTO)], ids=["JPEG", "PNG"])
def test_a_stage_that_is_abandoned_stops_decoding(data):
    dropped, outcomes = threading.Event(), SimpleQueue()

    def decode_late(number):
        try:
            dropped.wait(30 * number)
            outcomes.put(len(decode_batch(Encoded([data] * 3), Fitting(8, 8)).frames))
        except CancelledError:
            outcomes.put("cancelled")

    batches = Stages().prefetch(map(decode_late, range(2)), depth=1)
    next(batches)
    del batches
    dropped.set()
    assert [outcomes.get(timeout=30) for _ in range(2)] == [3, "cancelled"]


def test_a_files_version_is_its_stamp_and_xxh3(tmp_path):
    content = np.random.default_rng(0).bytes(70_000)
    for size in *range(300), 1023, 1024, 1025, 1088, 2048, 2049, 70_000:
        file = write(tmp_path / "a", content[:size])
        digest = int.from_bytes(xxhash.xxh3_64_digest(content[:size]), signed=True)
        assert read_file(str(file)) == (content[:size], (*Stamp.of([file.stat()]), digest))


def test_the_batch_gives_each_files_version(natively, tmp_path):
    paths = [str(write(tmp_path / f"{n}.jpg", PLAIN + bytes(n * 70_000))) for n in range(2)]
    versions = decode_batch(Encoded(paths), Fitting(8, 8)).versions
    assert versions.tolist() == [list(read_file(path)[1]) for path in paths]
