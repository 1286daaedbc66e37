"""Sources in object storage, compared with the same tree on disk."""

import pickle
import shutil
import tempfile
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import s3fs
import scipy.io
import torch
from helpers import (
    ROOT,
    assert_same_array,
    frames_encoded,
    pixel_model,
    random_images,
    stored_images,
    write_episode,
)
from remote_sources import Traffic, mock_hub, upload
from sources import cifar_files, encoded, picture, tar, tfrecord, write_files, write_mnist, zipped
from typer.testing import CliRunner

from pylatent import PylatentError, extract, open_dataset, show, train, verify
from pylatent.cli.commands import app
from pylatent.errors import is_from_system
from pylatent.io import remote, spool, urls


@pytest.fixture
def traffic(bucket, monkeypatch):
    monkeypatch.setattr(urls, "RETRY_SECONDS", 0)
    return Traffic(monkeypatch)


def forget_downloads(monkeypatch, folder):
    """Start as a new process on another machine would."""
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(remote, "SPOOL", spool.Spool())


def contents(source, **options):
    data = open_dataset(source, size=4, **options)
    columns = {name: values.tolist() for name, values in data.columns.items()}
    described = data.format, list(data.classes), list(data.splits), list(data.notes)
    return list(data.ids), data[:].tolist(), columns, data.all_unread(), described


def shard(number, rows=3):
    members = {}
    for seed in range(rows * number, rows * number + rows):
        members |= {f"{seed}.png": picture(seed), f"{seed}.cls": b"%d" % (seed % 3)}
    return tar(members)


def write_shards(folder, count):
    write_files(folder, {f"shard-{n:03}.tar": shard(n) for n in range(count)})
    return folder


def write_loose(folder):
    files = {f"{pet}/{n}.png": picture(n + len(pet)) for pet in ("cat", "zebra") for n in (2, 10)}
    files |= {"cat/no suffix?": picture(0), "cat/é#1.png": picture(1), "notes.bin": b"text"}
    write_files(folder, files | {".cache/a/b.png": picture(2), "README.md": b""})
    (folder / "dog").mkdir()
    return folder


def write_celeba(folder):
    lists = {"identity_CelebA.txt": b"1.jpg 5\n2.jpg 7\n"}
    write_files(folder, lists | {f"img_align/{n}.jpg": picture(n, "JPEG") for n in (1, 2)})


def write_npy(folder):
    np.save(folder / "x_train.npy", random_images(5, 8, 8, 3))
    np.save(folder / "y_train.npy", list("abcab"))


def write_hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file["images"], file["labels"] = random_images(5, 8, 8, 3), np.arange(5)


def write_tfrecords(folder):
    records = (tfrecord({"image/encoded": picture(n), "image/class/label": n}) for n in (1, 2))
    index = b'{"record_counts": {"a.tfrecord": 2}}'
    write_files(folder, {"a.tfrecord": b"".join(records), "index.json": index})


# What writes each source, and the part of it that is named.
SOURCES = {
    "images": (write_loose, ""),
    "one image": (write_loose, "/cat/2.png"),
    "celeba": (write_celeba, "/img_align"),
    "tars": (lambda x: write_shards(x, 3), ""),
    "one tar": (lambda x: write_shards(x, 2), "/shard-001.tar"),
    "braces": (lambda x: write_shards(x, 3), "/shard-{000,002}.tar"),
    "glob": (write_loose, "/*/1*.png"),
    "unpacked zip": (
        lambda x: write_files(x, {"0.zip": zipped({"a.png": picture(0)}), "a.png": picture(0)}),
        "",
    ),
    "idx": (lambda x: write_mnist(x, ".gz"), ""),
    "one idx": (write_mnist, "/t10k-images-idx3-ubyte"),
    "cifar10": (lambda x: write_files(x, {"cifar-10-python.tar.gz": tar(cifar_files())}), ""),
    "cifar100": (lambda x: write_files(x, cifar_files(100)), ""),
    "svhn": (
        lambda x: scipy.io.savemat(
            x / "test_32x32.mat", {"X": random_images(32, 32, 3, 2), "y": [[10], [3]]}
        ),
        "",
    ),
    "rollouts": (lambda x: [write_episode(x / f"{n}.npz", 3, n, size=8) for n in (0, 1)], ""),
    "one npy": (write_npy, "/x_train.npy"),
    "npz": (lambda x: np.savez(x / "a.npz", x=random_images(5, 8, 8, 3), y=np.arange(5), z=1), ""),
    "hdf5": (write_hdf5, ""),
    "pt": (lambda x: torch.save(torch.tensor(random_images(5, 8, 8, 3)), x / "a.pt"), ""),
    "tfrecords": (write_tfrecords, ""),
    **{
        name: (lambda x, n=name: shutil.copytree(ROOT / "tests/hard" / n, x / "in"), "/in")
        for name in ("zip-beside-folder", "tar-of-tars")
    },
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_url_reads_as_the_same_tree_on_disk(tmp_path, bucket, name):
    write, part = SOURCES[name]
    write(tmp_path)
    assert contents(upload(tmp_path, f"{bucket}/a") + part) == contents(f"{tmp_path}{part}")


def test_each_shard_is_downloaded_once_and_a_rerun_asks_for_few(
    tmp_path, bucket, traffic, monkeypatch
):
    forget_downloads(monkeypatch, tmp_path / "spool")
    folder, model = write_shards(tmp_path / "in", 8), pixel_model()
    url = upload(folder, f"{bucket}/in")
    store = extract(url, model, tmp_path / "out")
    assert traffic.sent == {file.name: file.stat().st_size for file in folder.iterdir()}
    assert list(tmp_path.glob("spool/pylatent-spool-*/*")) == []
    expected = extract(folder, model, tmp_path / "expected")
    assert stored_images(store) == stored_images(expected)
    assert_same_array(store["labels"][:], expected["labels"][:])
    assert store.manifest["source"]["path"] == url
    traffic.clear()
    forget_downloads(monkeypatch, tmp_path / "other")
    assert frames_encoded(extract(url, model, tmp_path / "out")) == 0
    assert {x for x in traffic.requests if x.endswith(".tar")} == {"shard-000.tar", "shard-007.tar"}


def test_an_archive_of_several_inputs_outlasts_the_first(tmp_path, bucket, traffic, monkeypatch):
    write, part = SOURCES["cifar10"]
    write(folder := tmp_path / "in")
    url = upload(folder, f"{bucket}/in") + part
    forget_downloads(monkeypatch, tmp_path / "spool")
    extract(url, pixel_model(), tmp_path / "out")
    assert traffic.sent == {file.name: file.stat().st_size for file in folder.iterdir()}
    assert len(list(tmp_path.glob("spool/pylatent-spool-*/*"))) == 1


def test_opening_and_describing_shards_downloads_only_the_first_and_last(tmp_path, bucket, traffic):
    url = upload(write_shards(tmp_path, 5), f"{bucket}/in")
    inputs = pickle.loads(pickle.dumps(open_dataset(url).inputs))
    assert [source.is_slow_to_count for source in inputs] == [False, True, True, True, False]
    assert len({(x.stamp(), *x.listed_labels(), x.kind) for x in inputs if x.file.is_remote}) == 5
    assert set(traffic.sent) == {"shard-000.tar", "shard-004.tar"}
    assert (inputs[2].rows, inputs[2].is_slow_to_count) == (3, False)
    local = open_dataset(tmp_path).inputs
    assert [source.is_slow_to_count for source in local] == [False, True, True, True, False]
    assert inputs[1].content_hash() == local[1].content_hash()


def test_many_named_archives_are_not_downloaded_to_see_if_they_hold_images(
    tmp_path, bucket, traffic
):
    data = shard(0, 100)
    write_files(tmp_path, {f"{letter}.tar": data for letter in "abcdefghijklmnopq"})
    assert len(open_dataset(upload(tmp_path, f"{bucket}/in")).inputs) == 17
    assert sum(size > len(data) / 20 for size in traffic.sent.values()) == 2


def test_loose_images_are_updated_by_their_etags(tmp_path, bucket, traffic):
    folder, model, out = tmp_path / "in", pixel_model(), tmp_path / "out"
    write_files(folder, {f"{n}.bmp": picture(n, "BMP") for n in range(5)})
    extract(url := upload(folder, f"{bucket}/in"), model, out)
    write_files(folder, {"3.bmp": picture(9, "BMP")})
    store = extract(upload(folder, url), model, out)
    assert frames_encoded(store) == 1
    assert stored_images(store) == stored_images(extract(folder, model, tmp_path / "expected"))
    # The hashes are those of the files on disk, so the store can move between the two.
    assert "every input is accounted for" in "".join(verify(out, folder, model))
    assert "every input is accounted for" in "".join(verify(out, model=model))


@pytest.mark.parametrize("name", ["1.bmp", "shard-001.tar"])
def test_an_object_that_changes_after_the_listing_is_not_read(tmp_path, bucket, name):
    write_files(write_shards(tmp_path, 3), {f"{n}.bmp": picture(n, "BMP") for n in range(2)})
    data = open_dataset(url := upload(tmp_path, f"{bucket}/in"))
    write_files(tmp_path, {name: shard(7) if name.endswith(".tar") else picture(7, "BMP")})
    upload(tmp_path, url)
    with pytest.raises(PylatentError, match=f"{name}: changed since it was listed") as caught:
        data[:]
    assert is_from_system(caught.value.__cause__)


@pytest.mark.parametrize(
    ("source", "failing"),
    [
        ("images", "no suffix?"),  # or it would be no image
        ("tars", "shard-000.tar"),  # or the next would decide the labels
        ("npz", "a.npz"),  # or it would pass for a damaged rollout
        ("unpacked zip", "0.zip"),  # or its image would be read twice
        ("cifar100", "meta"),  # or the classes would have no names
        ("tars", "list-type"),
    ],
)
def test_an_outage_while_opening_is_an_error(tmp_path, bucket, traffic, source, failing):
    SOURCES[source][0](tmp_path)
    url = upload(tmp_path, f"{bucket}/in")
    traffic.fails = lambda method, name, query: name == failing or failing in query
    with pytest.raises(PylatentError, match="storage could not be reached") as caught:
        open_dataset(url)
    assert is_from_system(caught.value.__cause__)


def test_a_listing_has_all_its_pages_or_fails(tmp_path, bucket, traffic, monkeypatch):
    write_files(tmp_path, {f"{n}.png": picture(n) for n in range(5)})
    url = upload(tmp_path, f"{bucket}/in")
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    assert len(open_dataset(url)) == 5
    traffic.fails = lambda method, name, query: "continuation-token" in query
    with pytest.raises(PylatentError, match="storage could not be reached"):
        open_dataset(url)


def test_an_outage_costs_no_stored_row_even_if_skips_are_allowed(tmp_path, bucket, traffic):
    folder, model, out = write_shards(tmp_path / "in", 4), pixel_model(), tmp_path / "out"
    extract(url := upload(folder, f"{bucket}/in"), model, out)
    copy = upload(folder, f"{bucket}/copy")  # of which nothing is downloaded yet
    traffic.fails = lambda method, name, query: name == "shard-002.tar"
    with pytest.raises(PylatentError, match=r"shard-002\.tar: storage could not be reached"):
        extract(copy, model, tmp_path / "new", allow_skips=True)
    with pytest.raises(PylatentError, match=r"shard-002\.tar: storage could not be reached"):
        verify(out, copy)
    traffic.fails = lambda *_: False
    write_files(folder, {"shard-001.tar": shard(9)})
    upload(folder, url)
    traffic.fails = lambda method, name, query: name == "shard-001.tar"
    with pytest.raises(PylatentError, match=r"shard-001\.tar: storage could not be reached"):
        extract(url, model, out, allow_skips=True, prune=True)
    traffic.fails = lambda *_: False
    store = extract(url, model, out, prune=True)
    assert frames_encoded(store) == 3
    assert stored_images(store) == stored_images(extract(folder, model, tmp_path / "expected"))


def test_odd_keys_are_read_or_refused_by_name(bucket):
    fs = s3fs.S3FileSystem()
    for key, data in {"in": b"", "in/a": b"", "in/a//1.png": picture(1)}.items():
        fs.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key=key, Body=data)
    data = open_dataset(f"{bucket}/in")
    assert (list(data.ids), data.ignored) == (["a//1.png"], {})
    assert_same_array(data[0], random_images(4, 4, 3, seed=1))
    fs.pipe(f"{bucket}/in/a", picture(2))
    with pytest.raises(PylatentError, match="in/a: is both a file and a folder"):
        open_dataset(f"{bucket}/in")
    with pytest.raises(PylatentError, match="out: no such file or folder"):
        open_dataset(f"{bucket}/out")


def test_forked_loader_workers_read_a_remote_source(tmp_path, bucket):
    write_files(write_shards(tmp_path, 3), {"1.png": picture(20), "2.png": picture(21)})
    data = open_dataset(upload(tmp_path, f"{bucket}/in"))
    loader = torch.utils.data.DataLoader(
        data, 2, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert_same_array(torch.cat(list(loader)).numpy(), open_dataset(tmp_path)[:])


def test_the_first_and_last_shard_are_fetched_side_by_side(tmp_path, bucket, traffic):
    url, together = (
        upload(write_shards(tmp_path, 3), f"{bucket}/in"),
        threading.Barrier(2, None, 20),
    )
    traffic.fails = lambda method, name, _: (
        method == "GET" and ".tar" in name and together.wait() < 0
    )
    open_dataset(url)
    assert (set(traffic.sent), together.broken) == ({"shard-000.tar", "shard-002.tar"}, False)


def test_both_ends_may_lead_to_the_only_shard_with_rows(tmp_path, bucket):
    write_files(write_shards(tmp_path, 3), {"shard-000.tar": tar({}), "shard-002.tar": tar({})})
    data = open_dataset(upload(tmp_path, f"{bucket}/in"))
    assert list(data.ids) == [f"shard-001.tar:{number}" for number in (3, 4, 5)]
    assert_same_array(data[:], open_dataset(tmp_path)[:])


def test_shards_are_counted_side_by_side(tmp_path, bucket, traffic):
    data = open_dataset(upload(write_shards(tmp_path, 5), f"{bucket}/in"))
    together = threading.Barrier(3, timeout=20)
    traffic.fails = lambda method, name, query: method == "GET" and together.wait() < 0
    assert len(data) == 15


def test_a_full_temporary_disk_is_named_at_once(tmp_path, bucket, monkeypatch):
    data = open_dataset(upload(write_shards(tmp_path, 3), f"{bucket}/in"))
    download = urls.Url.download
    monkeypatch.setattr(urls.Url, "download", lambda url, _, size: download(url, "/dev/full", size))
    with pytest.raises(PylatentError, match=r"001\.tar: .*No space left.* set TMPDIR") as caught:
        len(data)
    assert is_from_system(caught.value.__cause__)


def test_info_show_and_train_take_a_url(tmp_path, bucket):
    folder = tmp_path / "in"
    images = {f"{n}.png": encoded(random_images(32, 32, 3, seed=n)) for n in range(4)}
    write_files(folder, {"0.tar": tar(images)})
    results = []
    for number, source in enumerate([f"{folder}/0.tar", f"{upload(folder, f'{bucket}/in')}/0.tar"]):
        described = CliRunner().invoke(app, ["info", source], catch_exceptions=False).output
        show(Path(source), out := tmp_path / f"{number}.png")
        model = train(Path(source), tmp_path / f"{number}", epochs=1, validation=0.25, quiet=True)
        results.append((described, out.read_bytes(), model.weights_hash()))
    assert "4 images" in results[0][0]
    assert results[0] == results[1]


def test_a_dataset_on_the_hub_is_read_once_and_listed_afresh(tmp_path, monkeypatch):
    folder, url = write_loose(write_shards(tmp_path, 3)), "hf://datasets/us/pets"
    (folder / "dog").rmdir()  # git has no empty folders
    (folder / "cat/no suffix?").unlink()
    with mock_hub(folder, monkeypatch) as sent:
        assert contents(f"{url}/*.tar") == contents(folder / "*.tar")
        assert sent["shard-001.tar"] == (folder / "shard-001.tar").stat().st_size
        assert contents(url, folders="none") == contents(folder, folders="none")
        write_files(folder, {"shard-001.tar": shard(7), "shard-003.tar": shard(8)})
        data = open_dataset(f"{url}/*.tar")
        assert contents(f"{url}/*[13].tar") == contents(folder / "*[13].tar")
        write_files(folder, {"shard-001.tar": shard(5)})
        forget_downloads(monkeypatch, tmp_path / ".other")
        with pytest.raises(PylatentError, match=r"shard-001\.tar: changed since it was listed"):
            len(data)
