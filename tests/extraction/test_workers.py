"""Several devices. The scheduler's logic runs on threads; the last tests use real processes."""

import errno
import os
import pickle
import platform
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pytest
import safetensors.numpy
import torch
from cutting import cut_after_every_batch, watch_shards, write_tars
from helpers import (
    EXAMPLES,
    assert_store_holds,
    example_latents,
    frames_encoded,
    pixel_model,
    random_images,
    snapshot,
    stored_images,
    wait_for,
    write_episodes,
)
from simulated_gpu import simulate

from pylatent import PylatentError, extract, open_store
from pylatent.common import gpus
from pylatent.extraction import encoding, plan, write
from pylatent.extraction.distributed import processes, scheduler
from pylatent.extraction.distributed.worker import RemoteWorker, serve
from pylatent.extraction.encoders.cpu import CpuEncoder
from pylatent.extraction.encoders.gpu import GpuEncoder
from pylatent.extraction.job import UnitResult
from pylatent.models.inference import reference

linux_only = pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")


class ThreadLink:
    """A worker on a thread. `fate(link, unit)` may say that it dies or hangs on being sent one."""

    def __init__(self, number, fate):
        self.number, self._fate = number, fate
        self._inbox, self._outbox, self._sent, self._input = SimpleQueue(), SimpleQueue(), 0, None
        self.closed = False
        self._thread = threading.Thread(
            target=serve, args=(self._take, self._outbox.put, threading.Event())
        )
        self._thread.start()

    def _take(self):
        if (data := self._inbox.get()) is None:
            raise EOFError
        return data

    def send(self, data):
        self._sent += 1
        if self._sent > 2 and (message := pickle.loads(data)):
            unit = [t._replace(input=t.input or self._input) for t in message[1]]
            self._input = unit[-1].input
            fate = self._fate(self, unit)
            if fate == "dies":
                self._outbox.put(None)
            if fate:
                return
        self._inbox.put(data)

    def receive(self):
        if (data := self._outbox.get()) is None:
            raise ConnectionError("Killed")
        return data

    def close(self):
        self.closed = True
        self._inbox.put(None)
        self._thread.join()
        self._outbox.put(None)


@pytest.fixture
def on_threads(monkeypatch, set_threads):
    links = []

    def use(fate=lambda link, unit: None):
        def connect():
            links.append(ThreadLink(len(links), fate))
            return links[-1]

        monkeypatch.setattr(processes, "_Process", connect)
        return links

    monkeypatch.setattr(plan, "UNIT_ROWS", 8)
    yield use
    assert all(link.closed for link in links)


@pytest.fixture
def episodes(tmp_path):
    return write_episodes(tmp_path / "in", [3, 30, 0, 1, 2, 9, 4, 17, 1, 1, 5])


def assert_no_spare_rows(store):
    files = list((store.path / "shards").iterdir())
    assert sum(len(safetensors.numpy.load_file(file)["mu"]) for file in files) == len(store)


@pytest.mark.parametrize("lengths", [[1], [8] * 5, [3, 30, 0, 1, 17]])
def test_any_number_of_units_on_four_workers(tmp_path, vae, on_threads, lengths):
    on_threads()
    episodes = write_episodes(tmp_path / "in", lengths)
    store = extract(tmp_path / "in", vae, tmp_path / "out", devices=["cpu"] * 4)
    assert_store_holds(store, episodes)
    assert store.manifest["runs"][0]["frames_encoded"] == sum(lengths)


@pytest.mark.parametrize("fate", ["dies", "hangs"])
def test_a_lost_workers_units_are_done_by_the_others(
    tmp_path, monkeypatch, vae, on_threads, episodes, fate
):
    monkeypatch.setattr(scheduler, "STALL_SECONDS", 0.2)
    unlucky = {}
    on_threads(lambda link, unit: unlucky.setdefault("link", link) is link and fate)
    store = extract(tmp_path / "in", vae, tmp_path / "out", devices="cpu,cpu")
    assert_store_holds(store, episodes)
    assert_no_spare_rows(store)


@pytest.mark.parametrize("fate", ["dies", "hangs"])
def test_an_episode_that_keeps_killing_workers_is_reported_alone(
    tmp_path, monkeypatch, vae, on_threads, episodes, fate
):
    if fate == "hangs":
        monkeypatch.setattr(scheduler, "SILENCE_SECONDS", 2)
    on_threads(lambda link, unit: any(task.input.path == "3.npz" for task in unit) and fate)
    if fate == "dies":
        with pytest.raises(PylatentError, match=r"\A\S+/3.npz: keeps killing workers \(Killed.*\Z"):
            extract(tmp_path / "in", vae, tmp_path / "out", devices="cpu,cpu")
    store = extract(tmp_path / "in", vae, tmp_path / "out", devices="cpu,cpu", allow_skips=True)
    assert list(store.manifest["failures"]) == ["3.npz"]
    del episodes["3.npz"]
    assert_store_holds(store, episodes)


def test_one_row_that_keeps_killing_workers_costs_only_itself(tmp_path, vae, on_threads):
    on_threads(lambda link, unit: unit[0].start <= 13 < unit[0].stop and "dies")
    np.save(tmp_path / "a.npy", images := random_images(20, 64, 64, 3))
    store = extract(tmp_path / "a.npy", vae, tmp_path / "out", devices="cpu,cpu", allow_skips=True)
    assert list(store.ids) == [f"a.npy:{row}" for row in range(20) if row != 13]
    expected = example_latents(np.delete(images, 13, 0))["mu"]
    np.testing.assert_allclose(store["mu"], expected, atol=2e-4)


def test_workers_count_and_cut_tars_themselves(tmp_path, monkeypatch, on_threads):
    sent = []
    on_threads(lambda link, unit: sent.extend(unit))
    shards, images = watch_shards(monkeypatch), write_tars(tmp_path / "in", [1, 10, 2, 3] * 6)
    store = extract(tmp_path / "in", pixel_model(), tmp_path / "out", devices="cpu,cpu")
    assert (stored_images(store), frames_encoded(store)) == (images, len(images))
    assert sum(not task.is_counted for task in sent) > 18
    assert max(sum(stop - start for _, start, stop in pieces) for pieces in shards) == 8
    assert max(map(len, shards)) > 1


@pytest.mark.parametrize("tars", [2, 24])
def test_the_progress_bar_ends_at_its_total(tmp_path, monkeypatch, on_threads, tars):
    bar, totals = encoding.progress_bar, []
    monkeypatch.setattr(encoding, "progress_bar", lambda *x: totals.append(x[1]) or bar(*x))
    on_threads()
    images = write_tars(tmp_path / "in", [5, 3] * (tars // 2))
    extract(tmp_path / "in", pixel_model(), tmp_path / "out", devices="cpu,cpu")
    assert totals[0]() == len(images)


def test_a_tar_that_kills_workers_before_it_is_counted_is_reported_alone(tmp_path, on_threads):
    on_threads(lambda link, unit: any("013" in task.input.path for task in unit) and "dies")
    images = write_tars(tmp_path / "in", [2] * 24)
    options = {"devices": "cpu,cpu", "allow_skips": True}
    store = extract(tmp_path / "in", pixel_model(), tmp_path / "out", **options)
    assert list(store.manifest["failures"]) == ["shard-013.tar"]
    assert stored_images(store) == {name: x for name, x in images.items() if "013.tar" not in name}


def test_only_the_rest_of_a_dead_workers_unit_is_done_again(tmp_path, monkeypatch, on_threads):
    receive, sent, deaths = ThreadLink.receive, [], ["Killed"]

    def dying_after_a_shard(link):
        if getattr(link, "has_stored", False):
            raise ConnectionError("Killed")
        name, arguments = pickle.loads(data := receive(link))
        if name == "done" and "shard-013.tar" in str(arguments[1].shards) and deaths:
            link.has_stored = deaths.pop()
        return data

    cut_after_every_batch(monkeypatch)
    monkeypatch.setattr(ThreadLink, "receive", dying_after_a_shard)
    on_threads(lambda link, unit: sent.extend(unit))
    images = write_tars(tmp_path / "in", [7] * 24)
    options = {"devices": "cpu,cpu", "batch_size": 3}
    store = extract(tmp_path / "in", pixel_model(), tmp_path / "out", **options)
    assert (stored_images(store), frames_encoded(store)) == (images, len(images))
    first, again = (task for task in sent if task.input.path == "shard-013.tar")
    assert (first.is_counted, again.start, again.stop) == (False, 3, 7)


def test_of_two_workers_that_cut_one_unit_differently_only_one_counts_at_a_time():
    class Worker:
        give, _last_input = RemoteWorker.give, None

        def __init__(self):
            self.held, self._outbox = {}, SimpleQueue()

    def store(worker, stop):
        rest = plan.Rest(0, int(stop < 10), stop % 10)
        queue._on_shard(worker, rest, UnitResult({}, [], (worker.held[0][0].start, stop)), {})

    counted = []
    listener = type("Listener", (), {"done": lambda _, result, __: counted.append(result.rows)})
    queue = scheduler._Scheduler(b"", [[plan.Task("input", 0, 10)]], 8, listener, [])
    slow, fast = Worker(), Worker()
    slow.give(0, queue._unfinished[0])
    store(slow, 2)
    fast.give(0, queue._unfinished[0])
    for worker, stop in (fast, 5), (slow, 7), (slow, 10), (fast, 8):
        store(worker, stop)
    assert queue._unfinished
    store(fast, 10)
    assert (counted, queue._unfinished) == ([(0, 2), (2, 5), (5, 8), (8, 10)], {})


def test_workers_that_always_die_end_the_job(tmp_path, vae, on_threads):
    on_threads(lambda link, unit: "dies")
    write_episodes(tmp_path / "in", [8] * 30)
    with pytest.raises(PylatentError, match=r"its workers keep dying \(Killed\)"):
        extract(tmp_path / "in", vae, tmp_path / "out", devices="cpu,cpu")


def test_a_device_that_fails_its_check_is_left_out_and_all_failing_change_nothing(
    tmp_path, monkeypatch, vae, on_threads, episodes, caplog
):
    on_threads()
    encode, wrong = CpuEncoder.encode, {}

    def first_one_wrong(self, runs):
        factor = 1 + (wrong.setdefault("encoder", self) in (self, "all"))
        return {name: values * factor for name, values in encode(self, runs).items()}

    monkeypatch.setattr(CpuEncoder, "encode", first_one_wrong)
    assert_store_holds(extract(tmp_path / "in", vae, tmp_path / "out", devices="cpu,cpu"), episodes)
    assert "The other devices go on" in caplog.text
    wrong["encoder"], before = "all", snapshot(tmp_path / "out")
    with pytest.raises(PylatentError, match="differs from the plain"):
        extract(tmp_path / "in", vae, tmp_path / "out", devices="cpu,cpu", overwrite=True)
    assert snapshot(tmp_path / "out") == before


def test_a_workers_full_disk_ends_the_job(tmp_path, monkeypatch, vae, on_threads, episodes):
    def full(*arguments):
        raise PylatentError(os.strerror(errno.ENOSPC))

    on_threads()
    monkeypatch.setattr(write, "write_shard", full)
    with pytest.raises(PylatentError, match="No space left"):
        extract(tmp_path / "in", vae, tmp_path / "out", devices="cpu,cpu")


def test_a_device_that_cannot_start_gives_way_to_one_that_had_no_unit(
    tmp_path, monkeypatch, vae, on_threads, caplog
):
    def open_gpu(name):
        if name == "cuda:0":
            raise PylatentError("cuda:0: torch cannot compute on it.")
        return torch.device("cpu")

    on_threads()
    simulate(monkeypatch, count=3)
    monkeypatch.setattr(gpus, "open_gpu", open_gpu)
    episodes = write_episodes(tmp_path / "in", [5])
    assert_store_holds(extract(tmp_path / "in", vae, tmp_path / "out"), episodes)
    assert "cannot compute on it. The other devices go on." in caplog.text
    assert "Nothing was encoded on cuda:0, cuda:2." in caplog.text


def test_with_several_gpus_only_workers_touch_them_even_for_the_reference(
    tmp_path, monkeypatch, vae, on_threads, episodes
):
    links, card = on_threads(), simulate(monkeypatch, count=2)
    monkeypatch.setattr(reference, "_LARGE", 0)
    assert_store_holds(extract(tmp_path / "in", vae, tmp_path / "out"), episodes)
    assert (len(links), card.opened[0]) == (3, ("cuda:0", links[0]._thread))
    assert threading.current_thread() not in [thread for _, thread in card.opened]


def test_a_gpu_that_fails_during_the_run_costs_only_its_worker(
    tmp_path, monkeypatch, vae, on_threads, episodes, caplog
):
    enqueue, faults = GpuEncoder._enqueue, ["an illegal memory access was encountered"]

    def faulty(encoder, slot):
        if faults:
            raise RuntimeError(faults.pop())
        enqueue(encoder, slot)

    on_threads()
    simulate(monkeypatch, count=2)
    monkeypatch.setattr(GpuEncoder, "_enqueue", faulty)
    assert_store_holds(extract(tmp_path / "in", vae, tmp_path / "out"), episodes)
    assert re.search("a worker died .*illegal memory access", caplog.text)


def children_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in lists for child in file.read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@linux_only
def test_a_killed_process_is_survived_and_none_is_left(tmp_path, monkeypatch, vae, caplog):
    monkeypatch.setattr(plan, "UNIT_ROWS", 2)
    episodes = write_episodes(tmp_path / "in", [200, 100, 3])
    before, popen, started = children_of(os.getpid()), subprocess.Popen, []
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(extract, tmp_path / "in", vae, tmp_path / "out", devices="cpu,cpu")
        wait_for(lambda: any((tmp_path / "out/shards").glob("*.safetensors")) or job.done())
        started[0].kill()
        assert_store_holds(job.result(), episodes)
    assert "a worker died (Killed)" in caplog.text
    assert_no_spare_rows(job.result())
    assert set(children_of(os.getpid())) <= set(before)


@linux_only
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_parent_and_one_device_resumes(tmp_path, vae, stop):
    episodes = write_episodes(tmp_path / "in", [500, 100])
    script = tmp_path / "no_main_guard.py"
    script.write_text(
        "import pylatent.extraction.plan, pylatent.cli\n"
        "pylatent.extraction.plan.UNIT_ROWS = 1\n"
        "pylatent.cli.main()\n"
    )
    options = "--model", EXAMPLES / "vae", "--out", "out", "--devices", "cpu,cpu"
    command = [sys.executable, script, "extract", "in", *options]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as parent:
        wait_for(lambda: len(list((tmp_path / "out/shards").glob("*.safetensors"))) > 5)
        workers = children_of(parent.pid)
        parent.send_signal(stop)
        assert "Traceback" not in parent.communicate(timeout=60)[1]
    assert (len(workers), parent.returncode) == (2, 130 if stop == signal.SIGINT else -9)
    wait_for(lambda: not any(map(is_running, workers)))
    with pytest.raises(PylatentError, match="unfinished"):
        open_store(tmp_path / "out")
    store = extract(tmp_path / "in", vae, tmp_path / "out")
    assert_store_holds(store, episodes)
    assert store.manifest["runs"][-1]["frames_encoded"] < 595
