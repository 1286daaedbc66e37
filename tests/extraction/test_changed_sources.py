"""A rerun never loses rows unasked, keeps stale ones, or mixes two models."""

import os
import shutil
import time

import pytest
import torch
from helpers import frames_encoded, pixel_model, snapshot, stored_images
from sources import decoded, picture, tar, write, write_files
from torch import nn

from pylatent import PylatentError, extract, open_dataset, verify, wrap_module


@pytest.fixture
def source(tmp_path):
    """Files of one size and one mtime, as unpacking an archive may leave them."""
    files = {
        f"{pet}/{n}.bmp": picture(3 * k + n, "BMP") for k, pet in enumerate("abc") for n in range(3)
    }
    write_files(tmp_path / "in", files)
    for path in files:
        os.utime(tmp_path / "in" / path, (1, 1))
    return tmp_path / "in"


def run(source, model=None, **options):
    return extract(source, model or pixel_model(), source.parent / "out", **options)


def assert_current(store, source):
    files = {f.relative_to(source).as_posix(): f.read_bytes() for f in source.rglob("*.bmp")}
    assert stored_images(store) == {path: decoded(data).tolist() for path, data in files.items()}


@pytest.mark.parametrize("options", [{}, {"allow_skips": True}, {"share": "0/2"}])
def test_rows_of_files_that_have_gone_are_dropped_only_with_prune(source, options):
    out = run(source).path
    for file in [*source.glob("a/*"), *source.glob("b/*")]:
        file.unlink()
    write(source / "c/new.bmp", picture(20, "BMP"))
    before = snapshot(out)
    with pytest.raises(PylatentError, match=r"6 rows of 6 files.*a/0\.bmp.*`prune"):
        run(source, **options)
    assert {file: data for file, data in snapshot(out).items() if data} == {
        file: data for file, data in before.items() if data
    }
    store = run(source, prune=True)
    assert_current(store, source)
    assert store["labels"][:].tolist() == [2] * 4


def test_excluding_stored_files_takes_prune_too(source):
    run(source)
    with pytest.raises(PylatentError, match="3 rows of 3 files"):
        run(source, exclude="0.bmp")
    assert len(run(source, exclude="0.bmp", prune=True)) == 6


def test_a_stored_part_of_a_set_that_has_gone_takes_prune_and_a_skip(tmp_path):
    source = tmp_path / "in"
    write_files(source, {f"{n:03}.tar": tar({"a.png": picture(n)}) for n in range(3)})
    run(source)
    (source / "001.tar").unlink()
    with pytest.raises(PylatentError, match=r"1 row of 1 file.*`prune"):
        run(source, allow_skips=True)
    with pytest.raises(PylatentError, match=r"001\.tar: is missing"):
        run(source, prune=True)
    assert list(run(source, prune=True, allow_skips=True).ids) == ["000.tar:a", "002.tar:a"]


def swap(source):
    first, second, spare = (source / name for name in ("a/0.bmp", "b/0.bmp", "spare"))
    first.rename(spare)
    second.rename(first)
    spare.rename(second)


def overwrite_in_place(source):
    time.sleep(0.02)  # the clock that stamps files ticks only every few milliseconds
    for number in range(2):
        os.utime(write(source / f"c/{number}.bmp", picture(30 + number, "BMP")), (1, 1))


@pytest.mark.parametrize("edit", [swap, overwrite_in_place])
def test_an_edit_that_keeps_size_and_mtime_is_noticed(source, edit):
    run(source)
    edit(source)
    store = run(source)
    assert frames_encoded(store) == 2
    assert_current(store, source)


def test_a_source_copied_over_itself_encodes_nothing_and_then_changes_no_shard(source, tmp_path):
    run(source)
    shutil.copytree(source, tmp_path / "copy")
    shutil.rmtree(source)
    (tmp_path / "copy").rename(source)
    assert frames_encoded(run(source)) == 0
    before = snapshot(tmp_path / "out/shards")
    assert frames_encoded(run(source)) == 0
    assert snapshot(tmp_path / "out/shards") == before


def test_an_open_dataset_notices_an_archive_that_was_swapped(tmp_path):
    for name in "ab":
        os.utime(write(tmp_path / f"{name}.tar", tar({f"{name}.png": picture(0)})), (1, 1))
    data = open_dataset(tmp_path / "a.tar")
    (tmp_path / "b.tar").rename(tmp_path / "a.tar")
    with pytest.raises(PylatentError, match="changed since it was opened"):
        data[0]


def test_a_renumbering_is_told_even_if_its_first_run_fails(source, caplog):
    run(source)
    write(source / "d/0.bmp", picture(0, "BMP"))
    assert not run(source).manifest["notes"]
    write(source / "aa/0.bmp", b"")
    with pytest.raises(PylatentError, match="is empty"):
        run(source)
    write(source / "aa/0.bmp", picture(0, "BMP"))
    caplog.clear()
    assert "b was 1 and is 2" in run(source).manifest["notes"][0]
    assert "b was 1 and is 2" in caplog.text
    assert not run(source).manifest["notes"]


MEAN = torch.zeros(3, 1, 1)


def helper(x):
    return x


class Network(nn.Module):
    @torch.no_grad()
    def forward(self, x):
        self.last_call = time.time()  # state that differs in each process, and changes nothing
        return helper(x - MEAN).flatten(1)


@pytest.mark.parametrize(
    ("options", "name", "value", "message"),
    [
        ({}, "MEAN", torch.full((3, 1, 1), 0.001), "features of stored rows now differs by"),
        ({"views": 3}, "helper", torch.tanh, "differs by"),
        ({"store_dtype": "float16"}, "helper", torch.sin, "differs by"),
        ({"precision": "bf16"}, "helper", lambda x: x.flip(1), "differs by"),
        (
            {},
            "helper",
            lambda x: x[:, :2],
            r"gave features \(48,\), and now gives features \(32,\)",
        ),
    ],
)
def test_a_module_whose_outputs_changed_is_refused(
    source, monkeypatch, options, name, value, message
):
    out = run(source, wrap_module(Network(), 4), **options).path
    write(source / "c/new.bmp", picture(20, "BMP"))
    assert frames_encoded(run(source, wrap_module(Network(), 4), **options)) == 1
    monkeypatch.setitem(globals(), name, value)
    before, model = snapshot(out), wrap_module(Network(), 4)
    with pytest.raises(PylatentError, match=f"another model.*{message}.*`overwrite"):
        run(source, model, **options)
    assert snapshot(out) == before
    verify(run(source, model, overwrite=True, **options), model=model)


def test_code_that_changes_no_output_is_no_other_model(source, monkeypatch):
    run(source, wrap_module(Network(), 4))
    monkeypatch.setitem(globals(), "helper", torch.clone)
    assert frames_encoded(run(source, wrap_module(Network(), 4))) == 0


def test_latents_too_small_for_float16_are_no_other_model(source, monkeypatch):
    monkeypatch.setitem(globals(), "helper", lambda x: x * 1e-5)
    for encoded in 9, 0:
        assert (
            frames_encoded(run(source, wrap_module(Network(), 4), store_dtype="float16")) == encoded
        )
