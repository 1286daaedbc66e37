import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_bits, random_images

from pylatent import Preprocess, cutout_boxes, preprocess


def splitmix64(state):
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def documented_draw(seed, epoch, sample, counter, bound):
    key = splitmix64(splitmix64(splitmix64(seed) ^ epoch) ^ sample)
    return (splitmix64(key + counter) >> 32) * bound >> 32


def test_the_module_applies_the_documented_draws():
    images, ids = random_images(50, 20, 30, 3), range(10**12, 10**12 + 50)
    drawn = np.array(
        [[documented_draw(7, 3, n, *pair) for pair in enumerate([21, 31, 9, 9, 2], 1)] for n in ids]
    )
    boxes = np.hstack([drawn[:, :2] - 4, drawn[:, :2] + 4])
    expected = preprocess(
        images, 0.5, 0.2, boxes=boxes, shifts=drawn[:, 2:4] - 4, flips=drawn[:, 4]
    )
    transform = Preprocess(0.5, 0.2, cutout=8, crop_padding=4, mirror=True, seed=7)
    assert_same_bits(transform(images, ids=ids, epoch=3), expected)
    clipped = boxes.clip(0, [20, 30, 20, 30])
    assert cutout_boxes(ids, 20, 30, epoch=3, size=8, seed=7).tolist() == clipped.tolist()


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("size", [1, 4, 5])
def test_boxes_are_uniform_over_ebms_centres(size, inside):
    def extents(length):
        half, margin = size // 2, size // 2 * inside
        centres = range(margin, length + (size + 1) % 2 - margin)
        return [(max(c - half, 0), min(c - half + size, length)) for c in centres]

    wanted = sorted([t, l, b, r] for t, b in extents(7) for l, r in extents(9))  # noqa: E741
    boxes = cutout_boxes(np.arange(100_000), 7, 9, epoch=0, size=size, inside=inside)
    found, counts = np.unique(boxes.numpy(), axis=0, return_counts=True)
    assert found.tolist() == wanted
    assert np.abs(counts - counts.mean()).max() < 5 * counts.mean() ** 0.5


@pytest.mark.parametrize("prob", [0, 0.3, 1])
def test_prob_is_the_share_of_boxes_that_cover_something(prob):
    top, _, bottom, _ = cutout_boxes(range(20_000), 32, 32, epoch=1, prob=prob).T
    assert (bottom > top).float().mean() == pytest.approx(prob, rel=0.04)


@pytest.mark.parametrize("ids", [np.arange(40), np.array([f"é/{n}.png" for n in range(40)])])
def test_a_box_depends_on_id_epoch_and_seed_alone(ids):
    boxes = cutout_boxes(ids, 64, 64, epoch=2)
    assert torch.equal(cutout_boxes(ids[::-1], 64, 64, epoch=2), boxes.flip(0))
    assert torch.equal(cutout_boxes(ids[5:6].tolist(), 64, 64, epoch=2), boxes[5:6])
    assert len(boxes.unique(dim=0)) > 35
    for other in {"epoch": 3}, {"epoch": 2, "seed": 1}:
        assert (cutout_boxes(ids, 64, 64, **other) != boxes).any(1).sum() > 35


def test_paths_count_as_their_text_and_large_ids_by_their_bits():
    given = cutout_boxes([Path("a/b.png"), 2**64 - 5], 64, 64, epoch=0)
    assert torch.equal(given, cutout_boxes(["a/b.png", -5], 64, 64, epoch=0))


TRANSFORM = Preprocess(cutout=16, crop_padding=4, mirror=True)
IMAGE = random_images(1, 32, 32, 3)


def with_ids(ids):
    return TRANSFORM(IMAGE.repeat(len(ids), 0), ids=ids, epoch=3)


def fresh_from_one_seed(_=None):
    torch.manual_seed(0)
    return TRANSFORM(IMAGE.repeat(8, 0)).numpy().tobytes()


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 0), (7, 2)])
def test_batch_size_and_workers_do_not_change_a_samples_draws(batch_size, workers):
    loader = torch.utils.data.DataLoader(
        range(20), batch_size, collate_fn=with_ids, num_workers=workers
    )
    assert_same_bits(torch.cat(list(loader)), with_ids(range(20)))


def test_fresh_draws_differ_by_image_and_call_and_follow_torchs_seed():
    images = IMAGE.repeat(8, 0)
    assert fresh_from_one_seed() == fresh_from_one_seed()
    assert len(torch.cat([TRANSFORM(images), TRANSFORM(images)]).unique(dim=0)) == 16


def test_fresh_draws_differ_between_ranks_and_workers_that_share_a_seed(monkeypatch):
    seen = [fresh_from_one_seed()]
    seen += torch.utils.data.DataLoader([0, 1], None, collate_fn=fresh_from_one_seed, num_workers=2)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        seen += pool.map(fresh_from_one_seed, [0, 1], chunksize=1)
    for rank, names in enumerate([("SLURM_PROCID", "SLURM_NTASKS"), ("RANK", "WORLD_SIZE")], 1):
        monkeypatch.setenv(names[0], str(rank))
        monkeypatch.setenv(names[1], "3")
        seen.append(fresh_from_one_seed())
    assert len(set(seen)) == 7


def test_eval_mode_only_normalises_and_half_does_not_round_the_mean():
    transform = Preprocess((0.1, 0.2, 0.3), 0.7, cutout=16, crop_padding=4, mirror=True)
    assert_same_bits(transform.eval().half()(IMAGE), preprocess(IMAGE, (0.1, 0.2, 0.3), 0.7))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cutout_boxes([1], 8, 8), TypeError, "epoch"),
        (lambda: cutout_boxes([1], 8, 8, None), TypeError, "epoch must be an integer"),
        (lambda: cutout_boxes([1.5], 8, 8, 0), TypeError, "integers or strings"),
        (lambda: cutout_boxes([1], 0, 8, 0), ValueError, "height and width"),
        (lambda: cutout_boxes([1], 8, 8, 0, size=9, inside=True), ValueError, "does not fit"),
        (lambda: cutout_boxes([1], 8, 8, 0, prob=2), ValueError, "probability"),
        (lambda: Preprocess(cutout=True), ValueError, "cutout size"),
        (lambda: Preprocess(0, 0), ValueError, "std must be non-zero"),
        (lambda: Preprocess(cutout=-1), ValueError, "cutout size"),
        (lambda: TRANSFORM(IMAGE, ids=[1]), TypeError, "both ids and epoch"),
        (lambda: TRANSFORM(IMAGE, ids=[1, 2], epoch=0), ValueError, "2 ids for 1 images"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
