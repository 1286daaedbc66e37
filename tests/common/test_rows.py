import numpy as np
import pytest

from pylatent.common.rows import picked


@pytest.mark.parametrize(
    "numbers", [[], [3], [0, 1, 2], [1, 4, 7], [1, 3, 4], [2, 2], [4, 2, 0], [-2, -1], [-1, 0, 1]]
)
def test_items_are_picked_as_by_indexing(numbers):
    items = list("abcdefgh")
    assert picked(items, np.array(numbers, np.int64)) == [items[number] for number in numbers]


def test_evenly_spaced_numbers_past_the_end_are_refused():
    with pytest.raises(IndexError):
        picked("abc", np.arange(4))
