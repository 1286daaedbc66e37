"""Each file is stored, used as metadata, failed by name or listed as ignored."""

import os
import sys

import numpy as np
import pytest
from helpers import EXAMPLES, counts, pixel_model, random_images, run, write_episode
from PIL import Image
from sources import encoded, picture, tar, tfrecord, write, write_files, write_mnist, zipped

import pylatent
from pylatent import PylatentError, extract, open_dataset


def command(*arguments, **options):
    return run(sys.executable, "-m", "pylatent", *arguments, **options)


def test_the_summary_info_and_verify_say_what_was_found_and_ignored(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    files = {"train/cat/a.png": picture(0), "train/cat/a-mask.png": b"", "odd\n\x1b[2J.txt": b""}
    files |= {
        ".git/a": b"",
        ".git/b/c": b"",
        "test.zip": zipped({"dog/b": picture(1), "c.csv": b""}),
    }
    write_files(source, files)
    options = "--exclude", "*-mask.png", "--exclude", "nothing"
    results = [
        command("extract", source, "--model", EXAMPLES / "vae", "--out", out, *options),
        command("info", out),
        command("info", source, *options),
        command("verify", out),
    ]
    steps = "Loading", "Listing", "Checking", "Encoding", "Verifying"
    for result in results:
        assert result.returncode == 0
        assert all(line.startswith(steps) for line in result.stderr.splitlines())
        assert {
            "Ignored: 1 (excluded): train/cat/a-mask.png",
            "Ignored: 2 (hidden or system file): .git/a, .git/b/c",
            r"Ignored: 2 (not an image): odd\n\x1b[2J.txt, test.zip/c.csv",
        } < set(result.stdout.splitlines())
    for result in results[:3]:
        assert "Splits: 2 (test, train)\nClasses: 2 (cat, dog)" in result.stdout
    write_files(source, {"train/ant/c.png": picture(2), "train/dog/d.png": picture(3)})
    again = command("extract", source, "--model", EXAMPLES / "vae", "--out", out, *options)
    assert "renumbered: cat was 0 and is 1, dog was 1 and is 2" in again.stdout


def test_an_error_shows_a_files_name_on_one_line_without_its_escapes(tmp_path):
    write_files(tmp_path / "in", {"a.png": picture(0), "b\n\x1b]0;x\x07.png": b"", "c.png": b""})
    with pytest.raises(PylatentError) as error:
        extract(tmp_path / "in", pixel_model(), tmp_path / "out")
    first, second = str(error.value).splitlines()
    assert (r"in/b\n\x1b]0;x\x07.png: is empty" in first, "c.png" in second) == (True, True)


@pytest.mark.usefixtures("bucket")  # so that no client that starts can look elsewhere
def test_a_url_for_what_is_only_written_locally_is_refused_and_makes_no_folder(
    tmp_path, monkeypatch, vae
):
    store = extract(EXAMPLES / "rollouts", vae, tmp_path / "store")
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    for call in (
        lambda url: open_dataset(url, download="mnist"),
        lambda url: pylatent.save_model(vae, url),
        lambda url: pylatent.train(EXAMPLES / "rollouts", url),
        lambda url: pylatent.show(store, f"{url}.png"),
    ):
        with pytest.raises(PylatentError, match=r"s3://b/x.*: is a URL"):
            call("s3://b/x")
    assert not list(here.iterdir())


TREE = ["a.png", "b[1].png", "raw/a.png", "raw/deep/c.png", "x/raw/d.png"]


@pytest.mark.parametrize(
    ("glob", "excluded"),
    [
        ("a.png", [0, 2]),
        ("./a.png", [0]),
        ("raw", [2, 3, 4]),
        ("raw/", [2, 3, 4]),
        ("raw/*", [2, 3]),
        ("raw/**/*.png", [2, 3]),
        ("**/deep/*", [3]),
        ("[cd].png", [3, 4]),
        ("b[1].png", [1]),
        ("A.png", []),
        ("r*.png", []),
    ],
)
def test_exclude(tmp_path, glob, excluded):
    write_files(tmp_path, dict.fromkeys(TREE, picture(0)))
    data = open_dataset(tmp_path, exclude=glob)
    assert data.ids == [path for n, path in enumerate(TREE) if n not in excluded]
    examples = data.ignored.get("excluded", {}).get("examples", [])
    assert sorted(examples) == [TREE[n] for n in excluded]


def test_a_file_of_unknown_suffix_is_an_image_if_its_first_bytes_say_so(tmp_path):
    files = {"1": picture(0), "2.download": picture(1, "JPEG"), "BM": b"BM is no image", "_OK": b""}
    write_files(tmp_path, files | {"3.nef": picture(2, "TIFF")})
    os.mkfifo(tmp_path / "pipe")
    data = open_dataset(tmp_path)
    assert data.ids == ["1", "2.download"]
    assert counts(data.ignored) == {"image of a kind that is not read": 1, "not an image": 3}


@pytest.mark.parametrize(
    "rival",
    [
        {"clip.WMV": b""},
        {"more.rar": b""},
        {"download": tar({"a.png": b""})},
        {"more.tar.gz.001": b""},
        {"clips.zip": zipped({"a.mp4": b""})},
        {"more.tar": tar({"a.npz": b""})},
    ],
)
def test_data_of_another_kind_makes_a_source_ambiguous(tmp_path, rival):
    write_files(tmp_path, rival)
    with pytest.raises(PylatentError, match=f"holds nothing.*{min(rival)}"):
        open_dataset(tmp_path)
    write_episode(tmp_path / "0.npz", 2)
    with pytest.raises(PylatentError, match=f"{min(rival)}.*`format='rollouts'`"):
        open_dataset(tmp_path)
    (entry,) = open_dataset(tmp_path, format="rollouts").ignored.values()
    assert entry["examples"] == list(rival)


def test_img2datasets_tables_are_no_rival_of_its_shards(tmp_path):
    write_files(tmp_path, {"00000.tar": tar({"0.png": picture(0)}), "00000.parquet": b""})
    assert counts(open_dataset(tmp_path).ignored) == {"Parquet or Arrow": 1}


def test_labels_are_metadata_and_other_splits_copies_and_arrays_are_listed(tmp_path):
    write_mnist(tmp_path / "mnist")
    write_mnist(tmp_path / "mnist", ".gz")
    manifest = extract(tmp_path / "mnist", pixel_model(), tmp_path / "a", split="test").manifest
    assert manifest["metadata"] == {"count": 1, "examples": ["t10k-labels-idx1-ubyte"]}
    assert counts(manifest["ignored"]) == {"copy of another file": 4, "outside the chosen split": 2}
    np.savez(tmp_path / "b.npz", frames=random_images(2, 5, 5, 3), labels=[0, 1], moves=[3, 4])
    assert extract(tmp_path / "b.npz", pixel_model(), tmp_path / "b").manifest["ignored"] == {
        "array beside the images": {"count": 1, "examples": ["b.npz/moves"]}
    }


def test_animations_are_listed_and_stay_listed(tmp_path, caplog):
    first, second = map(Image.fromarray, random_images(2, 4, 4, 3))
    gif = encoded(first, "GIF", save_all=True, append_images=[second])
    write_files(tmp_path / "in", {"0.tar": tar({"a.gif": gif, "b.png": picture(0)}), "c.gif": gif})
    for _ in range(2):
        assert extract(tmp_path / "in", pixel_model(), tmp_path / "out").manifest["ignored"] == {
            "frames or pages after the first": {"count": 2, "examples": ["0.tar:a", "c.gif"]}
        }
        (tmp_path / "in/0.tar").touch()
    assert "Ignored: 2 (frames or pages after the first): 0.tar:a, c.gif" in caplog.messages


def test_a_subset_that_cuts_an_archive_keeps_its_ids_and_lists_its_animations(tmp_path):
    first, second = map(Image.fromarray, random_images(2, 4, 4, 3))
    gif = encoded(first, "GIF", save_all=True, append_images=[second])
    members = {"a.gif": gif, "b.gif": gif, "c.png": picture(0)}
    write_files(tmp_path / "in", {"0.png": picture(1), "1.tar": tar(members)})
    data = open_dataset(tmp_path / "in")
    data[1]  # An animation that was read is still no part of the subset.
    store = extract(data.subset([0, 2, 3]), pixel_model(), tmp_path / "out")
    assert list(store.ids) == ["0.png", "1.tar:b", "1.tar:c"]
    assert store.manifest["ignored"] == {
        "frames or pages after the first": {"count": 1, "examples": ["1.tar:b"]}
    }


RECORD, SHARD = tfrecord({"image/encoded": picture(0)}), tar({"0.png": picture(0)})


@pytest.mark.parametrize(
    ("files", "failed"),
    [
        (
            {f"train-0000{n}-of-00004": RECORD for n in (0, 2)},
            ["train-00001-of-00004", "train-00003-of-00004"],
        ),
        ({f"a-{n}-of-3.tar": SHARD for n in (1, 3)}, ["a-2-of-3.tar"]),
        ({f"x_train{n:02}.tar": SHARD for n in (0, 3)}, ["x_train01.tar", "x_train02.tar"]),
        ({"a.tfrecord": RECORD, "b.tfrecord": b""}, ["b.tfrecord"]),
        ({"s-000.tar": SHARD, "s-001.tar": b"", "s-003.tar": SHARD}, ["s-001.tar", "s-002.tar"]),
        (
            {
                "2019.tar": SHARD,
                "2021.tar": SHARD,
                "0005.tar": SHARD,
                "n001.tar": SHARD,
                "n003.tar": SHARD,
            },
            [],
        ),
    ],
)
def test_a_missing_or_empty_part_of_a_set_fails_by_name(tmp_path, files, failed):
    write_files(tmp_path / "in", files)
    store = extract(tmp_path / "in", pixel_model(), tmp_path / "a", allow_skips=True)
    assert list(store.manifest["failures"]) == failed
    assert len(extract(tmp_path / "in", pixel_model(), tmp_path / "b", exclude=failed)) == len(
        store
    )


def test_a_gap_that_may_be_meant_is_told(tmp_path):
    write_files(tmp_path, {f"{n}.tar": SHARD for n in ("subject01", "subject03", "007", "008")})
    assert "skips 006.tar, subject02.tar." in open_dataset(tmp_path).notes[0]


def test_a_broken_link_fails_whichever_split_it_may_belong_to(tmp_path):
    write_files(tmp_path, {"train/cat/a.png": picture(0), "val/cat/a.png": picture(0)})
    (tmp_path / "train/dog").symlink_to("unmounted")
    with pytest.raises(PylatentError, match="train/dog: is damaged"):
        open_dataset(tmp_path, split="train")[:]
    assert counts(open_dataset(tmp_path, split="val").ignored)["broken link"] == 1


@pytest.mark.parametrize("form", ["png", "tar", "npy"])
def test_the_range_is_asked_for_only_if_the_whole_source_looks_like_masks(tmp_path, form):
    def save(name, image):
        if form == "npy":
            np.save(tmp_path / f"{name}.npy", image[None])
        else:
            write(
                tmp_path / f"{name}.{form}",
                tar({"a.png": encoded(image)}) if form == "tar" else encoded(image),
            )

    photo = random_images(6, 6, 3)
    save("0", photo * 0)
    save("1", photo % 2)
    with pytest.raises(PylatentError, match=rf"1\.{form}: .*`pixel_range='0,1'`"):
        open_dataset(tmp_path)
    save("2", photo)
    assert open_dataset(tmp_path)[:].tolist() == np.stack([photo * 0, photo % 2, photo]).tolist()
