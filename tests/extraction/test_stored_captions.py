"""Captions and metadata in a store, and keeping them up to date."""

import json

import pytest
from helpers import frames_encoded, pixel_model, stored_images
from remote_sources import upload
from sources import picture, tar, write_files

from pylatent import PylatentError, extract, open_dataset, open_store, verify
from pylatent.datasets.formats.images import collection_metadata, loose
from pylatent.extraction import plan


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(plan, "UNIT_ROWS", 3)


def run(source, out, **options):
    store = extract(source, pixel_model(), out, quiet=True, **options)
    verify(store, model=pixel_model())
    return store


def labels(store):
    return {name: store[name][:].tolist() for name in store.label_fields}


def test_editing_adding_and_removing_captions_encodes_nothing(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    write_files(source, {f"{'ab'[n // 3]}/{n}.png": picture(n) for n in range(5)})
    first = run(source, out)
    classes, images = {"labels": [0, 0, 0, 1, 1]}, stored_images(first)
    steps = [
        ({"a/1.txt": b"one"}, {"caption": ["", "one", "", "", ""]}),
        ({"a/1.txt": b"uno", "b/4.caption": b"4"}, {"caption": ["", "uno", "", "", "4"]}),
        (
            {"a/1.txt": None, "metadata.csv": b"file_name,text,tag\nb/3.png,three,x\n"},
            {"caption": ["", "", "", "three", "4"], "tag": ["", "", "", "x", ""]},
        ),
        (
            {"metadata.csv": b"file_name,text,tag\na/2.png,three,x\n"},
            {"caption": ["", "", "three", "", "4"], "tag": ["", "", "x", "", ""]},
        ),
        ({"metadata.csv": None, "b/4.caption": None}, {}),
    ]
    write_files(source, steps[0][0])
    with pytest.raises(PylatentError, match="lacks caption, which the source now gives"):
        verify(out)
    for files, expected in steps:
        for name, data in files.items():
            (source / name).write_bytes(data) if data else (source / name).unlink()
        with pytest.raises(PylatentError, match="its captions or its labels have changed"):
            verify(out, sample=0)
        store = run(source, out)
        assert (labels(store), frames_encoded(store)) == (classes | expected, 0)
        assert stored_images(store) == images
    assert run(source, out).manifest["version"] == store.manifest["version"]


def test_a_caption_that_is_edited_during_a_run_is_not_left_stale(tmp_path, monkeypatch):
    write_files(source := tmp_path / "source", {"a.png": picture(0), "a.txt": b"old"})
    real = loose.ImageFiles.columns

    def read_then_edit(self, rows):
        columns = real(self, rows)
        (source / "a.txt").write_bytes(b"new")
        return columns

    monkeypatch.setattr(loose.ImageFiles, "columns", read_then_edit)
    extract(source, pixel_model(), tmp_path / "out", quiet=True)
    assert labels(run(source, tmp_path / "out")) == {"caption": ["new"]}


@pytest.mark.parametrize("ranks", [1, 2])
def test_what_only_a_middle_shard_has_is_stored_for_all(tmp_path, ranks):
    def shard(key, record, **more):
        members = {f"{key}{n}.png": picture(n) for n in range(2)}
        members |= {f"{key}{n}.json": json.dumps(record).encode() for n in range(2)}
        return tar(members | {f"{key}0.{suffix}": data for suffix, data in more.items()})

    usual = {"width": 3, "hash": 2**60 + 1, "score": 1}
    files = {f"{n}.tar": shard(n, usual) for n in (0, 1, 3)}
    files["2.tar"] = shard(2, {"width": "wide", "score": 0.5, "late": True}, txt=b"middle")
    write_files(source := tmp_path / "source", files)
    for rank in range(ranks):
        extract(source, pixel_model(), tmp_path / "out", quiet=True, share=f"{rank}/{ranks}")

    def column(usual, odd):
        return [usual] * 4 + [odd] * 2 + [usual] * 2

    expected = {
        "width": column("3", "wide"),
        "hash": column(str(2**60 + 1), ""),
        "score": column(1.0, 0.5),
        "late": column("", "true"),
        "caption": [""] * 4 + ["middle"] + [""] * 3,
    }
    first = open_store(tmp_path / "out")
    assert labels(first) == expected
    assert {name: x.tolist() for name, x in open_dataset(source).columns.items()} == expected
    assert run(source, tmp_path / "out").manifest["version"] == first.manifest["version"]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_bad_sidecar_fails_only_its_own_image(tmp_path, is_packed):
    files = {f"{n}.png": picture(n) for n in range(5)}
    files |= {f"{n}.json": b'{"n": %d}' % n for n in range(5)}
    files |= {"4.json": b'{"n": ', "1.txt": b"x" * ((16 << 20) + 1)}
    write_files(source := tmp_path / "source", {"0.tar": tar(files)} if is_packed else files)
    with pytest.raises(
        PylatentError, match=r"(?s)1.*txt: is over the limit.*4.*json: is not valid"
    ):
        run(source, tmp_path / "out")
    store = run(source, tmp_path / "out", allow_skips=True)
    assert repr(store["n"][:].tolist()) == "[0, 2, 3]"


def test_a_row_without_its_image_fails_by_name(tmp_path):
    table = b"file_name,text\ngone.png,x\na.png,y\n"
    write_files(source := tmp_path / "source", {"a.png": picture(0), "metadata.csv": table})
    with pytest.raises(PylatentError, match=r"gone\.png: is missing"):
        run(source, tmp_path / "out")
    store = run(source, tmp_path / "out", allow_skips=True)
    assert (labels(store), list(store.manifest["failures"])) == ({"caption": ["y"]}, ["gone.png"])
    assert not run(source, tmp_path / "out", exclude="gone.png").manifest["failures"]


def test_captions_at_a_url_are_read_and_updated(tmp_path, bucket):
    files = {"a.png": picture(0), "b.png": picture(1), "a.txt": b"one"}
    write_files(source := tmp_path / "source", files | {"metadata.csv": b"file_name,text\nb.png,2"})
    upload(source, url := f"{bucket}/source")
    assert labels(run(url, tmp_path / "out")) == {"caption": ["one", "2"]}
    (source / "a.txt").write_bytes(b"uno")
    upload(source, url)
    store = run(url, tmp_path / "out")
    assert (labels(store), frames_encoded(store)) == ({"caption": ["uno", "2"]}, 0)
    verify(store, source, pixel_model())  # a local copy is the same source


def test_a_column_narrows_again_once_its_odd_value_is_corrected(tmp_path, monkeypatch):
    monkeypatch.setattr(collection_metadata, "_IMAGES_SAMPLED", 1)
    files = {f"{n}.png": picture(n) for n in range(5)}
    files |= {f"{n}.json": b'{"n": %d}' % n for n in range(4)}
    write_files(source := tmp_path / "source", files | {"4.json": b'{"n": "?", "typo": 0.5}'})
    assert run(source, tmp_path / "out")["n"][:].tolist() == [*"0123?"]
    (source / "4.json").write_bytes(b'{"n": 4}')
    store = run(source, tmp_path / "out")
    assert (repr(labels(store)), frames_encoded(store)) == ("{'n': [0, 1, 2, 3, 4]}", 0)


def test_a_sidecar_that_goes_bad_fails_only_its_own_image(tmp_path):
    files = {f"{n}.png": picture(n) for n in range(3)} | {"1.txt": b"one", "2.txt": b"two"}
    write_files(source := tmp_path / "source", files)
    run(source, tmp_path / "out")
    (source / "1.txt").write_bytes("кошка".encode("cp1251"))
    with pytest.raises(PylatentError, match=r"1\.txt: is not readable"):
        run(source, tmp_path / "out")
    assert labels(open_store(tmp_path / "out")) == {"caption": ["", "one", "two"]}
    assert labels(run(source, tmp_path / "out", allow_skips=True)) == {"caption": ["", "two"]}
