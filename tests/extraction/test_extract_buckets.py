"""Stores whose rows differ in shape, against the module run on each image alone."""

import pickle
import shutil

import numpy as np
import pytest
import simulated_gpu
import torch
from helpers import random_images, write_episode
from PIL import Image
from torch import nn

from pylatent import PylatentError, _cpu, extract, open_dataset, open_store, verify, wrap_module
from pylatent.extraction import batching, plan
from pylatent.extraction.encoders.cpu import CpuEncoder
from pylatent.store.access import Access

SIZES = [(40, 90), (64, 64), (100, 50), (33, 31), (70, 52)]
BUCKETS = {"fit": "buckets", "size": 32, "bucket_step": 8}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 2, 4, 4)

    def forward(self, x):
        return {"mu": (y := self.layer(x)), "pooled": y.mean((2, 3))}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return wrap_module(Network(), 32).freeze()


@pytest.fixture
def photos(tmp_path):
    for number in range(23):
        (folder := tmp_path / "in" / "bc"[number // 12]).mkdir(parents=True, exist_ok=True)
        pixels = random_images(number + 1, *SIZES[number % 5], 3)[-1]
        Image.fromarray(pixels).save(folder / f"{number}.{'png' if number % 7 else 'jpg'}")
    return tmp_path / "in"


def assert_is_right(store, source, model, mirror=False, **options):
    data = open_dataset(source, **BUCKETS, **options)
    assert list(store.ids) == list(data.ids)
    for row, name in enumerate(data.ids):
        frame = torch.tensor(data[row]).permute(2, 0, 1) / 255
        for field, x in model(torch.stack([frame, frame.flip(2)])).items():
            np.testing.assert_allclose(store[field][row], x if mirror else x[0], atol=1e-5)
        with Image.open(source / name) as image:
            assert store["original_size"][row].tolist() == [image.height, image.width]
        assert store["labels"][row] == data.labels[row]


@pytest.mark.parametrize("views", [None, "mirror"])
@pytest.mark.parametrize("unit_rows", [4, 100])
def test_each_row_has_its_own_shape(tmp_path, monkeypatch, photos, model, views, unit_rows):
    monkeypatch.setattr(plan, "UNIT_ROWS", unit_rows)
    store = extract(photos, model, tmp_path / "out", views=views, batch_size=3, **BUCKETS)
    assert_is_right(store, photos, model, bool(views))
    assert store["mu"].shape[-3:] == (2, None, None)
    assert isinstance(store["pooled"][:], np.ndarray)
    assert store["crop_top_left"][:3].tolist() == [[0, 7], [0, 0], [4, 0]]
    assert verify(store, model=model)[-1].startswith("Sample: 23 rows")


def test_many_rows_of_unmapped_shards_are_read_on_threads(tmp_path, monkeypatch, photos, model):
    monkeypatch.setattr(plan, "UNIT_ROWS", 4)
    store = extract(photos, model, tmp_path / "out", **BUCKETS)
    assert_is_right(store, photos, model)
    expected, rows = [*store["mu"][:]], np.random.default_rng(0).integers(23, size=300)
    monkeypatch.setattr(Access, "gather", lambda *_: pytest.fail("Python read the rows"))
    maps, kept = _cpu.set_spare_maps(0), _cpu.set_spare_bytes(0)
    try:
        found = open_store(tmp_path / "out")["mu"][rows]
    finally:
        _cpu.set_spare_maps(maps)
        _cpu.set_spare_bytes(kept)
    for row, values in zip(rows, found, strict=True):
        np.testing.assert_array_equal(values, expected[row], strict=True)


def test_batches_of_one_shape_are_full(tmp_path, monkeypatch, photos, model):
    shapes, encode = [], CpuEncoder.fix_overflows

    def record(self, parts, latents):
        shapes.append(np.concatenate(parts).shape)
        return encode(self, parts, latents)

    monkeypatch.setattr(CpuEncoder, "fix_overflows", record)
    extract(photos, model, tmp_path / "out", batch_size=4, **BUCKETS)
    short = [shape[1:] for shape in shapes if shape[0] < 4]
    assert sum(shape[0] for shape in shapes) == 23
    assert len(short) == len(set(short)) < len(shapes)


@pytest.mark.parametrize(
    ("wait", "expected"),
    [
        (99, [([1, 2], 0), ([3, 4], 0), ([0], 5)]),
        (-1, [([0], 1), ([1, 2], 3), ([3, 4], 5), ([], 5)]),
    ],
)
def test_a_rare_shape_holds_back_later_rows_only_for_a_while(monkeypatch, wait, expected):
    monkeypatch.setattr(batching, "_MAX_WAIT_SECONDS", wait)
    frames = [np.zeros((1, 2 if row else 3, 1, 1)) for row in range(5)]
    decoded = [
        batching.UnitFrames(None, np.array([row]), x) for row, x in enumerate([*frames, None])
    ]
    decoded[-1] = decoded[-1]._replace(numbers=np.arange(0))
    batches = batching.regroup(decoded, 2)
    assert [(batch.numbers.tolist(), batch.settled) for batch in batches] == expected


def test_a_rerun_keeps_shapes_and_crops_through_failures_relabelling_and_merging(
    tmp_path, monkeypatch, photos, model
):
    options = BUCKETS | {"views": "mirror", "allow_skips": True}
    (photos / "b/5.png").write_bytes(b"no image")
    monkeypatch.setattr(plan, "UNIT_ROWS", 2)
    first = extract(photos, model, tmp_path / "out", **options)
    assert list(first.manifest["failures"]) == ["b/5.png"]
    monkeypatch.undo()
    (photos / "a").mkdir()
    shutil.copy(photos / "b/2.png", photos / "a/new.png")
    shutil.copy(photos / "b/4.png", photos / "b/5.png")
    store = extract(photos, model, tmp_path / "out", **options)
    assert store.manifest["runs"][-1]["frames_encoded"] == 2
    assert len(store.version.index.shard_name) == 1
    assert_is_right(store, photos, model, mirror=True)
    with pytest.raises(PylatentError, match="bucket_step 8, not 16"):
        extract(photos, model, tmp_path / "out", **options | {"bucket_step": 16})


def test_without_upscaling_an_image_under_one_step_fails_by_name(tmp_path, photos, model):
    Image.new("RGB", (20, 7)).save(photos / "b/tiny.png")
    with pytest.raises(PylatentError, match=r"tiny\.png: an image of 7x20 is too small"):
        extract(photos, model, tmp_path / "out", upscale=False, **BUCKETS)
    Image.new("RGB", (20, 9)).save(photos / "b/tiny.png")
    store = extract(photos, model, tmp_path / "out", upscale=False, **BUCKETS)
    assert store["mu"][store.ids.index("b/tiny.png")].shape == (2, 2, 4)
    assert_is_right(store, photos, model, upscale=False)


def test_arrays_go_into_the_bucket_of_their_size(tmp_path, model):
    images = random_images(3, 40, 90, 3)
    store = extract(open_dataset(images), model, tmp_path, **BUCKETS)
    assert store["mu"].shapes.tolist() == [[2, 6, 10]] * 3
    assert store["original_size"][:].tolist() == [[40, 90]] * 3
    expected = model.fitted(**BUCKETS).encode(images)["mu"]
    np.testing.assert_allclose(np.asarray(store["mu"]), expected, atol=1e-6)


def test_ranks_share_buckets_and_captions(tmp_path, photos, model):
    for file in list(photos.glob("*/*")):
        file.with_suffix(".txt").write_text(f"Photo {file.stem}.")
    for share in "2/3", "0/3", "1/3":
        store = extract(photos, model, tmp_path / "out", share=share, **BUCKETS)
    assert_is_right(store, photos, model)
    assert store["caption"][:].tolist() == [f"Photo {number}." for number in range(23)]


def test_a_gpu_encodes_buckets(tmp_path, monkeypatch, photos, model):
    simulated_gpu.simulate(monkeypatch)
    store = extract(photos, model, tmp_path / "out", devices="cuda", batch_size=3, **BUCKETS)
    assert_is_right(store, photos, model)


def test_a_model_of_one_size_is_refused(tmp_path, photos):
    model = wrap_module(nn.Sequential(nn.Flatten(), nn.Linear(32 * 32 * 3, 2)), 32)
    with pytest.raises(PylatentError, match="`fit='buckets'`: gives sizes such as 40x48"):
        extract(photos, model, tmp_path / "out", **BUCKETS)


def test_a_bucket_that_the_model_cannot_take_is_named(tmp_path, photos):
    Image.new("RGB", (40, 9)).save(photos / "c/15.png")
    model = wrap_module(nn.Conv2d(3, 2, 16, 8), 32)
    with pytest.raises(PylatentError, match=r"15\.png: its bucket of 8x40 does not suit the model"):
        extract(photos, model, tmp_path / "out", upscale=False, **BUCKETS)


def test_an_axis_that_varies_in_only_some_buckets_is_never_stored_as_fixed(tmp_path):
    model = wrap_module(nn.AvgPool2d(16), 32)  # which gives 32 and 40 rows the same height
    with pytest.raises(PylatentError, match=r"bucket of 16x64 gives features the shape \(3, 1, 4"):
        extract(random_images(2, 16, 64, 3), model, tmp_path, **BUCKETS)


def test_an_episode_is_one_array_of_its_buckets_shape(tmp_path, model):
    write_episode(tmp_path / "in/0.npz", 3, size=16)
    write_episode(tmp_path / "in/1.npz", 0, size=16)
    store = extract(tmp_path / "in", model, tmp_path / "out", upscale=False, **BUCKETS)
    frames = torch.tensor(open_dataset(tmp_path / "in")[:]).permute(0, 3, 1, 2) / 255
    expected = model(frames)["mu"].numpy()
    assert [episode["mu"].shape for episode in store.read_episodes()] == [
        expected.shape,
        (0, 2, 8, 8),
    ]
    np.testing.assert_allclose(store.episode(0)["mu"], expected, atol=1e-5)


def test_encode_names_the_arrays_of_another_bucket(model):
    images = [random_images(*size, 3) for size in SIZES[:2]]
    with pytest.raises(PylatentError, match=r"image 1: is \(32, 32, 3\), but other images"):
        model.fitted(**BUCKETS).encode(images)


@pytest.mark.parametrize("is_native", [True, False])
def test_ragged_rows_are_read_in_any_order(tmp_path, monkeypatch, photos, model, is_native):
    rows = extract(photos, model, tmp_path / "out", store_dtype="float16", **BUCKETS)["mu"]
    rows = [rows[row] for row in range(23)]
    monkeypatch.setattr(Access, "gather" if is_native else "_native", None)
    field = pickle.loads(pickle.dumps(open_store(tmp_path / "out")["mu"]))
    assert field.shapes.tolist() == [list(row.shape) for row in rows]
    for key in [9, -1, 9, 0], np.s_[::-2], []:
        for found, number in zip(field[key], np.arange(23)[key], strict=True):
            np.testing.assert_array_equal(found, rows[number], strict=True)
    np.testing.assert_array_equal(field[4, 1], rows[4][1])
    with pytest.raises(PylatentError, match="differ in shape"):
        np.asarray(field)
