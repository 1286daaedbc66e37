import errno
import os
import pickle
import re
import struct
import zlib

import numpy as np
import pytest
import torchvision
from helpers import assert_same_array, random_images
from PIL import Image
from sources import decoded, encoded, read_forwards, tar, write, write_files

from pylatent import PylatentError, open_dataset
from pylatent.datasets.gather import decode_chunk
from pylatent.datasets.listing.files import list_files
from pylatent.images.fit import Fitting
from pylatent.io.files import content_hash

PHOTO = random_images(10, 12, 3)
GREY = PHOTO[..., 0]


def write_images(folder, paths, format="PNG"):
    files = {p: encoded(random_images(10, 12, 3, seed=n), format) for n, p in enumerate(paths)}
    write_files(folder, files)
    return np.stack([decoded(data) for data in files.values()])


def assert_same_samples(data, paths, reference):
    """`paths` are those of the reference's samples, in its order."""
    assert sorted(data.ids) == sorted(paths)
    for path, (image, label) in zip(paths, reference, strict=True):
        row = list(data.ids).index(path)
        assert_same_array(data[row], np.asarray(image))
        assert data.labels[row] == label


def test_ids_are_paths_in_natural_order_and_litter_is_passed_over(tmp_path, set_threads):
    set_threads(2)
    odd = os.fsdecode(b"z\xff.png")
    paths = ["1.png", "2.PNG", "10.JPEG", "a.jpg", "a.png", "sub/a.png", odd, "é [x]\n.png"]
    frames = write_images(tmp_path, paths)
    litter = ["._1.png", "__MACOSX/1.png", "@eaDir/1.png/t.jpg", "Thumbs.db", ".DS_Store", "a.txt"]
    write_files(tmp_path, dict.fromkeys(litter, b"litter"))
    data = open_dataset(tmp_path)
    assert data.ids == paths
    assert_same_array(data[:], frames)
    assert_same_array(data[[5, 0, 5]], frames[[5, 0, 5]])
    assert_same_array(pickle.loads(pickle.dumps(data))[3], frames[3])
    assert open_dataset(tmp_path / "sub/a.png").ids == ["a.png"]


def test_an_images_hash_is_of_the_bytes_that_were_read(tmp_path):
    file = write(tmp_path / "a.png", encoded(PHOTO))
    (group,), before = open_dataset(tmp_path).inputs, content_hash(file)
    with group.open() as read:
        (chunk,) = read(np.arange(1), True)
    versions = decode_chunk(group, chunk, Fitting()).versions
    write(file, encoded(GREY))
    assert versions.tolist()[0][3] == before
    assert group.content_hash() == content_hash(file) != before


def test_the_listing_is_in_natural_order(tmp_path):
    rng = np.random.default_rng(0)
    names = {"".join(rng.choice([*"01259aB-_ é"], rng.integers(1, 6))) + "x" for _ in range(300)}
    names |= {"0", "00", "7", "007", "a0", "9" * 47, "1" + "0" * 200, "0" * 200 + "8", "\udcff1"}
    paths = [
        *names,
        *(f"{folder}/{name}" for folder in ("a", "a1", "a-", "9", "09") for name in names),
    ]
    write_files(tmp_path, dict.fromkeys(paths, b""))

    def by_numbers(path):
        parts = ((re.split(r"([0-9]+)", part), part) for part in path.split("/"))
        return [
            ([int(x) if n % 2 else x for n, x in enumerate(runs)], part) for runs, part in parts
        ]

    assert list_files(tmp_path).paths == sorted(paths, key=by_numbers)


def test_class_folders_are_torchvisions(tmp_path):
    write_images(
        tmp_path, ["10/a.jpg", "2/a.jpg", "2/deep/b.jpg", "Zebra/a.jpg", "train/a.jpg"], "JPEG"
    )
    data, reference = open_dataset(tmp_path), torchvision.datasets.ImageFolder(tmp_path)
    assert (data.classes, data.splits) == (reference.classes, [])
    paths = [os.path.relpath(path, tmp_path) for path, _ in reference.samples]
    assert_same_samples(data, paths, reference)


def test_split_folders_share_their_classes(tmp_path):
    paths = ["test/1.png", "train/cat/1.png", "train/dog/1.png", "valid/dog/1.png"]
    frames = write_images(tmp_path / "pets", paths)
    data = open_dataset(tmp_path, split="val+test")
    assert (data.labels.tolist(), data.classes) == ([1, -1], ["cat", "dog"])
    assert_same_array(data[:], frames[[3, 0]])
    with pytest.raises(PylatentError, match=r"no split .extra.\. Use test, train, val"):
        open_dataset(tmp_path, split="extra")
    with pytest.raises(PylatentError, match="overlap"):
        open_dataset(tmp_path, split="val+validation")


@pytest.mark.parametrize(
    ("paths", "labels", "splits"),
    [
        (["a.png", "b.png"], None, []),
        (["a.png", "cats/b.png"], [-1, 0], []),
        (["freight_train/a.png", "steam_train/a.png"], [0, 1], []),
        (["train2017/a.png", "val2017/a.png"], None, ["train", "val"]),
        (
            ["test/images/a.png", "train/a/images/a.png", "train/b/a.png"],
            [-1, 0, 1],
            ["test", "train"],
        ),
    ],
)
def test_what_folders_stand_for(tmp_path, paths, labels, splits):
    write_images(tmp_path, paths)
    data = open_dataset(tmp_path)
    assert (data.labels if labels is None else data.labels.tolist(), data.splits) == (
        labels,
        splits,
    )


def test_dtd_is_torchvisions(tmp_path):
    home = tmp_path / "dtd/dtd"
    names = [f"{kind}/{kind}_{n}.jpg" for kind in ("banded", "dotted", "woven") for n in range(3)]
    frames = write_images(home / "images", names, "JPEG")
    for partition in 1, 2:
        for shift, split in enumerate(["train", "val", "test"]):
            listed = names[(shift + partition) % 3 :: 3]
            write(home / f"labels/{split}{partition}.txt", "\r\n".join(listed).encode())
    write_files(
        home,
        {
            "imdb/imdb.mat": b"",
            "images/woven/.directory": b"",
        },
    )
    write(tmp_path / "dtd/dtd.tar.gz", tar({f"dtd/images/{names[4]}": b""}))
    for split, reference in ("test", ("test", 1)), ("val2", ("val", 2)):
        reference = torchvision.datasets.DTD(tmp_path, *reference)
        paths = [file.relative_to(tmp_path).as_posix() for file in reference._image_files]
        assert_same_samples(open_dataset(tmp_path, split=split), paths, reference)
    assert_same_array(open_dataset(home, size=8, fit="top-left")[:], frames[:, :8, :8])


def test_celeba_is_torchvisions(tmp_path, monkeypatch):
    home, names = tmp_path / "celeba", [f"00000{n}.jpg" for n in range(1, 6)]
    write_images(home / "img_align_celeba", names, "JPEG")

    def table(*rows, header=""):
        return (
            header + "".join(f"{n}  {row}\n" for n, row in zip(names, rows, strict=True))
        ).encode()

    lists = {
        "list_eval_partition.txt": table(0, 0, 1, 2, 2),
        "identity_CelebA.txt": table(3, 1, 2, 7, 3),
        "list_attr_celeba.txt": table(
            "-1  1", "1 1", "1 -1", "-1 -1", "1 -1", header="5\nBald Young \n"
        ),
        "list_bbox_celeba.txt": table(*[1] * 5, header="5\nimage_id x\n"),
        "list_landmarks_align_celeba.txt": table(*[1] * 5, header="5\nx\n"),
    }
    write_files(home, lists)
    monkeypatch.setattr(torchvision.datasets.CelebA, "_check_integrity", lambda _: True)
    reference = torchvision.datasets.CelebA(tmp_path, "test")
    for source in tmp_path, home / "img_align_celeba":
        data = open_dataset(source, split="test")
        assert_same_array(data[:], np.stack([image for image, _ in reference]))
        assert data.columns["attributes"].tolist() == reference.attr.tolist()
        assert data.labels.tolist() == (reference.identity[:, 0] - 1).tolist()
        assert data.attribute_names == ["Bald", "Young"]
    (home / "list_eval_partition.txt").unlink()
    write(home / "list_eval_partition.csv", b"\xef\xbb\xbfimage_id,partition\r\n000002.jpg,1\r\n")
    assert open_dataset(home, split="val").ids == ["img_align_celeba/000002.jpg"]
    write(home / "list_eval_partition.csv", b"000002.jpg,7")
    with pytest.raises(PylatentError, match=r"partition\.csv: line 1"):
        open_dataset(home)
    (home / "list_eval_partition.csv").unlink()
    write(home / "list_attr_celeba.txt", lists["list_attr_celeba.txt"] + b"Total 1 1")
    with pytest.raises(PylatentError, match=r"celeba\.txt: line 8"):
        open_dataset(home)


def test_every_colour_mode_and_depth_gives_the_right_pixels(tmp_path):
    photo, grey = Image.fromarray(PHOTO), GREY[..., None].repeat(3, 2)
    palette, deep = photo.quantize(16), GREY.astype(np.uint16) * 257
    colours = np.reshape(palette.getpalette(), (-1, 3)).astype(np.uint8)[np.asarray(palette)]
    cases = {
        "grey.png": (encoded(GREY), grey),
        "grey alpha.png": (encoded(Image.fromarray(GREY).convert("LA")), grey),
        "rgba.png": (encoded(photo.convert("RGBA")), PHOTO),
        "palette.png": (encoded(palette), colours),
        "palette.gif": (encoded(palette, "GIF"), colours),
        "bits.png": (encoded(GREY > 127), (grey > 127).astype(np.uint8) * 255),
        "cmyk.tif": (encoded(photo.convert("CMYK"), "TIFF"), PHOTO),
        "16.png": (encoded(deep), grey),
        "16.pgm": (encoded(deep, "PPM"), grey),
        "16 big-endian.tif": (encoded(deep.astype(">u2"), "TIFF"), grey),
        "float.tif": (encoded(GREY / np.float32(255), "TIFF"), grey),
        "lossless.webp": (encoded(PHOTO, "WEBP", lossless=True), PHOTO),
        "a png.JPEG": (encoded(PHOTO), PHOTO),
    }
    write_files(tmp_path, {name: data for name, (data, _) in cases.items()})
    data = open_dataset(tmp_path)
    for name, frame in zip(data.ids, data[:], strict=True):
        np.testing.assert_array_equal(frame, cases.pop(name)[1], name)
    assert not cases
    assert_same_array(open_dataset(tmp_path / "16.png", channels=1)[0], GREY[..., None])
    red = write(tmp_path / "cmyk.jpg", encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"))
    np.testing.assert_allclose(open_dataset(red)[0][4, 4], [255, 0, 0], atol=2)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_exif_orientation_is_applied(tmp_path, format):
    (exif := Image.Exif())[0x0112] = 6
    write(tmp_path / "a.jpg", encoded(PHOTO, format, exif=exif))
    assert_same_array(open_dataset(tmp_path)[0], np.rot90(decoded(encoded(PHOTO, format)), -1))


def test_a_mask_is_scaled_by_its_range(tmp_path):
    write(tmp_path / "a.png", encoded(GREY % 2))
    for pixel_range, white in ("0,1", 255), ("0,255", 1):
        assert_same_array(
            open_dataset(tmp_path, pixel_range=pixel_range)[0][..., 0], GREY % 2 * white
        )


def test_a_range_applies_only_to_the_images_that_it_can_mean(tmp_path):
    write_files(tmp_path / "masks", {"a.png": encoded(GREY % 2 > 0), "b.png": encoded(PHOTO % 2)})
    masks = open_dataset(tmp_path / "masks", pixel_range="0,1")[:]
    assert_same_array(masks, np.stack([np.dstack([GREY] * 3), PHOTO]) % 2 * 255)
    deep = {"a.png": encoded(GREY.astype(np.uint16) * 257), "b.png": encoded(GREY)}
    write_files(tmp_path / "deep", deep)
    frames = open_dataset(tmp_path / "deep", pixel_range="0,65535")[:]
    assert_same_array(frames[..., 0], np.stack([GREY, GREY]))


def png_of_16_bit_colour(image):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = struct.pack(">IIBBxxx", image.shape[1], image.shape[0], 16, 2)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in image))
    return encoded(PHOTO)[:8] + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"]))


def test_16_bit_colour_never_comes_out_black(tmp_path):
    full = write(tmp_path / "full.png", png_of_16_bit_colour(PHOTO.astype(np.uint16) * 257))
    dark = write(tmp_path / "dark.png", png_of_16_bit_colour(PHOTO))
    for pixel_range in None, "0,65535":
        assert_same_array(open_dataset(full, pixel_range=pixel_range)[0], PHOTO)
    for pixel_range in None, "0,255", "0,4095":
        with pytest.raises(PylatentError, match="16 bits a channel"):
            open_dataset(dark, pixel_range=pixel_range)[0]


def test_a_detectors_boxes_are_not_dtds_lists(tmp_path):
    write_images(tmp_path, ["train/train1.png", "val/a.png"])
    write(tmp_path / "labels/train1.txt", b"0 0.5 0.5 0.1 0.1")
    assert open_dataset(tmp_path, split="train").ids == ["train/train1.png"]


def absurd_png(file):
    data = bytearray(encoded(PHOTO))
    data[16:24] = struct.pack(">II", 100_000, 100_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda file: write(file, encoded(random_images(64, 64, 3), "JPEG")[:1500]), "truncated"),
        (lambda file: file.touch(), "is empty"),
        (lambda file: file.write_text("<html>"), "not an image"),
        (lambda file: write(file, encoded(PHOTO, "EPS")), "not an image"),
        (lambda file: write(file, encoded(GREY.astype(np.int32), "TIFF")), "`pixel_range"),
        (lambda file: write(file, encoded(GREY.astype(np.uint16))), "16 bits.*`pixel_range"),
        (lambda file: file.symlink_to("gone"), "No such file"),
        (os.mkfifo, "not a regular file"),
        (absurd_png, "over the limit"),
    ],
)
def test_a_bad_image_fails_by_name_when_it_is_read(tmp_path, make, message):
    make(tmp_path / "a.jpg")
    frames = write_images(tmp_path, ["b.png"])
    bad, good = (open_dataset(tmp_path).subset([row]).inputs[0] for row in range(2))
    assert_same_array(read_forwards(good, Fitting()), frames)
    with pytest.raises(PylatentError, match=rf"\A{tmp_path}/a.jpg: .*{message}.*\Z"):
        read_forwards(bad, Fitting())


def test_images_of_several_sizes_need_a_size(tmp_path):
    write_files(tmp_path, {"a.png": encoded(PHOTO), "b.png": encoded(GREY[:7])})
    with pytest.raises(PylatentError, match="`size"):
        open_dataset(tmp_path)[:]
    resized = [
        Image.open(tmp_path / n).convert("RGB").resize((6, 5), 1) for n in ("a.png", "b.png")
    ]
    assert_same_array(open_dataset(tmp_path, size="5x6", resize="lanczos")[:], np.stack(resized))


def test_a_folder_that_cannot_be_entered_is_named_and_not_what_is_in_it(tmp_path, monkeypatch):
    write_images(tmp_path, ["0.png", "shut/inner/1.png"])
    stat = os.stat

    def refuse(path, **options):  # as mode 444 does, for anyone but root
        if "/shut/" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", refuse)
    with pytest.raises(PylatentError, match="/shut: cannot be listed"):
        open_dataset(tmp_path)
    assert list(open_dataset(tmp_path, exclude="shut").ids) == ["0.png"]
