"""Readers, reruns and racing jobs on one store, on a disk without locks and on an S3 server."""

import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import flip_byte, frames_encoded
from store_jobs import Job, contents, fail_after, without_locks

from pylatent import PylatentError, extract, open_store, verify
from pylatent.extraction import plan
from pylatent.io.locations import list_files, locate, read_file, write_file
from pylatent.store import shard
from pylatent.store.files import list_shards, shard_file
from pylatent.store.summary import describe
from pylatent.store.writing import checks, cleanup, writer


@pytest.fixture(params=["tmp_path", "bucket"])
def job(request, tmp_path, monkeypatch):
    """A finished store of three shards."""
    without_locks(monkeypatch)
    job = Job(tmp_path / "in", locate(request.getfixturevalue(request.param)) / "out")
    job.add(*(f"{folder}/{number}.png" for folder in "bc" for number in range(3)))
    assert contents(job.run()) == job.expected()
    return job


local_only = pytest.mark.parametrize("job", ["tmp_path"], indirect=True)


def test_a_reader_keeps_its_version_through_added_classes_and_edits(job):
    reader, before = open_store(job.out), job.expected()
    pickled = pickle.dumps(reader)
    job.add("a/0.png")  # which renumbers every label, so every shard is replaced
    job.run()
    job.add("c/1.png")
    assert contents(newest := job.run()) == job.expected()
    assert newest["labels"][:].tolist() == [0, 1, 1, 1, 2, 2, 2]
    for store in reader, pickle.loads(pickled):
        assert (contents(store), store.manifest["classes"]) == (before, ["b", "c"])
        assert store["labels"][:].tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("change", ["prune", "overwrite", "a week passes"])
def test_a_reader_whose_rows_were_removed_gets_a_clear_error(job, monkeypatch, change):
    reader = open_store(job.out)
    pickled = pickle.dumps(reader)
    if change == "prune":
        (job.source / "b/0.png").unlink()
        job.run(prune=True)
    elif change == "overwrite":
        job.run(2, overwrite=True)
    else:
        job.add("b/0.png")
        job.run()
        monkeypatch.setattr(cleanup, "KEPT_SECONDS", -10)
        job.run()
    for read in lambda: reader["features"][0], lambda: pickle.loads(pickled):
        with pytest.raises(PylatentError, match=r"has changed since it was opened.*Open it again"):
            read()
    assert list(list_files(job.out / "versions")) == ["00000002/index.safetensors"]
    assert not list_shards(job.out, "retired")


def test_a_bad_new_file_leaves_the_last_version_readable(job):
    before = job.expected()
    job.add("c/3.png")
    (job.source / "c/4.png").write_bytes(b"broken")
    with pytest.raises(PylatentError, match=r"4\.png.*readers see its last finished version"):
        job.run()
    assert contents(open_store(job.out)) == before
    assert any(line.startswith("Unfinished update: 1 row so far.") for line in describe(job.out))
    (job.source / "c/4.png").unlink()
    store = job.run()
    assert (contents(store), frames_encoded(store)) == (job.expected(), 0)
    assert not any(line.startswith("Unfinished") for line in describe(job.out))


@pytest.mark.parametrize(("gain", "again"), [(2, True), (2, False), (1, True)])
def test_an_interrupted_overwrite_is_resumed(job, monkeypatch, gain, again):
    with monkeypatch.context() as patch:
        fail_after(patch, 2)
        with pytest.raises(PylatentError, match="No space"):
            job.run(gain, overwrite=True)
    assert contents(open_store(job.out)) == job.expected()
    if gain == 2:  # a run that changes nothing does not cost the overwrite its work
        assert frames_encoded(job.run()) == 0
    store = job.run(gain, overwrite=again)
    assert (contents(store), frames_encoded(store)) == (job.expected(gain), 2)
    assert len(list_shards(job.out)) == 3


def test_racing_ranks_without_locks_store_each_row_once(job):
    job.add(*(f"c/{number}.png" for number in range(1, 20)))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rank: job.run(share=f"{rank}/4"), range(4)))
    assert contents(open_store(job.out)) == job.expected()
    verify(job.out, model=job.models[1])


@pytest.mark.parametrize("gains", [(1, 2), (2, 2)])
def test_of_two_jobs_that_commit_at_once_only_one_recipe_wins(job, monkeypatch, gains):
    together, create = threading.Barrier(2, timeout=60), writer.create_file
    arrivals = iter(range(100))

    def at_once(*arguments):
        if next(arrivals) < 2:
            together.wait()
        return create(*arguments)

    monkeypatch.setattr(writer, "create_file", at_once)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(job.run, gain, overwrite=True) for gain in gains]
    winners = {gain for gain, run in zip(gains, runs, strict=True) if not run.exception()}
    errors = [str(run.exception()) for run in runs if run.exception()]
    assert ["was made with weights" in error for error in errors] == [True] * (len(set(gains)) - 1)
    assert contents(open_store(job.out)) == job.expected(*winners)
    verify(job.out, model=job.models[winners.pop()])


@local_only
def test_a_slow_cleanup_cannot_remove_what_a_later_version_holds(job, monkeypatch):
    original, late = (job.source / "b/0.png").read_bytes(), []
    expected = job.expected()
    job.add("b/0.png")
    with monkeypatch.context() as patch:
        patch.setattr(writer, "clear_away", lambda *call: late.append(call))
        job.run()
        (job.source / "b/0.png").write_bytes(original)  # the first version's shard would do again
        job.run()
    for call in late:
        cleanup.clear_away(*call)
    assert contents(open_store(job.out)) == expected
    verify(job.out, model=job.models[1])


@pytest.fixture
def checksummed(monkeypatch):
    names, check = [], shard.Shard.check
    monkeypatch.setattr(shard.Shard, "check", lambda self: names.append(self.name) or check(self))
    return names


def test_a_rerun_checksums_only_a_changed_shard_and_repairs_it(job, checksummed):
    assert (frames_encoded(job.run()), checksummed) == (0, [])
    file = shard_file(job.out, name := next(iter(list_shards(job.out))))
    write_file(file, [read_file(file)[:-1], b"?"])
    store = job.run()
    assert (frames_encoded(store), checksummed, contents(store)) == (2, [name], job.expected())


@local_only
def test_rot_that_keeps_a_shards_stamp_is_found_by_verify_and_then_repaired(job):
    file = shard_file(job.out, name := next(iter(list_shards(job.out))))
    flip_byte(file, file.read_bytes().index(shard.Shard(job.out, name)["features"].tobytes()))
    believed = checks.Checks(job.out)
    believed.add_passed(name, list_shards(job.out)[name].stamp)
    believed.save()
    assert frames_encoded(job.run()) == 0
    with pytest.raises(PylatentError, match="fails its checksum"):
        verify(job.out)
    assert frames_encoded(job.run()) == 2
    verify(job.out)


@local_only
def test_a_copied_source_is_hashed_once_and_rewrites_no_shard(job, monkeypatch):
    before = list(list_shards(job.out))
    shutil.copytree(job.source.rename(job.source.with_name("old")), job.source)
    assert frames_encoded(job.run()) == 0
    monkeypatch.setattr("pylatent.io.files.content_hash", lambda *_: pytest.fail("it was hashed"))
    assert (frames_encoded(job.run()), list(list_shards(job.out))) == (0, before)


@local_only
def test_small_shards_are_merged_without_disturbing_readers(job, monkeypatch):
    monkeypatch.setattr(plan, "UNIT_ROWS", 100)
    readers = []
    for number in range(3, 33):
        job.add(f"c/{number}.png")
        readers.append((pickle.dumps(job.run()), job.expected()))
        assert len(list_shards(job.out)) <= 8
    for pickled, expected in readers:
        assert contents(pickle.loads(pickled)) == expected
    assert np.array_equal(open_store(job.out)["labels"][:], [0] * 3 + [1] * 33)
    verify(job.out, model=job.models[1])


@local_only
def test_pruning_rows_that_were_never_committed_disturbs_no_reader(job):
    reader, before = open_store(job.out), job.expected()
    job.add("b/0.png")
    job.run()
    job.add("c/3.png")
    (job.source / "c/4.png").write_bytes(b"broken")
    with pytest.raises(PylatentError, match="is not an image"):
        job.run()
    for name in "c/3.png", "c/4.png":
        (job.source / name).unlink()
    assert len(job.run(prune=True)) == 6
    assert contents(reader) == before


@local_only
def test_a_store_that_was_copied_over_another_is_refused_until_a_rerun(job, tmp_path):
    job.add("b/0.png")
    job.run()
    job.add("b/1.png")
    extract(job.source, job.models[1], tmp_path / "fresh")
    shutil.copytree(tmp_path / "fresh", job.out, dirs_exist_ok=True)
    with pytest.raises(PylatentError, match="files of two stores"):
        open_store(job.out)
    assert contents(job.run()) == job.expected()
