"""Reading and exporting stores on an S3 server, whose traffic is counted."""

import errno
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet
import pytest
from helpers import flip_byte
from made_stores import assert_reads, make_store, shard_sizes
from remote_sources import Traffic, upload
from torch.utils.data import DataLoader

from pylatent import PylatentError, export, open_store, verify
from pylatent.cli.export import export as export_command
from pylatent.common.rows import Kind
from pylatent.io import urls
from pylatent.io.locations import delete_file, list_files, locate, move_file
from pylatent.store.files import list_shards, shard_file
from pylatent.store.remote import cache, descriptions, ranges
from pylatent.store.shard import Shard

REMOVED = r"has changed since it was opened.*Open it again"
INDEX = "index.safetensors"


@pytest.fixture
def url(bucket):
    return locate(bucket) / "store"


@pytest.fixture
def traffic(monkeypatch):
    monkeypatch.setattr(urls, "RETRY_SECONDS", 0)
    monkeypatch.setattr(cache, "RESERVED_BYTES", 0)
    return Traffic(monkeypatch)


@pytest.fixture
def put(tmp_path, url, traffic):
    """Write a store as another machine would, so that this process remembers nothing of it."""

    def put(lengths=(100,) * 4, shard_of=lambda n: n % 2, width=512, seed=0, **options):
        made = make_store(tmp_path / f"local{seed}", lengths, shard_of, width, seed, **options)
        upload(tmp_path / f"local{seed}", str(url))
        traffic.clear()
        return made

    return put


def delete_store(url):
    for name in list_files(url):
        delete_file(url / name)


def test_only_the_rows_asked_for_are_downloaded_and_near_ones_together(url, put, traffic):
    expected, ids = put(kind=Kind.NAMED)
    store, sizes = open_store(url), shard_sizes(url)
    assert_reads(store, {"mu": expected["mu"]}, [299, 2, 0, 2, 298])
    assert sorted(traffic.requests[name] for name in sizes) == [0, 3]
    assert sum(traffic.sent[name] for name in sizes) == 4096 + 5 * 2048
    for rows in -1, [], np.s_[::-1], np.array([[1, 150], [399, 1]]):
        assert_reads(store, expected, rows)
    assert list(store.ids) == ids


def test_a_batchs_requests_are_in_flight_together(url, put, traffic):
    expected, _ = put()
    store, together = open_store(url), threading.Barrier(4, timeout=30)
    store["mu"][[0, 100]]
    traffic.fails = lambda *_: together.wait() < 0
    assert_reads(store, {"mu": expected["mu"]}, [10, 110, 290, 390])


def test_a_large_index_is_read_in_parts(url, put, traffic, monkeypatch):
    lengths = [1] * 9000 + [0] * 9000 + [9000, 1, 0, 7] * 3  # which interpolation guesses badly
    monkeypatch.setattr(ranges, "_PAGE_BYTES", 2048)
    expected, ids = put(lengths, lambda n: n % 2, width=1)
    store = open_store(url)
    assert traffic.sent[INDEX] < 10_000
    assert_reads(store, expected, rows := [5, 8999, 9000, 18_000, len(ids) - 1])
    assert store.ids[rows] == [ids[row] for row in rows]
    assert traffic.sent[INDEX] < list_files(url)[INDEX].stamp.size / 10
    monkeypatch.setattr(ranges, "_KEPT_PAGES", 8)
    traffic.clear()
    assert store.ids[::3] == ids[::3]
    assert traffic.requests[INDEX] < 200


def test_an_index_that_is_replaced_at_its_url_gives_no_wrong_rows(tmp_path, url, put, monkeypatch):
    monkeypatch.setattr(ranges, "_SMALL_BYTES", 0)
    monkeypatch.setattr(ranges, "_PAGE_BYTES", 512)
    expected, ids = put([1] * 200, width=1)
    store, unused = open_store(url), open_store(url)
    pickled = pickle.dumps(store)
    delete_store(url)
    with pytest.raises(PylatentError, match=REMOVED):
        store["mu"][100]
    put([1] * 200, width=1, seed=1)  # whose index has the same size and layout
    for read in lambda: store["mu"][100], lambda: store.ids[100], lambda: pickle.loads(pickled):
        with pytest.raises(PylatentError, match=REMOVED):
            read()
    make_store(tmp_path / "same rows", [1] * 200, lambda n: n % 2, 1, source="/elsewhere")
    upload(tmp_path / "same rows", str(url))
    assert_reads(unused, {"mu": expected["mu"]}, 100)
    assert unused.ids[100] == ids[100]


def test_a_reader_follows_an_open_shard_until_it_is_deleted(url, put):
    expected, _ = put(shard_of=lambda n: 0)
    store, (name,) = open_store(url), list_shards(url)
    store["mu"][0]
    move_file(shard_file(url, name), shard_file(url, name, "retired"))
    assert_reads(store, expected, [50, 350])
    delete_file(shard_file(url, name, "retired"))
    with pytest.raises(PylatentError, match=f"shards/{name}.safetensors: is missing or damaged"):
        store["mu"][60]
    delete_store(url)
    with pytest.raises(PylatentError, match=REMOVED):
        store["mu"][60]


def test_a_shard_that_is_cut_short_is_damage_and_no_outage(url, put):
    put(shard_of=lambda n: 0)
    store, (name,) = open_store(url), list_shards(url)
    whole = shard_file(url, name).read()
    for size in 0, 5000, 300_000:
        shard_file(url, name).write(whole[:size])
        with pytest.raises(PylatentError, match=f"{name}.safetensors: is missing or damaged"):
            store["mu"][140:]


def test_an_outage_is_neither_damage_nor_removal(tmp_path, url, put, traffic):
    expected, _ = put(kind=Kind.EPISODE)
    store, cached = open_store(url), open_store(url, cache=tmp_path / "cache")
    pickled = pickle.dumps(store)
    traffic.fails = lambda method, name, query: name.endswith(".safetensors")
    for read in (
        lambda: cached[0],
        *(lambda: store[0], lambda: store.episode(1), store.check, lambda: open_store(url)),
        *(lambda: pickle.loads(pickled), lambda: export(store, "npy", tmp_path / "npy")),
    ):
        with pytest.raises(PylatentError, match=r"safetensors: storage could not be reached"):
            read()
    traffic.fails = lambda *_: False
    for each in store, cached:
        assert_reads(each, expected, 0)
    assert len(list_files(url / "checks")) == 1  # which the writer left, so no damage was reported


@pytest.mark.parametrize("kind", [Kind.NAMED, Kind.EPISODE])
def test_a_shards_pieces_take_three_requests_once_and_no_latents(url, put, traffic, kind):
    _, ids = put([2] * 200, lambda n: 0, kind=kind)
    ((file, size),) = shard_sizes(url).items()
    for _ in range(3):
        shard = Shard(url, file.partition(".")[0])
        paths = [x.partition(":")[0] for x in ids[::2]]
        assert shard.pieces()["path"].tolist() == list(shard.texts("pieces/path")) == paths
        assert (shard.size, "recipe" in shard.metadata) == (size, True)
        assert kind != Kind.NAMED or shard.row_names(7) == ["é0", "é1"]
    assert traffic.requests[file] <= 3 + (kind == Kind.EPISODE)
    assert traffic.sent[file] < size - 400 * 2048 + 2 * 4096


def test_a_shard_that_this_process_wrote_is_described_with_no_download(url, traffic):
    make_store(url, [5, 6], lambda n: n)
    assert sorted(Shard(url, name).piece_starts[-1] for name in list_shards(url)) == [5, 6]
    assert [traffic.sent[name] for name in shard_sizes(url)] == [0, 0]


def test_a_damaged_description_is_not_remembered_once_the_shard_is_repaired(url, put):
    put(shard_of=lambda n: 0)
    (name,) = list_shards(url)
    valid = (file := shard_file(url, name)).read()

    def is_as_written():
        shard = Shard(url, name)
        return shard.pieces()["path"][1] == "0/1.bin" and "recipe" in shard.metadata

    for right, wrong in (b"0/1.bin", b"0/7.bin"), (b'"recipe"', b'"recipy"'):
        file.write(valid.replace(right, wrong))
        assert not is_as_written()
    file.write(valid)
    assert is_as_written()
    file.write(valid[:-1] + b"?")
    with pytest.raises(PylatentError, match="fails its checksum"):
        Shard(url, name).check()


def test_descriptions_are_downloaded_again_where_they_cannot_be_kept(url, put, monkeypatch):
    put(shard_of=lambda n: 0)
    monkeypatch.setattr(descriptions.os, "pwrite", no_space)
    for name in [*list_shards(url)] * 2:
        assert Shard(url, name).piece_starts.tolist() == [0, 100, 200, 300, 400]


def no_space(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_windows_read_a_shards_side_arrays_together(url, put, traffic):
    expected, _ = put([4] * 50, kind=Kind.EPISODE)
    windows = open_store(url).windows(4)
    assert max(traffic.requests[name] for name in shard_sizes(url)) <= 2
    assert windows[7]["actions"].tolist() == [28, 29, 30, 31]
    np.testing.assert_array_equal(windows[7]["mu"], expected["mu"][28:32])


def test_readers_that_share_a_cache_download_each_shard_once(tmp_path, url, put, traffic):
    expected, ids = put()
    pickled = pickle.dumps(open_store(url, cache=tmp_path / "cache"))
    stores = [pickle.loads(pickled) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda store: assert_reads(store, expected, [0, 399]), stores))
    sizes = shard_sizes(url)
    assert {name: traffic.sent[name] for name in sizes} == sizes
    assert len(list((tmp_path / "cache").iterdir())) == 3
    traffic.fails = lambda *_: True
    assert_reads(stores[0], expected, np.s_[:])
    assert list(stores[0].ids) == ids


def test_a_cache_replaces_its_damaged_files_and_takes_in_none(tmp_path, url, put):
    expected, _ = put(shard_of=lambda n: 0)
    (name,), folder = list_shards(url), tmp_path / "cache"
    open_store(url, cache=folder)["mu"][0]
    for file in folder.iterdir():
        os.truncate(file, 500)
    assert_reads(open_store(url, cache=folder), expected, np.s_[:])
    flip_byte(copy := folder / f"{name}.safetensors", 100_000)
    open_store(url, cache=folder).check()
    valid = shard_file(url, name).read()
    assert copy.read_bytes() == valid
    copy.unlink()
    shard_file(url, name).write(valid[:-1] + b"?")
    with pytest.raises(PylatentError, match=rf"^s3://.*{name}.*fails its checksum"):
        open_store(url, cache=folder)["mu"][0]
    assert not copy.exists()


@pytest.mark.parametrize("is_foreseen", [False, True])
def test_a_full_cache_warns_once_and_reads_ranges(
    tmp_path, url, put, traffic, monkeypatch, caplog, is_foreseen
):
    expected, _ = put()
    store = open_store(url, cache=tmp_path / "cache")
    store["mu"][0]
    if is_foreseen:
        monkeypatch.setattr(cache, "RESERVED_BYTES", 2**62)
    else:
        monkeypatch.setattr(os, "fsync", no_space)
    assert_reads(store, expected, [0, 150])
    traffic.clear()
    assert_reads(store, {"mu": expected["mu"]}, [1, 151])
    assert (traffic.sent.total(), caplog.text.count("can cache no more")) == (2048, 1)
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_a_cache_is_a_local_folder(url):
    for wrong in url, __file__:
        with pytest.raises(PylatentError, match="is not a local folder"):
            open_store(url, cache=wrong)


@pytest.mark.parametrize(("start", "is_cached"), [("fork", False), ("spawn", True)])
def test_dataloader_workers_read_the_rows(tmp_path, url, put, start, is_cached):
    expected, _ = put(width=8)
    store = open_store(url, cache=tmp_path / "cache" if is_cached else None)
    store[0]  # so that a fork inherits a client
    loader = DataLoader(store, 200, num_workers=1, multiprocessing_context=start, timeout=120)
    batches = list(loader)
    for name, values in expected.items():
        assert np.concatenate([batch[name] for batch in batches]).tolist() == values.tolist()


def test_verify_and_export_download_each_shard_once(tmp_path, url, put, traffic):
    expected, ids = put(kind=Kind.NAMED)
    sizes = shard_sizes(url)
    for job in lambda: export(url, "npy", tmp_path / "npy"), lambda: verify(url):
        traffic.clear()
        job()
        assert all(size <= traffic.sent[name] <= size + 4096 for name, size in sizes.items())
    np.testing.assert_array_equal(np.load(tmp_path / "npy/mu.npy"), expected["mu"])
    assert np.load(tmp_path / "npy/ids.npy").tolist() == ids


def test_an_export_to_a_url_says_that_it_is_unfinished_until_it_is_whole(
    tmp_path, bucket, traffic, capsys
):
    make_store(store := tmp_path / "store", [2, 3], lambda n: n, kind=Kind.EPISODE)
    out = locate(bucket) / "out"
    traffic.fails = lambda method, name, query: name == "1.bin.npz"
    with pytest.raises(PylatentError, match="storage could not be reached"):
        export(store, "npz", out)
    names = set(list_files(out))
    assert names == {"episodes/0/0.bin.npz", "pylatent-unfinished-export"}
    traffic.fails = lambda *_: False
    export_command(str(store), "npy", str(out))
    assert f"to {bucket}/out" in capsys.readouterr().out
    export(store, "npy", local := tmp_path / "local")
    uploaded = {name: (out / name).read() for name in list_files(out)}
    assert uploaded == {x.relative_to(local).as_posix(): x.read_bytes() for x in local.rglob("*.*")}
    with pytest.raises(PylatentError, match=f"{bucket}/out: holds"):
        export(store, "npy", out)


def test_parquet_goes_to_a_new_object_and_other_exports_stay_out_of_the_source(tmp_path, bucket):
    store, root = tmp_path / "store", locate(bucket)
    expected, ids = make_store(store, [2, 3], lambda n: n, source=f"{bucket}/in")
    for out, file in ("a/b.parquet",) * 2, ("a", "a/latents.parquet"), ("", "latents.parquet"):
        export(store, "parquet", root / out)
        table = pyarrow.parquet.read_table(pyarrow.BufferReader((root / file).read())).to_pydict()
        assert (table["id"], table["mu"]) == (ids, expected["mu"].tolist())
    for to, out, problem in (
        ("parquet", "a/b.parquet", "exists"),
        ("npy", "a/b.parquet", "is a file"),
        ("npy", "in/npy", "is inside the store's source"),
    ):
        with pytest.raises(PylatentError, match=f"{bucket}/{out}: {problem}"):
            export(store, to, root / out)
    export(store, "npz", root / "inner")
    assert list(list_files(root / "inner")) == ["latents.npz"]
