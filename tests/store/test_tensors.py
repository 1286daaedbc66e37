import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same_array

from pylatent import PylatentError
from pylatent.store import tensors
from pylatent.store.tensors import MappedFile, serialize, text_arrays

ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def with_header(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_every_dtype_and_shape_reads_back_read_only(tmp_path):
    arrays = {code: np.arange(6).astype(code).reshape(2, 3) for code in "?bBhHiIqQefd"}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 3), np.float32)}
    (tmp_path / "a").write_bytes(b"".join(serialize(arrays, {"recipe": "x"})))
    file = MappedFile(tmp_path / "a")
    assert (file.names(), file.metadata) == (sorted(arrays), {"recipe": "x"})
    for name, array in arrays.items():
        assert_same_array(file[name], array)
        assert not file[name].flags.writeable


@pytest.mark.parametrize("metadata", [None, {"recipe": "x"}])
def test_files_have_the_bytes_that_safetensors_writes(metadata):
    arrays = {code: np.arange(6).astype(code).reshape(2, 3).T for code in "?bBhHiIqQefd"}
    arrays |= {"scalar": np.array(1.5), 'é/"': np.zeros((0, 3), "f4"), "big": np.ones(3, ">i4")}
    dense = {name: array.copy() for name, array in arrays.items()}
    assert b"".join(serialize(arrays, metadata)) == safetensors.numpy.save(dense, metadata)
    wide = {name: x.astype("i8") if x.dtype.kind == "i" else x for name, x in dense.items()}
    assert b"".join(serialize(arrays, metadata, True)) == safetensors.numpy.save(wide, metadata)


@pytest.mark.parametrize("texts", [[], ["a", "", "bc", "", "", "", "é", "\udcff", "d", "e"]])
def test_text_reads_back_across_blocks(tmp_path, monkeypatch, texts):
    monkeypatch.setattr(tensors, "_TEXTS_AT_ONCE", 3)
    (tmp_path / "a").write_bytes(b"".join(serialize(text_arrays("x", texts))))
    file = MappedFile(tmp_path / "a")
    assert list(file.texts("x")) == file.texts("x")[:] == texts
    assert file["x_bytes"].tobytes() == os.fsencode("".join(texts))
    assert file["x_offsets"].dtype == np.int64


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"abc",
        b"\xff" * 20,
        with_header(b"{"),
        with_header(b"\xff{}"),
        with_header(b"[" * 100_000),
        with_header([]),
        with_header({"a": 1}),
        with_header({"a": ENTRY, "__metadata__": 1}),
        with_header({"b": ENTRY}),
        with_header({"a": ENTRY, "b": ENTRY}),
        with_header({"a": ENTRY}, bytes(7)),
        with_header({"a": ENTRY}, bytes(9)),
        *(
            with_header({"a": ENTRY | change})
            for change in [
                {"dtype": "O"},
                {"dtype": []},
                {"shape": [3]},
                {"shape": [-1]},
                {"shape": [2**70]},
                {"shape": "2"},
                {"data_offsets": [-8, 8]},
                {"data_offsets": [0, 2**70]},
                {"data_offsets": [0.0, 8.0]},
                {"data_offsets": [0]},
            ]
        ),
    ],
    ids=lambda content: repr(content[8:70]),
)
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(PylatentError, match="file: is missing or damaged"):
        MappedFile(tmp_path / "file")["a"]


def test_a_pipe_a_folder_and_a_missing_file_are_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for file in tmp_path / "pipe", tmp_path, tmp_path / "none":
        with pytest.raises(PylatentError, match=f"{file.name}: is missing or damaged"):
            MappedFile(file)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
def test_a_map_holds_no_descriptor_and_lasts_as_long_as_its_arrays(tmp_path):
    file, maps = tmp_path / "a", Path("/proc/self/maps")
    file.write_bytes(b"".join(serialize({"a": np.arange(3)})))
    arrays = [MappedFile(file)["a"] for _ in range(50)]
    assert not any(link.resolve() == file for link in Path("/proc/self/fd").iterdir())
    assert maps.read_text().count(str(file)) == 50
    assert arrays[0].tolist() == [0, 1, 2]
    del arrays
    assert str(file) not in maps.read_text()


def test_arrays_keep_their_values_when_their_pages_are_released(tmp_path):
    safetensors.numpy.save_file({"x": (values := np.arange(5000))}, file := tmp_path / "file")
    mapped = MappedFile(file)
    assert_same_array(held := mapped["x"], values)
    mapped.release_pages()
    assert_same_array(held, values)
