"""A format is one file and one line of the table. These are those of docs/architecture.md."""

import json
import re
import struct

import numpy as np
import pyarrow.parquet
import pytest
import torch
from helpers import ROOT, assert_same_array, pixel_model, random_images, stored_images
from sources import encoded, write

import pylatent
from pylatent.datasets import formats

IMAGES = random_images(5, 4, 4, 3)
CAPTIONS = ["a cat", "", "=1+1", "naïve\n猫", "last"]


def write_album(file, images, captions, name):
    header = {
        "lengths": list(map(len, images)),
        "captions": captions,
        "classes": [name] * len(images),
    }
    write(file, json.dumps(header).encode() + b"\n" + b"".join(images))


@pytest.fixture(autouse=True)
def formats_of_the_manual():
    before, module = formats.FORMATS.copy(), {"__package__": "pylatent.datasets.formats"}
    page = (ROOT / "docs/architecture.md").read_text()
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, module)
    formats.FORMATS.extend([module["RAW"], module["ALBUM"]])
    yield
    formats.FORMATS[:] = before


@pytest.fixture
def store(tmp_path):
    files = list(map(encoded, IMAGES))
    write(tmp_path / "in/0.album", b"damaged")
    captions = [CAPTIONS[0], "x", *CAPTIONS[1:3]]
    write_album(tmp_path / "in/a.album", [files[0], b"bad", *files[1:3]], captions, "dog")
    write_album(tmp_path / "in/b.album", files[3:], CAPTIONS[3:], "cat")
    return pylatent.extract(tmp_path / "in", pixel_model(), tmp_path / "out", allow_skips=True)


def test_text_stays_with_its_rows_around_a_bad_image(store, tmp_path):
    assert list(stored_images(store).values()) == IMAGES.tolist()
    assert list(store.manifest["failures"]) == ["0.album", "a.album:1"]
    assert store["labels"][:].tolist() == [1, 1, 1, 0, 0]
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


def test_an_array_format_gets_splits_and_extraction(tmp_path):
    for name, images in ("train", IMAGES[:3]), ("test", IMAGES[3:]):
        write(tmp_path / f"in/{name}.rgb", struct.pack("<3I", *images.shape[:3]) + images.tobytes())
    data = pylatent.open_dataset(tmp_path / "in", split="train+test")
    assert_same_array(data[:], IMAGES)
    store = pylatent.extract(data, pixel_model(), tmp_path / "out")
    assert (store.manifest["source"]["format"], store.ids[3]) == ("raw", "test.rgb:0")
    assert list(stored_images(store).values()) == IMAGES.tolist()
