"""Tars are walked without tarfile where their headers are simple, and must give what it gives."""

import io
import tarfile

import numpy as np
import pytest

from pylatent import _cpu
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
            if format == tarfile.USTAR_FORMAT and info.name.startswith("long"):
                continue
            info.mtime = [7, 1.5e9 + 0.25][rng.integers(2)]
            if rng.random() < 0.1:
                info.type = tarfile.DIRTYPE
            else:
                info.size = int(rng.choice([0, 1, 511, 512, 513]))
            if rng.random() < 0.1:
                info.pax_headers = {"comment": "x" * rng.choice([5, 600])}
            archive.addfile(info, io.BytesIO(rng.bytes(info.size)))
    return file.getvalue()


def walked(stream, most=4096):
    runs = archives.walk(stream, lambda *_: False, most)
    return [
        (path, *run.locations[number, :2].tolist(), run.head(number) if path[-1] != "/" else b"")
        for run in runs
        for number, path in enumerate(run.paths)
    ]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("format", "options"),
    [
        (tarfile.GNU_FORMAT, {}),
        (tarfile.USTAR_FORMAT, {}),
        (tarfile.PAX_FORMAT, {}),
        (tarfile.PAX_FORMAT, {"pax_headers": {"path": "all.jpg"}}),
    ],
)
def test_members_are_those_that_tarfile_finds(tmp_path, seed, format, options):
    data = random_tar(seed, format, **options)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        expected = [
            (f"{info.name}/", 0, 0, b"")
            if info.isdir()
            else (info.name, info.offset_data, info.size, archive.extractfile(info).read(64))
            for info in archive
        ]
    (tmp_path / "a.tar").write_bytes(data)
    with (tmp_path / "a.tar").open("rb") as file:
        assert walked(file) == expected
    for most in 1, 3, 4096:
        assert walked(ForwardOnly(data), most) == expected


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


@pytest.mark.parametrize(
    "record", [b"0 path=a\n", b"99 path=a\n", b"5 =\n", b"9=path a\n", b"9 path=a ", b"path=a\n"]
)
def test_a_malformed_pax_record_is_left_to_tarfile(record):
    extended, file = tarfile.TarInfo("extended"), tarfile.TarInfo("b.jpg")
    extended.type, extended.size = tarfile.XHDTYPE, len(record)
    data = file.tobuf() + extended.tobuf() + record.ljust(512, b"\0") + file.tobuf() + bytes(1024)
    names, _, _, end = _cpu.list_tar_files(lambda at: data[at:], 0, 9, 64, [])
    assert (names, end) == (b"b.jpg\0", 512)
