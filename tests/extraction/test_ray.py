import json
import os
import socket
import sys

import numpy as np
import pytest
from episode_sources import frame_number, stored_numbers, write_lerobot, write_video
from helpers import EXAMPLES, ROOT, assert_store_holds, find_tool, run, write_episodes
from PIL import Image

from pylatent import PylatentError, extract, open_store
from pylatent.extraction.distributed import ray_actors


def test_a_job_on_two_nodes_with_no_shared_folder_survives_the_loss_of_one(tmp_path):
    # Ray may probe outside addresses, so it gets a network that has only loopback.
    isolated = find_tool("unshare"), "-n", "sh", "-c", f'{find_tool("ip")} link set lo up && "$@"'
    if run(*isolated, "-", "true").returncode:
        absent = pytest.fail if os.environ.get("PYLATENT_TEST_REQUIRE_TOOLS") else pytest.skip
        absent("making a network namespace needs root")
    episodes = write_episodes(tmp_path / "in", [300, 0, 77, 223])
    (tmp_path / "photos").mkdir()
    for name, size in ("tall", (96, 160)), ("wide", (160, 96)):
        Image.new("RGB", size, (size[0], 0, 0)).save(tmp_path / f"photos/{name}.png")
        (tmp_path / f"photos/{name}.txt").write_text(f"A {name} one.")
    write_video(tmp_path / "videos/a.mp4", range(30))
    write_lerobot(tmp_path / "robot", "v3.0", lengths=[12])
    result = run(
        *(*isolated, "-", sys.executable, ROOT / "tests/support/ray_job.py", tmp_path),
        env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0"},
    )
    assert result.returncode == 0, result.stderr
    shards_at_the_loss, *batches = json.loads(result.stdout.splitlines()[-1])
    assert shards_at_the_loss < len(list((tmp_path / "out/shards").iterdir()))
    assert min(batches) > 5
    assert "a worker died" in result.stderr
    assert_store_holds(open_store(tmp_path / "out"), episodes)
    store = open_store(tmp_path / "buckets")
    assert store["caption"][:].tolist() == ["A tall one.", "A wide one."]
    for row, (shape, red) in enumerate([((10, 6), 96), ((6, 10), 160)]):
        np.testing.assert_allclose(store["features"][row][0], np.full(shape, red / 255), 1e-5)
    assert stored_numbers(open_store(tmp_path / "videos-out")["features"][:]) == list(range(30))
    wrist = open_store(tmp_path / "robot-out")["observation.images.wrist.features"][:]
    assert stored_numbers(wrist) == [frame_number(1, 0, step) for step in range(12)]


def test_each_gpu_gets_an_actor_with_its_share_of_the_nodes_cores(monkeypatch, tmp_path):
    nodes = [
        {"Alive": True, "Resources": {"CPU": 16.0, "GPU": 2.0}},
        {"Alive": True, "Resources": {"CPU": 4.0}},
        {"Alive": True, "Resources": {}},
        {"Alive": False, "Resources": {"CPU": 8.0, "GPU": 8.0}},
    ]
    where = {"NodeID": "0" * 55 + "1", "NodeManagerAddress": "127.0.0.1"}
    monkeypatch.setattr("ray.nodes", lambda: [node | where for node in nodes])
    places = {
        kind: [slot.device for slot in ray_actors.ray_slots(kind, tmp_path)]
        for kind in ("cuda", "cpu")
    }
    assert places == {"cuda": [("cuda:0", 8)] * 2, "cpu": [("cpu", 16), ("cpu", 4)]}


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path, vae):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(PylatentError, match="no cluster answers"):
            extract(EXAMPLES / "rollouts", vae, tmp_path, ray=address)
