"""What holds for a dataset of any format."""

import inspect
import json
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from helpers import assert_same_array, random_images, write_episode
from PIL import Image
from sources import (
    cifar_files,
    encoded,
    idx,
    read_forwards,
    tar,
    tfrecord,
    write,
    write_files,
    write_mnist,
)
from typer.testing import CliRunner

from pylatent import PylatentError, extract, open_dataset, wrap_module
from pylatent.cli.sources import SOURCE_OPTIONS, with_source_options
from pylatent.common.rows import Kind
from pylatent.datasets import cache
from pylatent.datasets.formats import npz
from pylatent.datasets.formats.images import collection
from pylatent.extraction.job import Failure
from pylatent.images import resize
from pylatent.images.fit import Fitting

IMAGES = random_images(12, 8, 8, 3)
LABELS = np.arange(12) % 3


@pytest.fixture(params=["npz", "images", "array"])
def data(request, tmp_path):
    if request.param == "array":
        return open_dataset(IMAGES, labels=LABELS)
    if request.param == "npz":
        for name, rows in ("a", slice(5)), ("b", slice(5, None)):
            np.savez_compressed(tmp_path / name, images=IMAGES[rows], labels=LABELS[rows])
        return open_dataset(tmp_path)
    write_files(tmp_path, {f"{LABELS[n]}/{n}.png": encoded(IMAGES[n]) for n in range(12)})
    return open_dataset(tmp_path).subset(np.arange(12).reshape(3, 4).T.ravel())


def as_extracted(data):
    """By id, each row's frame and label."""
    rows = {}
    for source in pickle.loads(pickle.dumps(data.inputs)):
        every = np.arange(source.rows)
        each = zip(
            read_forwards(source, data.fitting), source.columns(every)["labels"], strict=True
        )
        rows |= zip(source.ids(every), each, strict=True)
    return rows


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("rows", [slice(2, 9), [11, 0, 6, 4], LABELS == 1, slice(None)])
def test_a_subset_keeps_ids_and_labels_for_indexing_and_extraction(data, rows, loaded):
    subset = (data.in_memory() if loaded else data).subset(rows)
    assert subset.ids == np.array(data.ids)[rows].tolist()
    assert_same_array(subset[:], IMAGES[rows])
    assert_same_array(subset.labels, LABELS[rows])
    assert subset.nbytes == IMAGES[rows].nbytes
    assert_same_array(subset.subset([2, 1]).in_memory().frames, IMAGES[rows][[2, 1]])
    extracted = as_extracted(subset.fitted_to(Fitting(4, 4, 1)))
    assert sorted(extracted) == sorted(subset.ids)
    frames, labels = zip(*(extracted[name] for name in subset.ids), strict=True)
    assert_same_array(np.stack(frames), Fitting(4, 4, 1).apply(IMAGES[rows]))
    assert list(labels) == LABELS[rows].tolist()
    assert subset.recipe != subset.subset(slice(1, None)).recipe


def test_repeats_can_be_indexed_but_not_extracted(data):
    repeated = data.repeat(3)
    assert (len(repeated), repeated.ids[13], repeated.nbytes) == (
        36,
        data.ids[1],
        IMAGES.nbytes * 3,
    )
    assert_same_array(repeated[10:26], np.tile(IMAGES, (3, 1, 1, 1))[10:26])
    with pytest.raises(PylatentError, match="repeats rows"):
        _ = repeated.inputs
    assert data.subset([])[:].shape == (0, 8, 8, 3)


def test_rows_are_grouped_by_class(data):
    groups = data.by_class()
    assert list(groups) == [0, 1, 2]
    for label, subset in groups.items():
        assert_same_array(subset[:], IMAGES[label == LABELS])
    with pytest.raises(PylatentError, match="no labels"):
        open_dataset(IMAGES).by_class()


def test_torchs_loader_takes_it_in_forked_workers(data, set_threads):
    set_threads(2)
    data[:]  # starts this process's threads, which a fork does not inherit

    def use_threads(_):
        torch.set_num_threads(2)

    options = {"batch_size": 5, "num_workers": 1, "worker_init_fn": use_threads, "timeout": 60}
    batches = torch.utils.data.DataLoader(data.with_labels(np.invert), **options)
    frames, labels = map(torch.cat, zip(*batches, strict=True))
    assert_same_array(frames.numpy(), ~IMAGES)
    assert_same_array(labels.numpy(), LABELS)
    assert_same_array(torch.cat(list(torch.utils.data.DataLoader(data, 5))).numpy(), IMAGES)


def test_files_are_inflated_once_while_the_cache_has_room(tmp_path, monkeypatch):
    frames = [write_episode(tmp_path / f"{n}.npz", 4, n)["sx"] for n in range(3)]
    monkeypatch.setattr(cache, "CACHE_BYTES", frames[0].nbytes * 2)
    inflated, read = [], npz.read_whole
    monkeypatch.setattr(
        npz, "read_whole", lambda *a: inflated.append(a[0].filename[-5]) or read(*a)
    )
    data = open_dataset(tmp_path)
    for row in 0, 4, 1, 5, 2, 8, 3, 6:
        assert_same_array(data[row], np.concatenate(frames)[row])
    assert inflated == ["0", "1", "2", "1"]
    assert len(pickle.dumps(data)) < 5000


def test_uncompressed_files_are_mapped_without_running_out_of_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MAPS", 4)
    monkeypatch.delattr(npz, "read_whole")
    episodes = [write_episode(tmp_path / f"{n}.npz", 2, n, "ctallec") for n in range(20)]
    data, before = open_dataset(tmp_path), len(list(Path("/dev/fd").iterdir()))
    assert_same_array(data[1::2], np.stack([episode["observations"][1] for episode in episodes]))
    assert len(list(Path("/dev/fd").iterdir())) - before <= 4


def test_files_named_like_other_formats_do_not_hide_rollouts(tmp_path):
    write_episode(tmp_path / "run_idx3.npz", 2)
    write_files(tmp_path, {"vae.ckpt.data-00000-of-00001": b"x", "frames.idx": b"0 1\n"})
    assert open_dataset(tmp_path).ids == ["run_idx3.npz:0", "run_idx3.npz:1"]


def test_a_subset_that_comes_to_mean_other_rows_of_a_file_is_extracted_anew(tmp_path, vae):
    source = tmp_path / "source"
    source.mkdir()
    np.save(source / "b.npy", IMAGES)
    for length in 4, 5:
        np.save(source / "a.npy", IMAGES[:length])
        store = extract(open_dataset(source).subset([0, 6, 7]), vae, tmp_path / "out", prune=True)
        rows = [6 - length, 7 - length]
        assert list(store.ids) == ["a.npy:0", *(f"b.npy:{row}" for row in rows)]
        np.testing.assert_allclose(store["mu"][1:], vae.encode(IMAGES[rows])["mu"], atol=1e-4)


@pytest.mark.parametrize("kind", ["files", "groups", "shard", "array"])
def test_decoding_and_resizing_run_side_by_side(tmp_path, kind, set_threads, monkeypatch):
    set_threads(4 if kind == "groups" else 2)
    monkeypatch.setattr(collection, "GROUP_FILES", 1 if kind == "groups" else 64)
    images = random_images(2, 300, 300, 3)
    files = {f"{number}.png": encoded(image) for number, image in enumerate(images)}
    write_files(tmp_path, {"a.tar": tar(files)} if kind == "shard" else files)
    if kind == "array":  # of floats, since bytes are resized in one native call
        images = images[..., :1].astype(np.float32) / 255
    pictures = (Image.fromarray(image.squeeze()) for image in images)
    expected = [np.atleast_3d(x.resize((8, 300), Image.Resampling.BILINEAR)) for x in pictures]
    data = open_dataset(images if kind == "array" else tmp_path, size=(300, 8))
    assert data.frame_shape == expected[0].shape  # which may decode one image by itself
    both, met = threading.Barrier(2, timeout=20), []
    owner, name = (resize, "resize_floats") if kind == "array" else (Image, "open")
    work = getattr(owner, name)

    def work_together(*arguments, **options):
        met.append(both.wait())
        return work(*arguments, **options)

    monkeypatch.setattr(owner, name, work_together)
    assert_same_array(data[:], np.stack(expected))
    assert sorted(met) == [0, 1]


def test_part_of_an_episode_is_no_episode(tmp_path):
    for name in "ab":
        write_episode(tmp_path / f"{name}.npz", 4)
    data = open_dataset(tmp_path)
    assert [source.kind == Kind.EPISODE for source in data.subset(slice(4, 8)).inputs] == [True]
    assert [source.kind == Kind.EPISODE for source in data.subset(slice(3, 8)).inputs] == [
        False,
        False,
    ]


def test_the_users_options_override_the_models_rule():
    rule = Fitting(6, 6, 3, "resize-crop", "bicubic", 0.875)
    assert open_dataset(IMAGES).fitted_to(rule).fitting == rule
    data = open_dataset(IMAGES, size=4, fit="squash", channel_order="bgr")
    assert data.fitted_to(rule).fitting == Fitting(4, 4, 3, "squash", "bicubic", 1, "bgr")
    assert data.fitting == Fitting(4, 4, channel_order="bgr")
    exact = open_dataset(IMAGES, fit="tf1").fitted_to(rule)
    assert (exact.dtype, exact[:].dtype, exact.max_value) == (np.float32, np.float32, 255)
    with pytest.raises(PylatentError, match="model takes 3"):
        open_dataset(IMAGES, channels=1).fitted_to(rule)


def test_a_mix_of_formats_is_never_guessed_at(tmp_path, caplog):
    np.save(tmp_path / "a.npy", IMAGES)
    write(tmp_path / "a.png", encoded(IMAGES[0]))
    with pytest.raises(PylatentError, match=r"images \(1, such as a.png\) and npy.*`format"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, format="images").ids == ["a.png"]
    write_mnist(tmp_path)
    assert open_dataset(tmp_path).format == "idx"
    assert "is read as idx. Ignored: a.npy, a.png" in caplog.text
    write_files(tmp_path, cifar_files())
    with pytest.raises(PylatentError, match=r"idx .* and cifar10"):
        open_dataset(tmp_path)


def test_a_source_with_nothing_to_read_says_what_was_looked_for(tmp_path):
    with pytest.raises(PylatentError, match="is empty"):
        open_dataset(tmp_path)
    write(tmp_path / "notes.txt", b"")
    with pytest.raises(PylatentError, match=r"holds nothing.*image files.*idx3.*CIFAR-10.*\.npy"):
        open_dataset(tmp_path)
    write(tmp_path / "photos.7z", b"")
    with pytest.raises(PylatentError, match=r"Unpack photos\.7z"):
        open_dataset(tmp_path)
    write_files(tmp_path, {"manifest.json": b"{}", "shards/0.safetensors": b""})
    with pytest.raises(PylatentError, match="is a store"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        *({"size": size} for size in ("big", 0, (1, 2, 3), 1.5, 10**9)),
        *({"pixel_range": given} for given in ("1,0", "bytes", 255, "0,inf")),
        *({"layout": layout} for layout in ("NHHC", "NC", "NHW")),
        *({"fit": "zoom"}, {"format": "gif"}, {"split": "test"}, {"key": "x"}, {"subset": "shape"}),
        *({"channels": 0}, {"download_from": "nowhere"}),
    ],
    ids=str,
)
def test_an_option_that_is_wrong_or_has_no_effect_is_refused(tmp_path, options):
    np.save(tmp_path / "a.npy", IMAGES)
    with pytest.raises(PylatentError, match=next(iter(options))):
        open_dataset(tmp_path, **options)


def test_the_commands_options_are_open_datasets_keywords():
    assert set(inspect.signature(open_dataset).parameters) - {"path", "labels"} == set(
        SOURCE_OPTIONS
    )
    app = typer.Typer()

    @app.command()
    @with_source_options
    def command(source: str, source_options: dict, quiet: bool = False):
        print(json.dumps([source, quiet, source_options]))

    result = CliRunner().invoke(app, "here --pixel-range -1,1 --channels 1 --quiet")
    assert json.loads(result.output) == ["here", True, {"pixel_range": "-1,1", "channels": 1}]


def save_rows(file, rows):
    images, pngs = IMAGES[:rows], [encoded(image) for image in IMAGES[:rows]]
    writers = {
        "x.npy": lambda: np.save(file, images),
        "x.npz": lambda: np.savez_compressed(file, images=images),
        "episode.npz": lambda: np.savez(file, obs=images),
        "x.pt": lambda: torch.save(torch.from_numpy(images.copy()), file),
        "x-idx4-ubyte.gz": lambda: write(file, idx(images)),
        "x.tar": lambda: write(file, tar({f"{n}.png": png for n, png in enumerate(pngs)})),
        "x.tfrec": lambda: write(file, b"".join(tfrecord({"image/encoded": p}) for p in pngs)),
    }
    writers[file.name]()


@pytest.mark.parametrize(
    "name", ["x.npy", "x.npz", "episode.npz", "x.pt", "x-idx4-ubyte.gz", "x.tar", "x.tfrec"]
)
def test_a_file_saved_again_is_not_read_by_its_old_header(tmp_path, name):
    model = wrap_module(torch.nn.Identity(), size=8)
    save_rows(file := tmp_path / name, 5)
    data = open_dataset(file)
    subset = data.subset([1, 3])
    save_rows(file, 12)
    for stale, out in (data, tmp_path / "all"), (subset, tmp_path / "some"):
        with pytest.raises(PylatentError, match="changed since it was opened"):
            extract(stale, model, out)
        with pytest.raises(PylatentError, match="changed since it was opened") as raised:
            stale[0]
        assert Failure.of(data.inputs[0], raised.value).is_transient
    assert len(extract(file, model, tmp_path / "all")) == 12


def test_labels_saved_again_are_not_stored_from_memory(tmp_path):
    np.save(tmp_path / "x.npy", IMAGES)
    np.save(tmp_path / "y.npy", LABELS)
    data = open_dataset(tmp_path)
    assert data.labels.tolist() == LABELS.tolist()
    np.save(tmp_path / "y.npy", LABELS[::-1].astype(np.uint8))
    with pytest.raises(PylatentError, match="changed since it was opened"):
        read_forwards(data.inputs[0], Fitting())
