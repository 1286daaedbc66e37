import numpy as np
import pytest
import torch
from helpers import example_latents, random_images, write_episode
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

from pylatent import PylatentError, extract


def play(file, layout, frames, seed, **changes):
    """Step k goes from state k to k + 1, as action k and for a reward of k + 100.

    Returns each stored frame's state, and the frames.
    """
    first = int(layout == "ctallec")  # it saves a frame only after each step
    steps = np.arange(frames)
    ended = steps == frames - 1
    arrays = {
        "zhoubin": {"ax": steps, "rx": steps + 100, "dx": np.uint8(ended)},
        "ctallec": {"actions": np.arange(1001.0), "rewards": steps + 100, "terminals": ended},
        "hardmaru": {"action": np.float16(steps)},
    }[layout]
    saved = write_episode(file, frames, seed, layout, **arrays | changes)
    return steps + first, next(iter(saved.values()))


@pytest.fixture
def make_store(tmp_path, vae):
    return lambda: extract(tmp_path / "in", vae, tmp_path / "out", quiet=True)


@pytest.fixture(scope="module")
def store(tmp_path_factory, vae):
    folder = tmp_path_factory.mktemp("windows")
    for number, frames in enumerate([20, 3, 11]):
        play(folder / f"in/{number}.npz", "zhoubin", frames, number)
    return extract(folder / "in", vae, folder / "out", quiet=True)


@pytest.mark.parametrize(
    "layouts", [["zhoubin"], ["ctallec"], ["hardmaru"], ["zhoubin", "ctallec"]]
)
def test_a_step_leads_from_its_frame_to_the_next(tmp_path, make_store, layouts):
    expected = []
    for number, length in enumerate([9, 6, 1, 0, 4, 5]):
        layout = layouts[number % len(layouts)]
        states, frames = play(tmp_path / f"in/{number}.npz", layout, length, number)
        mu = example_latents(frames)["mu"]
        for start in range(length - 3):
            if states[start + 3] < length:  # a step was taken from that state
                expected.append((states[start : start + 4], mu[start : start + 4], length))
    windows = make_store().windows(4)
    assert len(windows) == len(expected)
    for window, (states, mu, length) in zip(windows, expected, strict=True):
        np.testing.assert_allclose(window["mu"], mu, atol=2e-4, rtol=1e-4)
        assert window["actions"].tolist() == states.tolist()
        if layouts == ["hardmaru"]:
            assert window.keys() == {"mu", "logvar", "actions"}
        else:
            assert window["rewards"].tolist() == (states + 100).tolist()
            assert window["dones"].tolist() == (states == length - 1).tolist()


def test_the_real_ctallec_episode_is_shifted_by_one(real_data, tmp_path, vae):
    (file,) = (real_data / "ctallec").rglob("*.npz")
    windows = extract(file, vae, tmp_path, quiet=True).windows(32)
    assert len(windows) == 301 - 32
    with np.load(file) as saved:
        for name, own in ("actions", "actions"), ("rewards", "rewards"), ("dones", "terminals"):
            assert np.array_equal(windows[-1][name], saved[own][269:301])


def test_a_last_frame_with_no_step_is_in_no_window(tmp_path, make_store):
    play(tmp_path / "in/0.npz", "hardmaru", 6, 0, action=np.arange(5, dtype=">f4"))
    assert make_store().windows(4)[:]["actions"].tolist() == [[0, 1, 2, 3], [1, 2, 3, 4]]


def test_stride_starts_afresh_in_each_episode(store):
    windows = store.windows(4, stride=6)
    assert windows.starts.tolist() == [0, 6, 12, 23, 29]
    assert np.array_equal(windows[-1]["logvar"], store["logvar"][29:33])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_gives_each_row_and_window_once(store, workers):
    rows = torch.cat([batch["mu"] for batch in DataLoader(store, 5, num_workers=workers)])
    assert np.array_equal(rows, store["mu"][:])
    assert np.array_equal(store[3]["logvar"], store["logvar"][3])
    batches = list(DataLoader(store.windows(10), 4, num_workers=workers))
    starts = [*range(11), 23, 24]
    expected = np.stack([store["mu"][start : start + 10] for start in starts])
    assert np.array_equal(torch.cat([batch["mu"] for batch in batches]), expected)
    assert torch.cat([batch["actions"] for batch in batches])[:, 0].tolist() == [*range(11), 0, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_store_joins_and_splits_as_a_torch_dataset_does(store, workers):
    mu, (part, _) = store["mu"][:], random_split(store, [0.5, 0.5])
    for dataset, expected in [
        (ConcatDataset([store, store]), np.concatenate([mu, mu])),
        (store + store, np.concatenate([mu, mu])),
        (Subset(store, [30, 2]), mu[[30, 2]]),
        (part, mu[part.indices]),
    ]:
        batches = DataLoader(dataset, 5, num_workers=workers)
        assert np.array_equal(torch.cat([batch["mu"] for batch in batches]), expected)


def test_windows_reach_a_spawned_worker(store):
    (batch,) = DataLoader(store.windows(20), num_workers=1, multiprocessing_context="spawn")
    assert np.array_equal(batch["mu"][0], store["mu"][:20])


def test_z_is_drawn_afresh_by_each_worker_in_each_epoch(store):
    loader = DataLoader(store.windows(10, sample=True), 4, num_workers=2)
    batches = [*loader, *loader]
    noise = torch.cat([(b["z"] - b["mu"]) / b["logvar"].exp().sqrt() for b in batches])
    assert abs(noise.mean()) < 0.06
    assert abs(noise.std() - 1) < 0.06
    assert torch.pdist(noise.flatten(1)).min() > 10
    assert "z" not in store[0]
    assert store.rows(sample=True)[0]["z"].shape == (32,)


def test_a_store_of_images_has_labelled_rows_but_no_windows(tmp_path, vae):
    (tmp_path / "in").mkdir()
    np.savez(tmp_path / "in/a.npz", images=random_images(5, 64, 64, 3), labels=[4, 3, 2, 1, 0])
    store = extract(tmp_path / "in/a.npz", vae, tmp_path / "out", quiet=True)
    assert next(iter(DataLoader(store, 5)))["labels"].tolist() == [4, 3, 2, 1, 0]
    with pytest.raises(PylatentError, match="holds images, not episodes"):
        store.windows(2)


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("zhoubin", {"ax": np.arange(4)}, r"1.npz has 6 frames, but its actions are int64 \(4,\)"),
        ("ctallec", {"rewards": np.arange(5)}, "1.npz has 6 frames, but its rewards"),
        ("zhoubin", {"ax": np.array(list("abcdef"))}, "its actions are <U1"),
        ("zhoubin", {"ax": np.zeros((6, 3))}, r"shape \(\) in 0.npz, but \(3,\) in 1.npz"),
    ],
)
def test_steps_that_cannot_be_aligned_are_refused(tmp_path, make_store, layout, changes, message):
    play(tmp_path / "in/0.npz", layout, 6, 0)
    play(tmp_path / "in/1.npz", layout, 6, 1, **changes)
    with pytest.raises(PylatentError, match=message):
        make_store().windows(2)


def test_impossible_windows_are_refused(store):
    with pytest.raises(PylatentError, match="longest episode has 20 steps"):
        store.windows(21)
    for length, stride in (0, 1), (2, 0), (2.0, 1):
        with pytest.raises(ValueError, match="whole numbers from 1"):
            store.windows(length, stride)
