import os

import pytest

from pylatent.common.rows import natural_order
from pylatent.io.folders import list_folder, naturally_sorted


def test_names_are_in_the_order_of_their_sort_key():
    names = ["b10", "b9", "b09", "b", "b-1", "B2", "é1", "\udcff", "\ue000", "😀", "0", "00", "1a2"]
    assert naturally_sorted(names) == sorted(names, key=natural_order)
    assert naturally_sorted([]) == []


def test_whatever_is_not_a_regular_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("file")
    os.mkfifo(tmp_path / "pipe")
    names, unusual = list_folder(tmp_path)
    assert (names, sorted(unusual)) == (["file", "folder", "link", "pipe"], names[1:])


def test_the_error_names_the_folder(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        list_folder(tmp_path / "gone")
    assert caught.value.filename == str(tmp_path / "gone")
