import numpy as np
from helpers import assert_same_array, random_images
from sources import decoded, encoded

from pylatent.images.batch import Encoded, decode_batch
from pylatent.images.fit import Fitting
from pylatent.io.ranges import read_ranges


def ranges_of(file, data, extents):
    file.write_bytes(data)
    with file.open("rb") as opened:
        return read_ranges(opened.fileno(), np.array(extents))


def test_a_range_that_the_file_ends_in_is_shorter(tmp_path):
    ranges = ranges_of(tmp_path / "file", b"0123456789", [(8, 5), (1, 3), (4, 0), (20, 2), (0, 1)])
    assert list(map(bytes, ranges)) == [b"89", b"123", b"", b"", b"0"]
    assert list(map(bytes, ranges[::-3])) == [b"0", b"123"]
    assert Encoded(ranges[:2]).nbytes == 5


def test_part_of_a_buffer_decodes_as_its_files_do(tmp_path):
    formats = "JPEG", "JPEG", "PNG", "JPEG", "JPEG"
    files = [encoded(*pair) for pair in zip(random_images(5, 16, 16, 3), formats, strict=True)]
    files[3] = files[3][:-40]
    sizes = np.array([*map(len, files)])
    ranges = ranges_of(tmp_path / "file", b"".join(files), np.c_[sizes.cumsum() - sizes, sizes])
    batch = decode_batch(Encoded(ranges).part(slice(1, None)), Fitting())
    assert list(batch.errors) == [2]
    assert_same_array(batch.frames, np.stack([decoded(files[number]) for number in (1, 2, 4)]))
