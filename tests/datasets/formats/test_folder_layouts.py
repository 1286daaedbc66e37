"""What folders stand for, loose and in archives."""

import shutil

import pytest
from sources import picture, tar, write, write_files, zipped

from pylatent import PylatentError, open_dataset

# Each image's folder, with its split and class.
LAYOUTS = {
    "dev": "train/cat train cat, train/dog train dog, dev/dog dev dog",
    "unlabeled": "train/cat train cat, train/dog train dog, unlabeled unlabeled -",
    "samples": "train/cat train cat, test/dog test dog, samples/epoch1 samples -",
    "another split": "train/a train a, train/b train b, val/b val b, holdout/b holdout b",
    "flat splits": "train train -, test test -, misc misc -",
    "coco": "train2017 train -, val2017 val -, unlabeled2017 unlabeled2017 -",
    "yolo": "train/images train -, valid/images val -",
    "doubled": "seg_train/seg_train/a train a, seg_train/seg_train/b train b, "
    "seg_test/seg_test/b test b, seg_pred/seg_pred seg_pred -",
    "tiny imagenet": "train/n1/images train n1, train/n2/images train n2, val/images val -",
    "one class deep": "train/a train a, train/b train b, val/b/x val b, val/b/y val b",
    "classes first": "cat/train train cat, cat/test test cat, dog/train train dog",
    "a class named train": "bus - bus, train - train, test - test, x - x, y - y",
    "vehicles": "train/bus train bus, train/train train train, val/train val train",
    "a banner beside": "data - -, data/train/cat train cat, data/train/dog train dog",
    "clips": "bus/v1 - bus, train/v2 - train, train/v3 - train",
    "wrapped": "a/b/cat - cat, a/b/dog/deep - dog",
}
FORMS = {
    "loose": write_files,
    "tar": lambda folder, files: write(folder / "all.tar", tar(files)),
    "zip": lambda folder, files: write(folder / "all.zip", zipped(files)),
    "a zip each": lambda folder, files: write_files(
        folder, {f"part-{n}.zip": zipped(dict([item])) for n, item in enumerate(files.items())}
    ),
}


def numbers(data):
    """The number in each image's name."""
    return [int(name.rpartition("/")[2].partition(".")[0]) for name in data.ids]


def write_folders(root, folders, form="loose"):
    FORMS[form](root, {f"{folder}/{n}.png": picture(n) for n, folder in enumerate(folders)})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_and_classes(tmp_path, layout, form):
    folders, splits, classes = zip(*map(str.split, LAYOUTS[layout].split(",")), strict=True)
    write_folders(tmp_path, folders, form)
    data = open_dataset(tmp_path)
    assert list(data.classes) == sorted(set(classes) - {"-"})
    if data.classes:
        names = [[*data.classes, "-"][label] for label in data.labels]
        assert names == [classes[number] for number in numbers(data)]
    assert set(data.splits) == set(splits) - {"-"}
    for split in data.splits:
        found = sorted(numbers(open_dataset(tmp_path, split=split)))
        assert found == [number for number, name in enumerate(splits) if name == split]


@pytest.mark.parametrize("form", ["loose", "zip"])
@pytest.mark.parametrize(
    ("folders", "levels", "classes"),
    [
        (["train/red", "train/blue", "bus/red"], "class", ["bus", "train"]),
        (["train/red", "train/blue", "bus/red"], "split/class", ["blue", "red"]),
        (["data/train/a", "data/test/b", "docs/img"], "any/split/class", ["a", "b"]),
        (["train_cats", "train_dogs", "test_cats"], "none", []),
    ],
)
def test_an_ambiguous_layout_asks(tmp_path, form, folders, levels, classes):
    write_folders(tmp_path, folders, form)
    with pytest.raises(PylatentError, match=f"{tmp_path}: of its folders.*`folders"):
        open_dataset(tmp_path)
    assert list(open_dataset(tmp_path, folders=levels).classes) == classes


def test_dev_stands_in_for_a_missing_val(tmp_path):
    write_folders(tmp_path, ["train", "dev"])
    assert open_dataset(tmp_path, split="validation").ids == ["dev/1.png"]
    write(tmp_path / "val/2.png", picture(2))
    assert open_dataset(tmp_path, split="val").ids == ["val/2.png"]


@pytest.mark.parametrize("form", ["loose", "tar", "zip"])
@pytest.mark.parametrize("bee", ["bee/", "bee/.gitkeep", "bee/README.md", "bee/x/", "bee/a.tmp"])
def test_an_empty_class_folder_keeps_its_number(tmp_path, form, bee):
    files = {"ant/0.png": picture(0), "cat/1.png": picture(1), "annotations/a.json": b"", bee: b""}
    write_files(
        tree := tmp_path / "loose", {path: x for path, x in files.items() if path[-1] != "/"}
    )
    (tree / bee.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
    source = tree if form == "loose" else shutil.make_archive(tmp_path / "all", form, tree)
    data = open_dataset(source, exclude="*.tmp")
    assert (data.classes, data.labels.tolist()) == (["ant", "bee", "cat"], [0, 2])
    assert "no images, but keep their numbers: bee" in data.notes[0]
    (tree / "ant/empty").mkdir()
    assert open_dataset(tree / "ant").labels is None


def test_an_archive_for_each_numbered_class(tmp_path):
    write_files(tmp_path, {f"{n}.zip": zipped({f"{n}/a.png": picture(n)}) for n in range(3)})
    assert open_dataset(tmp_path).labels.tolist() == [0, 1, 2]
    with pytest.raises(PylatentError, match="no folders at the level of class"):
        open_dataset(tmp_path, folders="any/class")


@pytest.mark.parametrize(
    ("paths", "classes"),
    [
        (["00000/00001.png", "01000/01001.png"], []),
        (["00000/000000001.png", "00001/000010001.png"], []),
        (["00000/00000_00001.png", "00001/00000_00001.png"], ["00000", "00001"]),
        (["0/1.png", "1/2.png"], ["0", "1"]),
    ],
)
def test_folders_that_only_count_images_are_no_classes(tmp_path, paths, classes):
    write_files(tmp_path, dict.fromkeys(paths, picture(0)))
    assert list(open_dataset(tmp_path).classes) == classes


def test_class_folders_beside_labelled_shards_are_not_mixed(tmp_path):
    write_folders(tmp_path, ["cat", "dog"])
    write(tmp_path / "0.tar", tar({"9.png": picture(9), "9.cls": b"1"}))
    with pytest.raises(PylatentError, match="`folders='none'`"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, folders="none").labels.tolist() == [1, -1, -1]


@pytest.mark.parametrize("pack", [None, tar, zipped])
def test_celebas_lists_apply_to_names_with_dots(tmp_path, pack):
    images = {"a.1.png": picture(0), "a.2.png": picture(1)}
    write_files(tmp_path, {"a.tar" if pack is tar else "a.zip": pack(images)} if pack else images)
    write(tmp_path / "identity_CelebA.txt", b"a.1.jpg 5\na.2.jpg 7\n")
    assert open_dataset(tmp_path).labels.tolist() == [4, 6]


def test_celebas_lists_apply_to_its_zip_and_name_what_is_absent(tmp_path):
    write(
        tmp_path / "img.zip", zipped({f"img_align_celeba/{n}.jpg": picture(n) for n in (1, 2, 3)})
    )
    lists = {
        "list_eval_partition.txt": b"1.jpg 0\n2.jpg 2\n3.jpg 2\n4.jpg 1\n",
        "identity_CelebA.txt": b"1.jpg 5\n2.jpg 7\n3.jpg 9\n",
    }
    write_files(tmp_path, lists)
    assert open_dataset(tmp_path, split="test").labels.tolist() == [6, 8]
    with pytest.raises(PylatentError, match=r"4\.jpg: is missing"):
        open_dataset(tmp_path, split="val")[:]
    assert len(open_dataset(tmp_path, exclude="4.jpg")[:]) == 3
