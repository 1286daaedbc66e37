"""A format is one file and one line of the table. docs/architecture.md has the array example."""

import json
import re
import struct
from functools import cached_property

import numpy as np
import pyarrow.parquet
import pytest
import torch
from helpers import ROOT, assert_same_array, pixel_model, random_images, stored_images
from sources import encoded, write

import pylatent
from pylatent.datasets import Dataset, formats
from pylatent.datasets.encoded import EncodedInput
from pylatent.datasets.format import Format, by_suffix, choose_files
from pylatent.datasets.gather import InputTable
from pylatent.datasets.input import Column
from pylatent.io.files import File

IMAGES = random_images(5, 4, 4, 3)
CAPTIONS = ["a cat", "", "=1+1", "naïve\n猫", "last"]


class Album(EncodedInput):
    """A JSON header of lengths and captions, then the image files end to end."""

    @cached_property
    def _header(self):
        with self.file.pinned(), self.file.path.open("rb") as opened:
            (size,) = struct.unpack("<I", opened.read(4))
            return json.loads(opened.read(size)), 4 + size

    @property
    def extents(self):
        header, start = self._header
        lengths = np.array(header["lengths"])
        return np.stack([start + lengths.cumsum() - lengths, lengths], 1)

    def columns(self, rows):
        return {"caption": np.array(self._header[0]["captions"], object)[rows]}


def open_albums(listing, paths, options):
    chosen, splits = choose_files(listing, paths, options)
    table = InputTable([Album(File(listing.root / path), path, options) for path in chosen])
    columns = {"caption": Column("str")}
    return Dataset(listing.source, table, is_encoded=True, label_columns=columns, splits=splits)


def write_album(file, images, captions):
    header = json.dumps({"lengths": list(map(len, images)), "captions": captions}).encode()
    write(file, struct.pack("<I", len(header)) + header + b"".join(images))


@pytest.fixture
def add_format():
    before = formats.FORMATS.copy()
    yield formats.FORMATS.append
    formats.FORMATS[:] = before


@pytest.fixture
def store(tmp_path, add_format):
    add_format(Format("album", ".album files", by_suffix(".album"), open_albums))
    files = list(map(encoded, IMAGES))
    write_album(
        tmp_path / "in/a.album", [files[0], b"bad", *files[1:3]], [CAPTIONS[0], "x", *CAPTIONS[1:3]]
    )
    write_album(tmp_path / "in/b.album", files[3:], CAPTIONS[3:])
    return pylatent.extract(tmp_path / "in", pixel_model(), tmp_path / "out", allow_skips=True)


def test_text_stays_with_its_rows_around_a_bad_image(store, tmp_path):
    assert list(stored_images(store).values()) == IMAGES.tolist()
    assert list(store.manifest["failures"]) == ["a.album:1"]
    assert (store["caption"][:].tolist(), store["caption"][3]) == (CAPTIONS, CAPTIONS[3])
    assert "encoded again" in pylatent.verify(store, model=pixel_model())[-1]
    (tmp_path / "in/b.album").unlink()
    options = {"allow_skips": True, "prune": True}
    pruned = pylatent.extract(tmp_path / "in", pixel_model(), store.path, **options)
    assert pruned["caption"][:].tolist() == CAPTIONS[:3]


def test_text_reaches_a_data_loader_and_exports(store, tmp_path):
    assert store[2]["caption"] == CAPTIONS[2]
    assert [batch["caption"] for batch in torch.utils.data.DataLoader(store, 5)] == [CAPTIONS]
    pylatent.export(store, "npy", tmp_path / "npy")
    assert np.load(tmp_path / "npy/caption.npy").tolist() == CAPTIONS
    pylatent.export(store, "parquet", tmp_path / "a.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet")["caption"].to_pylist() == CAPTIONS


def test_the_manuals_example_is_a_working_format(tmp_path, add_format):
    page = (ROOT / "docs/architecture.md").read_text()
    module = {"__package__": "pylatent.datasets.formats"}
    exec(re.search(r"### A format.*?```python\n(.*?)```", page, re.DOTALL)[1], module)
    add_format(module["RAW"])
    for name, images in ("train", IMAGES[:3]), ("test", IMAGES[3:]):
        write(tmp_path / f"in/{name}.rgb", struct.pack("<3I", *images.shape[:3]) + images.tobytes())
    data = pylatent.open_dataset(tmp_path / "in", split="train+test")
    assert_same_array(data[:], IMAGES)
    store = pylatent.extract(data, pixel_model(), tmp_path / "out")
    assert (store.manifest["source"]["format"], store.ids[3]) == ("raw", "test.rgb:0")
    assert list(stored_images(store).values()) == IMAGES.tolist()
