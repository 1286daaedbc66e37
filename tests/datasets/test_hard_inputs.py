"""The sources in hard/."""

import tarfile
import zipfile

import numpy as np
import pytest
from helpers import ROOT, assert_same_array, pixel_model
from PIL import Image
from sources import decoded

from pylatent import PylatentError, extract, open_dataset, verify

HARD = ROOT / "tests/hard"


def bytes_of(name, path):
    """The image of an id, by the standard library."""
    file, _, key = (HARD / name / path).as_posix().partition(":")
    if not key:
        return (HARD / name / path).read_bytes()
    if file.endswith(".zip"):
        with zipfile.ZipFile(file) as archive:
            return archive.read(key)

    def search(archive, key):
        outer, nested, inner = key.partition(".tar/")
        if nested:
            with tarfile.open(fileobj=archive.extractfile(f"{outer}.tar")) as other:
                return search(other, inner)
        names = (f"{key}.{suffix}" for suffix in ("jpg", "JPEG", "image"))
        member = next(m for name in names for m in archive.getmembers() if m.name == name)
        return archive.extractfile(member).read()

    with tarfile.open(file) as archive:
        return search(archive, key)


PETS = ["cat", "dog"]
# The ids, labels, classes and splits of each.
WHOLE = {
    "zip-beside-folder": (
        [*(f"train2017.zip:train2017/{n}.jpg" for n in range(9)), "val2017/a.jpg"],
        None,
        [],
        ["train", "val"],
    ),
    "tar-xz-and-bz2": (["0.tar:a", "1.tar.xz:b", "2.tar.bz2:c"], None, [], []),
    "tar-with-same-names": (
        [*(f"test.tar:test/{n}" for n in range(5)), *(f"train/{n}.jpg" for n in range(5))],
        None,
        [],
        ["test", "train"],
    ),
    "tar-captions-first": ([*(f"0.tar:{n}" for n in range(20)), "cover.jpg"], None, [], []),
    "other-suffixes": (["a.jpg", "b.MPO", "c.tga", "d.apng", "e.jpg_large"], None, [], []),
    "tar-sample-without-image": (["0.tar:a", "0.tar:photo_b"], None, [], []),
    "dev-split": (
        [f"{split}/{pet}/a.jpg" for split in ("dev", "test", "train") for pet in PETS],
        [0, 1] * 3,
        PETS,
        ["dev", "test", "train"],
    ),
    "tar-dotted-keys": (["0.tar:22.05", "0.tar:23.06"], [1, 0], [], []),
    "tar-class-folders": (["train.tar:cat/a", "train.tar:dog/b"], [0, 1], PETS, ["train"]),
    "img2dataset-files": (["00000/000000000.jpg", "00001/000010000.jpg"], None, [], []),
    "tar-dotted-names": ([f"0.tar:cat.{n}" for n in range(3)], None, [], []),
    "tar-empty-shard": (["00000.tar:a"], None, [], []),
    "dark-frames": (["0.png", "1.png", "2.png"], None, [], []),
    "masks-beside-images": (["a-masklabel.png", "a.jpg"], None, [], []),
    "tar-of-tars": (
        [f"ILSVRC2012_img_train.tar:n0{n}.tar/n0{n}_1" for n in (1, 2)] + ["val/v.JPEG"],
        [0, 1, -1],
        ["n01", "n02"],
        ["train", "val"],
    ),
}


@pytest.mark.parametrize("name", WHOLE)
def test_every_image_is_stored_with_its_label(tmp_path, name):
    ids, labels, classes, splits = WHOLE[name]
    data = open_dataset(HARD / name)
    assert (list(data.ids), list(data.classes), data.splits) == (ids, classes, splits)
    for row, path in enumerate(ids):
        assert_same_array(data[row], decoded(bytes_of(name, path)))
    store = extract(HARD / name, pixel_model(), tmp_path)
    assert list(store.ids) == ids
    assert (store["labels"][:].tolist() if "labels" in store.label_fields else None) == labels
    verify(store, model=pixel_model())


def test_parquet_beside_a_banner_is_the_source(tmp_path):
    source = HARD / "parquet-beside-banner"
    data = open_dataset(source)
    assert data.ids[0] == "data/train-00000-of-00001.parquet:0"
    assert data.ignored == {"in another format": {"count": 1, "examples": ["banner.png"]}}
    store = extract(source, pixel_model(), tmp_path, format="images")
    assert list(store.ids) == ["banner.png"]
    assert store.manifest["ignored"] == {
        "Parquet or Arrow": {"count": 1, "examples": ["data/train-00000-of-00001.parquet"]}
    }


def test_only_the_repeated_member_fails(tmp_path):
    source = HARD / "tar-repeated-member"
    with pytest.raises(
        PylatentError, match=r"\A[^\n]*0\.tar:b: has the name of an earlier[^\n]*\Z"
    ):
        extract(source, pixel_model(), tmp_path)
    store = extract(source, pixel_model(), tmp_path, allow_skips=True)
    assert list(store.ids) == ["0.tar:a", "0.tar:b", "0.tar:c", "1.tar:z"]
    verify(store, model=pixel_model())


@pytest.mark.parametrize(("option", "colour"), [(None, "white"), ("#204080", "#204080")])
def test_transparent_icons_lie_on_the_background(tmp_path, option, colour):
    source = HARD / "transparent-icons"
    store = extract(source, pixel_model(), tmp_path, background=option)
    for path, features in zip(store.ids, store["features"][:], strict=True):
        with Image.open(source / path) as icon:
            flat = Image.alpha_composite(Image.new("RGBA", icon.size, colour), icon.convert("RGBA"))
        pixels = np.asarray(flat.convert("RGB").resize((4, 4), Image.Resampling.BILINEAR))
        np.testing.assert_allclose(features * 255, pixels.transpose(2, 0, 1).ravel(), atol=1e-3)
    verify(store, model=pixel_model())
    with pytest.raises(PylatentError, match=f"background {colour}, not none"):
        extract(source, pixel_model(), tmp_path, background="none")


def test_half_a_jpeg_fails_and_one_without_its_end_marker_is_read():
    with pytest.raises(PylatentError, match=r"a\.jpg: is damaged"):
        open_dataset(HARD / "half-jpeg")[0]
    file = HARD / "jpeg-without-end-marker/a.jpg"
    assert_same_array(open_dataset(file)[0], decoded(file.read_bytes() + b"\xff\xd9"))
