"""robomimic, LIBERO and Minari, with actions that count frames."""

import json
import warnings

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from episode_sources import number_model, numbered, numbers_in, stored_numbers
from helpers import counts, frames_encoded
from minari.data_collector import EpisodeBuffer
from remote_sources import upload

import pylatent
from pylatent import PylatentError, extract, open_dataset

DEMOS = {0: 5, 2: 3, 10: 6}


def write_demos(file, is_libero=False):
    """Each action holds the number of the frame that it was chosen on."""
    file.parent.mkdir(exist_ok=True)
    with h5py.File(file, "w") as opened:
        for demo, length in DEMOS.items():
            group, numbers = (
                opened.create_group(f"data/demo_{demo}"),
                100 * demo + np.arange(length),
            )
            seen = numbers + is_libero  # it records the frame after the action
            group.create_dataset("obs/front", data=numbered(seen), compression="gzip")
            group["obs/hand"], group["next_obs/front"] = numbered(seen + 2000), numbered(seen + 1)
            group["obs/depth"], group["obs/joints"] = np.ones((length, 48, 64, 1)), seen[:, None]
            group["actions"], group["rewards"] = numbers[:, None], np.ones(length)
            group["states"] = numbers
        opened["mask/train"], opened["mask/valid"] = [b"demo_0", b"demo_10"], [b"demo_2"]
        if is_libero:
            about = {"language_instruction": "put the bowl on the plate"}
            opened["data"].attrs["problem_info"] = json.dumps(about)
            opened["data"].attrs["macros_image_convention"] = "opengl"
    return file


@pytest.mark.parametrize("is_libero", [False, True])
def test_action_t_leads_from_frame_t(tmp_path, is_libero):
    file, model = write_demos(tmp_path / "a.hdf5", is_libero), number_model()
    store = extract(file, model, tmp_path / "out")
    assert store.episodes == [f"a.hdf5/demo_{demo}" for demo in DEMOS]
    batch = store.windows(2)[:]
    frames = stored_numbers(batch["front.features"])
    assert len(frames) == sum(length - 1 - is_libero for length in DEMOS.values())
    assert frames == batch["actions"][..., 0].tolist() == batch["obs/joints"][..., 0].tolist()
    assert frames == batch["states"].tolist()
    assert stored_numbers(batch["hand.features"]) == (np.array(frames) + 2000).tolist()
    assert counts(store.manifest["ignored"]) == {"array beside the images": 6}
    if is_libero:
        assert store["task"][3] == "put the bowl on the plate"
        assert "upside down" in store.manifest["notes"][0]
    assert frames_encoded(extract(file, model, tmp_path / "out")) == 0
    pylatent.export(store, "npy", tmp_path / "npy")
    actions, joints, has_step = (
        np.load(tmp_path / f"npy/{name}.npy") for name in ("actions", "obs.joints", "has_step")
    )
    assert np.flatnonzero(~has_step).tolist() == [4, 7, 13] * is_libero
    np.testing.assert_array_equal(actions[has_step], joints[has_step])


def test_masks_are_splits_and_a_whole_path_is_still_a_plain_array(tmp_path, bucket):
    file = write_demos(tmp_path / "in/a.h5")
    for source in file, upload(file.parent, f"{bucket}/in"):
        assert numbers_in(open_dataset(source, key="hand", split="val")[:]) == [2200, 2201, 2202]
    plain = open_dataset(file, key="data/demo_2/obs/front")
    assert (plain.format, numbers_in(plain[:])) == ("hdf5", [200, 201, 202])


def test_a_demo_without_observations_is_a_plain_array(tmp_path):
    with h5py.File(file := tmp_path / "a.h5", "w") as opened:
        opened["data/demo_0/images"] = numbered([4, 5])
    assert numbers_in(open_dataset(file)[:]) == [4, 5]


def test_a_damaged_file_fails_by_name_and_keeps_its_rows(tmp_path):
    files, model = [write_demos(tmp_path / f"in/{x}.h5") for x in "ab"], number_model()
    extract(tmp_path / "in", model, tmp_path / "out")
    files[1].write_bytes(files[1].read_bytes()[:5000])
    with pytest.raises(PylatentError, match=r"b\.h5: is damaged"):
        extract(tmp_path / "in", model, tmp_path / "out")
    assert len(pylatent.open_store(tmp_path / "out")) == 28


@pytest.mark.parametrize("name", ["obs/front", "actions"])
def test_other_files_are_never_read(tmp_path, name):
    (tmp_path / "secret").write_bytes(bytes(30_000))
    with h5py.File(file := write_demos(tmp_path / "a.h5"), "a") as opened:
        shape = opened.pop(path := f"data/demo_2/{name}").shape
        opened.create_dataset(path, shape, "u1", external=str(tmp_path / "secret"))
    with pytest.raises(PylatentError, match=r"demo_2: .* is in other files"):
        extract(file, number_model(), tmp_path / "out")


@pytest.mark.parametrize("jpeg", [True, False])
@pytest.mark.parametrize("is_dict", [False, True])
def test_minaris_own_files_give_minaris_own_frames(tmp_path, monkeypatch, jpeg, is_dict):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    spaces = gymnasium.spaces
    space = spaces.Box(0, 255, (48, 64, 3), np.uint8)
    space = spaces.Dict(pixels=space, count=spaces.Discrete(999)) if is_dict else space

    def episode(numbers):
        frames, steps = numbered(numbers), len(numbers) - 1
        return EpisodeBuffer(
            observations={"pixels": frames, "count": np.array(numbers)} if is_dict else frames,
            actions=np.array(numbers[:-1]),
            rewards=[1.0] * steps,
            terminations=[False] * (steps - 1) + [True],
            truncations=[False] * steps,
        )

    # The second one's JPEGs are of one length, which Minari stores in another way.
    episodes = [list(range(9)), [7, 7, 7], [500, 501]]
    with warnings.catch_warnings(action="ignore"):  # of the metadata that is left out
        dataset = minari.create_dataset_from_buffers(
            "counting-v0",
            list(map(episode, episodes)),
            observation_space=space,
            action_space=spaces.Discrete(999),
            jpeg_encoding=jpeg,
        )
    own = [x.observations["pixels"] if is_dict else x.observations for x in dataset]
    np.testing.assert_array_equal(open_dataset(tmp_path / "counting-v0")[:], np.concatenate(own))
    batch = extract(tmp_path / "counting-v0", number_model(), tmp_path / "out").windows(1)[:]
    assert stored_numbers(batch["features"]) == batch["actions"].tolist()
    assert np.flatnonzero(batch["dones"]).tolist() == [7, 9, 10]
    assert not is_dict or batch["observations/count"].equal(batch["actions"])
