"""The temporary folder for copies of remote files."""

import errno
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pylatent import PylatentError
from pylatent.io import spool


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Fetch files of 100 bytes into a spool that has room for three."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv(spool.LIMIT_VARIABLE, "300e-9")
    monkeypatch.setattr(spool, "FILES_AHEAD", 2)
    for name, value in vars(spool.Spool()).items():
        monkeypatch.setattr(spool.SPOOL, name, value)

    def fetch(name, size=100, wait=0):
        def download(file):
            fetch.downloads.append(name)
            time.sleep(wait)
            file.write_bytes(bytes(size))

        return spool.SPOOL.fetch(name, size, download)

    fetch.downloads = []
    return fetch


def kept(folder):
    return "".join(sorted(file.name for file in folder.glob("*/*")))


def test_the_least_recently_used_goes_unless_it_is_held(fetch, tmp_path):
    with spool.SPOOL.held("a"):
        for name in "abcbd":
            spool.SPOOL.mark_spent(fetch(name).name)
    assert (kept(tmp_path), fetch.downloads) == ("abd", list("abcd"))


def test_a_copy_is_discarded_unless_it_is_held(fetch, tmp_path):
    for name in "abc":
        fetch(name)
    with spool.SPOOL.held("a"):
        for name in "abz":
            spool.SPOOL.discard(name)
    assert kept(tmp_path) == "ac"
    assert (fetch("b").stat().st_size, fetch.downloads) == (100, list("abcb"))


def test_files_that_wait_for_their_turn_may_pass_the_limit(fetch, tmp_path):
    for name in "abcd":
        fetch(name, 1000)
    assert kept(tmp_path) == "bcd"
    spool.SPOOL.mark_spent("d")
    fetch("e", 1000)
    assert kept(tmp_path) == "bce"


def test_a_disk_that_is_short_evicts_all_that_it_can_and_then_raises(fetch, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    free = lambda: spool._SPARE_BYTES + 250 - 100 * len(kept(tmp_path))  # noqa: E731
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free()))
    for name in "abc":
        fetch(name)
    assert kept(tmp_path) == "bc"
    with pytest.raises(OSError, match="are free") as caught:
        fetch("d", 251)
    assert (caught.value.errno, fetch.downloads) == (errno.ENOSPC, list("abc"))


def test_threads_share_one_download(fetch):
    with ThreadPoolExecutor(4) as pool:
        sizes = list(pool.map(lambda name: fetch(name, wait=0.05).stat().st_size, "aabb"))
    assert (sizes, sorted(fetch.downloads)) == ([100] * 4, ["a", "b"])


def test_a_failed_download_leaves_nothing(fetch, tmp_path):
    def broken(file):
        file.write_bytes(b"half")
        raise ConnectionError

    with pytest.raises(ConnectionError):
        spool.SPOOL.fetch("a", 100, broken)
    assert (kept(tmp_path), fetch("a").stat().st_size) == ("", 100)


def test_a_child_shares_its_parents_copies_and_leaves_none_of_its_own(fetch, tmp_path):
    def child(is_killed):
        fetch("a"), fetch("b")
        assert fetch.downloads == ["a", "b"]  # the first was the parent's
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)

    fetch("a")
    for is_killed, code, left in (True, -signal.SIGKILL, "aab"), (False, 0, "a"):
        process = multiprocessing.get_context("fork").Process(target=child, args=(is_killed,))
        process.start()
        process.join()
        assert (process.exitcode, kept(tmp_path)) == (code, left)


def test_downloading_the_same_files_over_and_over_is_pointed_out_once(fetch, caplog):
    for name in "abcd" * 5:
        fetch(name)
    assert caplog.text.count(f"Set {spool.LIMIT_VARIABLE}") == 1


def test_a_limit_that_is_no_number_is_refused(fetch, monkeypatch):
    monkeypatch.setenv(spool.LIMIT_VARIABLE, "8G")
    with pytest.raises(PylatentError, match="PYLATENT_SPOOL_GB is '8G'"):
        fetch("a")
