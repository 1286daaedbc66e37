"""Narrow windows in the commit protocol, each held open by running another job inside it."""

import shutil
from pathlib import Path

import pytest
from store_jobs import Job, contents, fail_after, without_locks

from pylatent import PylatentError, open_store, verify
from pylatent.extraction.resume import start
from pylatent.io import locations
from pylatent.store import versions
from pylatent.store.files import checksum, list_shards
from pylatent.store.writing import base, cleanup, writer


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A job of three shards that has not run yet."""
    without_locks(monkeypatch)
    job = Job(tmp_path / "in", tmp_path / "out")
    job.add(*(f"{folder}/{number}.png" for folder in "bc" for number in range(3)))
    return job


def once_before(monkeypatch, owner, name, action, when=lambda *arguments: True):
    original = getattr(owner, name)

    def interrupted(*arguments):
        if when(*arguments):
            monkeypatch.setattr(owner, name, original)
            action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


def test_a_first_commit_in_mid_read_is_not_taken_for_a_lost_index(job, monkeypatch):
    with monkeypatch.context() as patch:
        fail_after(patch, 1)
        with pytest.raises(PylatentError, match="No space"):
            job.run()
    (superseded,) = list_shards(job.out)
    originals = {name: (job.source / name).read_bytes() for name in ("b/0.png", "b/1.png")}
    before, late = job.expected(), []
    job.add(*originals)

    def commit_but_clear_away_late():
        with monkeypatch.context() as patch:
            patch.setattr(writer, "clear_away", lambda *call: late.append(call))
            job.run()
        assert superseded in late[0][2]
        for name, data in originals.items():  # the superseded shard would do again
            (job.source / name).write_bytes(data)

    once_before(monkeypatch, base, "top_manifests", commit_but_clear_away_late)
    job.run()
    cleanup.clear_away(*late[0])
    assert contents(open_store(job.out)) in (before, job.expected())


def test_a_version_that_is_replaced_in_mid_listing_gives_way_to_the_next(job, monkeypatch):
    job.run()

    def is_version(folder):
        return folder.name == "00000001"

    once_before(monkeypatch, locations, "list_files", lambda: job.run(overwrite=True), is_version)
    assert versions.newest_number(job.out) == 2


def test_a_stray_file_in_the_next_versions_place_is_an_error_and_no_endless_loop(job, monkeypatch):
    job.run()
    job.add("c/3.png")
    (stray := job.out / "versions/00000002").mkdir()
    (stray / ".DS_Store").touch()
    tries, create = iter(range(3)), writer.create_file
    monkeypatch.setattr(writer, "create_file", lambda *call: (next(tries), create(*call))[1])
    with pytest.raises(PylatentError, match=r"00000002: holds no version.*Delete"):
        job.run()
    shutil.rmtree(stray)
    assert contents(job.run()) == job.expected()


def test_a_file_that_is_deleted_as_it_is_checksummed_counts_as_missing(tmp_path, monkeypatch):
    (file := tmp_path / "shard").touch()
    once_before(monkeypatch, Path, "open", file.unlink)
    assert checksum(file) is None


def test_ranks_join_one_job_after_another_recipe_died_before_its_first_shard(job, monkeypatch):
    with monkeypatch.context() as patch:
        fail_after(patch, 0)
        with pytest.raises(PylatentError, match="No space"):
            job.run(2)
    once_before(monkeypatch, start, "list_shards", lambda: job.run(share="0/2", overwrite=True))
    job.run(share="1/2", overwrite=True)
    assert contents(open_store(job.out)) == job.expected()


def test_pruned_rows_go_even_if_the_prune_is_killed_and_the_next_run_adds_rows(job, monkeypatch):
    job.run()
    job.add("b/0.png")
    job.run()  # which retires the shard of its first edition
    (job.source / "b/0.png").unlink()
    del job.greys["b/0.png"]

    def kill():
        raise KeyboardInterrupt

    once_before(monkeypatch, cleanup, "list_shards", kill)
    with pytest.raises(KeyboardInterrupt):
        job.run(prune=True)
    assert list_shards(job.out, "retired")
    job.add("c/3.png")
    assert contents(job.run()) == job.expected()
    assert not list_shards(job.out, "retired")
    verify(job.out, model=job.models[1])
