"""CelebA's lists, as published and as other programs save them."""

import os

import pytest
from sources import write

from pylatent import PylatentError
from pylatent.datasets.formats.images.celeba import CelebA, read_celeba, read_lines

NAMES = {"01": "01.jpg", "02": "02.jpg", "03": "03.jpg"}
PARTITIONS = {"01": "train", "02": "test", "03": "val"}
ATTRIBUTES = {"01": b"\0\1", "02": b"\1\1", "03": b"\1\0"}


def read(folder, name, text):
    return read_celeba([write(folder / name, text.encode())])


def test_the_published_lists(tmp_path):
    lists = {
        "list_eval_partition.txt": "01.jpg 0\n02.jpg 2\n03.jpg 1\n",
        "identity_CelebA.txt": "01.jpg 2880\n04.jpg 1\n",
        "list_attr_celeba.txt": "3\r\nBald Young \r\n01.jpg -1  1\r\n02.jpg  1  1\r\n03.jpg  1 -1",
        "list_bbox_celeba.txt": "1\nimage_id x\n05.jpg 7",
    }
    celeba = read_celeba([write(tmp_path / name, text.encode()) for name, text in lists.items()])
    names = NAMES | {"04": "04.jpg"}
    assert celeba == CelebA(PARTITIONS, {"01": 2879, "04": 0}, ["Bald", "Young"], ATTRIBUTES, names)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffimage_id,partition\r\n01.jpg,0\r\n02.jpg,2\r\n03.jpg,1\r\n",
        "Partition;Image_ID\n0;01.jpg\n;\n2;02.jpg\n1;03.jpg",
        ",image_id,partition\n0,01.jpg,0\n1,02.jpg,2\n2,03.jpg,1",
        "\timage_id\tpartition\n0\t01.jpg\t0\n1\t02.jpg\t2\n2\t03.jpg\t1",
        'image_id,note,fold,PARTITION\n01.jpg,"a, b",1,0\n"02.jpg",,1,2.0\n03.jpg,c d,1,1',
        "The split of 2015\n\nimage_id,partition,\n01.jpg, 0,\n02.jpg, 2,\n03.jpg, 1,\n01.jpg,0,",
        "0,1\n01.jpg,0\n02.jpg,2\n03.jpg,1",
    ],
)
def test_partitions_are_read_however_the_table_is_laid_out(tmp_path, text):
    celeba = read(tmp_path, "list_eval_partition.csv", text)
    assert celeba == CelebA(partitions=PARTITIONS, names=NAMES)


@pytest.mark.parametrize(
    "text",
    [
        "IMAGE_ID,Bald,Young\n01.jpg,-1,1\n02.jpg,1,1\n03.jpg,1,-1",
        "Bald,Young,image_id\n-1,1,01.jpg\n1,1,02.jpg\n1,-1,03.jpg",
        ",Bald,Young\n01.jpg,0,1\n02.jpg,1.0,1E+00\n03.jpg,1,0",
        "Unnamed: 0,image_id,Bald,Young\n0,01.jpg,-1,1\n1,02.jpg,1,1\n2,03.jpg,1,-1",
        "image_id,Bald,by,Young,partition\n01.jpg,-1,me,1,0\n02.jpg,1,,1,0\n03.jpg,1,me,-1,1",
    ],
)
def test_attributes_are_read_however_the_table_is_laid_out(tmp_path, text):
    celeba = read(tmp_path, "list_attr_celeba.csv", text)
    assert celeba == CelebA(attribute_names=["Bald", "Young"], attributes=ATTRIBUTES, names=NAMES)


def test_an_index_is_not_taken_for_the_identity(tmp_path):
    text = "row,Identity,image_id\n1,7,01.jpg\n2,5,02.jpg"
    assert read(tmp_path, "identity_CelebA.csv", text).identities == {"01": 6, "02": 4}


def test_two_copies_of_a_list_must_agree(tmp_path):
    first = write(tmp_path / "list_attr_celeba.txt", b"1\nBald Young\n01.jpg -1 1")
    second = write(tmp_path / "list_attr_celeba.csv", b"image_id,young,bald\n01.jpg,1,-1")
    assert read_celeba([first, second]).attributes == {"01": b"\0\1"}
    write(second, b"image_id,young,bald\n01.jpg,-1,1")
    with pytest.raises(PylatentError, match=r"celeba\.csv: line 2 lists 01\.jpg again"):
        read_celeba([first, second])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("identity_CelebA.txt", "", "lists no images"),
        ("list_eval_partition.csv", "image_id,partition\n", "lists no images"),
        ("list_attr_celeba.txt", "0\nBald Young\n", "lists no images"),
        ("identity_CelebA.txt", "01.jpg 1\n\n01.png 2", "line 3 lists 01.png again"),
        ("identity_CelebA.txt", "01.jpg 0", "line 1 .* counted from 1"),
        ("identity_CelebA.csv", "1,01.jpg,5", "does not show which column is the identity"),
        ("list_eval_partition.csv", "01.jpg,7", "line 1 .* 0, 1 or 2"),
        ("list_eval_partition.txt", "01 0\n02.jpg 1", "line 1"),
        ("list_eval_partition.txt", "01.jpg 0\n02.jpg", "line 2"),
        ("identity_CelebA.csv", "01.jpg;2.000", "line 1"),
        ("list_attr_celeba.txt", "Bald Young\n01.jpg 1 no\n02.jpg 1 no\n03.jpg 1 1", "line 2"),
        ("list_attr_celeba.txt", "01.jpg 1 -1", "needs a header"),
        ("list_attr_celeba.txt", "Bald Bald\n01.jpg 1 -1", "needs a header"),
        ("list_attr_celeba.txt", "Bald Young\n01.jpg 1 -1\nTotal 1 1", "line 3"),
        ("list_attr_celeba.txt", "Bald Young\n01.jpg 1 -1\n02.jpg 1 0", "line 3"),
        ("list_attr_celeba.txt", "Bald Young\n01.jpg 1 -1\n02.jpg 1 1 1", "line 3"),
        ("list_attr_celeba.txt", "Bald Male Young\n01.jpg 1 -1\n02.jpg 1 1", "line 2"),
        ("list_attr_celeba.txt", "Bald Young\n01.jpg 1 -1 1\n02.jpg 1 1 1", "line 2"),
    ],
)
def test_a_bad_list_fails_by_name(tmp_path, name, text, message):
    with pytest.raises(PylatentError, match=f"{name}: {message}"):
        read(tmp_path, name, text)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_only_a_regular_file_is_read(tmp_path, make):
    make(tmp_path / "train1.txt")
    with pytest.raises(PylatentError, match=r"train1\.txt: is not a regular file"):
        read_lines(tmp_path / "train1.txt")


def test_lines_keep_their_numbers(tmp_path):
    file = write(tmp_path / "train1.txt", " a b \r\n\r\né\n".encode("utf-16"))
    assert list(read_lines(file)) == [(1, "a b"), (3, "é")]
