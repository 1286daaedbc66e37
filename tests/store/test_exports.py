"""Exports of text, other columns and ragged fields, read back as the manual says."""

import itertools

import numpy as np
import pyarrow.parquet
import pytest
from helpers import random_images
from latent_stores import BUCKETS, Pooler, write_photos
from made_stores import make_store

from pylatent import export, extract, open_store
from pylatent.store import summary, tables


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_ROWS", 5)
    monkeypatch.setattr(tables, "_TEXT_ROWS", 3)


def exported(store, folder):
    """Return the arrays of the npy export, and of the npz one."""
    export(store, "npy", folder / "npy")
    export(store, "npz", folder / "npz")
    files = (folder / "npy").rglob("*.npy")
    loose = {str(file.relative_to(folder / "npy"))[:-4]: np.load(file) for file in files}
    return loose, dict(np.load(folder / "npz/latents.npz"))


def texts(arrays, name):
    data, offsets = (arrays[f"texts/{name}_{part}"] for part in ("bytes", "offsets"))
    spans = itertools.pairwise(offsets)
    return [data[a:b].tobytes().decode(errors="surrogateescape") for a, b in spans]


def ragged_rows(arrays, name):
    values, at, shapes = (arrays[f"ragged/{name}_{x}"] for x in ("values", "offsets", "shapes"))
    return [values[at[row] : at[row + 1]].reshape(shape) for row, shape in enumerate(shapes)]


def test_ragged_latents_keep_each_rows_shape_and_dtype(tmp_path):
    options = BUCKETS | {"views": "mirror", "store_dtype": "float16"}
    store = extract(write_photos(tmp_path / "in"), Pooler(), tmp_path / "out", **options)
    export(store, "parquet", tmp_path / "a.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pydict()
    loose, zipped = exported(store, tmp_path)
    for name in "mu", "logvar":
        for rows in ragged_rows(loose, name), ragged_rows(zipped, name), map(np.half, table[name]):
            for found, expected in zip(rows, store[name][:], strict=True):
                np.testing.assert_array_equal(found, expected, strict=True)
    for name, columns in itertools.product(store.label_fields, (loose, zipped, table)):
        assert np.asarray(columns[name]).tolist() == store[name][:].tolist()
    lines = summary.describe(store.path)
    assert lines[1] == "Latents: mu float16 (2, 3, *, *), logvar float16 (2, 3, *, *)"
    assert lines[2] == "Shapes of mu: 8x8 (9 rows), 10x6 (9 rows), 6x10 (5 rows)"
    assert lines[4] == "Columns: caption text, original_size int64 (2,), crop_top_left int64 (2,)"


def test_text_stays_text_and_one_long_text_pads_no_other(tmp_path, caplog):
    short = ["007", "1e3", "", "NaN", "=1+1", 'a,"b"\r\n', "猫 🐈", " x ", "a\0b", "null"] * 2
    columns = {
        "caption": np.array(short, object),
        "essay": np.array(["é" * 300_000, *short[1:]], object),
        "padded": np.array([*short[1:], "a\0"], object),
        "score": np.linspace(0, 1, 20),
        "safe": np.arange(20) % 3 == 0,
    }
    make_store(tmp_path / "store", [8, 12], lambda number: number, columns=columns)
    store = open_store(tmp_path / "store")
    export(store, "parquet", tmp_path / "a.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pydict()
    assert all(table[name] == values.tolist() for name, values in columns.items())
    for arrays in exported(store, tmp_path):
        assert all(texts(arrays, x) == columns[x].tolist() for x in ("caption", "essay", "padded"))
        assert all(arrays[x].tolist() == columns[x].tolist() for x in ("caption", "score", "safe"))
        assert not {"essay", "padded"} & arrays.keys()
        assert sum(array.nbytes for array in arrays.values()) < 610_000
    assert "essay: is exported only as texts/essay_bytes.npy" in caplog.text


def test_episodes_carry_their_columns_and_ragged_latents(tmp_path):
    (tmp_path / "in").mkdir()
    for number, size in enumerate([(40, 90), (64, 64)]):
        frames = random_images(3, *size, 3)
        np.savez(tmp_path / f"in/{number}.npz", sx=frames, ax=np.zeros(3), rx=[0] * 3, dx=[0] * 3)
    store = extract(tmp_path / "in", Pooler(), tmp_path / "out", **BUCKETS)
    export(store, "npz", tmp_path / "npz")
    episode = np.load(tmp_path / "npz/episodes/0.npz")
    np.testing.assert_array_equal(episode["mu"], np.stack(store["mu"][:3]), strict=True)
    assert episode["original_size"].tolist() == [[40, 90]] * 3
    firsts = ragged_rows(np.load(tmp_path / "npz/init_z.npz"), "mus")
    assert [x.tolist() for x in firsts] == [store["mu"][row].tolist() for row in (0, 3)]
