"""WebDataset and TFRecords."""

import json
import pickle

import numpy as np
import pytest
from helpers import assert_same_array, counts, flip_byte, pixel_model, random_images, stored_images
from sources import decoded, encoded, picture, read_forwards, tar, tfrecord, write

from pylatent import PylatentError, extract, open_dataset
from pylatent.images.fit import Fitting

FILES = [encoded(image, "JPEG") for image in random_images(7, 10, 12, 3)]
FRAMES = np.stack([decoded(file) for file in FILES])
LABELS = [0, 999, 5, -1, 7, 7, 1]


def webdataset(files=FILES):
    members = {"README.txt": b"notes"}
    for number, (file, label) in enumerate(zip(files, LABELS, strict=True)):
        members |= {f"./d/{9 - number}.cls": b"%d\n" % label} if label >= 0 else {}
        members |= {f"./d/._{9 - number}.JPG": b"litter", f"./d/{9 - number}.JPG": file}
    return tar(members)


def tfrecords(files=FILES):
    def record(file, label):
        labelled = {"image/class/label": label + 1} if label >= 0 else {}
        return tfrecord({"image/object/bbox/xmin": 0.5, "image/encoded": file, **labelled})

    return b"".join(map(record, files, LABELS))


SHARDS = {
    "{}-000.tar": webdataset,
    "{}-000.tar.gz": webdataset,
    "{}-00000-of-00001": tfrecords,
    "{}.tfrecord.gz": tfrecords,
}


@pytest.mark.parametrize("name", SHARDS)
def test_frames_labels_ids_and_splits(tmp_path, name, set_threads):
    set_threads(2)
    write(tmp_path / name.format("train"), SHARDS[name]())
    write(tmp_path / name.format("validation"), SHARDS[name](FILES[::-1]))
    data = open_dataset(tmp_path, split="val+train")
    assert data.labels.tolist() == LABELS * 2
    assert data.ids[8] == f"{name.format('train')}:{'d/8' if 'tar' in name else 1}"
    frames = np.concatenate([FRAMES[::-1], FRAMES])
    for rows in slice(None), [13, 2, 9, 2], 5:
        assert_same_array(data[rows], frames[rows])
    shard = pickle.loads(pickle.dumps(open_dataset(tmp_path).inputs[0]))
    assert_same_array(read_forwards(shard, Fitting(), start=2), FRAMES[2:])
    assert shard.columns(np.arange(1, 5))["labels"].tolist() == LABELS[1:5]


@pytest.mark.parametrize("name", SHARDS)
def test_a_broken_image_costs_only_its_row(tmp_path, name):
    write(tmp_path / name.format("a"), SHARDS[name]([*FILES[:4], FILES[4][:-60], *FILES[5:]]))
    data = open_dataset(tmp_path, size=(10, 12))
    for chosen, rows, row in (data, range(7), 4), (data.subset([1, 4, 6]), [1, 4, 6], 1):
        bad = {}
        frames = read_forwards(chosen.inputs[0], data.fitting, errors=bad)
        assert_same_array(frames, np.stack([FRAMES[n] for n in rows if n != 4]))
        assert list(bad) == [row]
        assert bad[row].startswith(f"{tmp_path}/{data.ids[4]}: is damaged")
    with pytest.raises(PylatentError, match="truncated"):
        data[4]


@pytest.mark.parametrize("name", SHARDS)
@pytest.mark.parametrize("kept", [0.001, 0.3])
def test_a_shard_that_is_cut_short_fails_when_it_is_read(tmp_path, name, kept):
    whole = write(tmp_path / name.format("b"), SHARDS[name]()).read_bytes()
    (tmp_path / name.format("a")).write_bytes(whole[: int(len(whole) * kept) + 1])
    cut, good = open_dataset(tmp_path).inputs
    assert good.columns(np.arange(0, 7))["labels"].tolist() == LABELS
    with pytest.raises(PylatentError, match=f"{cut.path}: is damaged"):
        _ = cut.rows


def test_a_tar_that_ends_or_is_damaged_between_members_is_noticed(tmp_path):
    whole = tar({"a.png": b"1", "b.png": b"2"})
    for data in whole[:1024], whole[:1024] + b"x" + whole[1025:]:
        with pytest.raises(PylatentError, match="cut short, or a member's header is damaged"):
            len(open_dataset(write(tmp_path / "a.tar", data)))


def test_several_images_a_sample_need_a_key(tmp_path):
    write(tmp_path / "a.tar", tar({"1.jpg": FILES[0], "1.depth.jpg": FILES[1], "1.kind": b"4"}))
    with pytest.raises(PylatentError, match=r"jpg and depth\.jpg.*`key"):
        open_dataset(tmp_path)
    data = open_dataset(tmp_path, key="depth.jpg", label_key="kind")
    assert data.labels.tolist() == [4]
    assert_same_array(data[:], FRAMES[1:2])


def test_labels_that_start_late_are_not_lost(tmp_path):
    for shard in range(3):
        members = {f"{n}.jpg": FILES[0] for n in range(20)}
        write(tmp_path / f"{shard}.tar", tar(members | ({"19.cls": b"4"} if shard == 1 else {})))
    assert open_dataset(tmp_path / "1.tar").labels.tolist() == [-1] * 19 + [4]
    with pytest.raises(PylatentError, match="`label_key='cls'`"):
        len(open_dataset(tmp_path))
    assert open_dataset(tmp_path, label_key="cls").labels.tolist() == [-1] * 39 + [4] + [-1] * 20
    with pytest.raises(PylatentError, match="has no kind"):
        open_dataset(tmp_path, label_key="kind")


def test_both_checksums_of_a_record_are_checked(tmp_path):
    file = write(tmp_path / "train-00000-of-00001", tfrecords())
    flip_byte(file, 40)
    bad, data = {}, open_dataset(tmp_path)
    frames = read_forwards(data.inputs[0], Fitting(), errors=bad)
    assert_same_array(frames, FRAMES[1:])
    assert (list(bad), "fails its checksum" in bad[0]) == ([0], True)
    assert data.labels.tolist() == [-1, *LABELS[1:]]
    flip_byte(file, 5)
    with pytest.raises(PylatentError, match="length fails its checksum"):
        len(open_dataset(tmp_path))


def test_index_json_gives_the_counts_and_is_held_to_them(tmp_path):
    counts = {
        "train-00000-of-00001": 7,
        "validation-00000-of-00002": 6,
        "validation-00001-of-00002": 1,
    }
    for name in list(counts)[:2]:
        write(tmp_path / name, tfrecords())
    write(tmp_path / "index.json", json.dumps({"record_counts": counts}).encode())
    assert_same_array(open_dataset(tmp_path, split="train")[:], FRAMES)
    with pytest.raises(PylatentError, match=r"00001-of-00002: is missing"):
        len(open_dataset(tmp_path))
    data = open_dataset(tmp_path / "validation-00000-of-00002")
    assert len(data) == 6
    with pytest.raises(PylatentError, match=r"has 7 records, but index\.json says 6"):
        data[0]


def test_other_features_are_named_and_their_labels_kept(tmp_path):
    write(tmp_path / "a/x.tfrecords", tfrecord({"image": FILES[0], "label": 0}))
    with pytest.raises(PylatentError, match=r"but image, label.*`key"):
        open_dataset(tmp_path / "a")
    assert open_dataset(tmp_path / "a", key="image", label_key="label").labels.tolist() == [0]
    write(tmp_path / "b/x.tfrecords", tfrecord({"image/encoded": FILES[0], "image/class/label": 0}))
    with pytest.raises(PylatentError, match="`label_key='image/class/label'`"):
        _ = open_dataset(tmp_path / "b").labels


def test_a_sample_without_the_chosen_image_fails_by_name(tmp_path):
    members = {"0.cls": b"3", "0.jpg": FILES[0], "0.depth.jpg": FILES[1], "1.jpg": FILES[2]}
    data = open_dataset(write(tmp_path / "a.tar", tar(members)), key="depth.jpg")
    assert data.labels.tolist() == [3, -1]
    with pytest.raises(PylatentError, match=r"a\.tar:1: its depth\.jpg is missing"):
        data[1]


def test_plain_and_gzipped_shards_are_each_read_once(tmp_path):
    for name in "a.tar", "a.tar.gz", "b.tar.gz":
        write(tmp_path / name, tar({"0.jpg": FILES[0], "0.json": b"{}"}))
    write(tmp_path / "a_stats.json", b"{}")
    assert open_dataset(tmp_path).ids == ["a.tar:0", "b.tar.gz:0"]
    write(tmp_path / "preview.jpg", FILES[0])
    assert open_dataset(tmp_path).ids == ["a.tar:0", "b.tar.gz:0", "preview.jpg"]


def test_imagenets_archives_are_passed_over_beside_its_folders(tmp_path):
    for path in "train/n1/a.JPEG", "train/n2/b.JPEG", "val/n2/v.JPEG":
        write(tmp_path / path, FILES[0])
    write(tmp_path / "ILSVRC2012_img_train.tar", tar({"n1.tar": tar({"a.JPEG": FILES[0]})}))
    write(tmp_path / "ILSVRC2012_img_val.tar", tar({"v.JPEG": FILES[0]}))
    write(tmp_path / "ILSVRC2012_devkit_t12.tar.gz", tar({"devkit/readme.txt": b""}))
    data = open_dataset(tmp_path, split="val")
    assert (list(data.ids), data.labels.tolist()) == (["val/n2/v.JPEG"], [1])


@pytest.mark.parametrize("suffixes", [("cls", "jpg"), ("jpg", "cls")])
def test_a_key_that_comes_again_starts_another_sample(tmp_path, suffixes):
    keys, labels = ["a", "b", "a", "a#2", "b", "c", "a"], [0, -1, 2, 3, 4, 5, -1]
    members = [
        (f"{key}.{suffix}", file if suffix == "jpg" else b"%d" % label)
        for key, file, label in zip(keys, FILES, labels, strict=True)
        for suffix in suffixes
        if suffix == "jpg" or label >= 0
    ]
    data = open_dataset(write(tmp_path / "0.tar", tar(members)))
    assert data.labels.tolist() == labels
    assert_same_array(data[:], FRAMES)
    assert data.ids == [f"0.tar:{key}" for key in ("a", "b", "a##2", "a#2", "b#2", "c", "a#3")]


def test_labels_that_are_apart_from_their_images_follow_repeated_keys(tmp_path):
    def part(start):
        labels = [(f"{n}.cls", b"%d" % (start + n)) for n in range(2)]
        return labels + [(f"{n}.jpg", FILES[start + n]) for n in range(2)]

    data = open_dataset(write(tmp_path / "0.tar", tar(part(0) + part(2))))
    assert data.labels.tolist() == [0, 1, 2, 3]
    assert_same_array(data[:], FRAMES[:4])


def test_a_name_that_repeats_within_a_sample_leaves_the_first_image_its_label(tmp_path):
    members = [("a.jpg", FILES[0]), ("a.cls", b"1"), ("a.jpg", FILES[1]), ("a.cls", b"2")]
    data = open_dataset(write(tmp_path / "0.tar", tar(members)))
    assert (data.labels[0], counts(data.ignored)) == (1, {"second label of a sample": 1})
    assert_same_array(data[0], FRAMES[0])
    with pytest.raises(PylatentError, match=r"0\.tar:a: has the name of an earlier member"):
        data[1]


def test_samples_of_one_key_are_each_stored_under_their_id(tmp_path):
    write(tmp_path / "in/0.tar", tar([(f"{key}.png", picture(n)) for n, key in enumerate("aba")]))
    store = extract(tmp_path / "in", pixel_model(), tmp_path / "out")
    ids = "0.tar:a", "0.tar:b", "0.tar:a#2"
    assert stored_images(store) == {x: decoded(picture(n)).tolist() for n, x in enumerate(ids)}


def labelled(*texts, suffix="label"):
    members = {f"{n}.{suffix}": text for n, text in enumerate(texts)}
    return members | {f"{n}.jpg": FILES[n] for n in range(len(texts))}


@pytest.mark.parametrize("text", [b"tabby cat", b"0.5", b"9" * 30])
def test_label_members_are_not_classes_unless_all_are_numbers(tmp_path, text):
    members = labelled(b"12", text)
    data = open_dataset(write(tmp_path / "0.tar", tar(members)))
    assert_same_array(data[:], FRAMES[:2])
    assert (data.labels, counts(data.ignored)) == (None, {"label that is not a class number": 2})
    data = open_dataset(write(tmp_path / "0.tar", tar({"1.cls": b"7"} | members)))
    assert data.labels.tolist() == [-1, 7]


def test_text_fails_by_name_where_class_numbers_are_expected(tmp_path):
    message = r"1\.tar: 1\.{0} is not a class's number.*`exclude='\*\.{0}'`".format
    write(tmp_path / "1.tar", tar(labelled(b"1", b"cat", suffix="cls")))
    with pytest.raises(PylatentError, match=message("cls")):
        len(open_dataset(tmp_path))
    write(tmp_path / "0.tar", tar(labelled(b"1", b"2")))
    write(tmp_path / "1.tar", tar(labelled(b"1", b"cat")))
    for label_key in None, "label":
        with pytest.raises(PylatentError, match=message("label")):
            len(open_dataset(tmp_path, label_key=label_key))
    with pytest.raises(PylatentError, match=message("label")):
        len(open_dataset(tmp_path / "1.tar", label_key="label"))
    assert len(open_dataset(tmp_path, exclude="*.label")) == 4
