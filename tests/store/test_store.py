import json
import os
import pickle
import re
import stat

import numpy as np
import pyarrow.parquet
import pytest
import torch
from helpers import (
    ROOT,
    assert_same_array,
    example_latents,
    flip_byte,
    random_images,
    snapshot,
    write_episode,
)

from pylatent import PylatentError, export, extract, open_store, wrap_module
from pylatent.extraction import plan
from pylatent.store import tables

FILES = {"a.npz": (3, "zhoubin"), "b/1.NPZ": (20, "ctallec"), "c/1.npz": (4, "hardmaru")}


@pytest.fixture
def episodes(tmp_path):
    return [
        write_episode(tmp_path / "in" / path, length, length, layout)
        for path, (length, layout) in FILES.items()
    ]


@pytest.fixture
def store(tmp_path, monkeypatch, vae, episodes):
    monkeypatch.setattr(plan, "UNIT_ROWS", 8)
    return extract(tmp_path / "in", vae, tmp_path / "latents")


@pytest.mark.parametrize(
    "key",
    [
        *np.s_[0, -1, np.int32(9), :, 2:19, 25:99, 5:5, ::-3, ..., [26, 0, 0, -2], []],
        *[np.s_[3, 1], np.s_[2:9, :4], np.s_[[1, 20], [2, 3]], np.s_[..., 0]],
        np.array([[1, 12], [24, 3]]),
        np.arange(27) % 4 == 0,
    ],
    ids=repr,
)
def test_a_field_indexes_as_numpy_does(store, key):
    assert_same_array(store["mu"][key], store["mu"][:][key])


def test_what_is_not_there_is_named(store):
    for rows in 27, -28, [0, 27], 1.5:
        with pytest.raises(IndexError):
            store["mu"][rows]
    with pytest.raises(IndexError, match="3 is out of range"):
        store.episode(3)
    with pytest.raises(KeyError, match="it has mu, logvar"):
        store["z"]


def test_ids_index_like_rows(store):
    assert store.ids[[3, -1]] == ["b/1.NPZ:0", "c/1.npz:3"]
    assert store.ids[1:4] == ["a.npz:1", "a.npz:2", "b/1.NPZ:0"]
    assert store.ids.index("b/1.NPZ:19") == 22


def test_an_episode_answers_to_its_own_names_and_the_common_ones(store, episodes):
    episode = store.episode(0)
    assert set(episode) == {"mu", "logvar", "ax", "rx", "dx"}
    assert_same_array(episode["actions"], episodes[0]["ax"])
    assert_same_array(store.episode(-2)["mu"], store["mu"][3:23])
    assert "rewards" not in store.episode(2)


def test_changing_what_was_read_does_not_change_the_store(store):
    before = {name: array.copy() for name, array in store.episode(0).items()}
    for array in store.episode(0).values():
        array[:] = 99
    for name, array in pickle.loads(pickle.dumps(store)).episode(0).items():
        assert_same_array(array, before[name])
        assert_same_array(store.episode(0)[name], before[name])


def test_reading_a_row_opens_only_its_shard(store, tmp_path):
    expected = store["mu"][0]
    for file in (store.path / "shards").iterdir():
        if b"a.npz" not in file.read_bytes():
            file.unlink()
    reopened = open_store(store.path)
    assert_same_array(reopened["mu"][0], expected)
    with pytest.raises(PylatentError, match=r"safetensors: is missing or damaged"):
        reopened["mu"][-1]


def test_the_documented_reader_needs_only_safetensors(store, tmp_path, monkeypatch):
    (code,) = re.findall(
        r"```python\n(import json.*?)```", (ROOT / "docs/store.md").read_text(), re.S
    )
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    assert_same_array(names["mu"], store["mu"][:])


def test_a_newer_format_is_refused(store):
    (store.path / "manifest.json").write_text(
        json.dumps({"format": "pylatent-store", "format_version": 3})
    )
    with pytest.raises(PylatentError, match=r"format version 3.*Upgrade"):
        open_store(store.path)


def test_files_follow_the_umask(tmp_path, vae, episodes):
    before = os.umask(0o027)
    try:
        extract(tmp_path / "in", vae, tmp_path / "out")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(f.stat().st_mode) for f in tmp_path.rglob("*.safetensors")} == {0o640}


def test_npz_export_is_zhoubins_layout(tmp_path, vae, episodes):
    write_episode(tmp_path / "in/empty.npz", 0)
    out = tmp_path / "npz"
    export(extract(tmp_path / "in", vae, tmp_path / "latents"), "npz", out)
    written = {str(file.relative_to(out)) for file in snapshot(out)}
    assert written == {"init_z.npz", "episodes/empty.npz", *(f"episodes/{p}" for p in FILES)}
    sources = [
        {"actions": "ax", "rewards": "rx", "dones": "dx"},
        {"actions": "actions", "rewards": "rewards", "dones": "terminals"},
        {"actions": "action"},
    ]
    initial = dict(np.load(out / "init_z.npz"))
    assert {name: len(array) for name, array in initial.items()} == {"mus": 3, "logvars": 3}
    for number, (path, arrays, names) in enumerate(zip(FILES, episodes, sources, strict=True)):
        exported = dict(np.load(out / "episodes" / path))
        assert set(exported) == {"mu", "logvar", *names}
        for name, source in names.items():
            assert_same_array(exported[name], arrays[source])
        for field, expected in example_latents(next(iter(arrays.values()))).items():
            np.testing.assert_allclose(exported[field], expected, atol=2e-4)
            assert_same_array(initial[f"{field}s"][number], exported[field][0])


def test_export_keeps_other_side_arrays_and_replaces_what_a_killed_export_left(tmp_path, vae):
    saved = write_episode(
        tmp_path / "in/a.npz", 2, 0, "hardmaru", reward=np.ones(2), mu=np.arange(2)
    )
    (tmp_path / "npz/pylatent-unfinished-export/episodes").mkdir(parents=True)
    export(extract(tmp_path / "in", vae, tmp_path / "latents"), "npz", tmp_path / "npz")
    assert sorted(entry.name for entry in (tmp_path / "npz").iterdir()) == [
        "episodes",
        "init_z.npz",
    ]
    exported = dict(np.load(tmp_path / "npz/episodes/a.npz"))
    assert set(exported) == {"mu", "logvar", "actions", "reward", "side_mu"}
    assert_same_array(exported["side_mu"], saved["mu"])


def test_export_refuses_a_used_folder_and_a_damaged_store(store, tmp_path):
    before = snapshot(tmp_path / "in")
    with pytest.raises(PylatentError, match="inside the store's source"):
        export(store, "npz", tmp_path / "in")
    assert snapshot(tmp_path / "in") == before
    with pytest.raises(PylatentError, match="holds in"):
        export(store, "npz", tmp_path)
    flip_byte(next((store.path / "shards").iterdir()), -200)
    with pytest.raises(PylatentError, match="fails its checksum"):
        export(store.path, "npz", tmp_path / "npz")
    assert not (tmp_path / "npz").exists()


def test_npy_and_parquet_exports_hold_every_row(store, tmp_path, monkeypatch, episodes):
    monkeypatch.setattr(tables, "_BLOCK_ROWS", 5)
    export(store, "npy", tmp_path / "npy")
    export(store, "parquet", f"{tmp_path}/new/")
    table = pyarrow.parquet.read_table(tmp_path / "new/latents.parquet").to_pydict()
    ids = [f"{path}:{t}" for path, (length, _) in FILES.items() for t in range(length)]
    assert np.load(tmp_path / "npy/ids.npy").tolist() == table["id"] == ids
    assert np.load(tmp_path / "npy/episode_starts.npy").tolist() == [0, 3, 23, 27]
    frames = np.concatenate([next(iter(arrays.values())) for arrays in episodes])
    for field, expected in example_latents(frames).items():
        np.testing.assert_allclose(np.load(tmp_path / f"npy/{field}.npy"), expected, atol=2e-4)
        assert_same_array(np.float32(table[field]), store[field][:])
    with pytest.raises(PylatentError, match=r"latents\.parquet: exists"):
        export(store, "parquet", tmp_path / "new")


def test_exports_keep_labels_float16_and_the_shape_of_a_row(tmp_path):
    images, model = random_images(3, 8, 8, 3), wrap_module(torch.nn.Identity(), size=8)
    store = extract(images, model, tmp_path / "out", labels=[2, 0, 1], store_dtype="float16")
    export(store, "npz", tmp_path / "npz")
    export(store, "parquet", tmp_path / "a.parquet")
    expected = (images.transpose(0, 3, 1, 2) / 255).astype(np.float16)
    table = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pydict()
    for exported in table, dict(np.load(tmp_path / "npz/latents.npz")):
        assert_same_array(np.float16(exported["features"]), expected)
        assert list(exported["labels"]) == [2, 0, 1]
