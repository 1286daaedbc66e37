"""Sources that are named by braces and globs."""

import glob

import pytest
from helpers import frames_encoded, pixel_model, stored_images
from sources import picture, tar, write_files

from pylatent import PylatentError, extract, open_dataset, verify

PHOTOS = ["1.png", "a/1.png", "a/2.bmp", "a/deep/3.png", "b/1.png", "b/10.png", "c[1]/4.png"]


@pytest.fixture
def photos(tmp_path):
    write_files(tmp_path, {path: picture(n) for n, path in enumerate(PHOTOS)})
    return tmp_path


@pytest.fixture
def shards(tmp_path):
    files = {f"in/shard-{n:03}.tar": tar({f"{n}.png": picture(n)}) for n in range(5)}
    write_files(tmp_path, files)
    return tmp_path / "in"


@pytest.mark.parametrize("pattern", ["*.png", "*/1.png", "**/*.png", "[ab]/?.*", "*/d**/*"])
def test_a_glob_takes_what_pythons_does(photos, pattern):
    expected = glob.glob(pattern, root_dir=photos, recursive=True)  # noqa: PTH207
    data = open_dataset(photos / pattern)
    assert (sorted(data.ids), data.ignored) == (sorted(expected), {})


@pytest.mark.parametrize(
    ("pattern", "ids"),
    [
        ("{a,b}", PHOTOS[1:6]),
        ("{a/deep,b}/?.png", ["a/deep/3.png", "b/1.png"]),
        ("b/{10,1}.png", ["1.png", "10.png"]),
        ("c[1]", ["4.png"]),
        ("c[1]/*.png", ["4.png"]),
    ],
)
def test_ids_are_relative_to_the_folder_before_the_pattern(photos, pattern, ids):
    assert list(open_dataset(photos / pattern).ids) == ids


def test_a_folder_that_a_glob_only_passes_through_is_no_class(photos):
    assert open_dataset(photos / "*/1*.png").classes == ["a", "b"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("*.jpg", r"\*\.jpg: matches no file"),
        ("{a,x}/*.png", r"x/\*\.png: matches no file"),
        ("{x,y}.png", r"\{x,y\}\.png: matches no file"),
        ("{x.png", r"\{x\.png: matches no file"),
        ("x/*.png", "no such file or folder"),
        ("1.png/*", "no such file or folder"),
        ("{0..9999}{0..999}.png", "over 1,000,000 names"),
    ],
)
def test_a_pattern_that_takes_nothing_is_an_error(photos, pattern, message):
    with pytest.raises(PylatentError, match=message):
        open_dataset(photos / pattern)


def test_only_members_that_the_pattern_names_are_missed(shards):
    (shards / "shard-002.tar").unlink()
    assert len(open_dataset(shards / "shard-{001,003}.tar")) == 2
    assert len(open_dataset(shards / "shard-{003..005}.tar", exclude="*5.tar")) == 2
    for pattern, missing in ("shard-{003..005}.tar", "005"), ("shard-*.tar", "002"):
        with pytest.raises(PylatentError, match=f"shard-{missing}.tar: is missing"):
            len(open_dataset(shards / pattern))


def test_a_wider_pattern_updates_the_same_store(shards, tmp_path):
    model, out = pixel_model(), tmp_path / "out"
    extract(shards / "shard-{000..001}.tar", model, out)
    for source in None, shards, shards / "shard-00[01].tar":
        assert "every input is accounted for" in "".join(verify(out, source, model))
    store = extract(shards / "shard-{000..004}.tar", model, out)
    assert frames_encoded(store) == 3
    assert stored_images(store) == stored_images(extract(shards, model, tmp_path / "whole"))
    with pytest.raises(PylatentError, match="prune=True"):
        extract(shards / "shard-{000..001}.tar", model, out)
