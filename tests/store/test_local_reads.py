"""The extension's reader, on layouts that defeat its shortcuts."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from made_stores import assert_reads, make_store

from pylatent import PylatentError, _cpu, open_store
from pylatent.common import rows as rows_module
from pylatent.common.rows import Kind, LazyIds
from pylatent.store.access import Access

LENGTHS = np.random.default_rng(0).choice([0, 1, 1, 2, 40], 300).tolist()
LAYOUTS = {"in order": lambda n: n // 50, "interleaved": lambda n: n % 3, "one": lambda n: 0}


@pytest.fixture
def spare_maps():
    before = _cpu.set_spare_maps(0)
    yield _cpu.set_spare_maps
    _cpu.set_spare_maps(before)


@pytest.fixture(params=[0, 3000, 1 << 20])
def spare_bytes(request):
    before = _cpu.set_spare_bytes(request.param)
    yield request.param
    _cpu.set_spare_bytes(before)


@pytest.mark.parametrize("maps", [0, 2, 100])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_row_is_read_natively_with_any_number_of_maps(
    tmp_path, monkeypatch, spare_maps, spare_bytes, layout, maps
):
    expected, ids = make_store(tmp_path, LENGTHS, LAYOUTS[layout], kind=Kind.NAMED)
    monkeypatch.setattr(Access, "gather", lambda *_: pytest.fail("Python read the rows"))
    spare_maps(maps)
    store, order = open_store(tmp_path), np.random.default_rng(1).permutation(len(ids))
    for rows in (
        *(7, -1, np.uint8(9), np.array(3), [5, -5, 5], [], [np.int64(1)], order, order[::2]),
        *(order[:6].reshape(2, 3).astype("i2"), order.astype(">u4"), order % 2 == 0, np.s_[::-1]),
    ):
        assert_reads(store, expected, rows)
    assert store.ids[order] == [ids[row] for row in order]
    if (listing := Path("/proc/self/maps")).exists():
        shards = len(list((tmp_path / "shards").iterdir()))
        assert listing.read_text().count(f"{tmp_path}/shards") == min(maps, shards)
        assert not any(tmp_path in x.resolve().parents for x in Path("/proc/self/fd").iterdir())
        del store
        assert (f"{tmp_path}/shards" in listing.read_text(), spare_maps(0)) == (False, maps)
        assert _cpu.set_spare_bytes(0) == spare_bytes


def test_an_unmapped_shard_that_goes_is_an_error_unless_its_array_is_kept(
    tmp_path, spare_maps, spare_bytes
):
    expected, ids = make_store(tmp_path, LENGTHS, LAYOUTS["interleaved"])
    store, order = open_store(tmp_path), np.random.default_rng(1).permutation(len(ids))
    store["mu"][order]
    next((tmp_path / "shards").iterdir()).unlink()
    if spare_bytes >= expected["mu"].nbytes:
        np.testing.assert_array_equal(store["mu"][order], expected["mu"][order])
    else:
        with pytest.raises(PylatentError, match="is missing or damaged"):
            store["mu"][order]


def test_python_reads_the_same_rows_without_the_extension(tmp_path, monkeypatch):
    expected, ids = make_store(tmp_path, LENGTHS, LAYOUTS["interleaved"], kind=Kind.NAMED)
    monkeypatch.setattr(Access, "_native", None)
    for rows in 7, [], np.s_[::-1], np.array([[1, 900], [4, 1]]):
        assert_reads(store := open_store(tmp_path), expected, rows)
    assert list(store.ids) == ids


def test_what_is_no_row_is_refused(tmp_path):
    make_store(tmp_path, [3], LAYOUTS["one"])
    for rows in 3, -4, 2**70, [0, -(2**70)], True, [True], np.array([2**64 - 1], "u8"):
        with pytest.raises(IndexError):
            open_store(tmp_path)["mu"][rows]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data + b" ",
        lambda data: b"",
        lambda data: data.replace(b'"shape":[3,4]', b'"shape":[4,4]'),
        lambda data: bytes([data[0] - 1]) + data[1:],
    ],
)
def test_a_shard_that_disagrees_with_its_header_gives_no_rows(tmp_path, damage):
    make_store(tmp_path, [3], LAYOUTS["one"])
    (file,) = (tmp_path / "shards").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(PylatentError, match=f"{file.name}: is missing or damaged"):
        open_store(tmp_path)["mu"][0]


@pytest.mark.parametrize("array", ["piece_shard", "piece_row_in_shard", "shard_name_offsets"])
@pytest.mark.parametrize("value", [-2, 2**40])
def test_an_index_that_points_outside_the_shards_gives_no_rows(tmp_path, array, value):
    make_store(tmp_path, [3], LAYOUTS["one"])
    index = open_store(tmp_path).version.index
    with index.file.open("r+b") as file:
        file.seek(index.layout(array).span[0])
        file.write(np.full(len(index[array]), value).tobytes())
    with pytest.raises(PylatentError):
        open_store(tmp_path)["mu"][1]


def test_an_item_and_pickled_fields_and_ids_have_the_rows_values(tmp_path):
    expected, ids = make_store(tmp_path, [3, 4], LAYOUTS["interleaved"])
    store = open_store(tmp_path)
    assert store.ids.index(ids[5]) == 5
    item = store[-3]
    assert item.pop("caption") == expected["caption"][4]
    torch.testing.assert_close(item, {x: torch.tensor(expected[x][4]) for x in ("mu", "labels")})
    field, copied = pickle.loads(pickle.dumps((store["mu"], store.ids)))
    np.testing.assert_array_equal(field[:], expected["mu"])
    assert copied.index(ids[6]) == 6


@pytest.mark.parametrize("hashing", [hash, len])  # with which most ids have the same hash
def test_ids_are_found_as_in_a_list_after_one_pass(monkeypatch, hashing):
    monkeypatch.setattr(rows_module, "hash", hashing, raising=False)
    monkeypatch.setattr(rows_module, "_IDS_AT_ONCE", 50)
    names, made = [f"{number % 100}.jpg" for number in range(128)], []
    ids = LazyIds(np.array([0, 128]), lambda _, rows: made.extend(rows) or [names[x] for x in rows])
    assert [(ids.index(x), ids.count(x)) for x in names] == [
        (names.index(x), names.count(x)) for x in names
    ]
    assert (ids.index("5.jpg", 6), ids.index("5.jpg", -30, -1)) == (105, 105)
    assert ("99.jpg" in ids, "100.jpg" in ids, 5 in ids) == (True, False, False)
    with pytest.raises(ValueError, match=r"'5\.jpg' is not among the ids"):
        ids.index("5.jpg", 6, 105)
    made.clear()
    ids.index("50.jpg")
    assert made == ([50] if hashing is hash else list(range(128)))
