import datetime
import decimal
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from helpers import counts, flip_byte, frames_encoded, pixel_model, random_images, stored_images
from remote_sources import Traffic, upload
from sources import decoded, encoded, picture, write, write_files
from tables import CLASSES, datasets, photos, pixels, write_img2dataset, write_table

from pylatent import Loader, PylatentError, extract, open_dataset, verify
from pylatent.datasets import cache
from pylatent.datasets.formats.tables import files
from pylatent.datasets.formats.tables.input import TableInput


def run(source, out, **options):
    return extract(source, pixel_model(), out, quiet=True, **options)


def images_of(store):
    return list(stored_images(store).values())


def write_hub(folder):
    (folder / "data").mkdir(parents=True)
    photos(range(7)).to_parquet(folder / "data/train-00000-of-00002.parquet", batch_size=3)
    photos(range(7, 10)).to_parquet(folder / "data/train-00001-of-00002.parquet")
    photos([10, 11]).to_parquet(folder / "data/train_hard-00000-of-00001.parquet")
    photos([12]).to_parquet(folder / "data/validation-00000-of-00001.parquet")
    write_files(folder, {"README.md": b"# Pets", "banner.png": picture(99)})
    return folder


def test_a_hub_layout_keeps_images_classes_captions_and_splits(tmp_path):
    source = write_hub(tmp_path / "pets")
    store = run(source, tmp_path / "out")
    assert images_of(store) == pixels(range(13))
    assert store.ids[8] == "data/train-00001-of-00002.parquet:1"
    assert (store.label_fields, store.manifest["classes"]) == (["labels", "caption"], CLASSES)
    assert store["labels"][:].tolist() == [seed % 4 - 1 for seed in range(13)]
    assert store["caption"][:].tolist() == [f"n° {seed}" for seed in range(13)]
    assert counts(store.manifest["ignored"]) == {"in another format": 1, "not an image": 1}
    verify(store, model=pixel_model())
    assert open_dataset(source).splits == ["train", "train_hard", "val"]
    assert open_dataset(source, split="train")[:].tolist() == pixels(range(10))
    both = open_dataset(source / "data", split="validation+train_hard")
    assert both[:].tolist() == pixels([12, 10, 11])


def test_a_rerun_encodes_only_the_table_that_changed(tmp_path):
    source = write_hub(tmp_path / "pets")
    run(source, tmp_path / "out")
    assert frames_encoded(run(source, tmp_path / "out")) == 0
    photos([9, 8, 7]).to_parquet(source / "data/train-00001-of-00002.parquet")
    store = run(source, tmp_path / "out")
    assert frames_encoded(store) == 3
    assert images_of(store) == pixels([*range(7), 9, 8, 7, 10, 11, 12])


@pytest.mark.parametrize("rows", [None, [2, 0]])
def test_editing_a_tables_columns_encodes_nothing(tmp_path, monkeypatch, rows):
    def rerun():
        data = open_dataset(file)
        return run(data.subset(rows) if rows else data, tmp_path / "out")

    photos(range(3)).to_parquet(file := tmp_path / "a.parquet")
    rerun()
    for caption, more in ("n° 9", {}), ("a longer one", {"score": [1, None, 3]}), ("", {}):
        photos(range(3), text=["a", "b", caption], **more).to_parquet(file, batch_size=2)
        if not rows:
            with pytest.raises(PylatentError, match=r"a\.parquet: its captions"):
                verify(tmp_path / "out", file, pixel_model())
        store = rerun()
        assert (frames_encoded(store), store["caption"][-1]) == (0, caption)
        assert store.label_fields == ["labels", "caption", *more, *["nulls"] * len(more)]
    monkeypatch.setattr(TableInput, "columns", None)  # an unchanged table's are not read
    assert rerun()["caption"][0] == "a"


def test_ranks_share_tables(tmp_path):
    source = write_hub(tmp_path / "pets")
    for rank in range(3):
        store = run(source, tmp_path / "out", share=f"{rank}/3")
        assert 0 < frames_encoded(store) < 13
    assert images_of(store) == pixels(range(13))


def test_a_saved_dataset_is_read_without_what_map_and_earlier_saves_left(tmp_path):
    source = tmp_path / "saved"
    photos(range(20, 23)).save_to_disk(source / "train", num_shards=3)
    splits = {"train": photos(range(5)), "unlabeled": photos([5, 6])}
    datasets.DatasetDict(splits).save_to_disk(source, num_shards={"train": 2, "unlabeled": 1})
    datasets.load_from_disk(source)["train"].shuffle(seed=0)
    store = run(source, tmp_path / "out")
    assert images_of(store) == pixels(range(7))
    assert store.manifest["classes"] == CLASSES
    assert counts(store.manifest["ignored"])["table that is no part of its dataset"] == 4
    assert open_dataset(source, split="unlabeled").columns["caption"].tolist() == ["n° 5", "n° 6"]


def test_the_cache_of_load_dataset_is_a_source(tmp_path):
    (source := write_hub(tmp_path / "my-pets")).joinpath("banner.png").unlink()
    loaded = datasets.load_dataset(str(source), cache_dir=tmp_path / "cache")
    loaded["train"].map(lambda row: {"more": 1})
    data = open_dataset(tmp_path / "cache")
    assert (data.format, sorted(data.splits)) == ("arrow", ["train", "train_hard", "val"])
    assert len(data) == 13
    assert open_dataset(tmp_path / "cache", split="train")[:].tolist() == pixels(range(10))


def test_img2datasets_failed_rows_are_listed_and_keep_their_numbers(tmp_path):
    source = tmp_path / "laion"
    write_img2dataset(source / "00000.parquet", [None, 0, None, None, 1, 2, None])
    write_img2dataset(source / "00001.parquet", [None, None])
    write_img2dataset(source / "00002.parquet", [3])
    write(source / "00000_stats.json", b"{}")
    for _ in range(2):
        store = run(source, tmp_path / "out")
        assert list(store.ids) == [*(f"00000.parquet:{n}" for n in (1, 4, 5)), "00002.parquet:0"]
        assert images_of(store) == pixels(range(4))
        assert store["caption"][:].tolist() == ["n° 0", "n° 1", "n° 2", "n° 3"]
        assert store["key"][1] == "000000004"
        failed = store.manifest["ignored"]["row that img2dataset failed to download or resize"]
        assert (failed["count"], failed["examples"][1]) == (6, "00000.parquet:2")
    assert frames_encoded(store) == 0
    verify(store, model=pixel_model())
    assert open_dataset(source)[[2, 0]].tolist() == pixels([2, 0])
    (source / "00001.parquet").unlink()
    with pytest.raises(PylatentError, match=r"00001\.parquet: is missing"):
        run(source, tmp_path / "other")


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_columns_of_every_kind_lose_nothing(tmp_path, suffix):
    table = pa.table(
        {
            "png": pa.array([picture(0), picture(1), picture(2)], pa.large_binary()),
            "txt": ["=1+1", "", None],
            "id": pa.array([2**63 + 1, None, 0], pa.uint64()),
            "score": pa.array([0.1, float("nan"), None], pa.float32()),
            "safe": [True, None, False],
            "box": pa.array([[1, 2], [3, None], [5, 6]], pa.list_(pa.int16(), 2)),
            "tags": [["é", None], [], None],
            "objects": [{"area": [0.5], "kind": "a"}, None, {"area": None, "kind": "c"}],
            "site": pa.array(["x", "y", "x"]).dictionary_encode(),
            "taken": pa.array([1, 2, 3], pa.timestamp("ns")),
            "day": [datetime.date(2024, 2, 29)] * 3,
            "price": [decimal.Decimal("0.10")] * 3,
            "md5": pa.array([b"\0\xff"] * 3, pa.binary(2)),
            "nulls": [1, 2, 3],
            "blob": [b"a", b"b", b"c"],
        }
    )
    file = tmp_path / f"a.{suffix}"
    (pq.write_table if suffix == "parquet" else pyarrow.feather.write_feather)(table, file)
    store = run(file, tmp_path / "out")
    assert images_of(store) == pixels(range(3))
    got = {name: store[name][:].tolist() for name in store.label_fields}
    np.testing.assert_array_equal(got.pop("score"), np.float32([0.1, np.nan, np.nan]))
    for name in "tags", "objects":
        assert [json.loads(text or "null") for text in got.pop(name)] == table[name].to_pylist()
    assert list(map(json.loads, got.pop("nulls"))) == [
        [],
        ["source_id", "safe", "box[1]"],
        ["caption", "score"],
    ]
    assert got == {
        "caption": ["=1+1", "", ""],
        "source_id": [2**63 + 1, 0, 0],
        "safe": [True, False, False],
        "box": [[1, 2], [3, 0], [5, 6]],
        "site": ["x", "y", "x"],
        "taken": [f"1970-01-01 00:00:00.00000000{n}" for n in (1, 2, 3)],
        "day": ["2024-02-29"] * 3,
        "price": ["0.10"] * 3,
        "md5": ["00ff"] * 3,
        "source_nulls": [1, 2, 3],
    }
    assert store.manifest["ignored"]["column of bytes"]["examples"] == [f"a.{suffix}:blob"]
    verify(store, model=pixel_model())


def test_fixed_arrays_of_datasets_keep_their_shapes(tmp_path):
    grids = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    data = photos([0, 1], grid=grids.tolist(), pair=[[1, 2], None])
    data = data.cast_column("grid", datasets.Array2D((2, 3), "float32"))
    data = data.cast_column("pair", datasets.Sequence(datasets.Value("int8"), length=2))
    data.save_to_disk(tmp_path / "saved")
    data.remove_columns("pair").to_parquet(tmp_path / "a.parquet")
    for source in tmp_path / "a.parquet", data, tmp_path / "saved":
        columns = open_dataset(source).columns
        assert (columns["grid"].dtype, columns["grid"].tolist()) == (np.float32, grids.tolist())
    assert (columns["pair"].tolist(), columns["nulls"][1]) == ([[1, 2], [0, 0]], '["pair"]')


def test_key_and_label_key_choose_among_columns(tmp_path):
    data = photos([0, 1], edges=[picture(2), picture(3)], coarse=[1, 0], artist=["b", "a"])
    data = data.cast_column("edges", datasets.Image()).rename_column("label", "fine")
    data = data.cast_column("coarse", datasets.ClassLabel(names=["x", "y"]))
    data.to_parquet(file := tmp_path / "a.parquet")
    with pytest.raises(PylatentError, match=r"a\.parquet: .*'image', 'edges'.*`key`"):
        open_dataset(file)
    with pytest.raises(PylatentError, match=r"'fine', 'coarse'.*`label_key`"):
        open_dataset(file, key="edges")
    with pytest.raises(PylatentError, match=r"has no column 'edge', but 'image'"):
        open_dataset(file, key="edge")
    opened = open_dataset(file, key="edges", label_key="coarse")
    assert opened[:].tolist() == pixels([2, 3])
    assert (opened.classes, opened.labels.tolist()) == (["x", "y"], [1, 0])
    assert opened.columns["fine"].tolist() == [-1, 0]
    assert opened.ignored["image not named by the key"]["examples"] == ["a.parquet:image"]


def test_labels_that_are_names_have_one_number_in_all_splits(tmp_path):
    write_table(tmp_path / "train.parquet", {"image": [picture(0)] * 2, "kind": ["b", "a"]})
    write_table(tmp_path / "test.parquet", {"image": [picture(0)] * 2, "kind": ["c", None]})
    data = open_dataset(tmp_path, split="test", label_key="kind")
    assert (data.classes, data.labels.tolist()) == (["a", "b", "c"], [2, -1])


def write_paths(file, paths):
    """With a batch size, `datasets` does not look at the paths itself."""
    data = datasets.Dataset.from_dict({"image": [{"bytes": None, "path": x} for x in paths]})
    data.cast_column("image", datasets.Image()).to_parquet(file, batch_size=3)


def test_paths_are_followed_within_the_source_and_their_files_are_watched(tmp_path):
    source = tmp_path / "set"
    write_files(source, {f"images/{n}.png": picture(n) for n in range(4)} | {"data/a.txt": b""})
    names = ["images/0.png", "../images/1.png", str(source / "images/2.png"), "images\\0.png"]
    write_paths(source / "data/a.parquet", names)
    store = run(source, tmp_path / "out")
    assert images_of(store) == pixels([0, 1, 2, 0])
    assert store.manifest["ignored"]["image that no table names"]["examples"] == ["images/3.png"]
    assert frames_encoded(run(source, tmp_path / "out")) == 0
    write(source / "images/1.png", picture(7))
    with pytest.raises(PylatentError, match=r"a\.parquet: .*changed"):
        verify(tmp_path / "out", model=pixel_model())
    assert images_of(run(source, tmp_path / "out")) == pixels([0, 7, 2, 0])


def test_key_may_name_a_column_of_paths(tmp_path):
    write_files(tmp_path, {f"{n}.png": picture(n) for n in range(2)})
    write_table(tmp_path / "a.parquet", {"file": ["1.png", "0.png"]})
    assert open_dataset(tmp_path, key="file")[:].tolist() == pixels([1, 0])
    with pytest.raises(PylatentError, match=r"no column of images among 'file'.*`key`"):
        open_dataset(tmp_path / "a.parquet")


def test_a_path_never_leads_out_of_the_source(tmp_path, bucket, monkeypatch):
    source, private = tmp_path / "set", write(tmp_path / "private/a.png", picture(1))
    write_files(source, {name: picture(0) for name in ("a.png", ".hidden.png", "skip.png")})
    url = f"{upload(private.parent, f'{bucket}/private')}/a.png"
    outside = [str(private), "../private/a.png", f"{source}/../private/a.png", f"file://{private}"]
    write_paths(source / "a.parquet", ["a.png", *outside, url, ".hidden.png", "skip.png"])
    traffic = Traffic(monkeypatch)
    store = run(source, tmp_path / "out", allow_skips=True, exclude="skip.png")
    assert (images_of(store), traffic.requests) == (pixels([0]), {})
    assert len(failures := store.manifest["failures"]) == 7
    assert all("which is no file of the source" in message for message in failures.values())


def test_a_missing_or_damaged_image_fails_its_own_row(tmp_path):
    file = write_table(tmp_path / "a.parquet", {"image": [picture(0), None, b"text", picture(3)]})
    with pytest.raises(PylatentError, match=r"parquet:1: has no image.*\n.*parquet:2: is not an"):
        run(file, tmp_path / "out")
    store = run(file, tmp_path / "out", allow_skips=True)
    assert stored_images(store) == dict(
        zip(["a.parquet:0", "a.parquet:3"], pixels([0, 3]), strict=True)
    )


def as_stream(data, rows):
    table, sink, ends = data.data.table, pa.BufferOutputStream(), []
    with pa.ipc.new_stream(sink, table.schema) as writer:
        for batch in table.to_batches(rows):
            writer.write_batch(batch)
            ends.append(sink.tell())
    return sink.getvalue().to_pybytes(), ends


def test_cut_missing_and_differing_tables_fail_by_name(tmp_path):
    source = tmp_path / "set"
    source.mkdir()
    names = [f"train-{n:05}-of-00008-0123456789abcde{n}.parquet" for n in range(8)]
    other_classes = photos([0]).cast_column("label", datasets.ClassLabel(names=CLASSES[::-1]))
    lists = photos([0]).remove_columns("text").add_column("text", [[1]])
    empty = photos([2]).remove_columns("text").add_column("text", [None])
    tables = [photos([0], more=[1]), empty, photos([0]), photos([1]), other_classes, lists]
    for name, data in zip(names, [*tables, photos([5])], strict=False):
        data.to_parquet(source / name)
    write(source / names[6], (source / names[6]).read_bytes()[:-9])
    store = run(source, tmp_path / "out", allow_skips=True)
    assert images_of(store) == pixels([2, 0, 1])
    assert store["caption"][:].tolist() == ["", "n° 0", "n° 1"]
    expected = ["has the column 'more'", "other class names", "'text' has another type"]
    failures = store.manifest["failures"]
    assert [name[6:11] for name in failures] == ["00000", "00004", "00005", "00006", "00007"]
    for message, text in zip(failures.values(), [*expected, "damaged", "missing"], strict=True):
        assert text in message


def test_an_arrow_stream_that_is_cut_anywhere_is_refused(tmp_path):
    whole, ends = as_stream(photos(range(6)), 2)
    assert len(open_dataset(write(tmp_path / "a.arrow", whole))) == 6
    zeroed = whole[: ends[0]].ljust(len(whole), b"\0")
    for data in b"", whole[:50], whole[: ends[1]], whole[: ends[1] + 99], whole[:-8], zeroed:
        with pytest.raises(PylatentError, match=r"a\.arrow: is damaged"):
            len(open_dataset(write(tmp_path / "a.arrow", data)))


def test_damage_within_a_table_fails_by_name(tmp_path):
    whole, _ = as_stream(photos([0, 1]), 2)
    offsets = np.cumsum([0, len(picture(0)), len(picture(1))], dtype="<i4")
    wrong = offsets + np.int32([0, 1 << 30, 0])
    file = write(tmp_path / "a.arrow", whole.replace(offsets.tobytes(), wrong.tobytes(), 1))
    with pytest.raises(PylatentError, match=r"a\.arrow: is damaged"):
        open_dataset(file)[0]
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    file = write_table(tmp_path / "a.parquet", {"image": [picture(0, "BMP")]}, **options)
    flip_byte(file, file.read_bytes().index(picture(0, "BMP")) + 60)
    with pytest.raises(PylatentError, match=r"a\.parquet: is damaged.*CRC"):
        open_dataset(file)[0]


def test_a_footer_whose_schema_is_damaged_fails_by_name(tmp_path):
    file = write_table(tmp_path / "a.parquet", {"png": [picture(0)], "n": [1]}, store_schema=False)
    # The column n goes from optional to repeated, which its row group contradicts.
    write(file, file.read_bytes().replace(b"\x25\x02\x18\x01n", b"\x25\x04\x18\x01n"))
    with pytest.raises(PylatentError, match=r"a\.parquet: is damaged"):
        run(file, tmp_path / "out")


@pytest.mark.parametrize("room", [1, 1 << 30])
@pytest.mark.parametrize("kind", ["none", "snappy", "arrow", "feather"])
def test_rows_are_read_in_any_order(tmp_path, monkeypatch, kind, room):
    monkeypatch.setattr(files, "_BATCH_ROWS", 4)
    monkeypatch.setattr(cache, "CACHE_BYTES", room)
    jpegs = [encoded(random_images(8, 8, 3, seed=n % 17), "JPEG") for n in range(25)]
    table = pa.table({"jpg": jpegs, "label": range(25)})
    if kind == "arrow":
        file = write(tmp_path / "a.arrow", as_stream(datasets.Dataset(table), 4)[0])
    elif kind == "feather":
        pyarrow.feather.write_feather(table, file := tmp_path / "a.feather", chunksize=4)
    else:
        file = write_table(tmp_path / "a.parquet", table, compression=kind, row_group_size=20)
    data, expected = open_dataset(file), np.stack(list(map(decoded, jpegs)))
    rows = [24, 3, 3, 19, 20, 0, 7]
    assert np.array_equal(data[rows], expected[rows])
    assert np.array_equal(pickle.loads(pickle.dumps(data))[rows], expected[rows])
    for rows, images in Loader(data, 6, train=True, in_memory=False).raw_batches(0):
        assert np.array_equal(images, expected[rows])
    assert list(run(data.subset([21, 2]), tmp_path / "out")["labels"]) == [2, 21]


def test_an_uncompressed_row_group_is_decoded_once_however_small_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 1)
    photos([0, 1, 0, 2]).to_parquet(tmp_path / "a.parquet")
    data = open_dataset(tmp_path)
    assert data[1].tolist() == pixels([1])[0]
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    assert data[[3, 2]].tolist() == pixels([2, 0])


def test_a_large_row_group_is_streamed(tmp_path):
    images = [encoded(random_images(128, 128, 3, seed=n), "BMP") for n in range(8)] * 160
    file = write_table(
        tmp_path / "a.parquet", {"image": images}, use_dictionary=False, write_batch_size=16
    )
    before, most, rows = pa.total_allocated_bytes(), 0, 0
    (source,) = open_dataset(file).inputs
    with source.open() as read:
        for chunk in read(np.arange(0, source.rows, 20), True):
            most, rows = max(most, pa.total_allocated_bytes() - before), rows + len(chunk.rows)
    assert (rows, most < sum(map(len, images)) * 0.6) == (64, True)


def test_remote_tables_are_downloaded_only_to_be_encoded(tmp_path, bucket, monkeypatch):
    (tmp_path / "set").mkdir()
    for part in range(4):
        filler = [np.random.default_rng(part).bytes(200_000).hex()]
        photos([part], filler=filler).to_parquet(tmp_path / f"set/{part}.parquet")
    url, traffic = upload(tmp_path / "set", f"{bucket}/set"), Traffic(monkeypatch)
    assert len(open_dataset(url)) == 4
    assert max(traffic.sent.values()) < 150_000
    assert images_of(run(url, tmp_path / "out")) == pixels(range(4))
    assert frames_encoded(run(url, tmp_path / "out")) == 0
    verify(tmp_path / "out", model=pixel_model())


def test_remote_arrow_and_paths_read_as_local_ones(tmp_path, bucket):
    photos(range(3)).save_to_disk(tmp_path / "saved")
    store = run(upload(tmp_path / "saved", f"{bucket}/saved"), tmp_path / "a")
    assert (images_of(store), store["caption"][2]) == (pixels(range(3)), "n° 2")
    write_files(tmp_path / "set", {f"{n}.png": picture(n) for n in range(2)})
    write_paths(tmp_path / "set/a.parquet", ["1.png", "0.png"])
    store = run(upload(tmp_path / "set", f"{bucket}/set"), tmp_path / "b")
    assert images_of(store) == pixels([1, 0])
