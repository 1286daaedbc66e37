"""Loose files are read in groups, but each is stored, or fails, by itself."""

import io

import pytest
from helpers import frames_encoded, pixel_model, random_images, stored_images
from PIL import Image
from sources import encoded, write

from pylatent import PylatentError, extract, open_dataset, verify
from pylatent.datasets.formats.images import collection
from pylatent.extraction import plan

IMAGES = random_images(40, 4, 4, 3)
BAD, ANIMATED = (0, 4, 5, 10, 11, 12, 13, 14, 39), (9, 15)  # at the ends of groups, and a whole one


def name(number):
    return f"{'ab'[number // 20]}/{number}.png"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "GROUP_FILES", 5)
    monkeypatch.setattr(plan, "UNIT_ROWS", 7)
    for number, image in enumerate(IMAGES):
        data = encoded(image)
        if number in ANIMATED:
            frames, file = [Image.fromarray(x) for x in (image, ~image)], io.BytesIO()
            frames[0].save(file, "PNG", save_all=True, append_images=frames[1:])
            data = file.getvalue()
        write(tmp_path / "in" / name(number), data[:40] if number in BAD else data)
    return tmp_path / "in"


def assert_holds(store, numbers):
    assert stored_images(store) == {name(number): IMAGES[number].tolist() for number in numbers}
    assert list(store.ids) == list(map(name, numbers))
    assert store["labels"][:].tolist() == [number // 20 for number in numbers]


# Whole groups go to each of 2 ranks, and parts of each group to each of 3 or 9.
@pytest.mark.parametrize("ranks", [1, 2, 3, 9])
def test_bad_and_animated_files_cost_only_their_rows(source, tmp_path, ranks):
    def run():
        options = [{"share": f"{rank}/{ranks}", "allow_skips": True} for rank in range(ranks)]
        stores = [extract(source, pixel_model(), tmp_path / "out", **each) for each in options]
        return stores[-1], sum(map(frames_encoded, stores))

    good = [number for number in range(40) if number not in BAD]
    store, encoded_rows = run()
    assert_holds(store, good)
    assert (encoded_rows, set(store.manifest["failures"])) == (len(good), set(map(name, BAD)))
    (animations,) = store.manifest["ignored"].values()
    assert animations["examples"] == list(map(name, ANIMATED))

    for number in BAD:
        write(source / name(number), encoded(IMAGES[number]))
    store, encoded_rows = run()
    assert_holds(store, range(40))
    assert encoded_rows == len(BAD)
    assert "encoded again" in verify(store, model=pixel_model())[-1]


def test_two_workers_share_the_groups(source, tmp_path):
    store = extract(source, pixel_model(), tmp_path / "out", devices="cpu,cpu", allow_skips=True)
    assert_holds(store, [number for number in range(40) if number not in BAD])


def test_a_listed_name_that_no_file_can_have_fails_by_name(tmp_path):
    write(tmp_path / "images/a/0.png", encoded(IMAGES[0]))
    write(tmp_path / "labels/train1.txt", b"a/0.png\na/\0.png\n")
    with pytest.raises(PylatentError, match=r"a/\\x00.png: is missing"):
        open_dataset(tmp_path, split="train")[:]
