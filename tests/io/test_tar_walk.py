"""Tars are walked without tarfile where their headers are simple, and must give what it gives."""

import io
import tarfile

import numpy as np
import pytest

from pylatent.io import archives

NAMES = "{}.jpg", "é/{}.jpg", "\udcff{}", "long" * 30 + "{}", "deep/" * 25 + "{}", "ÿ" * 48 + "{}"


class ForwardOnly(io.BytesIO):
    """Seeking back in a compressed stream would inflate it again."""

    def seek(self, offset, whence=0):
        assert offset >= self.tell() or self.tell() < 512
        return super().seek(offset, whence)


def random_tar(seed, format, **options):
    rng, file = np.random.default_rng(seed), io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format, **options) as archive:
        for number in range(60):
            info = tarfile.TarInfo(NAMES[rng.choice(6, p=[0.5] + [0.1] * 5)].format(number))
            info.mtime = [7, 1.5e9 + 0.25][rng.integers(2)]
            if rng.random() < 0.1:
                info.type = tarfile.DIRTYPE
            else:
                info.size = int(rng.choice([0, 1, 511, 512, 513]))
            if rng.random() < 0.1:
                info.pax_headers = {"comment": "x" * rng.choice([5, 600])}
            archive.addfile(info, io.BytesIO(rng.bytes(info.size)))
    return file.getvalue()


def walked(data):
    members = (member for member, _ in archives.walk(ForwardOnly(data), lambda *_: False))
    return [(member.path, *member.location[:2]) for member in members]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("format", "options"),
    [
        (tarfile.GNU_FORMAT, {}),
        (tarfile.PAX_FORMAT, {}),
        (tarfile.PAX_FORMAT, {"pax_headers": {"path": "all.jpg"}}),
    ],
)
def test_members_are_those_that_tarfile_finds(seed, format, options):
    data = random_tar(seed, format, **options)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        expected = [
            (f"{info.name}/", 0, 0) if info.isdir() else (info.name, info.offset_data, info.size)
            for info in archive
        ]
    assert walked(data) == expected


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_cut_or_a_changed_header_is_an_error_wherever_it_is(format):
    data = random_tar(0, format)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        infos, end = archive.getmembers(), archive.offset
    damaged = [data[:cut] for cut in range(256, end + 1, 256)]
    for start in {at for info in infos for at in (info.offset, info.offset_data - 512)}:
        damaged.append(data[:start] + bytes([data[start] ^ 1]) + data[start + 1 :])
    for some in damaged:
        with pytest.raises((ValueError, tarfile.ReadError)):
            list(archives.walk(io.BytesIO(some), lambda *_: False))
