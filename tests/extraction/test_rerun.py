"""Running the same extraction again."""

import contextlib
import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import EXAMPLES, assert_store_holds, flip_byte, snapshot, wait_for, write_episode

from benchmarks.endurance.kills import kills
from pylatent import PylatentError, extract, load_model, open_store, verify
from pylatent.datasets.formats import npz
from pylatent.datasets.formats.rollouts import Rollout
from pylatent.extraction import plan
from pylatent.extraction.resume.valid import StoredPiece, _without_overlaps
from pylatent.store.shard import Piece
from pylatent.store.writing.lock import StoreLock

VERSION_1 = "versions/00000001/index.safetensors"


class Job:
    def __init__(self, folder, model):
        self.source, self.out, self.model = folder / "in", folder / "out", model
        self.episodes = {}
        for seed, length in enumerate([3, 4, 25, 5]):
            self.write(f"{seed}.npz", length, seed)

    def write(self, path, length, seed):
        self.episodes[path] = write_episode(self.source / path, length, seed, "ctallec")

    def remove(self, path):
        del self.episodes[path]
        (self.source / path).unlink()

    def shards(self):
        return sorted((self.out / "shards").glob("*.safetensors*"))

    def run(self, **options):
        """Check the result, and return how many frames it took."""
        store = extract(self.source, self.model, self.out, **options)
        assert_store_holds(store, dict(sorted(self.episodes.items())))
        assert sum(len(safetensors.numpy.load_file(f)["mu"]) for f in self.shards()) == len(store)
        return store.manifest["runs"][-1]["frames_encoded"]


@pytest.fixture
def job(tmp_path, monkeypatch, vae):
    """A finished extraction of several shards, with one episode spread over three."""
    monkeypatch.setattr(plan, "UNIT_ROWS", 10)
    monkeypatch.setattr(npz, "MAX_WHOLE_BYTES", 0)
    job = Job(tmp_path, vae)
    assert job.run() == 37
    return job


def test_with_nothing_to_do_no_input_is_hashed(job, monkeypatch):
    monkeypatch.setattr(Rollout, "content_hash", lambda _: pytest.fail("it was hashed"))
    assert job.run() == 0


def test_only_what_is_new_or_edited_is_encoded_and_what_is_gone_is_dropped(job):
    job.write("00.npz", 2, seed=9)
    assert job.run() == 2
    job.write("1.npz", 4, seed=8)  # the same size, other pixels
    assert job.run() == 4
    job.remove("2.npz")
    assert job.run(prune=True) == 0
    assert [run["inputs_dropped"] for run in open_store(job.out).manifest["runs"]] == [0, 0, 0, 1]


@pytest.mark.parametrize("damage", [lambda f: os.truncate(f, 5000), lambda f: flip_byte(f, 5000)])
def test_an_input_that_goes_bad_stops_nothing_and_keeps_its_rows_until_skips_are_allowed(
    job, damage
):
    file = job.source / "2.npz"
    whole = file.read_bytes()
    damage(file)
    job.write("4.npz", 2, seed=9)
    with pytest.raises(PylatentError, match=r"2\.npz: is damaged"):
        job.run()
    file.write_bytes(whole)
    assert job.run() == 0
    damage(file)
    del job.episodes["2.npz"]
    job.run(allow_skips=True)


def test_rows_of_a_rotten_file_go_when_it_is_restored_with_its_old_time(job):
    file = job.source / "2.npz"
    whole = file.read_bytes()
    flip_byte(file, 5000)  # noticed only at the end of the stream
    times = (file.stat().st_mtime_ns,) * 2
    with pytest.raises(PylatentError, match=r"2\.npz: is damaged"):
        job.run(overwrite=True)
    file.write_bytes(whole)
    os.utime(file, ns=times)
    assert job.run() == 25


def test_a_transient_fault_late_in_a_long_input_keeps_its_earlier_rows(job, monkeypatch):
    def columns(episode, rows):
        if rows[:1].tolist() == [20]:
            raise OSError(errno.ESTALE, "Stale file handle")
        return {}

    with monkeypatch.context() as patch:
        patch.setattr(Rollout, "columns", columns)
        with pytest.raises(PylatentError, match="Stale file handle"):
            job.run(overwrite=True, allow_skips=True)
    assert job.run() == 5


def test_a_linked_folder_that_is_out_of_reach_is_named_and_keeps_its_rows(job, tmp_path):
    (job.source / "disk").symlink_to(tmp_path / "mounted")
    with pytest.raises(PylatentError, match=r"in/disk: .*No such file"):
        job.run()
    job.episodes["disk/0.npz"] = write_episode(tmp_path / "mounted/0.npz", 2)
    assert job.run() == 2
    (tmp_path / "mounted").rename(tmp_path / "unmounted")
    job.write("4.npz", 2, seed=9)
    with pytest.raises(PylatentError, match=r"in/disk: .*No such file.*lose stored rows"):
        job.run(allow_skips=True)
    (tmp_path / "unmounted").rename(tmp_path / "mounted")
    assert job.run() == 0


def test_a_source_that_vanishes_in_mid_run_is_not_skipped(job, monkeypatch, tmp_path):
    def vanish(one):
        if one.path == "3.npz":
            wait_for(lambda: len(job.shards()) >= 2)
            job.source.rename(tmp_path / "away")
        return side_arrays(one)

    side_arrays = Rollout.side_arrays
    shutil.rmtree(job.out)
    with monkeypatch.context() as patch:
        patch.setattr(Rollout, "side_arrays", vanish)
        with pytest.raises(PylatentError, match="the store is unfinished"):
            job.run(allow_skips=True)
    (tmp_path / "away").rename(job.source)
    assert job.run() <= 20


def test_a_rerun_with_nothing_to_do_leaves_the_store_whole_on_a_full_disk(job, monkeypatch):
    calls, fsync = itertools.count(), os.fsync

    def full_at_last(descriptor):
        if next(calls) == allowed:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full_at_last)
    for allowed in range(4):  # noqa: B007
        calls = itertools.count()
        with contextlib.suppress(PylatentError):
            job.run()
        assert len(open_store(job.out)) == 37


def test_a_reader_is_told_when_a_rerun_has_changed_its_store(job):
    store = open_store(job.out)
    job.remove("0.npz")
    job.run(prune=True)
    with pytest.raises(PylatentError, match="has changed since it was opened"):
        store["mu"][3]


def test_a_touched_or_moved_source_and_a_moved_store_are_not_redone(job, tmp_path):
    os.utime(job.source / "1.npz", (1, 1))
    assert job.run() == 0
    job.source = shutil.copytree(job.source, tmp_path / "copy", copy_function=shutil.copy)
    job.out = job.out.rename(tmp_path / "moved")
    assert job.run() == 0


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda file: os.truncate(file, 200), lambda file: flip_byte(file, -900)]
)
def test_each_damaged_shard_is_redone_alone(job, damage):
    for file in job.shards():
        rows = len(safetensors.numpy.load_file(file)["mu"])
        damage(file)
        assert job.run() == rows


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: flip_byte(file, 700)])
@pytest.mark.parametrize("name", ["index.safetensors", "manifest.json", VERSION_1])
def test_a_damaged_index_or_manifest_is_found_and_made_again(job, name, damage):
    damage(job.out / name)
    if damage is not Path.unlink or name != VERSION_1:  # the copies are a whole store too
        with pytest.raises(PylatentError, match=f"{name}: is missing or damaged"):
            verify(job.out)
    assert job.run() == 0
    verify(job.out)


def test_a_lost_manifest_is_rebuilt_but_only_for_the_same_model(job):
    (job.out / "manifest.json").unlink()
    shutil.rmtree(job.out / "versions")
    before, model = snapshot(job.out), job.model
    other_weights(job)
    with pytest.raises(PylatentError, match=r"another model.*`overwrite"):
        job.run()
    assert snapshot(job.out) == before
    job.model = model
    job.remove("0.npz")
    assert job.run(prune=True) == 0


class Killed(BaseException):
    pass


def test_a_stop_before_any_rename_or_delete_is_fixed_by_a_rerun(job, tmp_path, monkeypatch):
    finished = shutil.copytree(job.out, tmp_path / "finished")
    before = dict(job.episodes)
    job.remove("0.npz")
    job.write("3.npz", 12, seed=7)

    def stopping(method, countdown):
        def guarded(*arguments, **options):
            if next(countdown) <= 0:
                raise Killed
            return method(*arguments, **options)

        return guarded

    for steps in itertools.count():
        shutil.rmtree(job.out)
        shutil.copytree(finished, job.out)
        countdown = itertools.count(steps, -1)
        with monkeypatch.context() as patch:
            for name in "replace", "rename", "unlink":
                patch.setattr(Path, name, stopping(getattr(Path, name), countdown))
            try:
                extract(job.source, job.model, job.out, prune=True)
                break
            except Killed:
                pass
        is_committed = (job.out / "versions/00000002").exists()
        assert_store_holds(open_store(job.out), job.episodes if is_committed else before)
        job.run(prune=True)
    assert steps >= 8


@pytest.mark.parametrize("seed", range(6))
def test_a_leftover_copy_of_a_rewritten_shard_is_harmless(job, tmp_path, seed):
    job.write("1.npz", 4, seed + 100)  # varies which of the two names sorts first
    job.run(overwrite=True)
    old = shutil.copytree(job.out / "shards", tmp_path / "old")
    job.remove("0.npz")
    job.run(prune=True)
    shutil.copytree(old, job.out / "shards", dirs_exist_ok=True)
    assert job.run(prune=True) == 0


def test_a_full_disk_is_named_and_finished_work_is_kept(job, monkeypatch):
    shutil.rmtree(job.out)
    calls, fsync = itertools.count(), os.fsync

    def fsync_until_full(descriptor):
        if next(calls) >= 6:  # the manifest and two shards, each with its folder
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_until_full)
        with pytest.raises(PylatentError, match=r"safetensors: cannot be written \(No space"):
            job.run()
    assert job.run() == 20


def other_weights(job):
    job.model = load_model(EXAMPLES / "vae")
    job.model.encoder["lin1"].bias[0] += 1e-6


def all_new_files(job):
    for path in list(job.episodes):
        job.remove(path)
    job.write("new.npz", 37, seed=9)


def other_source(job):
    job.source = shutil.copytree(job.source, job.source.with_name("other"))
    stamp = (job.source / "1.npz").stat().st_mtime_ns
    job.write("1.npz", 4, seed=9)
    os.utime(job.source / "1.npz", ns=(stamp, stamp))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (other_weights, "made with weights"),
        (other_source, "another source"),
        (all_new_files, "another source"),
    ],
)
def test_other_weights_or_another_source_need_overwrite(job, change, message):
    (job.out / "shards/notes.txt").write_text("mine")
    before = snapshot(job.out)
    change(job)
    with pytest.raises(PylatentError, match=f"{message}.*`overwrite"):
        job.run()
    assert snapshot(job.out) == before
    assert job.run(overwrite=True) == 37
    assert (job.out / "shards/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "replace",
    [
        lambda file: None,
        Path.touch,
        lambda file: file.symlink_to("unmounted"),
        lambda file: np.savez(file, obs=[]),
    ],
)
def test_a_source_with_nothing_readable_never_wipes_the_store(job, replace, overwrite):
    before = snapshot(job.out)
    for file in list(job.source.iterdir()):
        file.unlink()
        replace(file)
    with pytest.raises(PylatentError):
        job.run(overwrite=overwrite, allow_skips=True)
    assert snapshot(job.out) == before


def test_a_second_job_on_one_store_is_refused(job):
    with StoreLock(job.out), pytest.raises(PylatentError, match="another extraction"):
        job.run()
    assert job.run() == 0


def test_seeded_kills_each_end_in_the_clean_runs_store(capsys):
    kills(count=4, seed=1, devices="cpu")
    assert float(capsys.readouterr().out.split()[-1]) <= 1e-5


def test_of_overlapping_pieces_those_that_cover_the_most_rows_are_kept():
    random = np.random.default_rng(0)
    for _ in range(200):
        spans = [sorted(random.choice(12, 2, replace=False).tolist()) for _ in range(6)]
        pieces = [Piece("a", "", 0, *span, 12, 0, 0, 0, 0, 0, "") for span in spans]
        kept = _without_overlaps([StoredPiece("", n, piece) for n, piece in enumerate(pieces)])
        rows = [row for *_, piece in kept for row in range(piece.start, piece.stop)]
        choices = (x for count in range(7) for x in itertools.combinations(spans, count))
        covered = ([row for span in some for row in range(*span)] for some in choices)
        assert rows == sorted(set(rows))
        assert len(rows) == max(len(x) for x in covered if len(x) == len(set(x)))
