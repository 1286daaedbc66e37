"""`actions[t]` leads from frame t in every layout."""

import numpy as np
import pytest
from helpers import frames_encoded, pixel_model

from pylatent import PylatentError, export, extract, open_dataset
from pylatent.store.summary import describe

# Frame t has the value t, and the action that is taken from it is t + 1.
FRAMES = np.arange(5, dtype=np.uint8)[:, None, None, None] * np.full((5, 5, 3), 9, np.uint8)
FROM, TO = np.arange(1, 6), np.arange(5)


def store_of(folder, path, arrays, **options):
    (file := folder / "in" / path).parent.mkdir(parents=True, exist_ok=True)
    np.savez(file, **arrays)
    return extract(folder / "in", pixel_model(), folder / "out", **options)


def assert_aligned(windows):
    for number in range(len(windows)):
        steps = (windows[number]["features"][:, 0] * 255 / 9).round()
        assert windows[number]["actions"].tolist() == (steps + 1).tolist()


@pytest.mark.parametrize(
    ("path", "arrays", "order"),
    [
        ("thread_3/rollout_7.npz", {"observations": FRAMES, "actions": TO}, "action-first"),
        ("a.npz", {"observations": FRAMES, "actions": np.arange(1001)}, "action-first"),
        ("a.npz", {"observations": FRAMES, "actions": FROM[:-1]}, "frame-first"),
        ("a.npz", {"obs": FRAMES, "action": FROM}, "frame-first"),
        ("a.npz", {"image": FRAMES, "action": TO * 1.0, "reward": TO}, "action-first"),
        ("a.npz", {"image": FRAMES, "action": TO, "is_first": TO == 0}, "action-first"),
    ],
)
def test_an_order_that_the_files_show_is_used_and_stated(tmp_path, path, arrays, order):
    store = store_of(tmp_path, path, arrays)
    assert_aligned(store.windows(2))
    assert any(line.startswith(f"Action order: {order} (1 in") for line in describe(store.path))


@pytest.mark.parametrize(("actions", "order"), [(FROM, "frame-first"), (TO, "action-first")])
@pytest.mark.parametrize("names", [("observations", "actions"), ("image", "action")])
def test_any_other_order_is_asked_for_and_then_kept(tmp_path, names, actions, order):
    store = store_of(tmp_path, "rollout_0.npz", dict(zip(names, (FRAMES, actions), strict=True)))
    assert store.episode(0)["actions"].tolist() == actions.tolist()
    assert "Action order: unknown" in "\n".join(describe(store.path))
    with pytest.raises(PylatentError, match=r"rollout_0\.npz.*`action_order="):
        store.windows(2)
    assert_aligned(store.windows(2, action_order=order))
    for option in order, None:
        store = extract(tmp_path / "in", pixel_model(), store.path, action_order=option)
        assert frames_encoded(store) == 0
        assert_aligned(store.windows(2))


def test_a_stated_order_does_not_pass_to_a_layout_that_is_added_later(tmp_path):
    store_of(
        tmp_path, "a.npz", {"observations": FRAMES, "actions": TO}, action_order="action-first"
    )
    assert_aligned(store_of(tmp_path, "b.npz", {"sx": FRAMES, "ax": FROM}).windows(2))


def test_dreamers_rewards_and_flags_follow_its_actions(tmp_path, caplog):
    arrays = {"image": FRAMES, "action": TO * 1.0, "reward": TO * 10.0, "is_last": TO == 4}
    store = store_of(tmp_path, "a.npz", arrays)
    (window,) = (windows := store.windows(4)).__getitems__(range(len(windows)))
    assert window["rewards"].tolist() == [10, 20, 30, 40]
    assert window["dones"].tolist() == [False, False, False, True]
    export(store, "npz", tmp_path / "npz")
    assert np.load(tmp_path / "npz/episodes/a.npz")["rewards"].tolist() == [0, 10, 20, 30, 40]
    assert "Their order is action-first" in caplog.text
    export(store, "npy", tmp_path / "npy")
    assert np.load(tmp_path / "npy/rewards.npy").tolist() == [10, 20, 30, 40, 0]
    assert open_dataset(tmp_path / "in", key="image").format == "npz"


def test_a_wrong_order_or_one_for_images_is_refused(tmp_path):
    with pytest.raises(PylatentError, match="Use frame-first if"):
        store_of(tmp_path, "a.npz", {"obs": FRAMES}, action_order="before")
    with pytest.raises(PylatentError, match="has no actions"):
        extract(FRAMES, pixel_model(), tmp_path / "out", action_order="frame-first")
