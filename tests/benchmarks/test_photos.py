"""The photo benchmarks' sources, checks and reports. No speed is asserted."""

import hashlib
import io
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image
from test_benchmarks import page_of, timed

from benchmarks import publish
from benchmarks.harness import record
from benchmarks.harness.contest import ALIASED, DALI, DCT_SCALED, LIMIT, OURS, PILLOW, SPDL
from benchmarks.photos import gil, jobs, peers, sources
from benchmarks.reporting import targets


@pytest.fixture(autouse=True)
def without_the_large_peers(monkeypatch):
    """Keeps their native libraries out of the tests' process. The quick run checks them."""
    for module in "nvidia.dali", "spdl", "torchvision":
        monkeypatch.setitem(sys.modules, module, None)


def test_only_jpegs_that_all_libraries_read_alike_are_used(tmp_path):
    (tmp_path / "deep").mkdir()
    image, turned = Image.new("RGB", (8, 8)), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / "a.jpg")
    image.convert("L").save(tmp_path / "deep/b.JPEG")
    image.convert("CMYK").save(tmp_path / "cmyk.jpg")
    image.save(tmp_path / "turned.jpg", exif=turned)
    image.save(tmp_path / "png.jpg", "PNG")
    assert [file.name for file in sources.usable_jpegs(tmp_path)] == ["a.jpg", "b.JPEG"]
    assert sources.load_photos(tmp_path, 9).describe().startswith("2 JPEGs from the folder")
    assert sources.load_photos(None, 1).describe().startswith("1 generated JPEGs")


def test_a_mosaic_has_no_gaps():
    tiles = [sources.as_jpeg(Image.new("L", size, 255)) for size in ((30, 20), (17, 33))]
    (jpeg,) = sources.mosaics(sources.Photos(tiles, ""), 100, 90, 1).jpegs
    assert np.asarray(Image.open(io.BytesIO(jpeg))).min() > 250


def test_a_resize_that_aliases_is_told_from_those_that_do_not():
    ways = peers.decoders(jobs.SQUASH, 1, dct_scaled=False)
    assert [name for name, decoder in ways.items() if not jobs.antialiases(decoder)] == [ALIASED]


@pytest.mark.parametrize(
    "spoil", [lambda x: x[..., ::-1], lambda x: x[::-1], lambda x: np.roll(x, 3, 1)]
)
def test_other_pixels_than_pillows_are_refused(spoil):
    expected = jobs.reference(sources.load_photos(None, 2).jpegs, jobs.CENTRE_CROP)
    with pytest.raises(AssertionError, match="levels from Pillow"):
        jobs.check_pixels("peer", spoil(expected), expected)


def test_random_crops_are_refused_without_their_flips_crops_or_normalisation():
    decoder = peers.decoders(jobs.RANDOM_CROP, 64, dct_scaled=False)[f"{PILLOW}: threads"]
    crops = decoder([np.frombuffer(jobs.ramp(), np.uint8)] * 64)
    jobs.check_random_crops("peer", crops)
    unflipped = np.sort(crops, axis=3)
    wrong = {"flips": unflipped, "areas": crops[[0] * 64], "normalisation": crops / 2}
    for fault, images in wrong.items():
        with pytest.raises(AssertionError, match=fault):
            jobs.check_random_crops("peer", images)


def test_photo_peers_that_are_not_installed_are_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert peers.absent_peers()[SPDL] == peers.absent_peers()[DALI] == "not installed"
    assert list(peers.decoders(jobs.SQUASH, 1, True)) == [f"{PILLOW}: threads", DCT_SCALED]


def test_a_shortcut_is_shown_but_is_no_peer():
    contest = timed({OURS: 1, f"{PILLOW}: threads": 2, ALIASED: 0.5, LIMIT: 0.8})
    tables = {"photos": {"Centre crop": contest | {"source": "3 photos"}}}
    assert [(x.peer, x.ratio) for x in targets.verdicts(tables)] == [(PILLOW, 2), (LIMIT, 0.8)]
    assert list(targets.losses(tables)) == []
    page = page_of(tables)
    assert "| Centre crop | 1,000 ±10% | 500 ±10%, **2.00x** | 2,000 ±10% | 1,250 " in page
    assert "The files repeat 3 photos." in page


def test_the_sampler_tells_python_from_native_code_on_any_thread(tmp_path):
    sampler, block = gil.build_sampler(tmp_path), bytes(64 << 20)

    def share_with_gil(work):
        def on_a_thread():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(work).result()

        _, ticks, with_gil = gil.count_ticks(on_a_thread, sampler, 0.3)
        return with_gil / ticks

    assert share_with_gil(lambda: sum(range(3_000_000))) > 0.8
    assert share_with_gil(lambda: hashlib.sha256(block)) < 0.2


def test_time_under_the_gil_is_judged_per_image():
    tables = {"gil": {"light": timed({OURS: 0.004}), "heavy": timed({OURS: 0.012})}}
    assert "| light | pylatent | - | 10 µs | 4 µs | met |" in page_of(tables)
    assert "| heavy | pylatent | - | 10 µs | 12 µs | **missed** |" in page_of(tables)
    section = record.new_section(2) | {"tables": tables}
    assert "It meets 1 of its 2 speed targets." in publish.headline({"encoders": section})
