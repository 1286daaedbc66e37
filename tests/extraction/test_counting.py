"""Inputs that are slow to count are opened only by the device that encodes them."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from cutting import watch_shards, write_tars
from helpers import (
    assert_store_holds,
    frames_encoded,
    pixel_model,
    stored_images,
    write_episodes,
)
from remote_sources import Traffic, upload

from pylatent import PylatentError, extract, open_dataset
from pylatent.common.ranks import Rank
from pylatent.common.rows import Kind
from pylatent.datasets.formats.images import archive
from pylatent.extraction import encoding, pipeline, plan
from pylatent.extraction.distributed.assignment import assign_units
from pylatent.io.files import File, Stamp
from pylatent.io.remote import RemotePath

NOTHING_STORED = SimpleNamespace(
    described=list, paths_with_rows=list, inputs=SimpleNamespace(starts=[])
)


@pytest.fixture
def indexed(monkeypatch):
    """The names of the archives that have been read through to count them."""
    names, index = [], archive.index_archive
    monkeypatch.setattr(archive, "index_archive", lambda *x: names.append(x[1]) or index(*x))
    return names


def test_encoding_starts_before_the_tars_are_counted(tmp_path, monkeypatch, set_threads, indexed):
    set_threads(1)
    monkeypatch.setattr(plan, "UNIT_ROWS", 4)
    images = write_tars(tmp_path / "in", [4] * 40)
    at_first_shard, write = [], pipeline.write_unit
    monkeypatch.setattr(
        pipeline, "write_unit", lambda *x: at_first_shard.append(len(indexed)) or write(*x)
    )
    assert stored_images(extract(tmp_path / "in", pixel_model(), tmp_path / "out")) == images
    assert at_first_shard[0] < 20
    assert len(indexed) == 40


def test_the_self_check_opens_one_tar(tmp_path, indexed):
    write_tars(tmp_path / "in", [1] * 12)
    dataset = open_dataset(tmp_path / "in").fitted_to(pixel_model().input.fitting)
    work = plan.plan_work(dataset, NOTHING_STORED, Rank())
    opened = {"shard-000.tar", *indexed}
    assert len(encoding.sample_frames(work, dataset.fitting, 8)[0]) >= 1
    assert set(indexed) == opened
    assert len(opened) < 6


def test_a_long_tar_becomes_several_shards_and_short_ones_share_one(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "UNIT_ROWS", 8)
    shards, images = watch_shards(monkeypatch), write_tars(tmp_path / "in", [2, 3, 1, 19, 4, 2])
    assert stored_images(extract(tmp_path / "in", pixel_model(), tmp_path / "out")) == images
    assert [[(int(path[6:9]), *rows) for path, *rows in pieces] for pieces in shards] == [
        [(0, 0, 2), (1, 0, 3), (2, 0, 1)],
        [(3, 0, 8)],
        [(3, 8, 16)],
        [(3, 16, 19), (4, 0, 4)],
        [(5, 0, 2)],
    ]


def test_a_tar_that_cannot_be_counted_fails_by_name(tmp_path):
    images, bad = write_tars(tmp_path / "in", [2] * 9), tmp_path / "in/shard-005.tar"
    whole = bad.read_bytes()
    bad.write_bytes(whole[:1500])
    with pytest.raises(PylatentError, match=rf"\A{bad}: .*`allow_skips.*\Z"):
        extract(tmp_path / "in", pixel_model(), tmp_path / "out")
    bad.write_bytes(whole)
    store = extract(tmp_path / "in", pixel_model(), tmp_path / "out")
    assert (stored_images(store), frames_encoded(store)) == (images, 2)


def test_the_progress_bars_total_is_an_estimate_until_all_are_counted():
    total = encoding._Total(frames_per_row=2)
    total.expect([plan.Task(None, 5, 12), *[plan.Task(None, 0, -1)] * 3])
    seen = [total.frames()]
    for rows in 10, 20, 3:
        total.counts.append(rows)
        seen.append(total.frames())
    assert seen == [None, 2 * 37, 2 * 52, 2 * 40]


class Fake:
    """An input that notes whether it was counted."""

    kind, side_bytes, is_slow_to_count = Kind.NUMBERED, 0, True

    def __init__(self, path, rows, is_remote=False):
        self.path, self._rows, self.counted = path, rows, False
        self.file = SimpleNamespace(is_remote=is_remote, wrap_errors=File(path).wrap_errors)
        self.file.path, self.file.companions = path, ()

    @property
    def rows(self):
        self.counted = True
        return self._rows

    def stamp(self):
        return Stamp(self._rows, 0, 0)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3, 50])
@pytest.mark.parametrize("lengths", [[0], [1], [10_000], [0, 5, 8192, 8193, 50_000], [9000] * 8])
def test_shares_are_disjoint_and_complete(ranks, lengths, is_remote):
    times_planned, times_counted = [np.zeros(max(rows, 1), int) for rows in lengths], 0
    for rank in range(ranks):
        inputs = [Fake(str(n), rows, is_remote) for n, rows in enumerate(lengths)]
        work = plan.plan_work(SimpleNamespace(inputs=inputs), NOTHING_STORED, Rank(rank, ranks))
        for task in work.tasks:
            rows = slice(task.start, task.stop) if task.rows else slice(None)
            times_planned[int(task.input.path)][rows] += 1
        times_counted += sum(source.counted for source in inputs)
        assert work.tasks or min(lengths) < 2
    assert set(np.concatenate(times_planned)) == {1}
    if ranks == 1 or len(lengths) >= ranks * (1 if is_remote else 4):
        assert times_counted == 0
    elif is_remote:
        assert times_counted <= ranks


@pytest.mark.parametrize(
    ("lengths", "is_remote", "counted"),
    [
        ([90] * 16, False, []),
        ([90] * 5, False, [0, 1, 2, 3, 4]),
        ([90] * 5, True, []),
        ([90] * 2, True, [0, 1]),
        ([9] * 20 + [900] + [9] * 20, True, [20]),
    ],
)
def test_only_inputs_that_four_devices_must_share_are_counted_first(lengths, is_remote, counted):
    inputs = [Fake(str(n), rows, is_remote) for n, rows in enumerate(lengths)]
    tasks = plan.plan_work(SimpleNamespace(inputs=inputs), NOTHING_STORED, Rank()).tasks
    units = assign_units(tasks, 30, 4)
    assert [n for n, source in enumerate(inputs) if source.counted] == counted
    assert len(units) >= 4
    assert [(int(task.input.path), task.start) for unit in units for task in unit] == [
        (n, start)
        for n, rows in enumerate(lengths)
        for start in (range(0, rows, 30) if n in counted else [0])
    ]


def test_eight_remote_episodes_download_at_once_and_share_a_shard(
    tmp_path, monkeypatch, set_threads, vae, bucket
):
    set_threads(1)
    episodes = write_episodes(tmp_path / "in", [2, 0, 3] * 4)
    dataset = open_dataset(upload(tmp_path / "in", f"{bucket}/in"))
    shards, traffic = watch_shards(monkeypatch), Traffic(monkeypatch)
    together, download = threading.Barrier(8, timeout=30), RemotePath._download_listed

    def waiting_for_the_others(path, file):
        if 3 <= int(path.stem) < 11:
            together.wait()
        download(path, file)

    monkeypatch.setattr(RemotePath, "_download_listed", waiting_for_the_others)
    assert_store_holds(extract(dataset, vae, tmp_path / "out"), episodes)
    assert len(shards) == 1
    for name in episodes.keys() - {"0.npz", "1.npz", "2.npz", "11.npz"}:
        assert traffic.sent[name] == (tmp_path / "in" / name).stat().st_size
