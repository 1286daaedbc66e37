"""Tars and zips, by themselves, nested, and beside loose images."""

import bz2
import gzip
import io
import lzma
import pickle
import sys
import tarfile
import zipfile

import pytest
import torch
from helpers import counts, flip_byte, frames_encoded, pixel_model, random_images, stored_images
from sources import decoded, encoded, picture, tar, write, write_files, zipped

from pylatent import PylatentError, extract, open_dataset, verify
from pylatent.datasets.listing import redundant

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACKERS = {
    ".tar": tar,
    ".tgz": lambda members: gzip.compress(tar(members)),
    ".tar.bz2": lambda members: bz2.compress(tar(members)),
    ".tar.xz": lambda members: lzma.compress(tar(members)),
    ".tar.zst": lambda members: zstd.compress(tar(members)),
    ".zip": zipped,
    ".ZIP": lambda members: zipped(members, zipfile.ZIP_STORED),
    ".cbz": lambda members: zipped(members, zipfile.ZIP_LZMA),
}


def pixels(*seeds):
    return [decoded(picture(seed)).tolist() for seed in seeds]


def run(folder, **options):
    return extract(folder / "in", pixel_model(), folder / "out", **options)


@pytest.mark.parametrize("outer", PACKERS)
@pytest.mark.parametrize("inner", [".tar", ".tgz", ".zip", ".ZIP"])
def test_nested_archives_are_read_in_any_order(tmp_path, outer, inner):
    members = {
        f"{name}{inner}": PACKERS[inner]({f"{n}.png": picture(n) for n in seeds})
        for name, seeds in [("cat", [0, 1]), ("dog", [2, 3])]
    }
    write(tmp_path / f"pets{outer}", PACKERS[outer](members | {"z": picture(4)}))
    data = pickle.loads(pickle.dumps(open_dataset(tmp_path)))
    assert (data.classes, data.labels.tolist()) == (["cat", "dog"], [0, 0, 1, 1, -1])
    assert data.ids[2] == f"pets{outer}:dog{inner}/2{'.png' * ('z' in inner[1].lower())}"
    assert data[:].tolist() == pixels(0, 1, 2, 3, 4)
    for rows in [3, 0], [4, 1]:
        assert data[rows].tolist() == pixels(*rows)


def test_a_damaged_member_or_nested_archive_costs_only_its_own_rows(tmp_path):
    nested = {
        "a.tar": tar({"0.png": picture(0)}),
        "b.tgz": b"\x1f\x8b\x08" + bytes(30),
        "c.7z": b"",
    }
    write(tmp_path / "in/0.tar", tar(nested | {"d.png": picture(1)}))
    file = write(
        tmp_path / "in/1.zip", PACKERS[".ZIP"]({"2.bmp": picture(2, "BMP"), "3.png": picture(3)})
    )
    flip_byte(file, 120)  # among the pixels, so that only the zip's checksum shows it
    store = run(tmp_path, allow_skips=True)
    assert list(stored_images(store).values()) == pixels(0, 1, 3)
    failures = "\n".join(store.manifest["failures"].values())
    for message in (
        "0.tar:b.tgz: is damaged",
        "0.tar:c.7z: is an archive",
        "1.zip:2.bmp: is damaged",
    ):
        assert message in failures
    verify(store, model=pixel_model())


def test_archives_nested_too_deep_fail_by_name(tmp_path):
    data = tar({"a.png": picture(0)})
    for _ in range(4):
        data = tar({"x.tar": data})
    with pytest.raises(PylatentError, match="nested in more than 3 archives"):
        open_dataset(write(tmp_path / "a.tar", data))[0]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_names_are_whole_in_each_format_of_tar(tmp_path, format):
    keys = ["a", "é", "b" * 96, f"{'c' * 90}/{'d' * 90}"]
    with tarfile.open(tmp_path / "a.tar", "w", format=format) as archive:
        for number, key in enumerate(keys):
            (info := tarfile.TarInfo(f"{key}.png")).size = len(picture(number))
            archive.addfile(info, io.BytesIO(picture(number)))
    data = open_dataset(tmp_path)
    assert (data.ids, data[:].tolist()) == ([f"a.tar:{key}" for key in keys], pixels(0, 1, 2, 3))


def test_links_in_a_tar_give_their_targets_or_fail_alone(tmp_path):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        (info := tarfile.TarInfo("d/a.png")).size = len(picture(0))
        archive.addfile(info, io.BytesIO(picture(0)))
        links = [(tarfile.LNKTYPE, "d/a.png"), (tarfile.SYMTYPE, "a.png"), (tarfile.SYMTYPE, "/x")]
        for number, link in enumerate(links):
            info = tarfile.TarInfo(f"d/{number}.png")
            info.type, info.linkname = link
            archive.addfile(info)
    write(tmp_path / "in/a.tar", buffer.getvalue())
    store = run(tmp_path, allow_skips=True)
    assert list(stored_images(store).values()) == pixels(0, 0, 0)
    assert "a.tar:d/2: is a link" in store.manifest["failures"]["a.tar:3"]


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (
            ["cat.0.png", "dog.0.png", "cat.1.png", "dog.1.png"],
            ["cat.0", "dog.0", "cat.1", "dog.1"],
        ),
        (["www.a.com.png", "www.b.com.png"], ["www.a.com", "www.b.com"]),
        (["1.rgb.png", "2.rgb.png"], ["1", "2"]),
        (
            ["x_jpg.rf.ab1.png", "x_jpg.rf.cd2.png", "y.png", "z.png"],
            ["x_jpg.rf.ab1", "x_jpg.rf.cd2", "y", "z"],
        ),
        (["a.png", "a.jpg", "b.png", "c.png"], ["a.png", "a.jpg", "b", "c"]),
        (["../up/a.png", "v1.0/b"], ["../up/a", "v1.0/b"]),
    ],
)
def test_each_image_of_a_tar_has_a_key_of_its_own(tmp_path, names, keys):
    write(tmp_path / "a.tar", tar({name: picture(n) for n, name in enumerate(names)}))
    data = open_dataset(tmp_path)
    assert data.ids == [f"a.tar:{key}" for key in keys]
    assert data[:].tolist() == pixels(*range(len(names)))


def test_a_sample_with_only_its_caption_fails_by_name(tmp_path):
    members = {"README.txt": b"", "a.png": picture(0), "a.txt": b"a", "b.txt": b"b", "c.md": b""}
    members["part2.txt"] = b"named like no sample"
    write(tmp_path / "in/0.tar", tar(members))
    with pytest.raises(PylatentError, match=r"\A[^\n]*0\.tar:b: its image is missing[^\n]*\Z"):
        run(tmp_path)
    assert list(run(tmp_path, exclude="b.txt").ids) == ["0.tar:a"]


@pytest.mark.parametrize("blocks", [20, 128])
def test_a_tar_whose_tail_is_zeros_fails_but_padding_does_not(tmp_path, blocks):
    whole = tar({f"{n}.png": picture(n) for n in range(30)}).rstrip(b"\0")
    whole += bytes(1024 + -(len(whole) + 1024) % (512 * blocks))
    assert len(open_dataset(write(tmp_path / "a.tar", whole))) == 30
    if blocks == 20:
        with pytest.raises(PylatentError, match=r"a\.tar: is damaged.*are zeros"):
            len(open_dataset(write(tmp_path / "a.tar", whole[:10240].ljust(len(whole), b"\0"))))


@pytest.mark.parametrize("suffix", [".tgz", ".zip"])
def test_an_archive_is_skipped_only_if_all_of_it_is_unpacked(tmp_path, suffix):
    files = {f"frames/{n}.bmp": picture(n, "BMP") for n in range(20)}
    write(tmp_path / f"frames{suffix}", PACKERS[suffix](files))
    write_files(tmp_path, files)
    data = open_dataset(tmp_path)
    assert (len(data), counts(data.ignored)) == (20, {"archive that is already unpacked": 1})
    for number in 0, 19:
        write(tmp_path / f"frames/{number}.bmp", picture(99 + number, "BMP"))  # of the same size
    (tmp_path / "frames/1.bmp").unlink()
    data = open_dataset(tmp_path)
    assert sorted(data[:].tolist()) == sorted(pixels(*range(20), 99, 118))
    assert counts(data.ignored) == {"copy of another file": 17}
    assert "unpacked in part" in data.notes[0]
    assert len(open_dataset(tmp_path, exclude="frames/5.bmp")) == 21


def test_finding_moved_files_of_one_name_and_size_inflates_an_archive_once(tmp_path, monkeypatch):
    files = {f"{n}/rgb": encoded(random_images(64, 64, 3, seed=n), "BMP") for n in range(20)}
    write(tmp_path / "all.tgz", PACKERS[".tgz"](files))
    write_files(tmp_path, {f"{19 - n}/rgb": data for n, data in enumerate(files.values())})
    rewinds, rewind = [], gzip._GzipReader._rewind
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda x: rewinds.append(rewind(x)))
    assert (len(open_dataset(tmp_path)), len(rewinds) < 3) == (20, True)


def test_other_data_among_an_archives_images_makes_it_ambiguous(tmp_path):
    own = {"1.png": picture(0), "1.npy": b"", "metadata.parquet": b""}
    assert len(open_dataset(write(tmp_path / "a.tar", tar(own)))) == 1
    file = write(tmp_path / "b.zip", zipped({"banner.png": picture(0), "data/0.parquet": b""}))
    with pytest.raises(PylatentError, match=r"b\.zip/data/0\.parquet.*`format='images'`"):
        open_dataset(file)
    assert counts(open_dataset(file, format="images").ignored) == {"Parquet or Arrow": 1}


def test_rows_of_members_that_have_gone_are_dropped_only_with_prune(tmp_path):
    members = {f"{n}.png": picture(n) for n in range(4)}
    write(tmp_path / "in/a.zip", zipped(members))
    run(tmp_path)
    with pytest.raises(PylatentError, match=r"2 rows.*a\.zip:0\.png, a\.zip:1\.png.*`prune"):
        run(tmp_path, exclude="[01].png")
    write(tmp_path / "in/a.zip", zipped({"3.png": picture(3)}))
    with pytest.raises(PylatentError, match=r"3 rows.*`prune"):
        run(tmp_path)
    assert list(run(tmp_path, prune=True).ids) == ["a.zip:3.png"]


def test_in_a_huge_archive_only_uncompressed_images_are_compared(tmp_path, monkeypatch):
    monkeypatch.setattr(redundant, "MAX_COMPARED_BYTES", 0)
    write(tmp_path / "a.tar", tar({"0.png": picture(0), "1.bmp": picture(1, "BMP")}))
    write_files(tmp_path, {"0.png": picture(0), "1.bmp": picture(1, "BMP")})
    assert len(open_dataset(tmp_path)) == 2
    write(tmp_path / "1.bmp", picture(2, "BMP"))
    assert open_dataset(tmp_path).ids == ["0.png", "1.bmp", "a.tar:1"]


def test_a_tar_of_tars_is_skipped_beside_them_and_their_names_are_imagenets_classes(tmp_path):
    tars = {f"n0144076{n}.tar": tar({f"{n}.png": picture(n)}) for n in (2, 4)}
    write_files(tmp_path, {"train.tar": tar(tars), **{f"train/{p}": x for p, x in tars.items()}})
    data = open_dataset(tmp_path, split="train")
    assert (data.classes, data[:].tolist()) == (["n01440762", "n01440764"], pixels(2, 4))


def test_a_tar_and_a_gzipped_one_of_its_name_are_both_read_unless_they_are_equal(tmp_path):
    write_files(
        tmp_path, {"a.tar": tar({"0.png": picture(0)}), "a.tar.gz": tar({"0.png": picture(1)})}
    )
    assert open_dataset(tmp_path)[:].tolist() == pixels(0, 1)


def test_a_checkpoint_named_like_a_tar_is_ignored(tmp_path):
    write(tmp_path / "a.png", picture(0))
    torch.save({"weight": torch.ones(3)}, tmp_path / "best.pth.tar")
    assert counts(open_dataset(tmp_path).ignored) == {"archive without images": 1}


def test_a_zips_names_from_windows_and_macos_are_read(tmp_path):
    data = zipped({"cafXX/a.png": picture(0), "tea\\b.png": picture(1), "__MACOSX/._a.png": b""})
    write(tmp_path / "a.zip", data.replace(b"cafXX", "café".encode()))
    assert open_dataset(tmp_path).classes == ["café", "tea"]


def test_a_split_takes_its_rows_from_an_archive_that_holds_several(tmp_path):
    names = ["test/dog/0.png", "train/cat/1.png", "train/dog/2.png", "val/cat/3.png"]
    write(
        tmp_path / "in/all.zip", zipped({f"d/{name}": picture(n) for n, name in enumerate(names)})
    )
    store = run(tmp_path, split="val+train")
    assert list(stored_images(store).values()) == pixels(3, 1, 2)
    assert store["labels"][:].tolist() == [0, 0, 1]
    assert counts(store.manifest["ignored"]) == {"outside the chosen split": 1}
    verify(store, model=pixel_model())


def test_excluding_other_members_encodes_an_archive_again_only_if_its_images_change(tmp_path):
    write(
        tmp_path / "in/0.tar", tar({"a.png": picture(0), "a.bmp": picture(1, "BMP"), "a.txt": b""})
    )
    assert stored_images(run(tmp_path, exclude="*.bmp")) == {"0.tar:a": pixels(0)[0]}
    store = run(tmp_path, exclude=["*.bmp", "*.txt"])
    assert (frames_encoded(store), counts(store.manifest["ignored"])) == (0, {"excluded": 2})
    assert stored_images(run(tmp_path, exclude="*.png")) == {"0.tar:a": pixels(1)[0]}


def test_of_many_shards_only_the_first_and_last_are_read_on_opening(tmp_path):
    write_files(tmp_path, {f"{n:03}.tar": tar({f"{n}.png": picture(n)}) for n in range(5)})
    data = open_dataset(tmp_path)
    write(tmp_path / "002.tar", tar({"9.png": picture(9)}))
    assert data[:].tolist() == pixels(0, 1, 9, 3, 4)
    write(tmp_path / "002.tar", tar({"cat/9.png": picture(9)}))
    with pytest.raises(PylatentError, match=r"002\.tar: has images in the folder cat.*`folders"):
        len(open_dataset(tmp_path))
    assert open_dataset(tmp_path, folders="class").labels.tolist() == [-1, -1, 0, -1, -1]
    assert open_dataset(tmp_path, folders="none").labels is None


def test_a_format_takes_loose_images_and_zips_or_tars_or_both(tmp_path):
    files = {"a.png": picture(0), "b.tar": tar({"1.png": picture(1)}), "c.mp4": b""}
    write_files(tmp_path, files | {"d.zip": zipped({"2.png": picture(2)})})
    with pytest.raises(
        PylatentError, match=r"video \(1, such as c\.mp4.*`format='images\+webdataset'`"
    ):
        open_dataset(tmp_path)
    for format, seeds in ("images", [0, 2]), ("webdataset", [1]), ("images+webdataset", [0, 1, 2]):
        data = open_dataset(tmp_path, format=format)
        assert data[:].tolist() == pixels(*seeds)
        assert sum(counts(data.ignored).values()) == 4 - len(seeds)


@pytest.mark.parametrize(
    "runs", [[{"devices": "cpu,cpu"}], [{"share": f"{n}/3"} for n in range(3)]]
)
def test_workers_and_ranks_store_a_mixed_source_as_one_process_does(tmp_path, runs):
    nested = {"dog.tgz": PACKERS[".tgz"]({f"{n}.png": picture(n) for n in range(5)}), "a.md": b""}
    files = {"a.zip": zipped(nested), "b.tar": tar({"cat/5.png": picture(5), "b.md": b""})}
    write_files(tmp_path / "in", files | {"cat/6.png": picture(6)})
    *_, store = (run(tmp_path, **options) for options in runs)
    assert list(stored_images(store).values()) == pixels(*range(7))
    assert store["labels"][:].tolist() == [1] * 5 + [0] * 2
    assert store.manifest["ignored"] == {
        "not an image": {"count": 2, "examples": ["a.zip/a.md", "b.tar/b.md"]}
    }
