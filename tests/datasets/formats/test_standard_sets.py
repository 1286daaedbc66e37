"""MNIST, CIFAR, SVHN, downsampled ImageNet and dSprites."""

import functools
import gzip
import hashlib
import http.server
import pickle
import struct
import threading
import tracemalloc
import zipfile

import numpy as np
import pytest
import scipy.io
import torchvision
from helpers import assert_same_array, flip_byte, random_images
from sources import (
    cifar_files,
    idx,
    python2_pickle,
    read_forwards,
    tar,
    write,
    write_files,
    write_mnist,
)

from pylatent import PylatentError, open_dataset
from pylatent.datasets import downloads
from pylatent.datasets.formats import cifar
from pylatent.images.fit import Fitting


@pytest.fixture(autouse=True)
def _torchvision_takes_any_file(monkeypatch):
    for module in torchvision.datasets.cifar, torchvision.datasets.svhn:
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)


def assert_same_samples(data, *references):
    samples = [sample for reference in references for sample in reference]
    assert_same_array(data[:], np.stack([np.atleast_3d(image) for image, _ in samples]))
    assert_same_array(data.labels, np.array([label for _, label in samples]))


def write_svhn(folder, splits=("train", "test", "extra")):
    for seed, split in enumerate(splits):
        digits = np.arange(1, 11, dtype=[np.uint8, np.float64][seed % 2])[:, None]
        arrays = {"X": random_images(32, 32, 3, 10, seed=seed), "y": digits}
        scipy.io.savemat(folder / f"{split}_32x32.mat", arrays, do_compression=bool(seed))


@pytest.mark.parametrize(("suffix", "separator"), [("", "-"), (".gz", "-"), ("", ".")])
def test_mnist_is_torchvisions(tmp_path, suffix, separator):
    write_mnist(tmp_path / "theirs/MNIST/raw")
    write_mnist(tmp_path / "theirs/MNIST/raw", ".gz")
    write_mnist(tmp_path / "ours", suffix, separator)
    train, test = (torchvision.datasets.MNIST(tmp_path / "theirs", flag) for flag in (True, False))
    for source in tmp_path / "theirs", tmp_path / "ours":
        assert_same_samples(open_dataset(source, split="train+test"), train, test)
        assert_same_samples(open_dataset(source), test, train)
    assert_same_samples(open_dataset(source / f"t10k-images{separator}idx3-ubyte{suffix}"), test)
    with pytest.raises(PylatentError, match="several data sets"):
        open_dataset(tmp_path)


def test_real_mnist(real_data):
    data = open_dataset(real_data / "mnist", size=32)
    assert (len(data), data[:].shape[1:], data.ids[0]) == (
        10_000,
        (32, 32, 1),
        "t10k-images-idx3-ubyte.gz:0",
    )
    assert data.labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]


def test_idx_of_other_types(tmp_path):
    images = random_images(3, 5, 6, 1)
    write(tmp_path / "a.idx", idx(images[..., 0] / 255))
    assert_same_array(open_dataset(tmp_path / "a.idx")[:], (images / 255).astype(np.float32))
    write(tmp_path / "b-idx3-short.gz", idx(images[..., 0].astype(np.int16)))
    assert_same_array(open_dataset(tmp_path / "b-idx3-short.gz", pixel_range="0,255")[:], images)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("images-idx3", lambda data: data[:-1], "does not fill|cut short"),
        ("images-idx3", lambda data: data + b"\0", "holds more"),
        ("images-idx3", lambda data: b"<html>" + data, "does not start as"),
        (
            "images-idx3",
            lambda data: data[:4] + struct.pack(">I", 2**31) + data[8:],
            "does not fill",
        ),
        ("labels-idx1", lambda data: idx(np.zeros(4, np.uint8)), "5 images, but labels"),
        ("labels-idx1", lambda data: data[:-1], "labels-idx1.* is damaged"),
    ],
)
def test_damaged_idx_files_are_named(tmp_path, suffix, name, change, message):
    write_mnist(tmp_path, suffix)
    file = tmp_path / f"t10k-{name}-ubyte{suffix}"
    write(file, change((gzip.decompress if suffix else bytes)(file.read_bytes())))
    data = open_dataset(tmp_path)
    assert len(read_forwards(data.inputs[1], Fitting())) == 12
    with pytest.raises(PylatentError, match=message):
        data.in_memory()


def test_gzips_checksum_is_checked(tmp_path):
    write_mnist(tmp_path, ".gz")
    flip_byte(tmp_path / "train-images-idx3-ubyte.gz", 9000)
    with pytest.raises(PylatentError, match="CRC"):
        open_dataset(tmp_path, split="train")[0]


@pytest.mark.filterwarnings("ignore:dtype.*align", "ignore:numpy.core")  # torchvision's unpickling
@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("protocol", ["Python 2", 2, 4, 5])
def test_cifar_is_torchvisions_packed_or_not(tmp_path, classes, protocol):
    dumps = functools.partial(pickle.dumps, protocol=protocol)
    files = cifar_files(classes, python2_pickle if protocol == "Python 2" else dumps)
    write_files(tmp_path / "both", files)
    for folder in "both", "packed":
        write(tmp_path / folder / f"cifar-{classes}-python.tar.gz", tar(files))
    reader = getattr(torchvision.datasets, f"CIFAR{classes}")
    train, test = reader(tmp_path / "both"), reader(tmp_path / "both", train=False)
    for folder in "both", "packed":
        data = open_dataset(tmp_path / folder, split="test+train")
        assert_same_samples(data, test, train)
        assert (data.classes, data.ids[4]) == (train.classes, f"{next(iter(files))}:0")
    if classes == 100:
        assert_same_array(data.columns["coarse_labels"], data.labels // 5)


def test_batches_are_unpickled_for_neither_opening_nor_each_read(tmp_path, monkeypatch):
    write_files(tmp_path, cifar_files())
    reads, read = [], cifar._Batch.read
    monkeypatch.setattr(cifar._Batch, "read", lambda batch: reads.append(batch.path) or read(batch))
    data = open_dataset(tmp_path)
    assert reads == ["cifar-10-batches-py/batches.meta"]
    data[::2], reads.clear()
    data[1::2], data[:], data.labels
    assert not reads


def test_a_missing_or_damaged_batch_fails_by_name(tmp_path):
    write_files(tmp_path, cifar_files())
    (tmp_path / "cifar-10-batches-py/data_batch_2").unlink()
    write(tmp_path / "cifar-10-batches-py/test_batch", b"\x80\x02}")
    for split, message in ("train", "data_batch_2: .*No such file"), ("test", "test_batch: is dam"):
        data = open_dataset(tmp_path, split=split)
        with pytest.raises(PylatentError, match=message):
            len(data)


@pytest.mark.parametrize("form", ["pickles", "npz", "zips"])
def test_downsampled_imagenet_is_in_numeric_order_and_counts_from_0(tmp_path, form):
    names = [*(f"train_data_batch_{number}" for number in range(1, 11)), "val_data"]
    images, labels = (
        random_images(11, 2, 3, 8, 8),
        np.linspace(1, 1000, 22, dtype=int).reshape(11, 2),
    )
    for name, frames, their_labels in zip(names, images, labels, strict=True):
        saved = {"data": frames.reshape(2, -1), "labels": list(their_labels), "mean": np.ones(192)}
        if form == "npz":
            np.savez(tmp_path / name, **saved)
        elif form == "pickles":
            write(tmp_path / name, pickle.dumps(saved))
        else:
            with zipfile.ZipFile(tmp_path / f"Imagenet8_{name.split('_')[0]}.zip", "a") as archive:
                archive.writestr(name, pickle.dumps(saved))
    data = open_dataset(tmp_path, split="train+val")
    assert_same_array(data[:], images.reshape(22, 3, 8, 8).transpose(0, 2, 3, 1))
    assert_same_array(data.labels, labels.ravel() - 1)


def test_a_folder_in_a_zip_of_batches_is_not_taken_for_the_class_names(tmp_path):
    batch = pickle.dumps({"data": random_images(2, 192), "labels": [1, 2]})
    with zipfile.ZipFile(tmp_path / "Imagenet8_val.zip", "w") as archive:
        archive.mkdir("val")
        archive.writestr("val/val_data", batch)
    data = open_dataset(tmp_path)
    assert (data.ids, data.notes) == (["val/val_data:0", "val/val_data:1"], [])


def test_svhn_is_torchvisions(tmp_path):
    write_svhn(tmp_path)
    for split in "train", "test", "extra":
        assert_same_samples(
            open_dataset(tmp_path, split=split), torchvision.datasets.SVHN(tmp_path, split)
        )
    write(tmp_path / "test_32x32.mat", (tmp_path / "test_32x32.mat").read_bytes()[:9000])
    with pytest.raises(PylatentError, match=r"test_32x32\.mat: is damaged"):
        open_dataset(tmp_path)[:]


@pytest.fixture(scope="module")
def dsprites(tmp_path_factory):
    """Some values of each factor, with frames of 4x4 that spell their row's number."""
    kept = [0], range(3), range(6), [0, 7, 15], [0, 16, 31], [3, 16]
    classes = np.stack(np.meshgrid(*kept, indexing="ij"), -1).reshape(-1, 6)
    values = classes * [0, 1, 0.1, 2 * np.pi / 39, 1 / 31, 1 / 31] + [1, 1, 0.5, 0, 0, 0]
    images = np.unpackbits(np.arange(len(classes), dtype=np.uint16).view(np.uint8)).reshape(
        -1, 4, 4
    )
    file = tmp_path_factory.mktemp("dsprites") / "renamed.npz"
    metadata = np.array({"title": "pickled"})
    np.savez_compressed(
        file, metadata=metadata, imgs=images, latents_classes=classes, latents_values=values
    )
    return file, images[..., None], classes, values


def test_dsprites_keeps_its_pixels_and_factors(dsprites):
    file, images, classes, values = dsprites
    data = open_dataset(file)
    assert (data.format, data.max_value, data.classes[2]) == ("dsprites", 1, "heart")
    assert_same_array(data[:], images)
    assert_same_array(data.labels, classes[:, 1])
    assert_same_array(data.columns["latents_values"], values)


@pytest.mark.parametrize(
    ("subset", "fixed", "targets"),
    [
        ("shape", {2: 0, 3: 15, 4: 16, 5: 16}, lambda v: np.eye(3)),
        ("position", {1: 0, 2: 0, 3: 15}, lambda v: v[:, 4:] + 0.5),
        ("scale", {1: 0, 3: 15, 4: 16, 5: 16}, lambda v: v[:, [2]]),
        (
            "orientation",
            {1: 0, 2: 0, 4: 16, 5: 16},
            lambda v: np.c_[np.cos(v[:, 3]), np.sin(v[:, 3])],
        ),
        ("restricted", {1: 0, 3: 0}, lambda v: v),
    ],
)
def test_dsprites_subsets(dsprites, subset, fixed, targets):
    file, images, classes, values = dsprites
    rows = [n for n, row in enumerate(classes) if all(row[a] == c for a, c in fixed.items())]
    data = open_dataset(file, subset=subset)
    assert (data.ids, data.recipe["subset"]) == ([f"renamed.npz:{row}" for row in rows], subset)
    assert_same_array(data.columns["targets"], targets(values[rows]))
    assert_same_array(data.repeat(100)[len(rows) * 99 :], images[rows])
    assert_same_array(read_forwards(data.inputs[0], Fitting()), images[rows])
    assert open_dataset(file, subset=subset, size=8).fitted_to(Fitting(5, 5, 3))[0].shape == (
        8,
        8,
        3,
    )


def test_real_dsprites_frames(real_data):
    data = open_dataset(real_data / "dsprites_32.npz")
    assert (len(data), data.max_value, data[:].max(), data.labels) == (32, 1, 1, None)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves small stand-ins on the loopback address, under their own hashes."""
    served, asked = tmp_path / "served", []
    write_mnist(served, ".gz")
    write_svhn(served)
    for classes in 10, 100:
        write(served / f"cifar-{classes}-python.tar.gz", tar(cifar_files(classes)))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path[1:])

    handler = functools.partial(Handler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as listening:
        url = f"http://127.0.0.1:{listening.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, download in downloads.DOWNLOADS.items():
            hashes = (
                hashlib.md5((served / f.name).read_bytes()).hexdigest() for f in download.files
            )
            files = [f._replace(md5=md5) for f, md5 in zip(download.files, hashes, strict=True)]
            monkeypatch.setitem(downloads.DOWNLOADS, name, downloads.Download(url, files))
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        yield served, url, asked
        listening.shutdown()


@pytest.mark.parametrize(
    ("name", "lengths", "requests"),
    [
        ("mnist", (5, 17), 4),
        ("CIFAR-10", (4, 24), 1),
        ("cifar100", (4, 8), 1),
        ("svhn", (10, 20), 2),
    ],
)
def test_each_file_is_downloaded_once_when_its_split_is_wanted(
    tmp_path, server, name, lengths, requests
):
    assert len(open_dataset(tmp_path / name, download=True, split="test")) == lengths[0]
    assert not any("train" in path for path in server[2])
    for _ in range(2):
        data = open_dataset(tmp_path / name, download=name)
        assert (len(data), len(server[2])) == (lengths[1], requests)
    assert data.inputs[0].file.path == tmp_path / name / data.inputs[0].path


def test_a_download_with_a_wrong_hash_is_not_kept(tmp_path, server):
    served, url, asked = server
    write(served / "other/test_32x32.mat", b"changed")
    with pytest.raises(PylatentError, match="md5 hash"):
        open_dataset(tmp_path / "a", split="test", download="svhn", download_from=f"{url}/other/")
    assert (asked, list((tmp_path / "a").iterdir())) == (["other/test_32x32.mat"], [])
    with pytest.raises(PylatentError, match="Use one of mnist"):
        open_dataset(tmp_path / "a", download="coco")


def test_the_published_hashes_are_torchvisions():
    sets = torchvision.datasets
    known = dict(sets.MNIST.resources) | {
        s.filename: s.tgz_md5 for s in (sets.CIFAR10, sets.CIFAR100)
    }
    known |= {name: md5 for _, name, md5 in sets.SVHN.split_list.values()}
    assert {f.name: f.md5 for d in downloads.DOWNLOADS.values() for f in d.files} == known


def test_a_missing_last_batch_fails_by_name(tmp_path):
    write_files(tmp_path, cifar_files())
    (tmp_path / "cifar-10-batches-py/data_batch_5").unlink()
    assert len(open_dataset(tmp_path, split="test")) == 4
    with pytest.raises(PylatentError, match="data_batch_5: is missing"):
        len(open_dataset(tmp_path, split="train"))
    assert len(open_dataset(tmp_path, split="train", exclude="data_batch_5")) == 16


@pytest.mark.parametrize("name", ["data_batch_1", "a.pt"])
def test_a_damaged_index_in_a_pickle_takes_no_memory(tmp_path, name):
    file = write(
        tmp_path / name, b"\x80\x05}" + pickle.LONG_BINPUT + (1 << 22).to_bytes(8, "little")
    )
    tracemalloc.start()
    try:
        with pytest.raises(PylatentError, match="is no pickle"):
            len(open_dataset(file))
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()
