"""The operations that local paths and URLs share, on a disk and on an S3 server."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pylatent import PylatentError
from pylatent.io import urls
from pylatent.io.locations import (
    create_file,
    delete_file,
    file_entry,
    list_files,
    locate,
    move_file,
    read_file,
    write_file,
)
from pylatent.io.urls import Unreachable, Url


@pytest.fixture(params=["tmp_path", "bucket"])
def folder(request):
    return locate(request.getfixturevalue(request.param)) / "top"


def test_files_are_written_listed_moved_and_deleted(folder):
    assert (list_files(folder), read_file(folder / "a"), file_entry(folder / "a")) == (
        {},
        None,
        None,
    )
    write_file(folder / "a", [b"one", memoryview(b"two")])
    write_file(folder / "b/c [1]*?", [b"three"])
    write_file(folder.parent / "topmost/d", [b""])
    before = list_files(folder)
    assert {name: x.stamp.size for name, x in before.items()} == {"a": 6, "b/c [1]*?": 5}
    assert file_entry(folder / "a").stamp == before["a"].stamp
    write_file(folder / "a", [b"owteno"])
    assert list_files(folder)["a"].stamp != before["a"].stamp
    for _ in "twice":
        move_file(folder / "a", folder / "e/a")
        delete_file(folder / "b/c [1]*?")
    assert (list(list_files(folder)), read_file(folder / "e/a")) == (["e/a"], b"owteno")


def test_an_empty_file_is_read_and_a_file_lists_as_no_folder(folder):
    write_file(folder / "a", [b""])
    assert (read_file(folder / "a"), list_files(folder / "a")) == (b"", {})


def test_only_one_of_several_racers_creates_a_file(folder):
    file = folder / "1/index"
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: create_file(file, [b"%d" % number]), range(8)))
    assert (won.count(True), read_file(file)) == (1, b"%d" % won.index(True))
    assert list(list_files(folder)) == ["1/index"]


def test_a_folder_that_cannot_be_synced_is_still_written_to(tmp_path, monkeypatch):
    def fsync(descriptor):
        if Path(f"/dev/fd/{descriptor}").is_dir():
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    write_file(tmp_path / "a", [b"one"])
    assert read_file(tmp_path / "a") == b"one"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("s3://bucket/a/", Url("s3://bucket/a")),
        (Path("gs://bucket/a"), Url("gs://bucket/a")),
        ("hf://datasets/a/b@main/c?.tar", Url("hf://datasets/a/b@main/c?.tar")),
        ("file:///data/a", Path("/data/a")),
        ("a:b/c", Path("a:b/c")),
    ],
)
def test_a_name_is_a_path_or_a_url(name, expected):
    assert locate(name) == expected


@pytest.mark.parametrize("name", ["s3://key:a/hunter2@bucket/a", "az://box/a?sv=1&sig=hunter2"])
def test_a_url_with_credentials_is_refused_without_showing_them(name):
    with pytest.raises(PylatentError, match="put the credentials in the environment") as caught:
        locate(name)
    assert "hunter2" not in str(caught.value)


def test_a_missing_driver_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(PylatentError, match=r"gs://bucket/a: .* pip install '\.\[gcs\]'"):
        Url("gs://bucket/a").read()


def test_a_passing_fault_is_retried_and_a_lasting_one_shows_no_secret(bucket, monkeypatch):
    faults = [ConnectionError("reset"), OSError(errno.EBUSY, "slow down")]

    def flaky(fs, path):
        if faults:
            raise faults.pop()
        return path

    def down(fs, path):
        raise ConnectionError("http://host/a?Signature=abc failed for dummy-secret-key")

    assert Url(bucket).request(flaky) == bucket.removeprefix("s3://")
    monkeypatch.setattr(urls, "RETRY_SECONDS", 0)
    with pytest.raises(Unreachable) as caught:
        Url(bucket).request(down)
    assert caught.value.strerror == "http://host/a failed for $AWS_SECRET_ACCESS_KEY"


def test_a_version_of_an_object_is_refused_as_that(bucket):
    write_file(Url(f"{bucket}/a"), [b"another key's"])
    for refused in lambda: locate(f"{bucket}/a?versionId=1"), Url(f"{bucket}/a?versionId=1").read:
        with pytest.raises(PylatentError, match=r"/a\?versionId=\.\.\.: names a version"):
            refused()
