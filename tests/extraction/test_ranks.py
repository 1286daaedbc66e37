"""Several processes on one job, over a shared folder."""

import contextlib
import errno
import fcntl
import io
import os
import shutil
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from helpers import (
    EXAMPLES,
    assert_store_holds,
    flip_byte,
    output_of,
    wait_for,
    write_episode,
    write_episodes,
)
from PIL import Image
from sources import tar, write

from pylatent import PylatentError, extract, load_model, open_store, verify
from pylatent.datasets.formats import npz
from pylatent.datasets.formats.rollouts import Rollout
from pylatent.extraction import pipeline, plan
from pylatent.models.inference.precision import PRECISIONS
from pylatent.models.inference.reference import Reference
from pylatent.store.manifest import read_manifest


@pytest.fixture
def episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_BLOCK_ROWS", 10)
    monkeypatch.setattr(plan, "UNIT_ROWS", 7)
    monkeypatch.setattr(npz, "MAX_WHOLE_BYTES", 0)
    return write_episodes(tmp_path / "in", [3, 35, 0, 1, 12], "ctallec")


@pytest.fixture
def rank(tmp_path, vae):
    def run(share, model=vae, **options):
        return extract(tmp_path / "in", model, tmp_path / "out", share=share, **options)

    return run


@pytest.mark.parametrize("overwrite", [False, True])
def test_ranks_that_never_overlap_finish_the_store_with_the_last(
    tmp_path, episodes, rank, overwrite
):
    if overwrite:
        rank("0/1", store_dtype="float16")
    for share in "2/3", "0/3":
        early = rank(share, overwrite=overwrite)
        if overwrite:
            assert open_store(tmp_path / "out")["mu"].dtype == "float16"
        else:
            with pytest.raises(PylatentError, match="unfinished"):
                open_store(tmp_path / "out")
    store = rank("1/3", overwrite=overwrite)
    assert_store_holds(store, episodes)
    assert [run["frames_encoded"] for run in store.manifest["runs"]] == [12, 14, 25]
    assert len(early) == 51


def test_ranks_work_at_the_same_time_and_keep_other_jobs_out(tmp_path, monkeypatch, episodes, rank):
    inside, go_on, write = threading.Semaphore(0), threading.Event(), pipeline.write_unit

    def held_up(*arguments):
        inside.release()
        assert go_on.wait(60)
        return write(*arguments)

    monkeypatch.setattr(pipeline, "write_unit", held_up)
    other = load_model(EXAMPLES / "vae")
    other.encoder["lin1"].bias[0] += 1
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(rank, f"{number}/3") for number in range(3)]
        try:
            assert all(inside.acquire(timeout=60) for _ in jobs)
            with pytest.raises(PylatentError, match="another extraction"):
                rank("0/1", other, overwrite=True)
        finally:
            go_on.set()
    assert_store_holds(jobs[0].result(), episodes)


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_rank_with_a_bad_file_fails_only_after_the_others(
    tmp_path, monkeypatch, episodes, rank, has_locks
):
    if not has_locks:  # then it needs torchrun's key-value store
        agent = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        monkeypatch.setattr(fcntl, "flock", lambda *call: None)
        monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(agent.port))
    flip_byte(tmp_path / "in/0.npz", 5000)
    inside, write = threading.Event(), pipeline.write_unit

    def held_up(job, *arguments):
        if job.settings.share.rank == 1:
            inside.set()
            wait_for(lambda: read_manifest(job.destination.folder)["failures"])
            assert not wait([failing], timeout=0.3).done
        return write(job, *arguments)

    monkeypatch.setattr(pipeline, "write_unit", held_up)
    with ThreadPoolExecutor(2) as pool:
        other = pool.submit(rank, "1/2")
        failing = pool.submit(lambda: inside.wait(60) and rank("0/2"))
        other.result()
        assert "0.npz: is damaged" in str(failing.exception())


def test_of_many_inputs_a_rank_opens_only_its_own(tmp_path, rank):
    write_episodes(tmp_path / "in", [2] * 8)
    (tmp_path / "in/5.npz").write_bytes(b"")
    assert rank("0/2").manifest["runs"][0]["frames_encoded"] == 8
    with pytest.raises(PylatentError, match=r"5\.npz: is damaged"):
        rank("1/2")


def test_a_job_goes_on_with_another_number_of_ranks_and_a_changed_source(tmp_path, episodes, rank):
    rank("0/3")
    (tmp_path / "in/3.npz").unlink()
    del episodes["3.npz"]
    episodes["0.npz"] = write_episode(tmp_path / "in/0.npz", 4, seed=9)
    rank("0/2", prune=True)
    store = rank("1/2", prune=True)
    assert_store_holds(store, episodes)
    assert sum(run["frames_encoded"] for run in store.manifest["runs"][1:]) == 41
    verify(store)


@pytest.mark.parametrize("order", [["0/2", "1/2"], ["1/2", "0/2"]])
@pytest.mark.parametrize("damage", [lambda f: os.truncate(f, 99), lambda f: flip_byte(f, 5000)])
def test_a_bad_file_fails_the_ranks_that_meet_it(tmp_path, episodes, rank, order, damage):
    bad = tmp_path / "in/1.npz"
    shutil.copy(bad, tmp_path)
    damage(bad)
    messages = []
    for share in order:
        try:
            rank(share)
        except PylatentError as error:
            messages.append(str(error))
    assert {message.partition(":")[0] for message in messages} == {str(bad)}
    with pytest.raises(PylatentError, match=r"unfinished \(1.npz failed\)"):
        open_store(tmp_path / "out")
    for share in order * 2:
        store = rank(share, allow_skips=True)
    assert_store_holds(store, {path: x for path, x in episodes.items() if path != "1.npz"})
    shutil.copy(tmp_path / "1.npz", bad)
    for share in order:
        store = rank(share, allow_skips=True)
    assert_store_holds(store, episodes)


def test_ranks_do_not_wait_for_the_first_ones_reference(tmp_path, monkeypatch, episodes, rank):
    latents = Reference.latents
    # Only once, since a rank that loses the race to commit checks the winner's rows.
    together = threading.Barrier(2, lambda: setattr(Reference, "latents", latents), timeout=20)
    monkeypatch.setattr(Reference, "latents", lambda *call: (together.wait(), latents(*call))[1])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rank, ["0/2", "1/2"]))
    assert_store_holds(open_store(tmp_path / "out"), episodes)


def test_ranks_that_failed_the_self_check_start_again_in_another_precision(
    monkeypatch, episodes, rank
):
    with monkeypatch.context() as patch:
        patch.setitem(PRECISIONS, "bf16", PRECISIONS["bf16"]._replace(tolerance=0))
        with pytest.raises(PylatentError, match="Use a higher `precision`"):
            rank("0/2", precision="bf16")
    rank("0/2")
    assert_store_holds(rank("1/2"), episodes)


def test_torchrun(tmp_path):
    episodes = write_episodes(tmp_path / "in", [30, 5, 12])
    printed = output_of(
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("-m", "pylatent", "extract", "in", "--model", EXAMPLES / "vae", "--out", "out"),
        cwd=tmp_path,
    )
    store = open_store(tmp_path / "out")
    assert_store_holds(store, episodes)
    assert sorted(run["frames_encoded"] for run in store.manifest["runs"]) == [5, 42]
    assert "out holds 47 frames" in printed


# torchrun, but a node that is done waits one second for the others, in place of five minutes.
IMPATIENT_TORCHRUN = """
from functools import partial
from torch.distributed import run
from torch.distributed.launcher import api
api.LocalElasticAgent = partial(api.LocalElasticAgent, exit_barrier_timeout=1)
run.main()
"""
# The second node is held up until well after the first has stored its share.
SLOW_RANK = """
import os, time
from pylatent import cli
from pylatent.extraction import pipeline
from pylatent.store.manifest import read_manifest
write = pipeline.write_unit
def held_up(job, unit):
    open(f"started{job.settings.share.rank}", "w").close()
    while not os.path.exists("started1"):
        time.sleep(0.05)
    if job.settings.share.rank:
        while not read_manifest(job.destination.folder)["runs"]:
            time.sleep(0.05)
        time.sleep(6)
    return write(job, unit)
pipeline.write_unit = held_up
cli.main()
"""


def test_a_node_that_ends_long_after_torchruns_host_is_not_killed(tmp_path):
    episodes = write_episodes(tmp_path / "in", [30, 5, 12])
    (tmp_path / "rank.py").write_text(SLOW_RANK)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def node(number):
        # The c10d rendezvous is the harder case, and gives the host the first rank by its address.
        return output_of(
            *(sys.executable, "-c", IMPATIENT_TORCHRUN, "--nnodes=2", "--rdzv-backend=c10d"),
            *(f"--rdzv-endpoint=127.0.0.1:{port}", f"--local-addr=127.0.0.{1 + number}"),
            f"--rdzv-conf=is_host={1 - number}",
            *("rank.py", "extract", "in", "--model", EXAMPLES / "vae", "--out", "out"),
            cwd=tmp_path,
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(node, [0, 1]))
    assert_store_holds(open_store(tmp_path / "out"), episodes)


def test_ranks_skip_a_tar_whose_every_image_is_broken(tmp_path, rank):
    Image.new("RGB", (64, 64)).save(image := io.BytesIO(), "PNG")
    for number in range(8):
        data = b"broken" if number == 5 else image.getvalue()
        write(tmp_path / f"in/{number}.tar", tar({"a.png": data, "b.png": data}))
    rank("1/2", allow_skips=True)
    store = rank("0/2", allow_skips=True)
    assert list(store.ids) == [f"{n}.tar:{name}" for n in range(8) if n != 5 for name in "ab"]
    assert list(store.manifest["failures"]) == ["5.tar:0", "5.tar:1"]


@pytest.mark.parametrize("allowed_before", [False, True])
def test_a_file_that_failed_in_an_earlier_launch_is_stored_once_it_can_be_read(
    tmp_path, monkeypatch, rank, allowed_before
):
    def unreadable(episode):
        if episode.path == "3.npz":
            raise PermissionError(errno.EACCES, "Permission denied")
        return side_arrays(episode)

    episodes, side_arrays = write_episodes(tmp_path / "in", [2] * 8), Rollout.side_arrays
    (tmp_path / "in/5.npz").write_bytes(b"broken")
    del episodes["5.npz"]
    with monkeypatch.context() as patch, contextlib.suppress(PylatentError):
        patch.setattr(Rollout, "side_arrays", unreadable)
        rank("1/2", allow_skips=allowed_before)
    for _ in range(2):
        rank("0/2", allow_skips=True)
        store = rank("1/2", allow_skips=True)
        assert_store_holds(store, episodes)
        assert list(store.manifest["failures"]) == ["5.npz"]
        assert not (tmp_path / "out/pending.json").exists()
