"""What is encoded gets stored: every minute, and when a signal comes."""

import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from cutting import cut_after_every_batch, watch_shards, write_tars
from helpers import (
    EXAMPLES,
    assert_store_holds,
    frames_encoded,
    pixel_model,
    random_images,
    stored_images,
    wait_for,
    write_episodes,
)
from sources import picture, write_files

from pylatent import PylatentError, extract, verify
from pylatent.datasets.arrays import input as arrays
from pylatent.extraction import encoding, pipeline
from pylatent.extraction.encoders.cpu import CpuEncoder


@pytest.fixture
def shards(monkeypatch):
    return watch_shards(monkeypatch)


def test_episodes_that_are_cut_keep_their_rows_and_side_arrays(tmp_path, monkeypatch, vae, shards):
    cut_after_every_batch(monkeypatch)
    episodes = write_episodes(tmp_path / "in", [3, 0, 14, 1, 0])
    store = extract(tmp_path / "in", vae, tmp_path / "out", batch_size=5)
    assert shards[0] == [("0.npz", 0, 3), ("1.npz", 0, 0), ("2.npz", 0, 2)]
    assert shards[1:3] == [[("2.npz", 2, 7)], [("2.npz", 7, 12)]]
    assert_store_holds(store, episodes)
    verify(store)
    assert frames_encoded(extract(tmp_path / "in", vae, tmp_path / "out")) == 0


def test_a_tar_that_is_cut_keeps_its_names_and_labels(tmp_path, monkeypatch, shards):
    cut_after_every_batch(monkeypatch)
    images = write_tars(tmp_path / "in", [11])
    store = extract(tmp_path / "in", pixel_model(), tmp_path / "out", batch_size=4)
    assert [pieces[0][1:] for pieces in shards] == [(0, 4), (4, 8), (8, 11)]
    assert stored_images(store) == images
    assert store["labels"][:].tolist() == list(range(11))


def test_a_cut_falls_between_rows_and_a_bad_file_costs_only_itself(tmp_path, monkeypatch, shards):
    cut_after_every_batch(monkeypatch)
    write_files(tmp_path / "in", {f"{n}.png": picture(n) for n in range(8)} | {"5.png": b"no"})
    options = {"views": ["mirror"], "batch_size": 3, "allow_skips": True}
    store = extract(tmp_path / "in", pixel_model(), tmp_path / "out", **options)
    assert (len(shards) > 1, list(store.manifest["failures"])) == (True, ["5.png"])
    images = np.stack([random_images(4, 4, 3, seed=n) for n in range(8) if n != 5])
    views = np.stack([images, images[:, :, ::-1]], 1).transpose(0, 1, 4, 2, 3)
    np.testing.assert_allclose(store["features"][:] * 255, views.reshape(7, 2, -1), atol=1e-3)
    verify(store)


def test_no_piece_ends_an_episode_before_its_checksum_is_read(tmp_path, monkeypatch, vae, shards):
    cut_after_every_batch(monkeypatch)
    episodes = write_episodes(tmp_path / "in", [4, 12], "ctallec")
    open_input = arrays.ArrayInput.open

    @contextmanager
    def failing_at_the_end(source):
        def failing(rows, to_end):
            yield from read(rows, to_end)
            if to_end and source.path == "1.npz":
                wait_for(lambda: len(shards) >= 4)
                raise source.file.error("fails its checksum.")

        with open_input(source) as read:
            yield failing

    monkeypatch.setattr(arrays.ArrayInput, "open", failing_at_the_end)
    monkeypatch.setattr("pylatent.extraction.read._BYTES_AHEAD", 0)
    store = extract(tmp_path / "in", vae, tmp_path / "out", batch_size=4, allow_skips=True)
    assert shards[-1] == [("1.npz", 8, 11)]
    assert list(store.manifest["failures"]) == ["1.npz"]
    assert_store_holds(store, {"0.npz": episodes["0.npz"]})


def test_a_cut_checks_that_its_input_is_unchanged(tmp_path, monkeypatch, vae, shards):
    cut_after_every_batch(monkeypatch)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr("pylatent.extraction.read._BYTES_AHEAD", 0)
    np.save(file := tmp_path / "a.npy", random_images(200, 64, 64, 3))
    collect = pipeline._collect

    def changing_first(encoded, *rest):
        first = next(encoded)
        os.utime(file, (1, 1))
        yield from collect((item for items in ([first], encoded) for item in items), *rest)

    monkeypatch.setattr(pipeline, "_collect", changing_first)
    with pytest.raises(PylatentError, match=r"a\.npy: changed during the run"):
        extract(file, vae, tmp_path / "out", batch_size=2)
    assert not shards


@pytest.fixture
def usual_handlers():
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield usual
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_python_stores_what_is_encoded_and_waits_for_no_batch(
    tmp_path, monkeypatch, set_threads, vae, caplog, usual_handlers, number
):
    set_threads(1)
    episodes = write_episodes(tmp_path / "in", [6, 7])
    advanced, encode = encoding.Encoding.advanced, CpuEncoder.encode
    collected, has_raised, exits = [], threading.Event(), []

    def endless_third_batch(encoder, parts):
        if sum(map(len, parts)) == 3:
            wait_for(lambda: sum(collected) == 10)
            os.kill(os.getpid(), number)
            has_raised.wait()
        return encode(encoder, parts)

    with monkeypatch.context() as patch:
        patch.setattr("pylatent.common.interrupts.exit_later", exits.append)
        patch.setattr(encoding, "_CLOSING_SECONDS", 0)
        patch.setattr(CpuEncoder, "encode", endless_third_batch)
        patch.setattr(
            encoding.Encoding, "advanced", lambda *x: advanced(*x) or collected.append(x[1])
        )
        try:
            with pytest.raises(KeyboardInterrupt) as raised:
                extract(tmp_path / "in", vae, tmp_path / "out", batch_size=5)
        finally:
            has_raised.set()
    is_sigterm = number == signal.SIGTERM
    assert (getattr(raised.value, "code", None), len(exits)) == (
        (143, 1) if is_sigterm else (None, 0)
    )
    assert "Stopped after storing 10 rows." in caplog.text
    assert {n: signal.getsignal(n) for n in usual_handlers} == usual_handlers
    store = extract(tmp_path / "in", vae, tmp_path / "out")
    assert frames_encoded(store) == 3
    assert_store_holds(store, episodes)


def test_a_programs_own_sigterm_handler_is_left_alone(tmp_path, monkeypatch, vae, usual_handlers):
    calls, write = [], pipeline.write_unit
    signal.signal(signal.SIGTERM, lambda *_: calls.append("SIGTERM"))

    def signalling(job, unit):
        os.kill(os.getpid(), signal.SIGTERM)
        wait_for(lambda: calls)
        return write(job, unit)

    monkeypatch.setattr(pipeline, "write_unit", signalling)
    episodes = write_episodes(tmp_path / "in", [3])
    assert_store_holds(extract(tmp_path / "in", vae, tmp_path / "out"), episodes)
    assert calls == ["SIGTERM"]


# Every process of the job runs this. Once it has encoded 8 frames, it never ends another batch.
SITE = """
import os, threading
from pylatent.common import interrupts
from pylatent.extraction import pipeline, plan
from pylatent.extraction.encoders.cpu import CpuEncoder

plan.UNIT_ROWS = 20

def hang():
    open(f"waiting-{os.getpid()}", "w").close()
    threading.Event().wait()

collect = pipeline._collect
def two_batches(encoded):
    yield next(encoded)
    yield next(encoded)
    hang()
pipeline._collect = lambda encoded, *rest: collect(two_batches(encoded), *rest)

if "set-up" in os.environ["HANGS"]:
    CpuEncoder.set_up = lambda encoder: hang()
if "write" in os.environ["HANGS"]:
    pipeline.write_unit = lambda *_: hang()
if "impatient" in os.environ["HANGS"]:
    interrupts.EXIT_SECONDS = 0.5
"""
RESUME = "Interrupted. Run the same command again to resume.\n"


@pytest.fixture
def command(tmp_path):
    started = []

    def start(devices="cpu", hangs=""):
        (tmp_path / "sitecustomize.py").write_text(SITE)
        options = "--model", EXAMPLES / "vae", "--out=out", "--batch-size=4", "--devices", devices
        process = subprocess.Popen(
            [sys.executable, "-m", "pylatent", "extract", "in", "--quiet", *options],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(tmp_path), "HANGS": hangs},
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        count = len(devices.split(","))
        wait_for(lambda: len([*tmp_path.glob("waiting-*")]) == count or process.poll() is not None)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_sigterm_to_every_process_of_a_job_stores_each_workers_rows(tmp_path, vae, command):
    episodes = write_episodes(tmp_path / "in", [20, 20])
    process = command("cpu,cpu")
    workers = [int(re.sub(r"\D", "", mark.name)) for mark in tmp_path.glob("waiting-*")]
    for pid in process.pid, *workers:
        os.kill(pid, signal.SIGTERM)
    assert process.communicate(timeout=60)[1].endswith(f"Stopped after storing 16 rows.\n{RESUME}")
    assert process.returncode == 143
    store = extract(tmp_path / "in", vae, tmp_path / "out")
    assert frames_encoded(store) == 24
    assert_store_holds(store, episodes)


def test_ctrl_c_does_not_wait_for_the_encoders_set_up(tmp_path, command):
    write_episodes(tmp_path / "in", [20])
    (process := command(hangs="set-up")).send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1] == f"Stopped after storing 0 rows.\n{RESUME}"
    assert process.returncode == 130


@pytest.mark.parametrize("ends_it", ["a second signal", "the time limit"])
def test_a_write_that_hangs_does_not_keep_the_command_alive(tmp_path, command, ends_it):
    """Left to itself, the run would give up later, and then say what it had stored."""
    write_episodes(tmp_path / "in", [20])
    process = command(hangs="write, impatient" if ends_it == "the time limit" else "write")
    process.send_signal(signal.SIGTERM)
    if ends_it == "a second signal":
        wait_for(lambda: process.send_signal(signal.SIGTERM) or process.poll() is not None)
    assert (process.communicate(timeout=60)[1], process.returncode) == (RESUME, 143)
