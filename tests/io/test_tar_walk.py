"""Tars are walked without tarfile where their headers are simple, and must give what it gives."""

import gzip
import io
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

import pylatent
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
    names, _, _, end = _cpu.list_tar_files(lambda at: data[at:], 0, 9, 64, [], True)
    assert (names, end) == (b"b.jpg\0", 512)


def tar_of(members, format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def png():
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_the_times_of_an_incremental_gnu_tar_are_no_folders():
    names = ["a.jpg", "b.jpg", "c.zip"]
    data = bytearray(tar_of(dict.fromkeys(names, b""), tarfile.GNU_FORMAT))
    for at in 0, 512, 1024:
        data[at + 345 : at + 369] = b"15315630766\0" * 2
        data[at + 148 : at + 156] = b" " * 8
        data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    assert [path for path, *_ in walked(ForwardOnly(data))] == names


def test_a_cut_nested_tar_gives_the_members_before_the_cut():
    rng = np.random.default_rng(0)
    inner = gzip.compress(tar_of({f"{n}.jpg": rng.bytes(50_000) for n in range(6)}))
    outer = io.BytesIO(tar_of({"a.tgz": inner[:175_000]}))
    *runs, last = archives.walk(outer, lambda *_: True)
    found = [path for run in runs[1:] for path in run.paths]
    assert found == [f"a.tgz/{n}.jpg" for n in range(4)]
    assert last.paths == ["a.tgz"]
    assert "Compressed file ended" in last.problem


def test_the_files_that_tarfile_reads_come_in_runs_too():
    names = [*(f"{n}.jpg" for n in range(7)), "a.zip", "7.jpg"]
    data = tar_of({"long" * 200 + name: b"x" for name in names})  # past a block of pax records
    runs = archives.walk(ForwardOnly(data), lambda *_: False, 3)
    assert [len(run.paths) for run in runs] == [3, 3, 1, 1, 1]


def test_the_last_of_a_samples_labels_counts_whatever_its_field(tmp_path):
    members = {"0.png": png(), "0.cls": b"1", "0.label": b"2"}
    members |= {"1.png": png(), "1.label": b"3", "1.cls": b"4"}
    (tmp_path / "a.tar").write_bytes(tar_of(members))
    assert pylatent.open_dataset(tmp_path / "a.tar").labels.tolist() == [2, 4]


def test_the_members_of_a_nested_zip_are_indexed_in_order(tmp_path, monkeypatch):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for n in range(3):
            for field, data in {"png": png(), "cls": b"1", "unknown": b"?"}.items():
                archive.writestr(f"{n}.{field}", data)
    (tmp_path / "a.tgz").write_bytes(gzip.compress(tar_of({"b.zip": file.getvalue()})))
    offsets, read_start = [], archives.read_start

    def recording(stream, location, most):
        offsets.append(location.offset)
        return read_start(stream, location, most)

    monkeypatch.setattr(archives, "read_start", recording)
    assert len(pylatent.open_dataset(tmp_path / "a.tgz", key="png", size=4)) == 3
    assert offsets[:6] == [x.header_offset for x in archive.infolist() if "png" not in x.filename]
