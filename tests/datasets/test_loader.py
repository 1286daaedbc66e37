import contextlib
import threading
import types
from itertools import product

import numpy as np
import pytest
import torch
from helpers import EXAMPLES, assert_same_bits, flip_byte, random_images, run_python, write_episode

from pylatent import EbmRecipe, Loader, Preprocess, PylatentError, open_dataset
from pylatent.datasets.loader import fetching
from pylatent.datasets.loader.loader import rank_batches

IMAGES = random_images(50, 8, 12, 3)
AUGMENT = {"mean": (0.1, 0.2, 0.3), "std": 0.5, "cutout": 4, "crop_padding": 2, "mirror": True}


def numbered(images=IMAGES, **options):
    return open_dataset(images, labels=np.arange(len(images)), **options)


def joined(loader):
    return [torch.cat(part) for part in zip(*loader, strict=True)]


@pytest.mark.parametrize("in_memory", [True, False])
def test_evaluation_keeps_the_order_and_the_last_batch_and_does_not_augment(in_memory):
    transform = Preprocess(**AUGMENT)
    loader = Loader(numbered(), 16, transform, in_memory=in_memory)
    assert [len(x) for x, _ in loader] == [16, 16, 16, 2]
    assert len(loader) == 4
    x, labels = joined(loader)
    assert torch.equal(labels, torch.arange(50))
    expected = (IMAGES / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(x.permute(0, 2, 3, 1), expected, atol=1e-6)
    assert transform.training


def test_each_pass_is_a_new_epoch_that_depends_on_the_seed_alone():
    loader = Loader(numbered(), 16, Preprocess(**AUGMENT).eval(), train=True, seed=3)
    passes = [joined(loader), joined(loader)]
    for epoch, (x, rows) in enumerate(passes):
        assert sorted(rows.tolist()) == list(range(50)) != rows.tolist()
        assert_same_bits(x, Preprocess(**AUGMENT, seed=3)(IMAGES[rows], rows, epoch))
    assert not torch.equal(passes[0][1], passes[1][1])
    assert not torch.equal(passes[0][1], joined(Loader(numbered(), train=True, seed=4))[1])
    resumed = Loader(numbered(), 7, Preprocess(**AUGMENT), True, seed=np.int64(3), in_memory=False)
    resumed.set_epoch(1)
    assert_same_bits(joined(resumed)[0], passes[1][0])


@pytest.mark.parametrize(
    "options",
    [
        {"cutout": 4, "cutout_prob": 0.5, "fill": "mean", "mean": 0.5},
        {"crop_padding": 2, "fill": (1, 2, 3), "dtype": torch.bfloat16},
        {"mirror": True, "memory_format": torch.channels_last, "backend": "reference"},
    ],
)
def test_batches_from_memory_are_the_transforms_own(options):
    transform = Preprocess(**options)
    for x, rows in Loader(numbered(), 16, transform, train=True):
        expected = transform(IMAGES[rows], rows, 0)
        assert_same_bits(x, expected)
        assert x.stride() == expected.stride()
    with pytest.raises(ValueError, match="mean has 2 values"):
        list(Loader(numbered(), 16, Preprocess((0, 1))))


def test_an_epochs_batches_must_match_their_ids_and_each_other():
    images, ids = torch.from_numpy(IMAGES[:4]), [np.arange(4), np.arange(4, 8)]
    assert list(Preprocess().for_epoch([], [], 0)) == []
    for second in images[:3], images[:, :4], images.float():
        with pytest.raises(ValueError, match="expected a batch of"):
            list(Preprocess(cutout=2).for_epoch([images, second], ids, 0))


def test_a_large_batchs_memory_is_reused_only_once_it_is_dropped():
    images = random_images(96, 128, 128, 3)
    loader = Loader(numbered(images), 8, Preprocess(max_value=1))
    assert len({x.data_ptr() for x, _ in loader}) <= 3
    kept = [x[::2] for x, _ in loader]
    assert np.array_equal(torch.cat(kept).permute(0, 2, 3, 1), images[::2])


def test_a_sample_is_the_same_on_any_rank_and_at_any_batch_size():
    recipe = EbmRecipe("cifar100", cutout=4, mirror=True)
    whole = joined(Loader(numbered(), 50, recipe, train=True))
    assert whole[2].shape == (50, 100)
    for rank in range(3):
        share = joined(Loader(numbered(), 4, recipe, train=True, rank=rank, world_size=3))
        for actual, expected in zip(share, whole, strict=True):
            assert_same_bits(actual, expected[rank::3])


def test_ranks_take_equally_many_steps_and_drop_nothing():
    for rows, size, ranks, pad in product(range(40), (1, 2, 3, 8), (1, 2, 3, 7), (False, True)):
        shares = [rank_batches(np.arange(rows), size, rank, ranks, pad) for rank in range(ranks)]
        assert {len(share) for share in shares} == {-(-rows // (size * ranks))}
        batches = [batch.tolist() for share in shares for batch in share]
        taken = sorted(row for batch in batches for row in batch)
        too_few = rows < len(batches)
        assert (sorted(set(taken)) if pad and too_few else taken) == list(range(rows))
        assert all((pad or not too_few) <= len(batch) <= size for batch in batches)


@pytest.mark.parametrize(
    ("rank", "world_size"), [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
)
def test_the_rank_comes_from_torchrun_or_slurm(monkeypatch, rank, world_size):
    monkeypatch.setenv(rank, "1")
    monkeypatch.setenv(world_size, "4")
    assert joined(Loader(numbered(), 4))[1].tolist() == list(range(1, 50, 4))
    assert len(joined(Loader(numbered(), 4, rank=0, world_size=1))[1]) == 50
    with pytest.raises(ValueError, match="no rank 4 in a world of 4"):
        next(iter(Loader(numbered(), rank=4, world_size=4)))
    monkeypatch.setenv(rank, "4")
    with pytest.raises(PylatentError, match=f"{rank}/{world_size} 4/4"):
        next(iter(Loader(numbered())))


def test_distributed_data_parallel_ends_with_uneven_shares(tmp_path):
    script = """
        import datetime, os, sys, numpy as np, torch, pylatent, torch.distributed as ranks
        from pylatent import Loader
        torch.set_num_threads(1)
        child = os.fork()
        ranks.init_process_group(
            "gloo", f"file://{sys.argv[1]}", datetime.timedelta(seconds=60), 2, int(child == 0)
        )
        data = pylatent.open_dataset(np.full((9, 8, 8, 3), 7, np.uint8), labels=np.arange(9))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(3, 1, 1))
        seen = torch.zeros(9)
        for x, rows in Loader(data, 4, train=True):
            model(x).mean().backward()
            seen[rows] += 1
        ranks.all_reduce(seen)
        if child:
            print(seen.int().tolist(), flush=True)
            os.wait()
        os._exit(0)
    """
    assert run_python(script, tmp_path / "meeting").splitlines()[-1] == str([1] * 9)


@pytest.mark.parametrize("pixels", [IMAGES % 2, np.float32(IMAGES / 255)])
def test_the_datas_own_range_is_used(pixels):
    data = numbered(pixels, pixel_range=(0, 1))
    assert np.array_equal(joined(Loader(data))[0].permute(0, 2, 3, 1), pixels)
    x, rows = joined(Loader(data, 8, Preprocess(0.5, 0.5, 4, fill=255), train=True))
    assert_same_bits(x, Preprocess(0.5, 0.5, 4, fill=1, max_value=1)(pixels[rows], rows, 0))


def test_dsprites_recipe_gives_0_and_1_from_either_range():
    for data in numbered(IMAGES % 2, pixel_range=(0, 1)), numbered(IMAGES % 2 * 255):
        images = joined(Loader(data.subset([0, 1]), 2, EbmRecipe("dsprites")))[1]
        assert np.array_equal(images.permute(0, 2, 3, 1), IMAGES[:2] % 2)


def test_unrounded_resizing_reaches_the_imagenet_recipe():
    data = numbered(size=5, fit="tf1")
    images = joined(Loader(data, 16, EbmRecipe("imagenet", noise=False)))[1]
    expected = data[:] * (255 / data.max_value) / 256
    assert not np.array_equal(expected * 256, np.round(expected * 256))
    np.testing.assert_allclose(images.permute(0, 2, 3, 1), expected, atol=1e-6)


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_rank_with_nothing_to_evaluate_gets_an_empty_batch(in_memory):
    for transform in None, EbmRecipe("cifar10"):
        options = {"rank": 2, "world_size": 3, "in_memory": in_memory}
        (batch,) = Loader(numbered(IMAGES[:2]), 4, transform, **options)
        assert batch[0].shape == (0, 3, 8, 12)


def test_planar_flipped_and_read_only_arrays_give_the_same_batches():
    planar = np.ascontiguousarray(IMAGES.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    frozen = np.frombuffer(IMAGES.tobytes(), np.uint8).reshape(IMAGES.shape)
    expected = joined(Loader(numbered(), 16, Preprocess(**AUGMENT), True))[0]
    for images in planar, IMAGES[::-1].copy()[::-1], frozen:
        loader = Loader(numbered(images), 16, Preprocess(**AUGMENT), True)
        assert_same_bits(joined(loader)[0], expected)


def test_rollouts_have_no_labels_and_a_function_gets_the_bytes():
    frames, labels = joined(Loader(open_dataset(EXAMPLES / "rollouts"), 100, lambda x: x))
    saved = [np.load(EXAMPLES / f"rollouts/000{n}.npz")["sx"] for n in (0, 1)]
    assert np.array_equal(frames, np.concatenate(saved))
    assert labels.tolist() == [-1] * 256


def test_an_error_of_the_reading_thread_reaches_the_loop(tmp_path):
    write_episode(tmp_path / "0.npz", 4, layout="ctallec")
    flip_byte(tmp_path / "0.npz", 5000)
    with pytest.raises(PylatentError, match=r"0\.npz: is damaged"):
        list(Loader(open_dataset(tmp_path), 2, in_memory=False))


def test_reading_runs_a_bounded_way_ahead_and_stops_with_the_loop():
    read, threads, third = [], set(), threading.Event()

    def record(rows):
        read.append(rows)
        threads.add(threading.current_thread())
        if rows == 2:
            third.set()

    batches = fetching.prefetch(map(record, range(100)))
    next(batches)
    assert third.wait(30)
    del batches
    (thread,) = threads
    thread.join(30)
    assert not thread.is_alive()
    assert read == [0, 1, 2]


@pytest.mark.parametrize("steps", [0, 1])
def test_an_abandoned_epoch_neither_waits_for_its_thread_nor_leaves_it_behind(steps):
    loader, gate, finished = Loader(numbered(), 4, in_memory=False), threading.Semaphore(steps), []
    read = loader._read

    def gated_read(*arguments):
        finished.append(gate.acquire(timeout=10))
        return read(*arguments)

    loader._read = gated_read
    before, batches = set(threading.enumerate()), iter(loader)
    for _ in range(steps):
        next(batches)
    started = set(threading.enumerate()) - before
    del batches
    gate.release(2)
    (thread,) = (thread for thread in started if "stage" in thread.name)
    thread.join(30)
    assert not thread.is_alive()
    assert finished == [True] * (steps + 2)


def test_a_gpu_batch_is_used_only_after_its_copy(monkeypatch):
    """A copy here lands only when the user's stream waits for an event recorded after it."""
    queued, protected = [], []

    class Staged:
        def __init__(self, rows):
            self.rows, self.landed = rows, False

        def pin_memory(self):
            return self

        def to(self, device, non_blocking):
            queued.append(self)
            return self

        def record_stream(self, stream):
            protected.append((self.rows, stream))

    def wait_event(copies):
        for copy in copies:
            copy.landed = True

    side = types.SimpleNamespace(device="gpu", record_event=queued.copy)
    users = types.SimpleNamespace(wait_event=wait_event)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: side)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: users)
    for name in "device", "stream":
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    batches = fetching.prefetch_to_gpu(map(Staged, range(5)), "gpu")
    for rows, batch in zip(range(5), batches, strict=True):
        assert (batch.rows, batch.landed, protected[-1]) == (rows, True, (rows, users))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be"),
        ({"rank": 1}, TypeError, "both rank and world_size"),
        ({"labels": "shape"}, ValueError, "no labels named 'shape'; it has labels"),
        ({"data": IMAGES}, TypeError, "from open_dataset"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        Loader(**{"data": numbered()} | options)
