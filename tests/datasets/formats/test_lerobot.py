"""LeRobot datasets, whose frames and actions both count the steps."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from episode_sources import (
    CAMERAS,
    TASKS,
    ffmpeg_frames,
    frame_number,
    number_model,
    numbered,
    numbers_in,
    stored_numbers,
    write_lerobot,
    write_video,
)
from helpers import EXAMPLES, counts, frames_encoded
from PIL import Image
from remote_sources import Traffic, upload

import pylatent
from pylatent import PylatentError, extract, open_dataset

DATA = Path(os.environ.get("PYLATENT_TEST_DATA", "nowhere"), "lerobot")
TOP, WRIST = CAMERAS
LENGTHS = 12, 7, 25


@pytest.fixture(params=["v2.1", "v3.0"])
def root(request, tmp_path):
    return write_lerobot(tmp_path / "robot", request.param, LENGTHS)


def expected(camera, episodes=(0, 1, 2)):
    return [frame_number(camera, n, step) for n in episodes for step in range(LENGTHS[n])]


def edit_info(root, **changes):
    file = root / "meta/info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_each_camera_gets_fields_and_action_t_leaves_frame_t(root, tmp_path):
    store = extract(root, model := number_model(), tmp_path / "out")
    assert (store.cameras, store.ids[13]) == ([TOP, WRIST], "episode_000001:1")
    for number, camera in enumerate(CAMERAS):
        assert stored_numbers(store[f"{camera}.features"][:]) == expected(number)
    window = store.windows(3, frame_skip=2, episodes=[2])[3]
    assert stored_numbers(window[f"{WRIST}.features"]) == [1203, 1205, 1207]
    assert window["actions"].tolist() == [[[2, t], [2, t + 1]] for t in (3, 5, 7)]
    assert window["observation.state"].tolist() == [[-3], [-5], [-7]]
    assert (window["task"], window["dones"].shape) == ([TASKS[0], TASKS[1], TASKS[1]], (3, 2))
    np.testing.assert_allclose(window["timestamp"], [0.15, 0.25, 0.35], 1e-6)
    assert (store.manifest["ignored"], store.manifest.get("notes", [])) == ({}, [])
    assert "encoded again" in pylatent.verify(store, model=model)[-1]
    assert frames_encoded(extract(root, model, tmp_path / "out")) == 0


def test_a_key_picks_cameras_and_a_split_episodes(root, tmp_path):
    store = extract(root, number_model(), tmp_path / "out", key="top", split="val")
    assert (store.cameras, stored_numbers(store["features"][:])) == ([], expected(0, [2]))
    assert counts(store.manifest["ignored"])["image not named by the key"] >= 1
    data = open_dataset(root, key=["wrist", TOP], exclude="episode_00000[02]")
    assert numbers_in(data[:]) == expected(0, [1]) + expected(1, [1])
    assert numbers_in(data[[9, 2]]) == [1102, 102]
    with pytest.raises(PylatentError, match=f"has no one camera 'side'.*{TOP}, {WRIST}"):
        open_dataset(root, key="side")
    with pytest.raises(PylatentError, match="has several cameras, which take neither"):
        extract(root, number_model(), tmp_path / "views", views=2)


def test_exports_have_the_arrays_by_row(root, tmp_path):
    store = extract(root, number_model(), tmp_path / "out", key="top")
    for to in "npy", "parquet", "npz":
        pylatent.export(store, to, tmp_path / to)
    actions = [[n, step] for n, length in enumerate(LENGTHS) for step in range(length)]
    table = pq.read_table(tmp_path / "parquet").to_pydict()
    assert table["actions"] == np.load(tmp_path / "npy/actions.npy").tolist() == actions
    assert table["observation.state"] == [[-step] for _, step in actions]
    assert table["task"] == np.load(tmp_path / "npy/task.npy").tolist()
    assert table["task"] == [TASKS[step // 5 % 2] for _, step in actions]
    assert (
        np.load(tmp_path / "npz/episodes/episode_000001.npz")["actions"].tolist() == actions[12:19]
    )


def test_episodes_that_the_folder_lacks_fail_by_name(root, tmp_path):
    (last := max(root.rglob("*.mp4"))).unlink()
    write_video(root / "videos/stray.mp4", range(2))
    with pytest.raises(PylatentError, match=f"episode 2 of .*{last.name} is missing"):
        extract(root, number_model(), tmp_path / "out")
    store = extract(root, number_model(), tmp_path / "out", allow_skips=True)
    assert (list(store.manifest["failures"]), len(store)) == (["episode_000002"], 19)
    assert counts(store.manifest["ignored"]) == {"not listed in the metadata": 1}


def test_a_video_that_is_too_short_fails_its_episode(root, tmp_path):
    write_video(max(root.rglob("*.mp4")), range(24))
    with pytest.raises(PylatentError, match=r"mp4: is damaged .*no frame at 1\.200 s"):
        extract(root, number_model(), tmp_path / "out")


@pytest.mark.parametrize(
    "template",
    [
        "../{episode_index}.parquet",
        "/etc/passwd",
        "{episode_index.real}",
        "{episode_index:>999999}",
    ],
)
def test_a_template_is_data_and_stays_inside(tmp_path, template):
    edit_info(root := write_lerobot(tmp_path, "v2.1", [1]), data_path=template)
    with pytest.raises(PylatentError, match=r"info\.json: its data_path .* inside the dataset"):
        open_dataset(root)


def test_metadata_as_editors_save_it_encodes_nothing_again(tmp_path):
    root, model = write_lerobot(tmp_path / "robot", "v2.1", LENGTHS), number_model()
    extract(root, model, tmp_path / "out")
    for file in (root / "meta").iterdir():
        text = file.read_text().replace("cube", "ball").replace("\n", "\r\n\r\n")
        file.write_bytes(text.encode("utf-8-sig"))
    store = extract(root, model, tmp_path / "out")
    assert (frames_encoded(store), store["task"][0]) == (0, "Pick up the ball.")
    (file := root / "meta/episodes.jsonl").write_text(file.read_text().replace(": 7", ": 8"))
    with pytest.raises(PylatentError, match=r"episode 1 of .*has 7 rows .* metadata says 8"):
        extract(root, model, tmp_path / "out")


def test_an_episode_never_gets_the_next_ones_frames(tmp_path):
    file = write_lerobot(tmp_path, "v3.0") / "meta/episodes/chunk-000/file-000.parquet"
    rows = pq.read_table(file).to_pylist()
    rows[1][f"videos/{TOP}/from_timestamp"] -= 0.1
    pq.write_table(pa.Table.from_pylist(rows), file)
    with pytest.raises(PylatentError, match=r"episode 0 of .*: has more rows than it has frames"):
        open_dataset(tmp_path, key="top")[0]


@pytest.mark.parametrize("factor", [0.9, 0, -1, np.nan])
def test_no_frame_stands_for_two_rows(tmp_path, factor):
    file = write_lerobot(tmp_path, "v2.1") / "data/chunk-000/episode_000000.parquet"
    table = pq.read_table(file).drop_columns("timestamp")
    pq.write_table(table.append_column("timestamp", [np.arange(12) / 20 * factor]), file)
    with pytest.raises(PylatentError, match=r"do not advance.*episode_000000\.parquet"):
        open_dataset(tmp_path, key="top")[0]


def test_frame_skip_keeps_actions_that_come_in_parts(tmp_path):
    root = write_lerobot(tmp_path / "in", "v2.1", [7])
    table = pq.read_table(file := root / "data/chunk-000/episode_000000.parquet")
    pq.write_table(table.rename_columns({"action": "action.left"}).drop_columns("next.done"), file)
    windows = extract(root, number_model(), tmp_path / "out", key="top").windows(2, frame_skip=3)
    assert windows[:]["action.left"][..., 1].tolist() == [
        [[0, 1, 2], [3, 4, 5]],
        [[1, 2, 3], [4, 5, 6]],
    ]


def test_from_a_url_each_file_is_downloaded_once(root, tmp_path, bucket, monkeypatch):
    url, traffic = upload(root, f"{bucket}/in"), Traffic(monkeypatch)
    store = extract(url, number_model(), tmp_path / "out")
    assert stored_numbers(store[f"{TOP}.features"][:]) == expected(0)
    for file in root.rglob("*.mp4"):
        assert traffic.sent[file.name] == file.stat().st_size


def test_ranks_share_the_episodes(root, tmp_path):
    for rank in 1, 0:
        store = extract(root, number_model(), tmp_path / "out", share=f"{rank}/2")
    assert stored_numbers(store[f"{WRIST}.features"][:]) == expected(1)


def test_a_vae_trains_on_it_and_each_camera_gets_a_z_and_a_strip(tmp_path):
    root = write_lerobot(tmp_path / "robot", "v3.0", LENGTHS)
    pylatent.train(root, tmp_path / "vae", epochs=1, device="cpu", quiet=True)
    store = extract(root, tmp_path / "vae", tmp_path / "out")
    item = store.windows(2, sample=True)[0]
    assert not any(torch.equal(item[f"{x}.z"], item[f"{x}.mu"]) for x in CAMERAS)
    model = pylatent.load_model(tmp_path / "vae")
    figure = pylatent.show(store, model=model, rows=3, columns=2)
    sheet, (axes,) = np.asarray(figure.axes[0].images[0].get_array()), figure.axes
    assert [x.get_text() for x in axes.get_yticklabels()[2:4]] == ["episode_000001", "decoded"]
    frame, decoded = (sheet[top + 2 : top + 66, 70:134] for top in (136, 204))
    last = Image.fromarray(numbered([106])[0]).resize((64, 64), Image.Resampling.BILINEAR)
    assert np.abs(frame.astype(int) - np.asarray(last)).mean() < 8
    wanted = model.decode(store[f"{TOP}.mu"][18]).permute(1, 2, 0) * 255
    assert np.abs(decoded - wanted.detach().numpy()).max() <= 0.51


@pytest.mark.skipif(not DATA.is_dir(), reason="PYLATENT_TEST_DATA is not set")
def test_the_real_dataset_gives_ffmpegs_frames_and_its_own_actions(tmp_path):
    others = ["episode_00000[013-9]", "episode_0000[1-9]?"]
    store = extract(DATA, EXAMPLES / "vae", tmp_path / "out", exclude=others)
    table = pq.read_table(next(DATA.rglob("*2.parquet")))
    window = store.windows(len(table))[0]
    assert window["actions"].tolist() == table["action"].to_pylist()
    assert set(window["task"]) == {"Pick up the yellow bottle on the table."}
    frames = ffmpeg_frames(next(DATA.rglob("*2.mp4")), "-frames:v", 8)
    mu = pylatent.load_model(EXAMPLES / "vae").encode(frames)["mu"]
    torch.testing.assert_close(window["mu"][:8], mu, atol=0.02, rtol=0)
