import ast
import io
import os
import zipfile

import numpy as np
import pytest
from helpers import assert_same_array, flip_byte, random_images, write_episode

from pylatent import PylatentError, open_dataset
from pylatent.datasets.arrays import input as arrays
from pylatent.datasets.formats import npy, npz


@pytest.fixture(params=["whole", "streamed"])
def _either_reader(request, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 40_000)
    if request.param == "streamed":
        monkeypatch.setattr(npz, "MAX_WHOLE_BYTES", 0)


@pytest.mark.usefixtures("_either_reader")
def test_rows_are_the_frames_of_all_layouts_in_order(tmp_path):
    frames = np.concatenate(
        [
            write_episode(tmp_path / "a.npz", 7, 1, "zhoubin")["sx"],
            write_episode(tmp_path / "b.npz", 1, 2, "ctallec")["observations"],
            write_episode(tmp_path / "c.npz", 12, 3, "hardmaru")["obs"],
        ]
    )
    data = open_dataset(tmp_path)
    assert (len(data), data.ids[7], data.ids[-1]) == (20, "b.npz:0", "c.npz:11")
    for rows in 3, -1, slice(None), slice(18, 2, -3), [19, 0, 7, 0], []:
        assert_same_array(data[rows], frames[rows])


@pytest.mark.usefixtures("_either_reader")
@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("order", ["C", "F"])
def test_any_compression_and_memory_order_gives_the_same_pixels(tmp_path, method, order):
    frames = random_images(9, 64, 64, 3)
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", method) as zipped,
        zipped.open("obs.npy", "w") as f,
    ):
        np.lib.format.write_array(f, np.asarray(frames, order=order), version=(2, 0))
    assert_same_array(open_dataset(tmp_path / "a.npz")[:], frames)


def test_files_are_found_once_in_natural_order_and_litter_is_passed_over(tmp_path):
    paths = ["1.npz", "2.NPZ", "10.npz", "t_2/r_9.npz", "t_2/r_10.npz", "t_10/r_9.npz", "é [x].npz"]
    for path in paths:
        write_episode(tmp_path / "data" / path, 1)
    for litter in "._1.npz", "__MACOSX/1.npz", ".ipynb_checkpoints/1.npz", "notes.txt":
        write_episode(tmp_path / "data" / litter, 1)
    write_episode(tmp_path / "elsewhere/0.npz", 1)
    (tmp_path / "data/a_link").symlink_to("t_2")
    (tmp_path / "data/t_2/loop").symlink_to("..")
    (tmp_path / "data/über").symlink_to("../elsewhere")
    assert open_dataset(tmp_path / "data").ids == [f"{path}:0" for path in [*paths, "über/0.npz"]]


@pytest.mark.usefixtures("_either_reader")
@pytest.mark.parametrize("layout", ["zhoubin", "ctallec"])
def test_one_flipped_byte_is_noticed_whichever_rows_are_read(tmp_path, layout):
    write_episode(tmp_path / "a.npz", 50, layout=layout)
    flip_byte(tmp_path / "a.npz", (tmp_path / "a.npz").stat().st_size // 2)
    with pytest.raises(PylatentError, match=r"a\.npz: is damaged"):
        open_dataset(tmp_path)[0]


def absurd_shape(file):
    header = io.BytesIO()
    shape = {"descr": "|u1", "fortran_order": False, "shape": (10**12, 64, 64, 3)}
    np.lib.format.write_array_header_1_0(header, shape)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("sx.npy", header.getvalue())


FRAMES = random_images(2, 8, 8, 3)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: file.touch(), "is damaged"),
        (lambda file: file.symlink_to("gone"), "No such file"),
        (os.mkfifo, "not a regular file"),
        (absurd_shape, r"declares the shape \(1000000000000"),
        (lambda file: np.savez(file, mus=FRAMES), "holds mus.*sx, obs, observations"),
        (lambda file: np.savez(file, sx=FRAMES, obs=FRAMES), "exactly one"),
        (lambda file: np.savez(file, obs=FRAMES / 255), "obs is float64"),
        (lambda file: np.savez(file, obs=FRAMES.astype(object)), "obs is object"),
        (lambda file: np.savez(file, obs=FRAMES[0]), r"\(8, 8, 3\).*\(T, H, W, C\)"),
    ],
)
def test_a_file_that_is_no_rollout_is_named(tmp_path, write, message):
    write(tmp_path / "a.npz")
    write_episode(tmp_path / "b.npz", 1)
    data = open_dataset(tmp_path)
    with pytest.raises(PylatentError, match=rf"\A{tmp_path}/a.npz: .*{message}.*\Z"):
        len(data)


def test_no_two_threads_parse_a_header_at_once(tmp_path, monkeypatch):
    parse, locked = ast.literal_eval, []
    monkeypatch.setattr(
        ast, "literal_eval", lambda text: locked.append(npy._parsing.locked()) or parse(text)
    )
    notes = np.array([(1, 2.5)], [("步", "i2"), ("é", "f4")])  # which takes version 3 of the format
    with pytest.warns(UserWarning, match="format 3.0"):
        np.savez(tmp_path / "a.npz", obs=np.zeros((3, 5, 7, 3), np.uint8), notes=notes)
    (episode,) = open_dataset(tmp_path).inputs
    found = episode.side_arrays()["notes"]
    assert (found.dtype, found.tolist()) == (notes.dtype, [(1, 2.5)])
    assert set(locked) == {True}
