import io
import os
import pickle
import zipfile

import h5py
import numpy as np
import pytest
import torch
from helpers import assert_same_array, flip_byte, random_images, run_python
from sources import read_forwards

from pylatent import PylatentError, open_dataset
from pylatent.datasets import cache
from pylatent.datasets.arrays import input as arrays
from pylatent.datasets.formats import npz
from pylatent.images.fit import Fitting

IMAGES = random_images(11, 6, 7, 3)
LABELS = np.arange(11) % 4


def save_hdf5(file, chunks=None, **arrays):
    with h5py.File(file, "w") as opened:
        for name, array in arrays.items():
            options = {"chunks": (2, *array.shape[1:]), "compression": "gzip"} if chunks else {}
            opened.create_dataset(name, data=array, **options)


def save_npy(file, images, labels=None):
    np.save(file.with_name("images.npy"), images)
    if labels is not None:
        np.save(file.with_name("labels.npy"), labels)


def save_pt(file, new_zip=True, **arrays):
    tensors = tuple(torch.from_numpy(array) for array in arrays.values())
    torch.save(
        tensors if len(tensors) > 1 else tensors[0], file, _use_new_zipfile_serialization=new_zip
    )


WRITERS = {
    "npy": lambda folder, **arrays: save_npy(folder / "images.npy", **arrays),
    "npz": lambda folder, **arrays: np.savez(folder / "a.npz", **arrays),
    "deflated npz": lambda folder, **arrays: np.savez_compressed(folder / "a.npz", **arrays),
    "hdf5": lambda folder, **arrays: save_hdf5(folder / "a.h5", **arrays),
    "chunked hdf5": lambda folder, **arrays: save_hdf5(folder / "a.H5", True, **arrays),
    "pt": lambda folder, **arrays: save_pt(folder / "a.pt", **arrays),
    "legacy pt": lambda folder, **arrays: save_pt(folder / "a.pt", False, **arrays),
}


@pytest.fixture(params=[*WRITERS, "array", "tensor"])
def opened(request, tmp_path):
    def write_and_open(images, labels=None, **options):
        if request.param not in WRITERS:
            images = torch.from_numpy(images) if request.param == "tensor" else images
            return open_dataset(images, labels=labels, **options)
        arrays = {"images": images} | ({} if labels is None else {"labels": labels})
        WRITERS[request.param](tmp_path, **arrays)
        return open_dataset(tmp_path, **options)

    return write_and_open


@pytest.mark.parametrize("cache_bytes", [4 << 30, 1000], ids=["cached", "mapped or streamed"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_any_layout_and_memory_order_gives_the_same_frames(opened, order, cache_bytes, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 300)
    monkeypatch.setattr(cache, "CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(npz, "MAX_WHOLE_BYTES", cache_bytes)
    for layout, given in ("NHWC", None), ("NCHW", None), ("HWCN", "hwcn"), ("CNHW", "CNHW"):
        array = np.asarray(IMAGES.transpose(["NHWC".index(axis) for axis in layout]), order=order)
        data = opened(array, LABELS, layout=given)
        assert (len(data), data.dtype, data.max_value) == (11, np.uint8, 255)
        assert_same_array(data.labels, LABELS)
        for rows in 3, -1, slice(None), slice(9, 2, -3), [10, 0, 7, 0], []:
            assert_same_array(data[rows], IMAGES[rows])
        assert_same_array(data.in_memory().frames, IMAGES)
        source = pickle.loads(pickle.dumps(data.inputs[0]))
        assert_same_array(read_forwards(source, Fitting(), start=4), IMAGES[4:])
        assert data.ids[2] == f"{source.path}:2"


def test_floats_are_not_quantised(opened):
    floats = np.random.default_rng(0).random((5, 3, 8, 9))
    data = opened(floats)
    assert (data.dtype, data.max_value, data.labels) == (np.float32, 1, None)
    assert_same_array(data[:], floats.transpose(0, 2, 3, 1).astype(np.float32))


@pytest.mark.parametrize(
    ("values", "pixel_range", "message"),
    [
        (IMAGES / 127.5 - 1, "-1,1", "from -.* outside 0 to 1"),
        (IMAGES.astype(np.float32), (0, 255), "outside 0 to 1"),
        (IMAGES.astype(np.int32) * 257, "0-65535", "int32"),
        (IMAGES.astype(np.int64), "0,255", "int64"),
    ],
)
def test_an_unclear_range_names_the_option(opened, values, pixel_range, message):
    with pytest.raises(PylatentError, match=rf"{message}.*`pixel_range"):
        opened(values)
    data = opened(values, pixel_range=pixel_range)
    np.testing.assert_allclose(data[:] / data.max_value, IMAGES / 255, atol=1e-6)
    with pytest.raises(PylatentError, match="outside 0 to 100"):
        opened(values, pixel_range=(0, 100))[:]


def test_a_mask_is_not_guessed_at_but_a_dark_start_is_no_mask(opened):
    masks = IMAGES % 2
    with pytest.raises(PylatentError, match=r"all 0 or 1.*`pixel_range='0,1'`"):
        opened(masks)
    for data in opened(masks, pixel_range="0,1"), opened(masks.astype(bool)):
        assert data.max_value == 1
    assert_same_array(data[:], masks)
    resized = opened(masks, pixel_range="0,1", size=12)
    assert resized.dtype == resized[:].dtype == np.float32
    assert 0.4 < resized[:].mean() < 0.6 < len(np.unique(resized[:])) / 10
    masks[-1, 0, 0] = 2
    assert opened(masks).max_value == 255


@pytest.mark.parametrize("value", [np.nan, 3.0])
def test_a_late_float_outside_the_range_is_noticed(opened, value):
    floats = IMAGES / 255
    floats[-1, 0, 0] = value
    with pytest.raises(PylatentError, match=r"NaN|outside"):
        opened(floats)[:]


@pytest.mark.parametrize("shape", [(5, 3, 8, 3), (5, 8, 8, 9), (8, 9, 3), (3, 8, 9), (5, 64)])
def test_an_unclear_layout_names_the_option(opened, shape):
    with pytest.raises(PylatentError, match="`layout"):
        opened(random_images(*shape))


def test_grey_arrays_and_single_images(tmp_path):
    assert_same_array(open_dataset(IMAGES[..., 0])[:], IMAGES[..., :1])
    for number, image in enumerate(IMAGES):
        np.save(tmp_path / f"{number}.npy", image)
    assert_same_array(open_dataset(tmp_path, layout="HWC")[:], IMAGES)


def test_views_and_read_only_maps_are_left_untouched(tmp_path):
    np.save(tmp_path / "a.npy", IMAGES)
    flipped = np.load(tmp_path / "a.npy", mmap_mode="r")[::-1, :, ::-1]
    data = open_dataset(flipped)
    data[:][:] = 0
    assert_same_array(data[:], IMAGES[::-1, :, ::-1])
    assert np.shares_memory(data.in_memory().frames, flipped)


def test_a_changed_array_gets_a_new_stamp():
    data = open_dataset(images := IMAGES.copy())
    before = data.fitted_to(Fitting()).inputs[0].stamp()
    assert data.fitted_to(Fitting()).inputs[0].stamp() == before
    images[5, 0, 0, 0] ^= 1
    assert data.fitted_to(Fitting()).inputs[0].stamp() != before


@pytest.mark.parametrize(("save", "name"), [(np.savez, "a.npz"), (save_hdf5, "a.h5")])
def test_several_arrays_need_a_key_which_brings_its_labels(tmp_path, save, name):
    save(tmp_path / name, x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:5], y_test=LABELS[6:])
    with pytest.raises(PylatentError, match=r"x_t.*\(.*x_t.*`key"):
        open_dataset(tmp_path)
    with pytest.raises(PylatentError, match="no array 'x'"):
        open_dataset(tmp_path, key="x")
    data = open_dataset(tmp_path, key="x_test")
    assert_same_array(data[:], IMAGES[:5])
    assert_same_array(data.labels, LABELS[6:])
    with pytest.raises(PylatentError, match=r"5 images, but labels of shape \(11,\)"):
        _ = open_dataset(tmp_path, key="x_test", label_key="y_train").labels


def test_labels_of_other_kinds(tmp_path):
    names = np.array(["dog", "cat", "émeu", "ant"])[LABELS]
    save_hdf5(tmp_path / "a.h5", images=IMAGES, labels=names.astype(h5py.string_dtype()))
    for data in open_dataset(IMAGES, labels=names), open_dataset(tmp_path):
        assert [data.classes[label] for label in data.labels] == names.tolist()
    assert_same_array(open_dataset(IMAGES, labels=LABELS[:, None] * 1.0).labels, LABELS)
    measured = open_dataset(IMAGES, labels=np.eye(4)[LABELS])
    assert measured.labels is None
    assert_same_array(measured.columns["targets"], np.eye(4)[LABELS])


def test_files_of_several_splits_keep_their_labels_and_a_broken_one_fails_alone(tmp_path):
    np.save(tmp_path / "x_test.npy", IMAGES[:3])
    np.save(tmp_path / "x_train.npy", IMAGES)
    np.save(tmp_path / "y_train.npy", LABELS)
    data = open_dataset(tmp_path, split="train+test")
    assert data.labels.tolist() == [*LABELS, -1, -1, -1]
    assert open_dataset(tmp_path).labels.tolist() == [-1, -1, -1, *LABELS]
    stamp = data.inputs[0].stamp()
    os.utime(tmp_path / "y_train.npy", (1, 1))
    assert data.inputs[0].stamp() != stamp
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY")
    np.save(tmp_path / "b.npy", IMAGES)
    np.save(tmp_path / "c.npy", IMAGES / 255)
    broken, good, floats, *_ = open_dataset(tmp_path).inputs
    assert_same_array(read_forwards(good, Fitting()), IMAGES)
    for source, message in (broken, "a.npy: is damaged"), (floats, "c.npy: holds float64"):
        with pytest.raises(PylatentError, match=message):
            read_forwards(source, Fitting())


@pytest.mark.parametrize("labels", ["labels.npy", "digits_labels.npy"])
def test_labels_lie_beside_an_npy_file(tmp_path, labels):
    np.save(tmp_path / "digits.npy", IMAGES)
    np.save(tmp_path / labels, LABELS)
    assert_same_array(open_dataset(tmp_path).labels, LABELS)


def test_a_stray_array_or_late_labels_fail_when_they_are_read(tmp_path):
    np.savez(tmp_path / "a.npz", images=IMAGES)
    np.savez(tmp_path / "b.npz", images=IMAGES, labels=LABELS)
    np.savez(tmp_path / "test_mean.npz", mean=LABELS)
    _, labelled, stray = open_dataset(tmp_path).inputs
    with pytest.raises(PylatentError, match=r"b\.npz: has labels, but the first file has none"):
        labelled.columns(np.arange(0, 1))
    with pytest.raises(PylatentError, match=r"test_mean\.npz: holds mean \(11,\)"):
        _ = stray.rows


class Trap:
    def __init__(self, folder):
        self.folder = str(folder / "ran")

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_no_pickle_runs(tmp_path):
    traps = np.full((5, 8, 8), Trap(tmp_path))
    np.save(tmp_path / "a.npy", traps)
    np.savez(tmp_path / "a.npz", images=traps)
    np.savez(tmp_path / "b.npz", images=IMAGES, labels=traps[0, 0])
    torch.save(Trap(tmp_path), tmp_path / "a.pt")
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Trap(tmp_path)}))
    for file in list(tmp_path.iterdir()):
        with pytest.raises(PylatentError, match=file.name):
            len(open_dataset(file))
    assert not (tmp_path / "ran").exists()


def test_absurd_sizes_are_refused_from_the_header(tmp_path):
    shape = (10**9, 64, 64, 3)
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    (tmp_path / "a.npy").write_bytes(buffer.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("images.npy", buffer.getvalue())
    with h5py.File(tmp_path / "a.h5", "w") as opened:
        opened.create_dataset("images", shape, np.uint8, chunks=(1, 64, 64, 3))
    torch.save(torch.zeros(1).expand(shape), tmp_path / "a.pt")
    for file in tmp_path.iterdir():
        with pytest.raises(PylatentError, match=r"declares the shape \(1000000000, "):
            open_dataset(file)


def test_a_flipped_byte_in_an_npz_is_noticed(tmp_path):
    np.savez(tmp_path / "a.npz", images=random_images(200, 8, 8, 3))
    flip_byte(tmp_path / "a.npz", 30_000)
    with pytest.raises(PylatentError, match=r"a\.npz: is damaged"):
        open_dataset(tmp_path)[0]


def test_hdf5_data_in_other_files_is_not_read(tmp_path):
    IMAGES.tofile(tmp_path / "other")
    with h5py.File(tmp_path / "a.h5", "w") as opened:
        external = [(str(tmp_path / "other"), 0, IMAGES.nbytes)]
        opened.create_dataset("images", IMAGES.shape, np.uint8, external=external)
    with pytest.raises(PylatentError, match="is in other files"):
        open_dataset(tmp_path)


def test_sprites_is_split_by_position(tmp_path):
    images = torch.zeros(55_001, 3, 32, 32, dtype=torch.uint8)
    images[:, 0, 0, 0] = torch.arange(55_001) % 251
    torch.save((images, [row % 336 for row in range(55_001)]), tmp_path / "sprites.pt")
    data = open_dataset(tmp_path, split="validation", channel_order="bgr")
    assert (len(data), data.ids[0], data.labels[0]) == (5000, "sprites.pt:45000", 45_000 % 336)
    assert data[1][0, 0].tolist() == [0, 0, 45_001 % 251]
    (tmp_path / "sprites.pt").unlink()


def test_large_files_are_read_forwards_in_bounded_memory(tmp_path):
    shape = (30_000, 64, 64, 3)  # 369 MB
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, shape)[0] = 9
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.write(tmp_path / "a.npy", "images.npy")
    code = """
        import numpy, resource, sys, pylatent
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        before = peak()
        for file in sys.argv[1:]:
            data = pylatent.open_dataset(file)
            with data.inputs[0].open() as read:
                print(sum(int(chunk.images.max()) for chunk in read(numpy.arange(30_000), True)))
        print((peak() - before) // 1024)
    """
    *sums, megabytes = map(int, run_python(code, *tmp_path.iterdir()).split())
    assert sums == [9, 9]
    assert megabytes < 60


def test_notes_beside_tensors_matter_only_as_labels(tmp_path):
    images = random_images(4, 8, 8, 3)
    notes = {"classes": np.array(["a", "b"]), "boxes": [[1, 2]] * 4}
    torch.save({"x": torch.from_numpy(images), "y": [0, 1, 1, 0], **notes}, tmp_path / "a.pt")
    data = open_dataset(tmp_path)
    assert_same_array(data[:], images)
    assert data.labels.tolist() == [0, 1, 1, 0]
    with pytest.raises(PylatentError, match="Save them as numbers"):
        open_dataset(tmp_path, label_key="boxes")


def test_labels_saved_as_bytes_are_utf_8():
    data = open_dataset(random_images(2, 8, 8, 3), labels=["é".encode(), b"a"])
    assert (data.classes, data.labels.tolist()) == (["a", "é"], [1, 0])


def test_every_split_gives_a_class_name_the_same_number(tmp_path):
    names = {"train": ["cat", "dog", "emu"], "test": ["dog", "emu", "ant"]}
    for split, labels in names.items():
        np.savez(tmp_path / f"{split}.npz", images=IMAGES[:3], labels=labels)
    for split, expected in ("train", [1, 2, 3]), ("test", [2, 3, 0]), (None, [2, 3, 0, 1, 2, 3]):
        data = open_dataset(tmp_path, split=split, layout="NHWC")
        assert (data.classes, data.labels.tolist()) == (["ant", "cat", "dog", "emu"], expected)
