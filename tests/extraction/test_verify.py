import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
from helpers import EXAMPLES, flip_byte, write_episode, write_episodes
from typer.testing import CliRunner

from pylatent import PylatentError, export, extract, load_model, verify
from pylatent.cli import app
from pylatent.extraction import pipeline, plan
from pylatent.store.files import INDEX, checksum
from pylatent.store.manifest import write_manifest


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "UNIT_ROWS", 8)
    write_episodes(tmp_path / "in", [3, 20, 0, 6], "ctallec")
    return extract(
        tmp_path / "in", shutil.copytree(EXAMPLES / "vae", tmp_path / "vae"), tmp_path / "out"
    )


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_what_is_available_is_checked_and_the_rest_is_said(store, tmp_path):
    assert "29 rows encoded again" in command("verify", store.path)
    (tmp_path / "vae").rename(tmp_path / "model")
    assert "Model: not available" in command("verify", store.path)
    (tmp_path / "in").rename(tmp_path / "source")
    assert "Source: not available" in command("verify", store.path)
    options = "--source", tmp_path / "source", "--model", tmp_path / "model", "--sample", 3
    assert "3 rows encoded again" in command("verify", store.path, *options)


def a_shard(folder):
    return next((folder / "out/shards").iterdir())


def edit_index(folder):
    index = safetensors.numpy.load_file(folder / "out/index.safetensors")
    index["piece_row_in_shard"][0] += 1
    safetensors.numpy.save_file(index, folder / "out/index.safetensors")


def edit_manifest(folder, **changes):
    file = folder / "out/manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_keeping_the_mtime(folder):
    time = (folder / "in/0.npz").stat().st_mtime_ns
    write_episode(folder / "in/0.npz", 3, 9, "ctallec")
    os.utime(folder / "in/0.npz", ns=(time, time))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: flip_byte(a_shard(folder), -300), "fails its checksum"),
        (lambda folder: a_shard(folder).unlink(), "is missing or damaged"),
        (edit_index, r"index\.safetensors: .*fails its checksum"),
        (lambda folder: edit_manifest(folder, rows=30), r"manifest\.json: .*fails its checksum"),
        (lambda folder: edit_manifest(folder, complete=False), r"manifest\.json: is missing or"),
        (lambda folder: (folder / "in/3.npz").unlink(), "3.npz: is in the store, but not"),
        (lambda folder: write_episode(folder / "in/4.npz", 1), "4.npz: is in the source, but"),
        (edit_keeping_the_mtime, "0.npz: it, its rows or its labels have changed"),
    ],
)
def test_each_kind_of_harm_is_named_and_a_rerun_mends_it(store, tmp_path, harm, message):
    harm(tmp_path)
    with pytest.raises(PylatentError, match=message):
        verify(store.path)
    fixed = extract(tmp_path / "in", tmp_path / "vae", store.path, prune=True)
    assert "encoded again" in verify(fixed)[-1]


def test_rows_in_the_wrong_place_are_found_by_encoding_again(store, tmp_path, monkeypatch, vae):
    def write_shifted(job, unit, write=pipeline.write_unit):
        unit.latents = {name: np.roll(values, 1, 0) for name, values in unit.latents.items()}
        return write(job, unit)

    monkeypatch.setattr(pipeline, "write_unit", write_shifted)
    with pytest.raises(PylatentError, match=r"row 0 is not what 0\.npz:0 gives now"):
        verify(extract(tmp_path / "in", vae, store.path, overwrite=True))


def test_a_wrong_index_with_the_right_checksum_is_found(store, tmp_path):
    edit_index(tmp_path)
    shutil.rmtree(store.path / "versions")
    write_manifest(store.path, store.manifest | {"index_checksum": checksum(store.path / INDEX)})
    with pytest.raises(PylatentError, match="piece_row_in_shard disagrees"):
        verify(store)


def test_export_refuses_a_damaged_index(store, tmp_path):
    flip_byte(file := store.version.index.file, 8 + int.from_bytes(file.read_bytes()[:8], "little"))
    with pytest.raises(PylatentError, match="fails its checksum"):
        export(store.path, "npy", tmp_path / "npy")


def test_a_named_model_must_be_the_stores(store):
    other = load_model(EXAMPLES / "vae")
    other.encoder["lin1"].bias[0] += 1
    with pytest.raises(PylatentError, match="was made with weights"):
        verify(store, model=other)


def test_info_describes_a_store_a_model_and_a_source(store, tmp_path):
    printed = command("info", store.path)
    for fact in "finished, with 29 rows of 4 episodes", "mu float32 (32,)", "burgess", "rollouts":
        assert fact in printed
    shutil.rmtree(store.path / "versions")
    edit_manifest(tmp_path, complete=False)
    assert "unfinished" in command("info", store.path)
    count = sum(weight.numel() for weight in load_model(tmp_path / "vae").parameters())
    assert f"{count:,}" in command("info", tmp_path / "vae")
    assert "29 images in 4 episodes" in command("info", tmp_path / "in")
