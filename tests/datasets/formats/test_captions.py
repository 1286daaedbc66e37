"""Sidecars and metadata tables, as a source's columns."""

import gc
import json
import pickle
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sources import picture, tar, write_files, zipped

from pylatent import Loader, PylatentError, open_dataset
from pylatent.datasets.columns import stored_names
from pylatent.datasets.formats.images import archive_metadata

IMAGES = {"a.png": picture(0), "b.png": picture(1)}
PACKERS = {
    "folder": lambda files: files,
    "zip": lambda files: {"x.zip": zipped(files)},
    "tar": lambda files: {"x.tar": tar(files)},
    "tar.gz": lambda files: {"x.tar.gz": tar(files)},
}


def opened(folder, files, **options):
    write_files(folder, {k: v.encode() if isinstance(v, str) else v for k, v in files.items()})
    return open_dataset(folder, size=4, **options)


def columns(folder, files, **options):
    return {name: x.tolist() for name, x in opened(folder, files, **options).columns.items()}


def test_stored_names_are_distinct_and_avoid_the_stores_own():
    names = ["Text", "caption", "mu", "source_mu", "a/b", "a_b", "label", "labels", ""]
    assert list(stored_names(names, "label").values()) == [
        *("Text", "caption", "source_source_mu", "source_mu", "source_a_b", "a_b"),
        *("labels", "source_labels", "source_"),
    ]
    assert stored_names(["txt", "TEXT"]) == {"txt": "txt", "TEXT": "caption"}


@pytest.mark.parametrize("pack", PACKERS)
def test_sidecars_read_alike_wherever_they_are(tmp_path, pack):
    files = {f"{name}.png": picture(0) for name in "abcde"} | {
        "e.png.txt": b"007",
        "a.TXT": b"one\r\n\r\ntwo \r\n",
        "b.caption": b"a sentence",
        "b.txt": b"some, tags",
        "b.json": b'{"caption": "some other", "id": "1e5", "tags": ["\\ud83d", 1], "no": null}',
        "d.txt": b"0 0.5 0.5 0.25 0.1\n1 0.1 0.1 0.1 0.1\n",
        "README.txt": b"not a caption",
    }
    data = opened(tmp_path, PACKERS[pack](dict(sorted(files.items()))))
    assert {name: x.tolist() for name, x in data.columns.items()} == {
        "caption": ["one\n\ntwo", "a sentence", "", "", "007"],
        "caption_from_txt": ["", "some, tags", "", "", ""],
        "caption_from_json": ["", "some other", "", "", ""],
        "source_id": ["", "1e5", "", "", ""],
        "tags": ["", '["\\ud83d", 1]', "", "", ""],
        "yolo": ["", "", "", "0 0.5 0.5 0.25 0.1\n1 0.1 0.1 0.1 0.1", ""],
    }
    counts = {reason: entry["count"] for reason, entry in data.all_unread().items()}
    assert counts == {"used as metadata": 6, "not an image": 1}


def test_a_repeated_key_in_a_tar_has_its_own_caption(tmp_path):
    members = [("a.png", picture(0)), ("a.txt", b"1"), ("b.png", picture(0))]
    members += [("a.png", picture(1)), ("a.txt", b"2")]
    joined = b"".join(tar(dict([x]))[: 512 + -(-len(x[1]) // 512) * 512] for x in members)
    assert columns(tmp_path, {"0.tar": joined + bytes(1024)}) == {"caption": ["1", "", "2"]}


def test_a_caption_that_only_a_middle_shard_has_is_a_column(tmp_path):
    files = {f"{n}.tar": tar({"a.png": picture(n)}) for n in range(3)}
    files["1.tar"] = tar({"a.png": picture(1), "a.txt": b"middle"})
    assert columns(tmp_path, files) == {"caption": ["", "middle", ""]}


def test_a_compressed_tar_is_inflated_once_for_all_its_captions(tmp_path, monkeypatch):
    files = {f"{n}.png": picture(0) for n in range(6)}
    files |= {f"{n}.txt": b"c%d" % n for n in (5, 3, 1, 0, 4)}
    (source,) = opened(tmp_path, PACKERS["tar.gz"](files)).inputs
    opens, real = [], archive_metadata.open_decompressed
    monkeypatch.setattr(archive_metadata, "open_decompressed", lambda x: opens.append(x) or real(x))
    found = [source.columns(np.arange(n, n + 2))["caption"].tolist() for n in (0, 2, 4)]
    assert (found, len(opens)) == ([["c0", "c1"], ["", "c3"], ["c4", "c5"]], 1)


CSV = 'file_name,text,score\nsub/é.png,"Café, “crème”\nbrûlée",1.5\nb.png,NA,2\n'


@pytest.mark.parametrize(
    "table",
    [
        CSV.encode(),
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace("\n", "\r").encode("cp1252"),
        CSV.replace(",", "\t").replace("\t ", ", ").encode("utf-16"),
        ("sep=;\n" + CSV.replace(",", ";").replace("; ", ", ").replace("1.5", "1,5")).encode(),
        ("My photos,,\n\n" + CSV.replace("score", "score,,") + ",,\n").encode(),
        CSV.replace("sub/é", unicodedata.normalize("NFD", ".\\SUB\\é")).encode(),
    ],
)
def test_a_table_reads_the_same_however_it_is_saved(tmp_path, table):
    files = {"b.png": picture(0), "sub/é.png": picture(1), "metadata.csv": table}
    assert columns(tmp_path, files, folders="none") == {
        "caption": ["NA", "Café, “crème”\nbrûlée"],
        "score": [2, 1.5],
    }


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["7", "-3"], [7, -3]),
        (["5.20", "1.25"], [5.2, 1.25]),
        (["1e-05", "3"], [1e-5, 3.0]),
        (["TRUE", "false"], [True, False]),
        (["NaN", "-inf"], [np.nan, -np.inf]),
        (["1.200", "7"], ["1.200", "7"]),
        *((pair, pair) for pair in (["007", "7"], ["NA", "1"], ["1e5", "2"], ["=1+1", ""])),
        *((pair, pair) for pair in (["1.10", "1.9"], [str(2**60 + 1), ""], [str(10**30), "1"])),
    ],
)
def test_a_csv_column_holds_numbers_only_if_nothing_is_lost(tmp_path, cells, expected):
    table = "file_name,x,text\na.png,{},1\nb.png,{},2\n".format(*cells)
    found = columns(tmp_path, IMAGES | {"metadata.csv": table})
    assert repr(found) == repr({"x": expected, "caption": ["1", "2"]})


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # its open files
def test_tables_of_each_kind_agree_with_imagefolder(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # or it reports each load
    rows = [
        {"file_name": "dog/b.png", "text": "a dog", "n": 2},
        {"file_name": "cat/a.png", "text": "a cat", "n": 1},
    ]
    for kind in "csv", "jsonl", "parquet":
        folder = tmp_path / kind
        write_files(folder, {f"train/{row['file_name']}": picture(row["n"]) for row in rows})
        table, file = datasets.Dataset.from_list(rows), folder / f"train/metadata.{kind}"
        getattr(table, f"to_{kind.removesuffix('l')}")(file)
        theirs = datasets.load_dataset(
            "imagefolder", data_dir=str(folder), cache_dir=str(tmp_path / "cache"), split="train"
        )
        ours = open_dataset(folder, split="train")
        found = zip(ours.columns["n"], ours.columns["caption"], ours[:].tolist(), strict=True)
        expected = ((x["n"], x["text"], np.asarray(x["image"]).tolist()) for x in theirs)
        assert list(found) == sorted(expected)
        assert (ours.classes, ours.labels.tolist()) == (["cat", "dog"], [0, 1])
    gc.collect()  # or a file that `datasets` left open would fail a later test


@pytest.mark.parametrize("pack", ["zip", "tar.gz"])
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_table_names_the_members_of_an_archive(tmp_path, pack, is_inside):
    table = {"metadata.csv": b"file_name,text\nb.png,bee\n"}
    files = PACKERS[pack](IMAGES | table) if is_inside else PACKERS[pack](IMAGES) | table
    data = opened(tmp_path, files)
    assert (data.columns["caption"].tolist(), data.ignored) == (["", "bee"], {})


def test_each_split_has_its_own_table_and_all_have_the_same_columns(tmp_path):
    files = {f"{split}/a.png": picture(0) for split in ("train", "test")}
    write_files(tmp_path, files | {"test/metadata.jsonl": b'{"file_name": "a.png", "n": 3}\n'})
    table = pa.table({"file_name": ["a.png"], "caption": [["one", "two"]]})
    pq.write_table(table, tmp_path / "train/metadata.parquet")
    assert columns(tmp_path, {}, split="test") == {"n": [3], "caption": [""]}
    assert repr(columns(tmp_path, {}, split="train")) == "{'n': [nan], 'caption': ['one\\ntwo']}"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (b"a.png,x\nb.png,y\na.png,z", "line 4 names a.png, to which an earlier row gives another"),
        (b"a.png,x, y", "line 2 has more cells"),
        (b'a.png,"x\nb.png,y', "line 2 is not valid CSV"),
        (b"a.png,x\n,y", "line 3 has no file_name"),
        (b"../a.png,x", "line 2 names ../a.png, which is outside"),
        (b"C:\\data\\a.png,x", "outside the source"),
        (b"a,x", "names no image that is there"),
        ("a.png,кошка".encode("cp1251"), "Save it as UTF-8"),
        (b"a.png," + b"x" * (16 << 20), "line 2 is over the limit"),
    ],
    ids=range(9),
)
def test_a_bad_table_is_named_with_its_line(tmp_path, rows, message):
    with pytest.raises(PylatentError, match=f"metadata.csv: .*{message}"):
        opened(tmp_path, IMAGES | {"metadata.csv": b"file_name,text\n" + rows})


def test_a_table_without_file_names_is_ignored_with_a_note(tmp_path):
    data = opened(tmp_path, IMAGES | {"metadata.csv": "image,text\na.png,x\n"})
    assert (data.columns, list(data.ignored)) == ({}, ["not an image"])
    assert "no file_name column" in data.notes[0]


def test_an_input_is_pickled_with_only_its_own_rows_of_a_table(tmp_path):
    rows = [{"file_name": f"{n}.png", "text": f"{n:-<1000}"} for n in range(300)]
    files = {row["file_name"]: IMAGES["a.png"] for row in rows}
    data = opened(tmp_path, files | {"metadata.jsonl": "\n".join(map(json.dumps, rows))})
    sent = pickle.dumps(data.inputs[1])
    captions = pickle.loads(sent).columns(np.arange(44))["caption"].tolist()
    assert captions == [row["text"] for row in rows[256:]]
    assert len(sent) < 50_000


@pytest.mark.parametrize("pack", ["folder", "zip"])
def test_classes_are_read_without_the_sidecars(tmp_path, pack):
    files = {"cat/a.png": picture(0), "dog/a.png": picture(1), "dog/a.json": b"{"}
    data = opened(tmp_path, PACKERS[pack](files))
    ((_, labels),) = Loader(data, 2, in_memory=False)
    assert labels.tolist() == [0, 1]
    with pytest.raises(PylatentError, match=r"dog/a.*json: is not valid JSON"):
        _ = data.columns


def test_a_pattern_of_images_keeps_their_captions(tmp_path):
    files = {f"x/{name}": picture(0) for name in ("a.png", "b.png", "c.jpg")}
    files |= {"x/a.txt": b"one", "x/a.json": b'{"n": 1}', "x/c.txt": b"other", "x/notes.txt": b""}
    write_files(tmp_path, files | {"metadata.csv": b"file_name,text\nx/b.png,two\nx/c.jpg,3"})
    data = open_dataset(tmp_path / "*/*.png", exclude="*.json", folders="none")
    assert {name: x.tolist() for name, x in data.columns.items()} == {"caption": ["one", "two"]}
    assert ({x: y["count"] for x, y in data.unread.items()}, data.notes) == (
        {"used as metadata": 2},
        [],
    )


@pytest.mark.parametrize("pack", ["folder", "tar"])
@pytest.mark.parametrize(
    ("cells", "labels", "classes"),
    [
        (("dog", "emu", "", "cat"), [1, 2, -1, 0], ["cat", "dog", "emu"]),
        (("2.0", "0.0", "", "1.0"), [2, 0, -1, 1], []),
        (("0.5", "1", "", "1"), None, []),
    ],
)
def test_a_tables_label_column_is_the_class(tmp_path, pack, cells, labels, classes):
    table = "file_name,label\n" + "".join(f"{n}.png,{x}\n" for n, x in enumerate(cells))
    files = PACKERS[pack]({f"{n}.png": picture(n) for n in range(4)})
    data = opened(tmp_path, files | {"metadata.csv": table})
    assert (data.labels if labels is None else data.labels.tolist()) == labels
    assert (list(data.classes), "label" in data.columns) == (classes, True)


def test_class_folders_come_before_a_table_unless_label_key_is_given(tmp_path):
    table = "file_name,label\nx/a.png,dog\ny/a.png,cat\n"
    data = opened(tmp_path, {"x/a.png": picture(0), "y/a.png": picture(1), "metadata.csv": table})
    assert (data.labels.tolist(), "label_key" in data.notes[0]) == ([0, 1], True)
    data = open_dataset(tmp_path, label_key="label")
    assert (data.labels.tolist(), data.classes) == ([1, 0], ["cat", "dog"])
    with pytest.raises(PylatentError, match="has no kind"):
        open_dataset(tmp_path, label_key="kind")


@pytest.mark.parametrize(
    ("captions", "expected"), [([["a", "b"], None], ["a\nb", ""]), ([7, 8], ["7", "8"])]
)
def test_every_kind_of_source_gives_the_same_captions_and_names(tmp_path, captions, expected):
    rows = [{"text": caption, "attributes": "x"} for caption in captions]
    items = [row | {"image": picture(0)} for row in rows]
    pq.write_table(pa.Table.from_pylist(items), tmp_path / "x.parquet")
    files = IMAGES | {f"{x}.json": json.dumps(row) for x, row in zip("ab", rows, strict=True)}
    folder = opened(tmp_path / "folder", files)
    for data in folder, open_dataset(tmp_path / "x.parquet"), open_dataset(items):
        found = {name: x.tolist() for name, x in data.columns.items()}
        assert found == {"caption": expected, "source_attributes": ["x", "x"]}


def test_kohyas_caches_are_ignored_but_other_arrays_are_not(tmp_path):
    write_files(tmp_path, IMAGES)
    np.savez(tmp_path / "a.npz", latents=np.zeros((4, 8, 8)), crop_ltrb=np.zeros(4))
    for name in "b_0512x0512_sdxl", "b_te_outputs", "a_flux_te":
        np.savez(tmp_path / name, values=np.zeros(3))
    assert [x["count"] for x in open_dataset(tmp_path).ignored.values()] == [4]
    np.savez(tmp_path / "a.npz", frames=np.zeros((2, 8, 8, 3), np.uint8))
    with pytest.raises(PylatentError, match=r"several formats.*npz \(1, such as a\.npz"):
        open_dataset(tmp_path)
