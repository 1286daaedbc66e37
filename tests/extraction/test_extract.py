import json
import os
import platform
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import (
    EXAMPLES,
    assert_same_array,
    assert_store_holds,
    example_latents,
    flip_byte,
    random_images,
    run_python,
    snapshot,
    write_episode,
    write_episodes,
)
from PIL import Image

from pylatent import PylatentError, extract, load_model, open_store
from pylatent.common.threads import call_on_one_core
from pylatent.datasets.arrays import input as arrays
from pylatent.datasets.formats import npz
from pylatent.datasets.formats.rollouts import Rollout
from pylatent.extraction import pipeline, plan, read


@pytest.mark.parametrize("batch_size", [1, 4, None])
@pytest.mark.parametrize("streamed", [False, True])
def test_each_frame_is_stored_once_in_order(tmp_path, monkeypatch, vae, batch_size, streamed):
    monkeypatch.setattr(plan, "UNIT_ROWS", 16)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 70_000)
    if streamed:
        monkeypatch.setattr(npz, "MAX_WHOLE_BYTES", 0)
    files = [
        ("0.npz", 0, "zhoubin"),
        ("1.npz", 1, "zhoubin"),
        ("2.npz", 3, "hardmaru"),
        ("3.npz", 0, "hardmaru"),
        ("10.npz", 41, "zhoubin"),
        ("thread_0/rollout_0.npz", 10, "ctallec"),
        ("thread_1/rollout_0.npz", 17, "ctallec"),
    ]
    episodes = {
        path: write_episode(tmp_path / "in" / path, length, seed, layout)
        for seed, (path, length, layout) in enumerate(files)
    }
    store = extract(tmp_path / "in", vae, tmp_path / "out", batch_size=batch_size)
    assert_store_holds(store, episodes)
    assert store.episode_starts.tolist() == [0, 0, 1, 4, 4, 45, 55, 72]


def test_the_real_rollouts_are_stored_whole(tmp_path, real_data, vae):
    for folder, rows in ("carracing", 5517), ("ctallec", 301):
        source = real_data / folder
        files = sorted(source.rglob("*.npz"))
        store = extract(source, vae, tmp_path / folder)
        assert len(store) == rows
        assert_store_holds(store, {str(f.relative_to(source)): dict(np.load(f)) for f in files})


def test_batches_run_across_episode_ends(tmp_path):
    model, sizes = load_model(EXAMPLES / "vae"), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    for number in range(7):
        write_episode(tmp_path / f"in/{number}.npz", 5, number)
    extract(tmp_path / "in", model, tmp_path / "out", devices="cpu", batch_size=16)
    assert sorted(size for size in sizes[-3:]) == [3, 16, 16]


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def sizes(monkeypatch):
    """The size of each encoded batch, by its unit's first input and its own first frame."""
    found, encode = {}, pipeline._encode

    def noting(encoder, batch):
        first_input = batch.unit.tasks[0].task.input.path
        found.update({(first_input, x): len(batch.numbers) for x in batch.numbers[:1]})
        return encode(encoder, batch)

    monkeypatch.setattr(pipeline, "_encode", noting)
    return found


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (1000, {}, [384, 192, 192, 96, 48, 48, 40]),
        (500, {"views": "mirror"}, [384, 192, 192, 96, 48, 48, 40]),
        (1000, {"batch_size": 192}, [192] * 5 + [40]),
    ],
)
def test_the_last_batches_are_smaller_unless_the_size_is_given(
    tmp_path, sizes, rows, options, expected
):
    frames = random_images(rows, 64, 64, 3)
    model = load_model(EXAMPLES / "vae")
    store = extract(frames, model, tmp_path, devices="cpu", **options)
    assert [sizes[first] for first in sorted(sizes)] == expected
    first_views = store["mu"][:].reshape(rows, 1000 // rows, -1)[:, 0]
    np.testing.assert_allclose(first_views, model.encode(frames)["mu"], atol=1e-5)
    with ThreadPoolExecutor(1) as new:
        assert torch.get_num_threads() == new.submit(torch.get_num_threads).result() == 2


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("lengths", "is_counted", "expected"),
    [
        ([500] * 3, True, [384, 116, 384, 116, 192, 96, 96, 48, 48, 20]),
        ([60] * 6, True, [180, 90, 45, 45]),
        ([60] * 6, False, [180, 180]),
        ([499, 95], False, [384, 58, 57, 95]),
    ],
)
def test_the_cores_share_the_last_frames_of_many_inputs(
    tmp_path, monkeypatch, vae, sizes, lengths, is_counted, expected
):
    monkeypatch.setattr(Rollout, "is_slow_to_count", not is_counted)
    monkeypatch.setattr(plan, "UNIT_ROWS", 500)
    episodes = write_episodes(tmp_path / "in", lengths, "ctallec")
    store = extract(tmp_path / "in", vae, tmp_path / "out", devices="cpu")
    assert [sizes[first] for first in sorted(sizes)] == expected
    assert_store_holds(store, episodes)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("name", "views", "uses_pool"),
    [("a.npy", None, False), ("a.npy", "mirror", True), ("a.png", None, True)],
)
def test_pixels_skip_the_decode_threads_unless_views_are_made(
    tmp_path, monkeypatch, vae, name, views, uses_pool
):
    (source := tmp_path / "in").mkdir()
    frames, threads, decode = random_images(5, 64, 64, 3), [], pipeline._decode_part
    if name == "a.npy":
        np.save(source / name, frames)
    else:
        Image.fromarray(frames[0]).save(source / name)

    def noting(*call):
        threads.append(threading.current_thread().name)
        return decode(*call)

    monkeypatch.setattr(pipeline, "_decode_part", noting)
    extract(source, vae, tmp_path / "out", devices="cpu", views=views)
    assert [thread.startswith("pylatent-map") for thread in threads] == [uses_pool]


@pytest.mark.usefixtures("two_threads")
def test_a_call_on_one_core_leaves_the_callers_threads_alone():
    assert (call_on_one_core(torch.get_num_threads), torch.get_num_threads()) == (1, 2)


def test_reading_encoding_and_writing_run_at_the_same_time(tmp_path, monkeypatch):
    """The first unit's write, the second's encoding and the third's read wait for each other."""
    monkeypatch.setattr(plan, "UNIT_ROWS", 4)
    for number, length in enumerate([4, 3, 4]):
        write_episode(tmp_path / f"in/{number}.npz", length)
    barrier, met = threading.Barrier(3, timeout=60), []

    def meet(stage, now):
        if now and stage not in met:
            met.append(stage)
            barrier.wait()

    model, add, side_arrays = load_model(EXAMPLES / "vae"), pipeline.write_unit, Rollout.side_arrays
    model.register_forward_pre_hook(lambda _, inputs: meet("encode", len(inputs[0]) == 3))
    monkeypatch.setattr(pipeline, "write_unit", lambda *given: meet("write", True) or add(*given))
    monkeypatch.setattr(
        Rollout, "side_arrays", lambda one: meet("read", one.path == "2.npz") or side_arrays(one)
    )
    assert len(extract(tmp_path / "in", model, tmp_path / "out", devices="cpu")) == 11
    assert sorted(met) == ["encode", "read", "write"]


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_length_of_a_compressed_episode(tmp_path):
    def peak_megabytes(frames):
        file = tmp_path / f"{frames}.npz"
        header = {"descr": "|u1", "fortran_order": False, "shape": (frames, 64, 64, 3)}
        with (
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            archive.open("obs.npy", "w") as member,
        ):
            np.lib.format.write_array_header_1_0(member, header)
            for _ in range(frames // 1000):
                member.write(bytes(1000 * 64 * 64 * 3))
        code = """
            import sys, pylatent
            print(len(pylatent.extract(*sys.argv[1:])))
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        """
        rows, peak = run_python(code, file, EXAMPLES / "vae", tmp_path / str(frames)).split()
        assert int(rows) == frames
        return int(peak) / 1024

    assert peak_megabytes(60_000) - peak_megabytes(10_000) < 100  # the frames grow by 586


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_side_arrays_keep_any_dtype_shape_and_name(tmp_path, vae):
    odd = {
        "mu": np.arange(3),
        "score": np.array(7),
        "nothing": np.zeros((0, 3), np.float32),
        "columns": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "big_endian": np.arange(3, dtype=">i4"),
        "a/b é": np.array(["left", "→"]),
        "when": np.array(["2020-01-02"], "datetime64[D]"),
        "record": np.array([(1, 2.5)], [("名", "u1"), ("b", "f8")]),
        **{code: np.arange(3).astype(code) for code in "?bBhHiIlLefdD"},
    }
    episodes = {"a.npz": write_episode(tmp_path / "in/a.npz", 2, **odd)}
    assert_store_holds(extract(tmp_path / "in", vae, tmp_path / "out"), episodes)


def test_a_pickled_side_array_is_named_and_never_loaded(tmp_path, vae, caplog):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    arrays = write_episode(tmp_path / "in/a.npz", 2, infos=np.array([MakesAFolder()]))
    del arrays["infos"]
    assert_store_holds(extract(tmp_path / "in", vae, tmp_path / "out"), {"a.npz": arrays})
    assert "a.npz: infos is left out" in caplog.text
    assert not (tmp_path / "ran").exists()


def test_episodes_of_other_sizes_are_resized(tmp_path, vae):
    large = write_episode(tmp_path / "in/a.npz", 3, 1, size=96)["sx"]
    frames = [Image.fromarray(frame).resize((64, 64), Image.Resampling.BILINEAR) for frame in large]
    frames += list(write_episode(tmp_path / "in/b.npz", 2, 2)["sx"])
    store = extract(tmp_path / "in", vae, tmp_path / "out")
    np.testing.assert_allclose(store["mu"], example_latents(np.stack(frames))["mu"], atol=2e-4)


@pytest.mark.skipif(platform.system() != "Linux", reason="needs file names of any bytes")
def test_names_survive_whatever_their_characters(tmp_path, vae):
    names = ["a\nb.npz", "данные/[red]: x.npz", os.fsdecode(b"\xff.npz")]
    source, out = tmp_path / os.fsdecode(b"s\xc3\xa9\xfe"), tmp_path / "[é]*"
    episodes = {name: write_episode(source / name, 2, n) for n, name in enumerate(names)}
    assert_store_holds(extract(source, vae, out), episodes)
    assert "sé" in (out / "manifest.json").read_text("utf-8")
    assert open_store(out).manifest["source"]["path"] == str(source)


def test_the_manifest_records_the_recipe_and_each_run(tmp_path):
    for batch_size in np.int64(5), 9:
        extract(EXAMPLES / "rollouts", EXAMPLES / "vae", tmp_path, batch_size=batch_size)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["rows"], manifest["episodes"]) == (2, 256, 2)
    assert manifest["fields"]["mu"] == {"dtype": "float32", "shape": [32]}
    assert manifest["recipe"]["model"]["architecture"] == "burgess"
    assert manifest["recipe"]["preprocessing"]["max_value"] == 255
    runs = [(run["settings"]["batch_size"], run["frames_encoded"]) for run in manifest["runs"]]
    assert runs == [(5, 256), (9, 0)]
    assert list(manifest["runs"][0]["stage_seconds"]) == [
        "prepare",
        "read",
        "decode",
        "encode",
        "write",
    ]


@pytest.mark.parametrize("allow_skips", [False, True])
def test_skipping_is_not_offered_when_no_rows_would_be_left(
    tmp_path, monkeypatch, vae, allow_skips
):
    monkeypatch.setattr(npz, "MAX_WHOLE_BYTES", 0)  # so the self-check's sample misses the damage
    write_episode(bad := tmp_path / "in/0.npz", 40, layout="ctallec")
    flip_byte(bad, 5000)
    with pytest.raises(
        PylatentError, match=rf"\A{bad}: .*Skipping 0.npz would leave no rows"
    ) as raised:
        extract(tmp_path / "in", vae, tmp_path / "out", allow_skips=allow_skips)
    assert "is stored" not in str(raised.value)


@pytest.mark.parametrize("shares", [["0/1"], ["0/2", "1/2"]])
def test_the_error_names_the_file_that_cannot_be_skipped(tmp_path, vae, shares):
    source, out, messages = tmp_path / "in", tmp_path / "out", []
    write_episodes(source, [3] * 9, "ctallec")
    extract(source, vae, out)
    (source / "0.npz").unlink()
    (source / "0.npz").symlink_to("gone")
    (source / "9.npz").write_bytes(b"damaged")
    for share in shares:
        with pytest.raises(PylatentError) as raised:
            extract(source, vae, out, share=share)
        messages.append(str(raised.value))
    assert "Skipping 0.npz would lose stored rows" in messages[-1]
    assert not any("finishes without" in message for message in messages)


@pytest.mark.parametrize("damage", ["cut short", "bad checksum at the end of a stream", "channels"])
def test_a_bad_file_is_named_and_the_others_are_kept(tmp_path, monkeypatch, vae, damage):
    monkeypatch.setattr(plan, "UNIT_ROWS", 16)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 40_000)
    monkeypatch.setattr(npz, "MAX_WHOLE_BYTES", 0)
    source, out, bad = tmp_path / "in", tmp_path / "out", tmp_path / "in/1.npz"
    episodes = {
        f"{n}.npz": write_episode(source / f"{n}.npz", length, n, "ctallec")
        for n, length in enumerate([5, 40, 6])
    }
    whole = bad.read_bytes()
    if damage == "cut short":
        bad.write_bytes(whole[:-100])
    elif damage == "channels":
        np.savez(bad, obs=np.zeros((4, 3, 64, 64), np.uint8))
    else:
        flip_byte(bad, 5000)

    with pytest.raises(PylatentError, match=rf"\A{bad}: .*`allow_skips.*\Z"):
        extract(source, vae, out)
    with pytest.raises(PylatentError, match=r"unfinished \(1.npz failed\)"):
        open_store(out)
    store = extract(source, vae, out, allow_skips=True)
    assert list(store.manifest["failures"]) == ["1.npz"]
    assert_store_holds(store, {path: episodes[path] for path in ("0.npz", "2.npz")})

    bad.write_bytes(whole)
    store = extract(source, vae, out)
    assert_store_holds(store, episodes)
    assert (store.manifest["failures"], store.manifest["runs"][-1]["frames_encoded"]) == ({}, 40)


def test_a_file_that_changes_while_it_is_read_is_not_stored(tmp_path, monkeypatch, vae):
    write_episode(tmp_path / "in/a.npz", 2)
    monkeypatch.setattr(Rollout, "side_arrays", lambda one: os.utime(one.file.path, (1, 1)) or {})
    with pytest.raises(PylatentError, match=r"a\.npz: changed during the run"):
        extract(tmp_path / "in", vae, tmp_path / "out")


def test_infinite_latents_are_never_stored(tmp_path):
    model = load_model(EXAMPLES / "vae")
    for layer in "conv1", "conv2":
        model.encoder[layer].weight.fill_(1e20)
    np.savez(
        tmp_path / "a.npz",
        obs=np.zeros((3, 64, 64, 3), np.uint8) + np.uint8([0, 0, 255])[:, None, None, None],
    )
    with pytest.raises(PylatentError, match=r"a\.npz:2: gives NaN or infinity"):
        extract(tmp_path / "a.npz", model, tmp_path / "out")
    assert not list((tmp_path / "out/shards").iterdir())


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json", "index.safetensors"])
def test_a_folder_of_other_files_is_never_touched(tmp_path, vae, name):
    (tmp_path / name).write_text('{"mine": true}')
    before = snapshot(tmp_path)
    for out in tmp_path, tmp_path / name:
        with pytest.raises(PylatentError, match="folder"):
            extract(EXAMPLES / "rollouts", vae, out, overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_trainable_model_gives_the_same_rows(tmp_path, vae):
    model = load_model(EXAMPLES / "vae", trainable=True)
    stores = [extract(EXAMPLES / "rollouts", m, tmp_path / str(id(m))) for m in (model, vae)]
    assert_same_array(stores[0]["mu"][:], stores[1]["mu"][:])
    assert model.training


def test_other_threads_keep_their_thread_count(tmp_path, set_threads, monkeypatch, vae):
    set_threads(3)
    seen, add = [], pipeline.write_unit

    def look_from_a_new_thread():
        thread = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        thread.start()
        thread.join()

    monkeypatch.setattr(
        pipeline, "write_unit", lambda *given: look_from_a_new_thread() or add(*given)
    )
    extract(EXAMPLES / "rollouts", vae, tmp_path, batch_size=128)
    look_from_a_new_thread()
    assert [*seen, torch.get_num_threads()] == [3, 3, 3]


@pytest.mark.skipif(platform.system() != "Linux", reason="relies on fork")
def test_a_forked_worker_can_load_encode_and_extract(tmp_path):
    code = """
        import multiprocessing, sys, torch, pylatent
        torch.set_num_threads(2)
        source, vae, out = sys.argv[1:]

        def work(name):
            pylatent.load_model(vae).reconstruct(pylatent.open_dataset(source)[:64])
            return len(pylatent.extract(source, vae, f"{out}/{name}", devices="cpu"))

        work("parent")
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(work, ["child"]).get(60))
    """
    assert run_python(code, EXAMPLES / "rollouts", EXAMPLES / "vae", tmp_path) == "256\n"


@pytest.mark.parametrize("readers", [1, 5])
def test_inputs_that_are_read_side_by_side_keep_their_order(
    tmp_path, monkeypatch, set_threads, vae, readers
):
    set_threads(readers)
    monkeypatch.setattr(plan, "UNIT_ROWS", 16)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 40_000)
    monkeypatch.setattr(read, "_BYTES_AHEAD", 100_000)
    lengths = [40, 1, 0, 2, 33, 1, 9, 3, 1, 20]
    episodes = {
        f"{n}.npz": write_episode(tmp_path / f"in/{n}.npz", t, n) for n, t in enumerate(lengths)
    }
    assert_store_holds(extract(tmp_path / "in", vae, tmp_path / "out", batch_size=7), episodes)
